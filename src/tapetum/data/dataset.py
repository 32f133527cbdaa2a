"""The rows of one or several sets, as problems."""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from tapetum.config.data import DataSource
from tapetum.data.digest import data_digest, digest_version
from tapetum.data.preprocessor import Preprocessor
from tapetum.data.prompts import PromptBuilder
from tapetum.data.replies import may_be_in_doubt, problem_with_replies
from tapetum.data.rows import Row, RowReader
from tapetum.data.tables import VETTED_ROWS, open_table
from tapetum.errors import RowError, UserError, brief
from tapetum.interop.rows import Reading, usual_answer_form
from tapetum.types import Episode, Origin, Problem, Segment

_MOST_OPENED = 16
_REPLY_ROLES = [(), ("response",), ("chosen", "rejected")]  # by the number of replies


def _described(roles: Mapping[str, Iterable[str]], columns: Iterable[str]) -> str:
    used = {name.lower().partition(".")[0] for names in roles.values() for name in names}
    parts = [f"{role} from {', '.join(names)}" for role, names in roles.items()]
    if unused := [name for name in columns if name.strip().lower() not in used]:
        parts.append(f"not shown to the model: {brief(', '.join(unused), 300)}")
    return "; ".join(parts)


class RowSet:
    """One source's table, and how its rows are read."""

    def __init__(self, source: DataSource, key: str, builder: PromptBuilder, reading: Reading) -> None:
        self.name = source.name
        self.weight = source.weight
        self.label = key if source.name is None else f"{key} ({source.name})"
        self.builder = builder
        self.config = builder.config.reading(source)
        self.table = open_table(source.path, key)
        form = usual_answer_form(self.table.head(), self.config)
        self.reader = RowReader(self.config, reading._replace(answer_form=form))
        self.roles = ""  # which columns fill which, once `vet` has seen the first rows

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Row:
        return self.reader(*self.table.read(index))

    def vet(self) -> None:
        unseen = {role: name for role, name in self.config.columns if name}
        roles: dict[str, dict[str, None]] = defaultdict(dict)
        columns: dict[str, None] = {}
        for role in {"response", "chosen", "rejected"} - set(_REPLY_ROLES[self.reader.replies]):
            unseen.pop(role, None)
        in_doubt = []
        for index in range(min(len(self), VETTED_ROWS)):
            try:
                row = self.row(index)
                self.builder.vet(row)
            except RowError as error:
                raise UserError(f"{self.table.where(index)}: {error}") from None
            if self.reader.replies and may_be_in_doubt(row):
                in_doubt.append(index)
            for role, names in row.roles.items():
                unseen.pop(role, None)
                roles[role] |= dict.fromkeys(names)
            columns |= dict.fromkeys(map(str, row.task.columns))
        for index in in_doubt[:_MOST_OPENED]:
            with suppress(RowError):
                problem_with_replies(self.builder, index, self.row(index))
        for role, name in unseen.items():
            if len(self) <= VETTED_ROWS or name.lower() not in {str(column).lower() for column in row.task.columns}:
                raise UserError(f"data.columns.{role}: no row of {self.label} has a value under {name}")
        self.roles = _described(roles, columns)


