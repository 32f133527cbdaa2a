"""The few types that travel between data, engine, rewards and learner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:  # reward processes import this file, and start in a fraction of the time without torch
    from torch import Tensor

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True, eq=False)
class Media:
    """One input of the vision tower: an image, a tile of an image, or a clip."""

    pixels: "Tensor"
    grid: tuple[int, int, int]  # patches in time, height and width
    tokens: int
    key: str  # a digest of the pixels, since equal placeholder ids hide different images
    seconds: float = 1.0  # between a clip's patches in time
    clip: bool = False  # it goes through the tower's call for videos
    inputs: Mapping[str, "Tensor"] = field(default_factory=dict)  # the processor's other outputs, where they are opaque


def text_positions(tokens: int) -> Array:
    return np.arange(tokens)[None].repeat(3, 0)


def _nothing() -> Array:
    return np.zeros(0)


class Unprocessed(NamedTuple):
    """For a server that runs the processor itself."""

    ids: Array  # with one placeholder for each image
    images: tuple[bytes, ...] = ()  # as PNG


class Origin(NamedTuple):
    key: str  # `data.train` or `data.eval`
    replies: int  # how many the row was read with
    teacher: bool  # it was read as the teacher is shown it
    row: int


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens with one origin: a prompt, a sampled turn, or an observation."""

    ids: Array  # [tokens], placeholders expanded
    positions: Array  # [3, tokens], from 0 at the segment's start
    media: tuple[Media, ...] = ()  # in the order of their placeholders
    logprobs: Array = field(default_factory=_nothing)  # the sampler's, if it was sampled
    versions: Array = field(default_factory=_nothing)  # of the weights that sampled each token
    unprocessed: Unprocessed | None = None
    origin: Origin | None = None  # the row from which another rank can build all its media again

    @classmethod
    def text(cls, ids: npt.ArrayLike) -> "Segment":
        ids = np.asarray(ids, np.int64)
        return cls(ids, text_positions(len(ids)))

    @classmethod
    def sampled(cls, ids: npt.ArrayLike, logprobs: npt.ArrayLike, versions: npt.ArrayLike) -> "Segment":
        """`versions` may be one number for all tokens."""
        ids = np.asarray(ids, np.int64)
        return cls(ids, text_positions(len(ids)), (), np.asarray(logprobs, np.float32), np.full(len(ids), versions))

    @classmethod
    def written(cls, ids: npt.ArrayLike) -> "Segment":
        """A reply from the data. It is trained on like a sampled one that was certain, and that no weights drew."""
        return cls.sampled(ids, np.zeros(np.shape(ids)), -1)

    @classmethod
    def join(cls, segments: Sequence["Segment"]) -> "Segment":
        """Their tokens end to end, as a model's input. Each goes on from the largest position before it."""
        if not segments:
            return cls.text([])
        positions = []
        start = 0
        for segment in segments:
            positions.append(segment.positions + start)
            start += segment.next_position
        ids = np.concatenate([segment.ids for segment in segments])
        media = tuple(item for segment in segments for item in segment.media)
        unprocessed = None
        if any(segment.unprocessed for segment in segments):
            parts = [segment.unprocessed or Unprocessed(segment.ids) for segment in segments]
            images = tuple(image for part in parts for image in part.images)
            unprocessed = Unprocessed(np.concatenate([part.ids for part in parts]), images)
        return cls(ids, np.concatenate(positions, 1), media, unprocessed=unprocessed)

    def __len__(self) -> int:
        return len(self.ids)

    def without_pixels(self) -> "Segment":
        media = tuple(replace(item, pixels=item.pixels.new_empty(0)) for item in self.media)
        return replace(self, media=media, unprocessed=None)

    @property
    def is_sampled(self) -> bool:
        return len(self.logprobs) > 0

    @property
    def content(self) -> tuple[object, ...]:
        """Equal where two segments are the same to a model. Equal placeholder ids can hide different images."""
        return self.ids.tobytes(), *(item.key for item in self.media)

    @cached_property
    def next_position(self) -> int:
        return int(self.positions.max(initial=-1)) + 1


class ListText(str):
    """A CSV cell that spells a list of strings. It stays text, but as a row's answer it is that list."""

    items: list[str]


class Label(int):
    """A cell of a `ClassLabel` column. It stays its number, but as an answer or a reply it is its name."""

    name: str
    goes_by_number: bool  # too, which cannot be taken for another class's name


Size: TypeAlias = tuple[int, int]  # width and height


@dataclass(frozen=True)
class PickledImage:
    """An environment's PIL image, which stays as it came until it is processed."""

    data: bytes


