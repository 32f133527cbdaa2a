"""The few types that travel between data, engine, rewards and learner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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


class Unprocessed(NamedTuple):
    """For a server that runs the processor itself."""

    ids: Array  # with one placeholder for each image
    images: tuple[bytes, ...] = ()  # as PNG


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens with one origin: a prompt, a sampled turn, or an observation."""

    ids: Array  # [tokens], placeholders expanded
    positions: Array  # [3, tokens], from 0 at the segment's start
    media: tuple[Media, ...] = ()  # in the order of their placeholders
    logprobs: Array | None = None  # the sampler's, if it was sampled
    versions: Array | None = None  # of the weights that sampled each token
    unprocessed: Unprocessed | None = None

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

    @cached_property
    def next_position(self) -> int:
        return int(self.positions.max(initial=-1)) + 1


class ListText(str):
    """A CSV cell that spells a list of strings. It stays text, but as a row's answer it is that list."""

    items: list[str]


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


@dataclass(frozen=True, eq=False)
class Problem:
    row: int
    prompt: Segment
    task: Task
    text: str = ""  # the rendered prompt, placeholders not expanded
    thumbnails: tuple[bytes, ...] = ()
    table: str = ""  # the config key of the data that holds the row, unless the prompt has media from elsewhere
    source: Any = None  # the row and its processed media, from which an episode renders its own prompt
    reply: "Episode | None" = None  # what supervised training is to learn


@dataclass
class Window:
    """Turns that were sampled in one context. Dropping old images rewrites the context, and so starts another."""

    problem: Problem | None  # None is the group's own prompt
    episode: "Episode"
    routes: Array | None = None  # the prompt's expert choices


@dataclass
class Transcript:
    """An episode of several turns, as people and rewards read it."""

    opening: str = ""  # the text that `reset` added to the prompt
    opening_images: tuple[RowImage, ...] = ()
    messages: list[dict[str, Any]] = field(default_factory=list)  # after the prompt
    turns: list[dict[str, Any]] = field(default_factory=list)  # `role`, `text`, thumbnails as `images`, `reward`
    reward: float | None = None  # the sum of the environment's and the tools' own
    calls: int = 0
    call_errors: int = 0
    waited: float = 0.0  # seconds
    snapshot: bytes | None = None  # of the environment at its end, for rewards that ask for it
    shown: list[Any] = field(default_factory=list)  # for a teacher: the prompt and each observation, unrendered


@dataclass(eq=False)
class Episode:
    """All that follows a prompt: sampled turns, with observations between them. A completion is an episode of one."""

    segments: list[Segment]  # the last is sampled, and holds the stop token if one was drawn
    truncated: bool = False
    routes: Array | None = None  # expert choices for `inputs`: [tokens, expert layers, top k]
    text: str = ""
    reward: float | None = None  # None when scoring failed
    error: str | None = None
    retried: bool = False  # scored again, after the call for its group had failed
    excused: bool = False  # it cannot have caused its error
    scores: dict[str, float] = field(default_factory=dict)
    advantage: float = 0.0
    transcript: Transcript | None = None
    windows: list[Window] = field(default_factory=list)  # what to train on, if not `segments` after the group's prompt
    for_teacher: Window | None = None  # the same turns, among the teacher's own prompt and observations
    teacher_logprobs: Array | None = None

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    @property
    def ids(self) -> Array:
        return np.concatenate([segment.ids for segment in self.segments])

    @property
    def inputs(self) -> Segment:
        """What a model reads to score it. The last token predicts nothing."""
        whole = Segment.join(self.segments)
        return Segment(whole.ids[:-1], whole.positions[:, :-1], whole.media)

    @property
    def media(self) -> list[Media]:
        return [item for segment in self.segments for item in segment.media]

    @property
    def mask(self) -> Array:
        """True for each of `ids` that was sampled."""
        sampled = np.array([segment.logprobs is not None for segment in self.segments])
        return sampled.repeat([len(segment) for segment in self.segments])

    @property
    def length(self) -> int:
        """The number of sampled tokens. `sampled_ids`, `logprobs` and `versions` have a value for each."""
        return sum(len(segment) for segment in self.segments if segment.logprobs is not None)

    @property
    def sampled_ids(self) -> Array:
        return np.concatenate([segment.ids for segment in self.segments if segment.logprobs is not None])

    @property
    def logprobs(self) -> Array:
        return np.concatenate([segment.logprobs for segment in self.segments if segment.logprobs is not None])

    @property
    def versions(self) -> Array:
        return np.concatenate([segment.versions for segment in self.segments if segment.versions is not None])

    @property
    def version(self) -> int:
        """The oldest weights that sampled any of it."""
        return int(self.versions.min())


@dataclass(eq=False)
class Group:
    problem: Problem
    episodes: list[Episode]
    routes: Array | None = None  # the prompt's expert choices

    @property
    def tied(self) -> bool:
        """Once advantages are set, and so with any length penalty."""
        return not any(episode.advantage for episode in self.episodes)
