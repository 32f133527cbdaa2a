"""The engine for a model that transformers runs: one padded batch at a time, which shrinks as its turns end."""

import asyncio
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapetum.kernels.softmax import draw
from tapetum.kernels.types import PAGE
from tapetum.memory.cache import page_bytes
from tapetum.model.hf.cache import SPARE_TOKENS, grow_in_place
from tapetum.model.hf.model import Context, HfModel
from tapetum.rollout.engine import Request, SequenceId, Turn
from tapetum.rollout.local import LocalEngine
from tapetum.rollout.sequence import Sequence, SequenceGroup
from tapetum.types import Segment
from tapetum.utils.device import upload

_PREFILL_TOKENS = {"cuda": 32768, "other": 4096}


class HfEngine(LocalEngine):
    """Sequences that have read the same are prefilled once. Nothing is cached between turns but images' features."""

    model: HfModel

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        budget = self.plan.cache_in_update or self.plan.cache
        self._cache_tokens = budget * PAGE // page_bytes(self.model.spec, self.model.dtype)
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self._paused: dict[SequenceId, Sequence] = {}
        self._context: Context | None = None  # a row for each that is running

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        self._waiting += SequenceGroup(request, self.detokenize).sequences.values()

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        found = self._paused.pop(sequence)
        found.observe(observation, max_new_tokens)
        self._waiting.append(found)

    def release(self, sequence: SequenceId) -> None:
        del self._paused[sequence]

    def _sequence(self, sequence: SequenceId) -> Sequence | None:
        return next((one for one in (*self._running, *self._waiting) if one.id == sequence), None)

    async def step(self) -> list[Turn]:
        """One token for each running sequence."""
        if not self.busy or self._has_stragglers_only(len(self._waiting) + len(self._running)):
            await self._let_update_go_on()
            return []
        start = perf_counter()
        if self._context is None:
            self._draw(self._prefill())
            self.prefill_seconds += perf_counter() - start
        else:
            self._draw(self._decode(self._context))
            self.decode_seconds += perf_counter() - start
            self.decode_steps += 1
        await asyncio.sleep(0)  # drawing has waited for the device, so only this lets the episodes run
        return self._drop_ended()

    @torch.no_grad()
    def _decode(self, context: Context) -> Tensor:
        last = upload(np.array([sequence.ids[-1:] for sequence in self._running]), self.model.device)
        hidden, self._context = self.model.extend(last, context)
        return hidden[:, -1]

    def _admit(self) -> list[Sequence]:
        """In order, as many as fit. The first always does."""
        prefill_tokens = _PREFILL_TOKENS["cuda" if self.model.device.type == "cuda" else "other"]
        distribution = self._waiting[0].group.distribution
        contexts = set()
        longest = most_new = count = 0
        for sequence in self._waiting[: self.rollout.max_batch]:
            contexts.add(sequence.history_key)
            longest = max(longest, len(sequence.group.prompt) + len(sequence))
            most_new = max(most_new, sequence.remaining)
            too_large = (count + 1) * (longest + most_new + SPARE_TOKENS) > self._cache_tokens or (
                len(contexts) > 1 and len(contexts) * longest > prefill_tokens
            )
            if count and (too_large or sequence.group.distribution != distribution):
                break
            count += 1
        admitted = self._waiting[:count]
        del self._waiting[:count]
        return admitted

    @torch.no_grad()
    def _prefill(self) -> Tensor:
        self._running = self._admit()
        distinct = {sequence.history_key: sequence for sequence in self._running}
        numbers = {key: number for number, key in enumerate(distinct)}
        contexts = [Segment.join([sequence.group.prompt, sequence.tokens()]) for sequence in distinct.values()]
        hidden, context = self.model.read(contexts, self.model.features, keep=True)
        rows = upload(np.array([numbers[sequence.history_key] for sequence in self._running]), self.model.device)
        grow_in_place(context.cache)
        self._context = context.select(rows)
        return hidden[rows, -1]

    @torch.no_grad()
    def _draw(self, hidden: Tensor) -> None:
        model = self.model
        uniforms = upload(np.array([sequence.uniforms[len(sequence.ids)] for sequence in self._running]), model.device)
        tokens, logprobs = draw(model.logits(hidden), model.banned, uniforms, *self._running[0].group.distribution)
        for sequence, token, logprob in zip(self._running, tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.append([token], [logprob], self.version, self.stops)

    def _drop_ended(self) -> list[Turn]:
        assert self._context is not None
        ended = [sequence for sequence in self._running if not sequence.remaining]
        if ended:
            rows = [row for row, sequence in enumerate(self._running) if sequence.remaining]
            self._running = [self._running[row] for row in rows]
            self._context = self._context.select(upload(np.array(rows), self.model.device)) if rows else None
        self._paused |= {sequence.id: sequence for sequence in ended if sequence.group.multi_turn}
        return [sequence.turn() for sequence in ended]