class PromptDataset:
    """Rows are numbered through all its sets. A problem comes with the replies that `reading` asks for."""

    def __init__(self, sources: list[DataSource], key: str, preprocess: Preprocessor, reading: Reading) -> None:
        self.key = key
        self.replies = reading.replies
        self.teacher = reading.teacher
        self.with_pixels = True
        self.preprocess = preprocess
        self.builder = preprocess.builder
        self.sets = [RowSet(source, key, self.builder, reading) for source in sources]
        self.starts = [0, *accumulate(map(len, self.sets))]

    def __len__(self) -> int:
        return self.starts[-1]

    def find(self, index: int) -> tuple[RowSet, int]:
        number = bisect_right(self.starts, index) - 1
        return self.sets[number], index - self.starts[number]

    def where(self, index: int) -> str:
        rows, inside = self.find(index)
        return rows.table.where(inside)

    def row(self, index: int) -> Row:
        rows, inside = self.find(index)
        row = rows.row(inside)
        return replace(row, task=replace(row.task, key=self.key, set_name=rows.name, set_row=inside))

    async def build(self, index: int) -> Problem | RowError:
        return await self._build(index, self.with_pixels)

    async def pixels(self, index: int) -> dict[str, Tensor]:
        """Those of the row's prompt, by their keys."""
        built = await self._build(index, with_pixels=True)
        return {item.key: item.pixels for item in built.prompt.media} if isinstance(built, Problem) else {}

    async def _build(self, index: int, with_pixels: bool) -> Problem | RowError:
        try:
            origin = Origin(self.key, self.replies, self.teacher, index)
            return await self.preprocess(_problem, origin, self.row(index), with_pixels)
        except RowError as error:
            return type(error)(f"{self.where(index)}: {error}")

    def first_rows(self) -> Iterator[Row]:
        """Each set's first that has media, or else its first."""
        for start, rows in zip(self.starts, self.sets, strict=False):
            first = (self.row(start + index) for index in range(min(len(rows), VETTED_ROWS)))
            yield next((row for row in first if row.media), self.row(start))

    async def example(self) -> Problem:
        """The first usable row that has media, or else the first usable one."""

        def has_media(index: int) -> bool:
            try:
                return bool(self.row(index).media)
            except RowError:
                return False

        first = sorted(range(min(len(self), VETTED_ROWS)), key=has_media, reverse=True)
        for index in [*first, *range(VETTED_ROWS, len(self))]:
            if isinstance(built := await self.build(index), Problem):
                return built
        raise UserError(f"{self.key} has no usable row. {built}")

    def vet(self) -> None:
        """Refuse a malformed row among each set's first, without opening media."""
        for rows in self.sets:
            rows.vet()

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.sets))

    def digest(self, version: int = 2, sizes: list[int] | None = None) -> str:
        """With `sizes`, the fingerprint of each set's first that many rows."""
        sizes = sizes or self.sizes
        digests = [
            data_digest(rows.table, rows.reader, size, version) for rows, size in zip(self.sets, sizes, strict=True)
        ]
        if len(digests) == 1:
            return digests[0]
        weights = [rows.weight for rows in self.sets]
        combined = hashlib.sha256(repr((digests, weights)).encode()).hexdigest()[:16]
        weighted = f" with the weights {[weight or 1.0 for weight in weights]}" if any(weights) else ""
        return f"{sum(sizes)} rows in {len(digests)} sets{weighted}, digest 2:{combined}"

    def sizes_at(self, digest: str, recorded: list[int] | None) -> list[int] | None:
        """The sets' sizes when they had that fingerprint. None if they have changed other than by appended rows.

        Where a checkpoint has not `recorded` them, one set is taken to have grown.
        """
        added = len(self) - int(digest.partition(" ")[0])
        numbers = range(len(self.sets) if added else 1)
        guesses = [[size - added * (own == grown) for own, size in enumerate(self.sizes)] for grown in numbers]
        for sizes in [recorded] if recorded else guesses:
            fits = len(sizes) == len(self.sets) and all(0 < a <= b for a, b in zip(sizes, self.sizes, strict=True))
            if fits and self.digest(digest_version(digest), sizes) == digest:
                return sizes
        return None


def _problem(builder: PromptBuilder, origin: Origin, row: Row, with_pixels: bool) -> Problem:
    problem = problem_with_replies(builder, origin.row, row) if origin.replies else builder.problem(origin.row, row)
    prompt = replace(problem.prompt if with_pixels else problem.prompt.without_pixels(), origin=origin)
    replies = tuple(_after(prompt, problem.prompt, episode) for episode in problem.replies)
    return replace(problem, prompt=prompt, replies=replies, source=problem.source if with_pixels else None)


def _after(prompt: Segment, equal: Segment, episode: Episode) -> Episode:
    windows = (replace(window, prompt=prompt) if window.prompt is equal else window for window in episode.windows)
    return replace(episode, windows=tuple(windows))
