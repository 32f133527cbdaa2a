"""Training transformers' layers on a packed row of trees."""

import math
from dataclasses import replace

import numpy as np
import torch

from tapetum.learn.hf_stage import HfStage, score_targets
from tapetum.learn.stage import BaseStage, Scored, StageInput
from tapetum.model.hf.model import HfModel
from tapetum.model.hf.packed import PackedModel
from tapetum.model.native.trees import Tree, TreeRow
from tapetum.types import Segment
from tapetum.utils.device import upload


class PackedStage(BaseStage):
    model: PackedModel

    def __init__(self, model: PackedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: StageInput, incoming: None = None) -> Scored:
        """Filler runs one token, to keep ranks in step."""
        model, batch = self.model, inputs.batch
        positioned = model.positioned
        trees = [
            replace(tree, prompt=positioned(tree.prompt), branches=list(map(positioned, tree.branches)))
            for tree in batch.trees
        ]
        row = TreeRow(trees or [Tree(Segment.text([model.padding_id]), [])], model)
        places = np.array([0])
        if samples := batch.samples:
            places = row.forest.paths[np.concatenate([sample.mask for sample in samples])]
        recomputed = math.ceil(len(model.layers) * batch.recomputed_share) if torch.is_grad_enabled() else 0
        hidden = model.hidden_states(row.ids, row.media, row, inputs.model.features, recomputed)
        return score_targets(model, hidden.index_select(0, upload(places, model.device)), inputs)


def stage_for(model: HfModel) -> BaseStage:
    return PackedStage(model) if isinstance(model, PackedModel) else HfStage(model)
