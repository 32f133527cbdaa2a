"""Training a model that transformers runs: padded rows in place of packed trees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapetum.learn.packing import MicroBatch, Siblings, inseparable
from tapetum.learn.stage import BaseStage, Scored, StageInput, touching_tower
from tapetum.memory.activations import TokenLimits
from tapetum.model.hf.model import HfModel
from tapetum.types import Segment
from tapetum.utils.device import upload


def _longest_row(siblings: Siblings) -> int:
    return len(siblings[0].prompt) + max(map(len, siblings))


class HfStage(BaseStage):
    model: HfModel

    def __init__(self, model: HfModel) -> None:
        super().__init__()
        self.model = model

    def pack(self, groups: Sequence[Siblings], limits: TokenLimits) -> list[MicroBatch]:
        """A micro-batch is whole rows of about one length, each a tree of its own."""
        rows = [samples for siblings in groups for samples in inseparable(siblings)]
        rows.sort(key=_longest_row, reverse=True)
        batches = []
        while rows:
            width = _longest_row(rows[0])
            count = max(1, limits.target // (width * len(rows[0])))
            taken = [[sample] for samples in rows[:count] for sample in samples]
            del rows[:count]
            batches.append(MicroBatch(taken, float(len(taken) * width > limits.kept)))
        return batches

    def forward(self, inputs: StageInput, incoming: None = None) -> Scored:
        """Filler runs one token, to keep ranks in step."""
        batch = inputs.batch
        rows = [Segment.join([tree.prompt, *tree.branches]) for tree in batch.trees]
        recompute = batch.recomputed_share > 0 and torch.is_grad_enabled()
        filler = [Segment.text([self.model.padding_id])]
        hidden, _ = self.model.read(rows or filler, inputs.model.features, keep=False, recompute=recompute)
        places = [
            number * hidden.shape[1] + len(row) - len(sample.tokens) + np.flatnonzero(sample.mask)
            for number, (row, sample) in enumerate(zip(rows, batch.samples, strict=True))
        ]
        predicting = upload(np.concatenate(places or [np.array([0])]), hidden.device)
        return score_targets(self.model, hidden.flatten(0, 1)[predicting], inputs)


def score_targets(model: HfModel, hidden: Tensor, inputs: StageInput) -> Scored:
    """From the hidden states that predict the sampled tokens, or from filler's one."""
    batch = inputs.batch
    ids = np.concatenate([sample.targets for sample in batch.samples] or [np.array([model.padding_id])])
    hidden = touching_tower(hidden, inputs.model.features)
    logprobs, entropy = model.score(hidden, upload(ids, model.device), inputs.temperature, batch.keeps_logits)
    count = len(ids) if batch.samples else 0
    return Scored(logprobs[:count].clone(), entropy[:count].clone(), None)  # FSDP loses its hook on a view