@dataclass(frozen=True)
class RowImage:
    stored: str | bytes | None  # an absolute path or a file's bytes, if the row has either
    open: Callable[[], Any]  # gives a PIL image, as a viewer shows it
    size: Size
    resized: Size  # as the model sees it
    extent: Size  # of the coordinates that the model's family writes


@dataclass(frozen=True)
class Task:
    """A row as a reward function sees it."""

    prompt: str | list[dict[str, Any]]
    answer: Any
    columns: dict[str, Any]
    images: tuple[RowImage, ...] = ()
    key: str = "data.train"
    set_name: str | None = None  # where that key has several sets, or a named one
    set_row: int | None = None  # the row's number within its set

    @property
    def lowered_columns(self) -> dict[str, Any]:
        return {str(name).strip().lower(): value for name, value in self.columns.items()}

    @property
    def image_facts(self) -> dict[str, list[Any]]:
        """What a reward function may ask for. A column of the same name goes before these."""
        return {
            "image_paths": [image.stored for image in self.images],
            "image_sizes": [image.size for image in self.images],
            "resized_sizes": [image.resized for image in self.images],
            "box_extents": [image.extent for image in self.images],
        }


@dataclass(frozen=True, eq=False)
class Problem:
    """A row, ready for the model."""

    row: int
    prompt: Segment
    task: Task
    text: str = ""  # the rendered prompt, placeholders not expanded
    thumbnails: tuple[bytes, ...] = ()
    source: Any = None  # the row and its processed media, from which an episode renders its own prompt
    replies: "tuple[Episode, ...]" = ()  # those that the row itself holds, to be trained on
    in_thought: bool = False  # the template has opened a thought, which a completion starts inside


class Routes(NamedTuple):
    """The experts that the sampler chose, as [tokens, expert layers, top k]."""

    prompt: Array
    rest: Array  # for all that follows but its last token


@dataclass(frozen=True, eq=False)
class Window:
    """Turns that were sampled after one prompt, with observations between them.

    An episode has one, unless its context is rewritten, as when old images are dropped.
    """

    prompt: Segment
    segments: tuple[Segment, ...]  # the last is sampled
    routes: Routes | None = None


@dataclass(frozen=True)
class Verdict:
    """What a completion scored, or why it has no score."""

    score: float | None = None  # None without an error: the function does not apply to this row, or it is `cut_off`
    extras: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    retried: bool = False  # scored again, after the call for its group had failed
    excused: bool = False  # the completion cannot have caused the error
    cut_off: bool = False  # as its transcript is; that is no error, but counts as low as one


@dataclass
class Transcript:
    """An episode of several turns, as people and rewards read it."""

    opening: str = ""  # the text that `reset` added to the prompt
    opening_images: tuple[RowImage, ...] = ()
    messages: list[dict[str, Any]] = field(default_factory=list)  # after the prompt
    turns: list[dict[str, Any]] = field(default_factory=list)  # `role`, `text`, thumbnails as `images`, `reward`
    answers: list[str] = field(default_factory=list)  # each sampled turn without its thought and its calls
    reward: float | None = None  # the sum of the environment's and the tools' own
    cut_off: bool = False  # a limit ended its agent before that returned a reward
    calls: int = 0
    call_errors: int = 0
    waited: float = 0.0  # seconds
    failure: Verdict | None = None  # of the environment
    snapshot: Any = None  # of the environment at its end, for rewards that ask for it
    shown: list[Any] = field(default_factory=list)  # for a teacher: what `reset` gave and each observation, unrendered


class Answer(NamedTuple):
    """A completion as a reward function sees it."""

    text: str
    ids: list[int] | None  # None where `tapetum score` has no tokenizer
    transcript: Transcript | None = None  # of an episode of several turns, whose `text` is all that was sampled
    opened: bool = False  # the prompt ended inside a thought

    def prompt(self, task: Task) -> str | list[dict[str, Any]]:
        """The row's prompt, with the text that its environment's `reset` added."""
        added = self.transcript.opening if self.transcript else ""
        if isinstance(task.prompt, str) or not added:
            return "\n".join(filter(None, [task.prompt, added])) if isinstance(task.prompt, str) else task.prompt
        *earlier, last = task.prompt
        if last["role"] != "user":
            return [*task.prompt, {"role": "user", "content": added}]
        more = added if isinstance(last["content"], str) else [{"type": "text", "text": added}]
        return [*earlier, {**last, "content": last["content"] + more}]

    @property
    def opening_images(self) -> tuple[RowImage, ...]:
        return self.transcript.opening_images if self.transcript else ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.transcript.messages if self.transcript else [{"role": "assistant", "content": self.text}]

    def conversation(self, task: Task) -> list[dict[str, Any]]:
        prompt = self.prompt(task)
        return [*(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]), *self.messages]


