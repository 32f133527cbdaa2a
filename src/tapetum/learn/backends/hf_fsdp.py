"""FSDP2 for a model that transformers runs."""

import torch

from tapetum.learn.backends.distributed import Tensors
from tapetum.learn.backends.fsdp import FsdpBackend
from tapetum.learn.packed_stage import stage_for
from tapetum.learn.stage import BaseStage
from tapetum.model.base import TrainableModel
from tapetum.model.hf.load import without_weights
from tapetum.model.hf.model import HfModel
from tapetum.model.loader import ModelLoader
from tapetum.model.vision.features import FeatureCache
from tapetum.parallel.fsdp import local, shard_hf
from tapetum.parallel.sharding import ShardingPlan

_HOST = torch.device("cpu")


class HfFsdpBackend(FsdpBackend):
    """Each rank reads the whole model on its host first. Every rank calls a layer once for a micro-batch."""

    def _load(self, loader: ModelLoader) -> HfModel:
        model = loader.load(_HOST)
        assert isinstance(model, HfModel)
        return model

    def _skeleton(self, loader: ModelLoader) -> TrainableModel:
        self._unsharded: HfModel | None = self._load(loader)
        return without_weights(self._unsharded)

    def _build(self, plan: ShardingPlan, keep_gathered: bool) -> tuple[BaseStage, Tensors]:
        """The policy first. A later call is for a frozen copy."""
        model = self._unsharded or self._load(self.loader).requires_grad_(False)
        self._unsharded = None
        stage = stage_for(model)
        shard_hf(stage, model, plan, self.meshes.root, keep_gathered)
        if model.features is not None:
            model.features = FeatureCache(model.features.tower, self.memory.features)
        return stage, {name: local(weight) for name, weight in model.named_parameters()}
