"""Training a model that transformers runs: padded rows in place of packed trees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapetum.learn.packing import MicroBatch, Siblings, inseparable, tokens_in
from tapetum.learn.stage import BaseStage, Scored, StageInput, touching_tower
from tapetum.memory.activations import TokenLimits
from tapetum.model.hf.model import HfModel, pad
from tapetum.types import Segment
from tapetum.utils.device import upload

_PROMPT_SHARE = 6  # a branch's copy of a shared prompt's keys takes about this much less than running it


def _shared_size(siblings: Siblings) -> int:
    prompt = len(siblings[0].prompt)
    return prompt + len(siblings) * (max(map(len, siblings)) + prompt // _PROMPT_SHARE)


def _longest_row(siblings: Siblings) -> int:
    return len(siblings[0].prompt) + max(map(len, siblings))


class HfStage(BaseStage):
    """Without `share_prompts`, every layer is called once for a micro-batch, as FSDP2 needs."""

    model: HfModel

    def __init__(self, model: HfModel, share_prompts: bool = True) -> None:
        super().__init__()
        self.model = model
        self.share_prompts = share_prompts and model.shares_prompts

    def pack(self, groups: Sequence[Siblings], limits: TokenLimits) -> list[MicroBatch]:
        """A micro-batch is either branches of one prompt, or whole rows of about one length, each a tree of its own."""
        batches = []
        rows: list[Siblings] = []
        for siblings in groups:
            parts: list[Siblings] = [[]]
            for samples in sorted(inseparable(siblings), key=tokens_in):
                most = min(limits.kept, limits.limit)
                if not self.share_prompts or any(one.tokens.media for one in samples) or _shared_size(samples) > most:
                    rows.append(samples)
                elif _shared_size(parts[-1] + samples) <= most:
                    parts[-1] += samples
                else:
                    parts.append(samples)
            batches += [MicroBatch([part]) for part in parts if len(part) > 1]
            rows += [part for part in parts if len(part) == 1]
        rows.sort(key=_longest_row, reverse=True)
        while rows:
            width = _longest_row(rows[0])
            count = max(1, limits.target // (width * len(rows[0])))
            taken = [[sample] for samples in rows[:count] for sample in samples]
            del rows[:count]
            batches.append(MicroBatch(taken, float(len(taken) * width > limits.kept)))
        return batches

    def forward(self, inputs: StageInput, incoming: None = None) -> Scored:
        shared = len(inputs.batch.samples) > len(inputs.batch.groups)
        hidden = self._after_shared_prompt(inputs) if shared else self._whole_rows(inputs)
        return score_targets(self.model, hidden, inputs)

    def _whole_rows(self, inputs: StageInput) -> Tensor:
        """The hidden states that predict the sampled tokens. Filler runs one token, to keep ranks in step."""
        batch = inputs.batch
        rows = [Segment.join([tree.prompt, *tree.branches]) for tree in batch.trees]
        recompute = batch.recomputed_share > 0 and torch.is_grad_enabled()
        filler = [Segment.text([self.model.padding_id])]
        hidden, _ = self.model.read(rows or filler, inputs.model.features, keep=False, recompute=recompute)
        places = [
            number * hidden.shape[1] + len(row) - len(sample.tokens) + np.flatnonzero(sample.mask)
            for number, (row, sample) in enumerate(zip(rows, batch.samples, strict=True))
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
        mask = pad([sample.mask for sample in inputs.batch.samples], 0)
        return hidden.flatten(0, 1)[upload(np.flatnonzero(mask), model.device)]


def score_targets(model: HfModel, hidden: Tensor, inputs: StageInput) -> Scored:
    """From the hidden states that predict the sampled tokens, or from filler's one."""
    batch = inputs.batch
    ids = np.concatenate([sample.targets for sample in batch.samples] or [np.array([model.padding_id])])
    hidden = touching_tower(hidden, inputs.model.features)
    logprobs, entropy = model.score(hidden, upload(ids, model.device), inputs.temperature, batch.keeps_logits)
    count = len(ids) if batch.samples else 0
    return Scored(logprobs[:count].clone(), entropy[:count].clone(), None)  # FSDP loses its hook on a view
