"""The engine seam: requests go in at any time, and turns come out one by one as they end."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

from tapetum.types import Array, Episode, Group, Problem, Segment

OnIdle = Callable[[], None]
Upcoming = Callable[[], list[Segment]]  # the prompts of a later step
Decode = Callable[[Sequence[int]], str]
POLL_SECONDS = 0.02  # the longest that a step waits for another process, since observations arrive meanwhile


def nothing() -> None:
    return


@dataclass(frozen=True)
class SamplingParams:
    n: int  # sequences that share the prompt
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None  # 1 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # a turn ends with the token that completes one of these


@dataclass(frozen=True)
class Request:
    problem: Problem
    seed: tuple[int, ...]
    params: SamplingParams
    limits: Sequence[int] | None = None  # in place of `max_new_tokens`, a limit for each sequence
    multi_turn: bool = False  # after a turn, a sequence waits for `extend` or `release`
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
    routes: Array | None = None  # expert choices for all of the sequence so far, but for its last token
    prompt_routes: Array | None = None


class Engine(Protocol):
    """One thread at a time samples. Another may call `refresh`, `resting` and `close` meanwhile."""

    @property
    def busy(self) -> bool:
        """Whether a turn has been asked for and not yet given."""

    def submit(self, request: Request) -> None:
        """Ask for the first turn of each sequence of a group."""

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        """Append tokens to a sequence that waits, and ask for its next turn."""

    def release(self, sequence: SequenceId) -> None:
        """Forget a sequence that waits."""

    def step(self, on_idle: OnIdle = nothing) -> list[Turn]:
        """Do some work, and give the turns that have ended, if any.

        `on_idle` is called at moments when work on the host would not hold up the device.
        """

    def look_ahead(self, upcoming: Upcoming) -> None:
        """Once the present turns have ended, the device may start on the images of the prompts after the update."""
        return

    def refresh(self, version: int) -> None:
        """The learner's weights have changed; tokens that they sample carry `version`."""

    def resting(self) -> AbstractContextManager[object]:
        """The learner changes its weights inside this, and may need memory that the engine holds."""
        return nullcontext()

    def close(self) -> None:
        """Give up what is being sampled, and whatever lives outside this process. May be called twice."""
        return


def stop_string_end(ids: Sequence[int], checked: int, strings: Sequence[str], decode: Decode) -> int | None:
    """How many of `ids` it takes to complete one of the strings, if they do. The first `checked` do not."""
    start = max(0, checked - max(len(string.encode()) for string in strings))

    def holds_one(count: int) -> bool:
        text = decode(ids[start:count])
        return any(string in text for string in strings)

    if not holds_one(len(ids)):
        return None
    return bisect_left(range(len(ids) + 1), True, checked + 1, key=holds_one)


class OneTurnGroups:
    """Puts the turns of requests without `multi_turn` together again."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.open: dict[int, tuple[Request, dict[int, Episode]]] = {}

    def add(self, request: Request) -> None:
        self.open[request.id] = request, {}
        self.engine.submit(request)

    def end_turn(self, turn: Turn) -> Group | None:
        """The turn's group, once that is complete."""
        request, episodes = self.open[turn.sequence.request]
        episodes[turn.sequence.number] = Episode([turn.segment], turn.truncated, turn.routes)
        if len(episodes) < len(request.max_tokens):
            return None
        del self.open[request.id]
        return Group(request.problem, [episodes[number] for number in sorted(episodes)], turn.prompt_routes)


def generate(engine: Engine, requests: Sequence[Request], on_idle: OnIdle = nothing) -> Iterator[tuple[int, Group]]:
    """A closed batch of one turn: each request's index with its group, as soon as the group is complete."""
    indices = {request.id: index for index, request in enumerate(requests)}
    groups = OneTurnGroups(engine)
    for request in requests:
        groups.add(request)
    while groups.open:
        for turn in engine.step(on_idle):
            if group := groups.end_turn(turn):
                yield indices[turn.sequence.request], group
