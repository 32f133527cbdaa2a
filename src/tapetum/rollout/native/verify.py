"""Speculation: a pass over each sequence's last token and its draft.

Every token is drawn with the random number that it would have had anyway. A draft counts only for as long as it equals
those draws, so the output is the same as without it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.convolution import tree_convolution
from tapetum.kernels.delta_rule import delta_steps, settle_first
from tapetum.kernels.paged import Shared
from tapetum.kernels.types import PAGE, DeltaInputs
from tapetum.rollout.native.batch import Batch, Groups
from tapetum.rollout.native.drafts import CONTEXT, NO_GUESS, Drafter
from tapetum.types import Array
from tapetum.utils.device import Event, download, upload


class DraftBatch(Batch):
    """Each sequence has `width` rows in a run, and each is one token longer than the one before.

    The keys of a rejected token lie past the sequence's end, where the next pass writes over them. A delta net's state
    and window move on only at the end of a pass, by the tokens that were accepted.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._inputs: list[Tensor] = []  # of each convolution: the window, and then the rows' own
        if delta := self.model.spec.delta:
            run = delta.width - 1 + self.width
            parents = np.append(np.arange(-1, self.rows // self.width * run - 1), -1)
            parents[::run] = -1
            self._parents = upload(parents, self.model.device)

    def load(self, groups: Groups, steps: int) -> None:
        """A sequence's full pages are read once for all its rows, as a prompt's are."""
        self.host = host = self.inputs.cleared()
        tables, width = host["tables"], self.width
        prompts = self._load_prompts(host, groups)
        sequences = [sequence for own in groups.values() for sequence in own]
        shared = self.rows + len(groups) + np.arange(len(sequences))
        full, self.tails = np.divmod([len(sequence) - 1 for sequence in sequences], PAGE)
        for number, (sequence, pages) in enumerate(zip(sequences, full, strict=True)):
            tables[shared[number], : len(sequence.pages)] = sequence.pages
            tables[number * width : (number + 1) * width, : len(sequence.pages) - pages] = sequence.pages[pages:]
        live = len(sequences) * width
        host["lengths"][shared] = full * PAGE
        host["starts"][shared] = host["starts"][:live:width]
        host["starts"][:live] += (full * PAGE).repeat(width)
        stems = Shared(full * PAGE, np.full(len(sequences), width))
        self._split(host, (self.tails + (steps + 1) // 2).repeat(width), [prompts, stems])
        self.first_positions = np.array([one.turn_position + len(one.ids) - 1 for one in sequences])
        self.slots = np.array([sequence.slot for sequence in sequences])

    async def verify(self, tokens: Array, live: Array, done: Array, uniforms: Array) -> tuple[Array, Array, Array]:
        """`done` counts the tokens since `load`. The rest is [sequences, width]: ids, log-probabilities, routes."""
        ahead = done[:, None] + np.arange(self.width)
        rows = tokens.size
        slots = np.broadcast_to(self.slots[:, None], tokens.shape)
        self.host["state"][:, :rows] = np.stack([tokens, self.first_positions[:, None] + ahead, slots, live]).reshape(
            4, -1
        )
        self.host["lengths"][:rows] = (self.tails[:, None] + ahead).ravel()
        self.host["uniforms"][0, :rows] = uniforms.ravel()
        with torch.inference_mode():
            self.inputs.upload()
            (self.graph.replay if self.graph else self.step)()
            results = [download(values[0, :rows]) for values in (self.ids, self.logprobs, self.routes)]
        await Event(self.model.device).reached()
        ids, logprobs, routes = (values.numpy().reshape(*tokens.shape, *values.shape[1:]).copy() for values in results)
        return ids, logprobs, routes

    def _by_sequence(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, self.width))

    def convolve(self, index: int, x: Tensor, weight: Tensor) -> Tensor:
        window = self.cache.windows[index][self.state.slots[:: self.width]]
        joined = torch.cat([window, self._by_sequence(x)], 1)
        self._inputs.append(joined)
        out = tree_convolution(joined.flatten(0, 1), weight, self._parents).view_as(joined)
        return out[:, -self.width :].flatten(0, 1).contiguous()

    def recur(self, index: int, inputs: DeltaInputs) -> Tensor:
        return delta_steps(
            inputs, self.cache.states[index], self.cache.pending[index], self._by_sequence(self.state.slots)
        )

    def _go_on(self, ids: Tensor) -> None:
        cache = self.cache
        if not cache.states:
            return
        drawn, tokens, slots = map(self._by_sequence, (ids, self.state.tokens, self.state.slots))
        counts = 1 + ((drawn[:, :-1] == tokens[:, 1:]) & (slots[:, 1:] > 0)).cumprod(1).sum(1)
        slots = slots[:, 0].contiguous()
        kept = counts[:, None] + torch.arange(cache.windows[0].shape[1], device=ids.device)
        for windows, states, pending, joined in zip(
            cache.windows, cache.states, cache.pending, self._inputs, strict=True
        ):
            windows[slots] = joined.take_along_dim(kept[:, :, None], 1)
            settle_first(states, pending, slots, counts)
        self._inputs = []


async def speculate(
    batch: DraftBatch, drafter: Drafter, groups: Groups, steps: int, stops: Array
) -> tuple[list[tuple[Array, Array, Array]], int]:
    """Up to `steps` tokens for each sequence. Gives their ids, log-probabilities and routes, and the passes of all."""
    sequences = [sequence for own in groups.values() for sequence in own]
    width = batch.width
    batch.load(groups, steps)
    keys = drafter.keys(sequences)
    allowed = np.array([min(steps, sequence.remaining) for sequence in sequences])
    uniforms = np.zeros((len(sequences), steps + width), np.float32)
    ids = np.zeros((len(sequences), CONTEXT + steps + width), np.int64)
    for number, sequence in enumerate(sequences):
        uniforms[number, : allowed[number]] = sequence.uniforms[len(sequence.ids) :][: allowed[number]]
        ids[number, :CONTEXT] = sequence.last(CONTEXT)
    logprobs = np.zeros_like(uniforms)
    routes = np.zeros((*uniforms.shape, *batch.routes.shape[2:]), np.int16)
    done = np.zeros_like(allowed)
    each = np.arange(len(sequences))[:, None]
    passes = 0
    for _ in range(max(1, steps // width)):
        contexts = ids[each, done[:, None] + np.arange(CONTEXT)]
        tokens = np.concatenate([contexts[:, -1:], drafter.draft(contexts, keys, width - 1)], 1)
        ahead = done[:, None] + np.arange(width)
        live = ((tokens != NO_GUESS) & ~stops[tokens] & (ahead < allowed[:, None])).cumprod(1)
        if not live.any():
            break
        results = await batch.verify(tokens * live, live, done, uniforms[each, ahead])
        ids[each, CONTEXT + ahead], logprobs[each, ahead], routes[each, ahead] = results
        done += live[:, 0] + ((results[0][:, :-1] == tokens[:, 1:]) * live[:, 1:]).cumprod(1).sum(1)
        passes += int(live[:, 0].sum())
    drawn = zip(ids[:, CONTEXT:], logprobs, routes, done, strict=True)
    return [(own[:count], scores[:count], chosen[:count]) for own, scores, chosen, count in drawn], passes
