"""The engine seam: requests go in at any time, and turns come out one by one as they end."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

from tapetum.types import Routes, Segment

Detokenize = Callable[[Sequence[int]], str]
POLL_SECONDS = 0.02  # the longest that a step waits for another process, since observations arrive meanwhile


@dataclass(frozen=True)
class SamplingParams:
    n: int  # sequences that share the prompt
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None  # 1 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # a turn ends with the token that completes one of these
    exact: bool = False  # sample the model as it is exported, and not in `rollout.precision`


@dataclass(frozen=True)
class Request:
    prompt: Segment
    seed: tuple[int, ...]
    params: SamplingParams
    limits: Sequence[int] | None = None  # in place of `max_new_tokens`, a limit for each sequence
    multi_turn: bool = False  # after a turn, a sequence waits for `extend` or `release`
    seeds: Sequence[tuple[int, ...]] | None = None  # for each sequence, in place of `seed` with its number
    id: int = field(default_factory=count().__next__)

    @property
    def max_tokens(self) -> Sequence[int]:
        """For each sequence's first turn."""
        return self.limits or [self.params.max_new_tokens] * self.params.n


class SequenceId(NamedTuple):
    request: int
    number: int  # within its group


class Turn(NamedTuple):
    sequence: SequenceId
    segment: Segment
    truncated: bool
    routes: Routes | None = None  # for all of the sequence so far


class Engine(Protocol):
    """The sampler's thread makes requests and steps. The learner's calls `refresh`, between two steps."""

    @property
    def prefilling(self) -> bool:
        """Whether the next step is bound by the host, which should then not be given other work."""
        return False

    @property
    def busy(self) -> bool:
        """Whether a turn has been asked for and not yet given."""

    def submit(self, request: Request) -> None:
        """Ask for the first turn of each sequence of a group."""

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        """Append tokens to a sequence that waits, and ask for its next turn."""

    def release(self, sequence: SequenceId) -> None:
        """Forget a sequence that waits."""

    def drawn(self, sequence: SequenceId) -> Sequence[int]:
        """The ids so far of a turn that is under way, where the engine can see them."""
        return ()

    def cut(self, sequence: SequenceId) -> None:
        """End a turn that is under way with its next token, where the engine can."""
        return

    async def step(self) -> list[Turn]:
        """Do some work, and give the turns that have ended, if any. It awaits the device."""

    def tokens_per_pass(self) -> float | None:
        """That a sequence has gained from a pass of decoding, since the last call. It is above 1 with speculation."""
        return None

    def encode_ahead(self, prompts: Sequence[Segment]) -> None:
        """With nothing else to do, the device may start on the images of prompts that come after the update."""
        return

    def refresh(self, version: int) -> None:
        """The learner's weights have changed; tokens that they sample carry `version`."""
        return

    def during_update(self) -> AbstractContextManager[object]:
        """The learner changes its weights inside this, and may need memory that the engine holds."""
        return nullcontext()

    def close(self) -> None:
        """Give up what is being sampled, and whatever lives outside this process. May be called twice."""
        return


def stop_string_end(ids: Sequence[int], checked: int, strings: Sequence[str], detokenize: Detokenize) -> int | None:
    """How many of `ids` it takes to complete one of the strings, if they do. The first `checked` do not."""
    start = max(0, checked - max(len(string.encode()) for string in strings))

    def holds_one(count: int) -> bool:
        text = detokenize(ids[start:count])
        return any(string in text for string in strings)

    if not holds_one(len(ids)):
        return None
    return bisect_left(range(len(ids) + 1), True, checked + 1, key=holds_one)
