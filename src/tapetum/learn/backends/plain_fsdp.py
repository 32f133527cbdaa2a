"""FSDP2 for a model that transformers runs."""

import torch

from tapetum.learn.backends.distributed import Tensors
from tapetum.learn.backends.fsdp import FsdpBackend
from tapetum.learn.budget import Budget
from tapetum.learn.packing import MicroBatch, PackedGroup
from tapetum.learn.plain import PlainStage, pack_padded
from tapetum.learn.stage import BaseStage
from tapetum.model.base import TrainableModel
from tapetum.model.load import ModelLoader, feature_cache
from tapetum.model.plain import PlainModel
from tapetum.model.plain_load import without_weights
from tapetum.parallel.fsdp import local, shard_plain
from tapetum.parallel.sharding import ShardingPlan

_HOST = torch.device("cpu")


class PlainFsdpBackend(FsdpBackend):
    """Each rank reads the whole model on its host first. Prompts are not shared, so every rank calls a layer once."""

    def _skeleton(self, loader: ModelLoader) -> TrainableModel:
        self._unsharded: PlainModel | None = loader.load_plain(_HOST)
        return without_weights(self._unsharded)

    def _build(self, plan: ShardingPlan, keep_gathered: bool) -> tuple[BaseStage, Tensors]:
        """The policy first. A later call is for a frozen copy."""
        model = self._unsharded or self.loader.load_plain(_HOST).requires_grad_(False)
        self._unsharded = None
        stage = PlainStage(model)
        shard_plain(stage, model, plan, self.meshes.root, keep_gathered)
        if model.features is not None:
            model.features = feature_cache(model.features.tower, self.device)
        return stage, {name: local(weight) for name, weight in model.named_parameters()}

    def _pack_share(self, trees: list[PackedGroup], budget: Budget) -> list[MicroBatch]:
        return pack_padded(trees, budget, share_prompts=False)
