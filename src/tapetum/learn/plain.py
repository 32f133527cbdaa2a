"""Training a model that transformers runs: padded rows in place of packed trees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapetum.learn.budget import Budget
from tapetum.learn.packing import MicroBatch, PackedGroup
from tapetum.learn.stage import BaseStage, Scored, StageInput, touching_tower
from tapetum.model.plain import PlainModel, pad
from tapetum.types import Segment
from tapetum.utils.device import upload

_PROMPT_SHARE = 6  # a branch's copy of a shared prompt's keys takes about this much less than running it


def _shared_size(packed: PackedGroup) -> int:
    prompt = len(packed.group.problem.prompt)
    return prompt + len(packed.branches) * (max(map(len, packed.branches)) + prompt // _PROMPT_SHARE)


def pack_padded(groups: Sequence[PackedGroup], budget: Budget, share_prompts: bool) -> list[MicroBatch]:
    """A micro-batch is either branches of one prompt, or whole rows of about one length, each a group of its own."""
    batches = []
    rows = []
    for packed in groups:
        parts = [PackedGroup(packed.group, [])]
        for branch in sorted(packed.branches, key=len):
            if not share_prompts or branch.episode.media:
                rows.append(PackedGroup(packed.group, [branch]))
            elif _shared_size(PackedGroup(packed.group, [*parts[-1].branches, branch])) <= min(
                budget.kept, budget.limit
            ):
                parts[-1].branches.append(branch)
            else:
                parts.append(PackedGroup(packed.group, [branch]))
        batches += [MicroBatch([part]) for part in parts if len(part.branches) > 1]
        rows += [part for part in parts if len(part.branches) == 1]
    rows.sort(key=len, reverse=True)
    while rows:
        count = max(1, budget.target // len(rows[0]))
        taken = rows[:count]
        del rows[:count]
        batches.append(MicroBatch(taken, recompute=len(taken) * len(taken[0]) > budget.kept))
    return batches


class PlainStage(BaseStage):
    model: PlainModel

    def __init__(self, model: PlainModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: StageInput, incoming: None = None) -> Scored:
        model = self.model
        episodes = inputs.batch.episodes
        shared = len(episodes) > len(inputs.batch.groups)
        hidden = self._after_shared_prompt(inputs) if shared else self._whole_rows(inputs)
        ids = np.concatenate([episode.sampled_ids for episode in episodes] or [np.array([model.padding_id])])
        hidden = touching_tower(hidden, inputs.model.features)
        logprobs, entropy = model.score(hidden, upload(ids, model.device), inputs.temperature)
        count = len(ids) if episodes else 0
        return Scored(logprobs[:count], entropy[:count], None)

    def _whole_rows(self, inputs: StageInput) -> Tensor:
        """The hidden states that predict the sampled tokens. Filler runs one token, to keep ranks in step."""
        batch = inputs.batch
        rows = [Segment.join([tree.prompt, *tree.branches]) for tree in batch.trees]
        recompute = batch.recompute and torch.is_grad_enabled()
        filler = [Segment.text([self.model.padding_id])]
        hidden, _ = self.model.read(rows or filler, inputs.model.features, keep=False, recompute=recompute)
        places = [
            number * hidden.shape[1] + len(row) - len(episode) + np.flatnonzero(episode.mask)
            for number, (row, episode) in enumerate(zip(rows, batch.episodes, strict=True))
        ]
        return hidden.flatten(0, 1)[upload(np.concatenate(places or [np.array([0])]), hidden.device)]

    def _after_shared_prompt(self, inputs: StageInput) -> Tensor:
        """The prompt runs once, and gradients reach it through its cached keys and values."""
        model = self.model
        (tree,) = inputs.batch.trees
        prompt, context = model.read([tree.prompt], inputs.model.features, keep=True)
        hidden = prompt[:, -1:].expand(len(tree.branches), -1, -1)
        ids = upload(pad([branch.ids for branch in tree.branches], model.padding_id), model.device)
        if ids.shape[1]:
            hidden = torch.cat([hidden, model.extend(ids, context.select(ids.new_zeros(len(ids))))[0]], 1)
        mask = pad([episode.mask for episode in inputs.batch.episodes], 0)
        return hidden.flatten(0, 1)[upload(np.flatnonzero(mask), model.device)]
