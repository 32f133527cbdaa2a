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
from tapetum.rollout.native.batch import Batch
from tapetum.rollout.native.drafts import CONTEXT, NO_GUESS, SALTS, Drafter
from tapetum.rollout.sequence import Sequence
from tapetum.types import Array
from tapetum.utils.device import Mirrored, upload


class DraftBatch(Batch):
    """Each sequence has `width` rows in a run, and each is one token longer than the one before.

    The device drafts, and judges the drafts, so no pass waits for the host. The keys of a rejected token lie past the
    sequence's end, where the next pass writes over them. A delta net's state and window move on only at the end of a
    pass, by the tokens that were accepted.
    """

    def __init__(self, drafter: Drafter, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.drafter = drafter
        device, count = self.model.device, self.rows // self.width
        self.sequences = Mirrored(
            device,
            contexts=((count, CONTEXT), torch.int64),
            salts=((count, SALTS), torch.int64),
            newest=((3, count, 1), torch.int64),  # each one's last token: its position, its tail and its allowance
            slots=((count, 1), torch.int64),
            done=((count, 1), torch.int64),  # tokens since `load`
        )
        self._offsets = torch.arange(self.width, device=device)
        self._columns = torch.arange(count, device=device)[:, None]
        self._context = torch.arange(CONTEXT, device=device)
        self._inputs: list[Tensor] = []  # of each convolution: the window, and then the rows' own
        if delta := self.model.spec.delta:
            run = delta.width - 1 + self.width
            parents = np.append(np.arange(-1, count * run - 1), -1)
            parents[::run] = -1
            self._parents = upload(parents, device)

    def _load_sequences(self, host: dict[str, Array], sequences: list[Sequence], prompts: Shared, steps: int) -> None:
        """A sequence's full pages are read once for all its rows, as a prompt's are. The rest is its tail."""
        tables, width, count = host["tables"], self.width, len(sequences)
        shared = self.rows + len(prompts.lengths) + np.arange(count)
        full, tails = np.divmod([len(sequence) - 1 for sequence in sequences], PAGE)
        for number, (sequence, pages) in enumerate(zip(sequences, full, strict=True)):
            tables[shared[number], : len(sequence.pages)] = sequence.pages
            tables[number * width : (number + 1) * width, : len(sequence.pages) - pages] = sequence.pages[pages:]
        host["lengths"][shared] = full * PAGE
        host["starts"][shared] = host["starts"][: count * width : width]
        host["starts"][: count * width] += (full * PAGE).repeat(width)
        stems = Shared(full * PAGE, np.full(count, width))
        self._split(host, (tails + (steps + 1) // 2).repeat(width), [prompts, stems])

        own = self.sequences.cleared()
        own["contexts"][:count] = [sequence.last(CONTEXT) for sequence in sequences]
        own["salts"][:count] = self.drafter.salts(self.drafter.keys(sequences)).view(np.int64)
        allowed = [min(steps, sequence.remaining) for sequence in sequences]
        own["newest"][:, :count, 0] = [sequence.position for sequence in sequences], tails, allowed
        own["slots"][:count, 0] = [sequence.slot for sequence in sequences]
        self.drafter.catch_up()
        self.sequences.upload()
        self.records.offsets.fill_(-1)

    def step(self) -> None:
        own, state = self.sequences.tensors, self.state
        positions, tails, allowed = own["newest"]
        tokens = self.drafter.draft(own["contexts"], own["salts"], self.width)
        ahead = own["done"] + self._offsets
        live = ((tokens != NO_GUESS) & ~self.is_stop[tokens] & (ahead < allowed)).cumprod(1)
        torch.mul(tokens, live, out=self._by_sequence(state.tokens))
        torch.add(positions, ahead, out=self._by_sequence(state.positions))
        torch.add(tails, ahead, out=self._by_sequence(self.reads.lengths[: self.rows]))
        self._by_sequence(state.slots).copy_(own["slots"])
        state.remaining.copy_(live.flatten())

        ids, logprobs, routes = self._draw(self.uniforms[ahead, self._columns].flatten())

        live[:, 1:].mul_(self._by_sequence(ids)[:, :-1] == tokens[:, 1:])
        counts = live.cumprod(1).sum(1, keepdim=True)
        offsets = torch.where(self._offsets < counts, self._offsets, -1).flatten().to(torch.int8)
        for record, values in zip(self.records, (ids, logprobs, routes, offsets), strict=True):
            if values is not None:
                record[ahead, self._columns] = self._by_sequence(values)
        longer = torch.cat([own["contexts"], self._by_sequence(ids)], 1)
        torch.gather(longer, 1, counts + self._context, out=own["contexts"])
        own["done"].add_(counts)
        if self.cache.states:
            self._settle(counts)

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

    def _settle(self, counts: Tensor) -> None:
        cache = self.cache
        slots = self.state.slots[:: self.width].contiguous()
        kept = counts + torch.arange(cache.windows[0].shape[1], device=counts.device)
        for windows, states, pending, joined in zip(
            cache.windows, cache.states, cache.pending, self._inputs, strict=True
        ):
            windows[slots] = joined.take_along_dim(kept[:, :, None], 1)
            settle_first(states, pending, slots, counts[:, 0])
        self._inputs = []
