"""The host's record of sequences, and of the groups that share a prompt."""

import zlib
from functools import cached_property

import numpy as np

from tapetum.kernels.types import Distribution
from tapetum.rollout.engine import Detokenize, Request, SequenceId, Turn, stop_string_end
from tapetum.types import Array, Routes, Segment


class Sequence:
    """What follows a prompt. All but its last sampled token is in the cache for as long as it has a `slot`."""

    def __init__(self, group: "SequenceGroup", number: int, seed: tuple[int, ...], limit: int) -> None:
        self.group = group
        self.id = SequenceId(group.id, number)
        self.history: list[Segment] = []  # earlier turns and observations
        self.history_tokens = 0
        self.history_key: tuple[object, ...] = (group,)  # equal where two sequences have read the same
        self.turn_position = group.prompt.next_position
        self.routes: list[Array] = []  # for the tokens that have run
        self.pages: list[int] = []
        self.slot = 0
        self.acceptance = 0.0  # the share of its recent tokens that a draft would have had right
        self._rng = np.random.default_rng(seed)
        self._start_turn(limit)

    def _start_turn(self, limit: int) -> None:
        # Drawn beforehand, so that a turn does not depend on what it was batched with.
        self.uniforms = self._rng.random(limit, dtype=np.float32)
        self.limit = limit
        self.stopped = False
        self.overran = False  # it was decoded past a stop string, which only the host can see
        self.indexed = 0  # of the turn's tokens, those that the drafter has noted
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []

    def __len__(self) -> int:
        return self.history_tokens + len(self.ids)

    @property
    def position(self) -> int:
        """That of its last token."""
        return self.turn_position + len(self.ids) - 1

    @property
    def remaining(self) -> int:
        """The most tokens that this turn may still draw."""
        return 0 if self.stopped else self.limit - len(self.ids)

    def append(self, ids: list[int], logprobs: list[float], version: int, stops: frozenset[int]) -> int:
        """Take new tokens up to the first stop or the limit, and say how many that was."""
        ids = ids[: self.remaining]
        if not stops.isdisjoint(ids):
            ids = ids[: next(place for place, token in enumerate(ids) if token in stops) + 1]
            self.stopped = True
        if self.group.stop_strings:
            end = stop_string_end(self.ids + ids, len(self.ids), self.group.stop_strings, self.group.detokenize)
            if end is not None:
                self.overran = end < len(self.ids) + len(ids)
                ids = ids[: end - len(self.ids)]
                self.stopped = True
        self.ids += ids
        self.logprobs += logprobs[: len(ids)]
        self.versions += [version] * len(ids)
        return len(ids)

    def observe(self, observation: Segment, limit: int) -> None:
        for segment in (Segment.text(self.ids), observation):
            self.history.append(segment)
            self.history_tokens += len(segment)
            self.history_key += segment.content
            self.turn_position += segment.next_position
        self._start_turn(limit)

    def tokens(self) -> Segment:
        return Segment.join([*self.history, Segment.text(self.ids)])

    def last(self, count: int) -> list[int]:
        """Its last tokens, with zeros before the prompt's start."""
        tokens = self.ids[-count:]
        for segment in () if len(tokens) == count else (*reversed(self.history), self.group.prompt):
            tokens = segment.ids[max(0, len(segment) - count + len(tokens)) :].tolist() + tokens
        return [0] * (count - len(tokens)) + tokens

    def uncached(self) -> Segment:
        """Just after `observe`: the last turn's last token and the observation, at their positions in the episode."""
        turn, observation = self.history[-2:]
        new = Segment.join([Segment.text(turn.ids[-1:]), observation])
        return Segment(new.ids, new.positions + self.turn_position - new.next_position, new.media)

    def turn(self) -> Turn:
        prompt = self.group.routes
        routes = None if prompt is None else Routes(prompt, np.concatenate([prompt[:0], *self.routes]))
        return Turn(self.id, Segment.sampled(self.ids, self.logprobs, self.versions), not self.stopped, routes)


class SequenceGroup:
    """A prompt with its sequences. It is in the cache for as long as one of them is."""

    def __init__(self, request: Request, detokenize: Detokenize) -> None:
        params = request.params
        self.id = request.id
        self.prompt = request.prompt
        self.multi_turn = request.multi_turn
        self.stop_strings = params.stop
        self.detokenize = detokenize
        self.size = len(request.max_tokens)
        self.distribution = Distribution(params.temperature, params.top_k, params.top_p)
        self.pages: list[int] = []
        self.routes: Array | None = None
        self.sequences = {
            number: Sequence(self, number, request.seeds[number] if request.seeds else (*request.seed, number), limit)
            for number, limit in enumerate(request.max_tokens)
        }

    @cached_property
    def digest(self) -> int:
        """Of its prompt, and so the same whenever a row is drawn."""
        return zlib.crc32(
            "".join(item.key for item in self.prompt.media).encode(), zlib.crc32(self.prompt.ids.tobytes())
        )


def by_group(sequences: list[Sequence]) -> dict[SequenceGroup, list[Sequence]]:
    groups: dict[SequenceGroup, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.group, []).append(sequence)
    return groups
