"""A rank's part of a model: its layers, and memory for its cut of their parameters."""

import copy

import torch
from torch import nn

from tapetum.model.native.decoder import Model
from tapetum.model.native.layers import Rotary
from tapetum.model.vision.features import FeatureCache
from tapetum.model.vision.towers import build_tower
from tapetum.parallel.sharding import ShardingPlan


def local_model(plan: ShardingPlan, stage: int, banned: list[int], device: torch.device) -> Model:
    """A pruned copy of the plan's skeleton. It holds the tower only if that is trained."""
    whole = plan.model
    assert isinstance(whole, Model)
    spec = whole.spec
    model = copy.deepcopy(whole, {id(spec): spec})
    numbers = plan.layout.layers(stage, spec.layers)
    model.layers = nn.ModuleDict({str(index): model.layers[str(index)] for index in numbers})
    model.tower = None
    with device:
        model.rotary = Rotary(spec)
        model.head.banned = torch.zeros(spec.vocab, dtype=torch.bool)
        if whole.trains_tower and stage == 0:
            model.tower = build_tower(spec, whole.dtype)
            model.features = FeatureCache(model.tower, 0)  # only training runs it
    model.head.banned[banned] = True
    if stage < plan.layout.pipeline - 1:
        del model.head
    if "embedding.weight" not in plan.names(stage):
        del model.embedding
    return model


def local_names(plan: ShardingPlan, stage: int) -> list[str]:
    """The parameters of `local_model`."""
    return [name for name in plan.names(stage) if plan.model.trains_tower or not name.startswith("tower.")]


def allocate(model: Model, plan: ShardingPlan, names: list[str], masters: bool) -> None:
    """Memory for the rank's cut of these parameters. With `masters`, large trained ones are float32."""
    for name in names:
        whole = plan.parameters[name]
        path, _, leaf = name.rpartition(".")
        wide = masters and whole.requires_grad and plan.units[name] != "small"
        data = torch.empty(plan.cut_shape(name), dtype=torch.float32 if wide else whole.dtype, device=model.device)
        setattr(model.get_submodule(path), leaf, nn.Parameter(data, whole.requires_grad))
        if name == "embedding.weight" and plan.model.tied and hasattr(model, "head"):
            model.head.weight = model.embedding.weight