@dataclass(frozen=True, eq=False)
class Episode:
    """All that follows a prompt: sampled turns, with observations between them. A completion is an episode of one."""

    segments: tuple[Segment, ...]  # the last is sampled, and holds the stop token if one was drawn
    windows: tuple[Window, ...]  # the same turns, each in the context that it was sampled in
    text: str = ""
    truncated: bool = False
    transcript: Transcript | None = None

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    @property
    def ids(self) -> Array:
        return np.concatenate([segment.ids for segment in self.segments])

    @property
    def media(self) -> list[Media]:
        return [item for segment in self.segments for item in segment.media]

    @property
    def mask(self) -> Array:
        """True for each of `ids` that was sampled."""
        return _mask(self.segments)

    @cached_property
    def sampled(self) -> Segment:
        """The sampled tokens alone, end to end."""
        return _sampled(self.segments)

    @property
    def turns(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.is_sampled]

    def places(self, window: Window) -> Array:
        """Where the window's sampled tokens are in `sampled`. Branches may have taken their turns alternately."""
        own = set(window.segments)
        return np.flatnonzero(np.repeat([turn in own for turn in self.turns], list(map(len, self.turns))))

    @property
    def length(self) -> int:
        return len(self.sampled)

    @property
    def version(self) -> int:
        """The oldest weights that sampled any of it."""
        return int(self.sampled.versions.min())


def _mask(segments: Sequence[Segment]) -> Array:
    return np.array([segment.is_sampled for segment in segments]).repeat([len(segment) for segment in segments])


def _sampled(segments: Sequence[Segment]) -> Segment:
    turns = [(turn.ids, turn.logprobs, turn.versions) for turn in segments if turn.is_sampled]
    return segments[0] if len(segments) == 1 else Segment.sampled(*map(np.concatenate, zip(*turns, strict=True)))


@dataclass(frozen=True, eq=False)
class Group:
    """The episodes of one problem. Once they are scored, it has a verdict for each, and in training an advantage."""

    problem: Problem
    episodes: Sequence[Episode]
    verdicts: Sequence[Verdict] = ()
    advantages: Sequence[float] = ()
    teacher_logprobs: Sequence[Array | None] = ()
    turn_advantages: Sequence[Array] = ()  # where turns have their own. An episode's is then its tokens' mean

    @property
    def tied(self) -> bool:
        return not any(np.any(one) for one in self.turn_advantages or self.advantages)

    def token_advantages(self, number: int) -> Array:
        episode = self.episodes[number]
        if self.turn_advantages:
            return self.turn_advantages[number].repeat(list(map(len, episode.turns)))
        return np.full(episode.length, self.advantages[number])


@dataclass(frozen=True, eq=False)
class Sample:
    """What the learner trains on. Samples whose `prompt` is one object form a tree, in which it runs once."""

    prompt: Segment
    tokens: Segment  # all that follows the prompt: ids, positions and media
    mask: Array  # true for each of those that was sampled. The next three have a value for each that was
    logprobs: Array  # the sampler's
    advantages: Array
    teacher_logprobs: Array | None = None
    routes: Routes | None = None
    version: int = 0  # the oldest weights that sampled any of it
    weight: float = 1.0  # of each token's loss
    copies: int = 1  # equal samples that it stands for
    pair: int | None = None  # shared with the other reply of a preference pair, with which it has one loss
    number: int = field(default_factory=count().__next__)  # tells it apart, also as a copy on another rank

    @classmethod
    def of(cls, window: Window, advantage: float | Array = 0.0, **values: Any) -> "Sample":
        sampled = _sampled(window.segments)
        tokens = Segment.join(window.segments)
        advantages = np.full(len(sampled), advantage)
        values = {"routes": window.routes, "version": int(sampled.versions.min()), **values}
        return cls(window.prompt, tokens, _mask(window.segments), sampled.logprobs, advantages, **values)

    def __len__(self) -> int:
        return len(self.tokens) - 1  # the last token predicts nothing, and so is no input

    @property
    def inputs(self) -> Segment:
        return Segment(self.tokens.ids[:-1], self.tokens.positions[:, :-1], self.tokens.media)

    @property
    def targets(self) -> Array:
        return self.tokens.ids[self.mask]


class Minibatch(NamedTuple):
    """The samples of one optimizer update. The sum of their tokens' losses is divided by `denominator`."""

    samples: Sequence[Sample]
    denominator: float
