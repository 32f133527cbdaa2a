"""The settings that say which rows there are, and how each is read and scored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from tapetum.config.base import Function, Section, Text, describe, listed, path_as_text, refuse

_READING = ("template", "system_prompt", "media_root", "columns")  # the keys of `data` that a set may have too
Convention = Literal["auto", "trl", "verl", "verl_batch", "pair", "pair_batch"]
CompletionForm = Literal["auto", "text", "messages"]


class RewardTerm(Section):
    function: Function
    weight: float = 1.0
    kwargs: dict[str, Any] = {}
    convention: Convention | None = None  # these two default to `scoring`'s
    completions: CompletionForm | None = None


def _reward_terms(value: Any) -> list[Any]:
    """One function, a mapping of functions to weights, or a list of either or of whole terms."""
    terms: list[Any] = []
    for item in listed(value):
        if not isinstance(item, dict):
            terms.append(item if isinstance(item, RewardTerm) else {"function": item})
        elif item.keys() & RewardTerm.model_fields.keys():
            terms.append(item)
        else:
            terms += [{"function": function, "weight": weight} for function, weight in item.items()]
    return terms


Reward = Annotated[list[RewardTerm], BeforeValidator(_reward_terms)]


class ColumnsConfig(Section):
    prompt: str | None = None
    images: str | None = None
    videos: str | None = None
    answer: str | None = None
    response: str | None = None
    chosen: str | None = None
    rejected: str | None = None


class VideoConfig(Section):
    fps: PositiveFloat = 2.0
    max_frames: Annotated[int, Field(ge=2)] = 64
    max_pixels: PositiveInt | None = None
    max_seconds: PositiveFloat = 3600.0


def is_list_of_paths(value: Any) -> bool:
    """As against a list of rows."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | Path):
        return list(map(path_as_text, value))
    return path_as_text(value)


def _describe_rows(value: Any) -> Any:
    if isinstance(value, DataSource):
        return value.model_dump(mode="json", exclude_defaults=True, fallback=repr)
    if is_named(value):
        return {name: _describe_rows(source) for name, source in value.items()}
    if is_list_of_paths(value) or _is_list_of_sources(value):
        return list(map(_describe_rows, value))
    return describe(value)


Rows = Annotated[Any, BeforeValidator(_paths_as_text), PlainSerializer(_describe_rows)]


class DataSource(Section):
    """One of several sets. What it leaves out comes from `data` and `reward`."""

    path: Rows
    name: Annotated[str, Field(min_length=1)] | None = None
    weight: PositiveFloat | None = None
    reward: Reward = []
    template: Text | None = None
    system_prompt: str | None = None
    media_root: Text | None = None
    columns: ColumnsConfig | None = None


def _spells_a_source(item: Any) -> bool:
    return isinstance(item, dict) and "path" in item and item.keys() <= DataSource.model_fields.keys()


def _is_list_of_sources(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], DataSource)


def is_named(value: Any) -> bool:
    return isinstance(value, Mapping) and type(value).__name__ != "DatasetDict"


def _as_source(item: Any) -> Any:
    return item if isinstance(item, DataSource) or is_named(item) else {"path": item}


def _with_names(sources: list[DataSource]) -> list[DataSource]:
    """A file's stem names it. Where stems are alike, as in `a/train.jsonl` and `b/train.jsonl`, its folder does."""
    paths = [Path(source.path if isinstance(source.path, str) else "") for source in sources]
    numbered = [f"source_{number}" for number in range(1, len(sources) + 1)]
    for usual in ([path.stem for path in paths], [path.parent.name for path in paths], numbered):
        names = [source.name or name or number for source, name, number in zip(sources, usual, numbered, strict=True)]
        if len(set(names)) == len(names):
            break
    return [source.model_copy(update={"name": name}) for source, name in zip(sources, names, strict=True)]


def _names(value: Any) -> list[Any]:
    return value.split(",") if isinstance(value, str) else listed(value)


class DataConfig(Section):
    train: Rows = None
    eval: Rows = None
    media_root: Text | None = None
    columns: ColumnsConfig = ColumnsConfig()
    ignore: Annotated[list[str], BeforeValidator(_names)] = []
    system_prompt: str | None = None
    template: Text | None = None
    response_prefix: str = ""
    boxes: Literal["pixels", "model"] | None = None
    shuffle: bool = True
    max_prompt_tokens: PositiveInt = 16384
    max_image_pixels: PositiveInt = 64_000_000
    max_bad_rows: NonNegativeInt = 100
    video: VideoConfig = VideoConfig()

    @field_validator("train", "eval")
    @classmethod
    def _sources(cls, value: Any, info: ValidationInfo) -> Any:
        if _spells_a_source(value):
            value = [value]
        if is_named(value):
            named = {str(name): _as_source(item) for name, item in value.items()}
            value = TypeAdapter(dict[str, DataSource]).validate_python(named)
            sources = [source.model_copy(update={"name": name}) for name, source in value.items()]
        elif lists_sources(value) and not is_list_of_paths(value):
            value = sources = TypeAdapter(list[DataSource]).validate_python(list(map(_as_source, value)))
        else:
            return value
        names = [source.name for source in sources if source.name]
        key = f"data.{info.field_name}"
        refuse(
            {
                f"{key} names no set": not sources,
                f"{key} has two sets of one name": len(set(names)) < len(names),
                f"{key}: a set cannot be named reward, since its metrics would look like reward terms": (
                    "reward" in names
                ),
                "data.eval: only a training set has a weight": key == "data.eval"
                and any(source.weight for source in sources),
            }
        )
        return value

    def reading(self, source: DataSource | None = None) -> "DataConfig":
        """The settings by which a set's rows are read, without any rows. In a set, empty text stands for none."""
        own = {name: getattr(source, name) or None for name in _READING if getattr(source, name, None) is not None}
        return DataConfig(**{**dict(self), "train": None, "eval": None, **own})

    def sources(self, key: str, inherit: bool = True) -> list[DataSource]:
        """Those under `data.train` or `data.eval`. A lone one has no name, unless it was given one.

        A held-out set is read and scored as the training set of its name is.
        """
        value = self.train if key == "data.train" else self.eval
        if is_named(value):
            sources = [source.model_copy(update={"name": name}) for name, source in value.items()]
        elif is_list_of_paths(value) and key == "data.train" and len(value) > 1:
            sources = _with_names([DataSource(path=path) for path in value])
        elif _is_list_of_sources(value):
            sources = _with_names(value) if len(value) > 1 else value
        else:
            sources = [] if value is None else [DataSource(path=value)]
        if key == "data.train" or not inherit:
            return sources
        namesakes = {source.name: source for source in self.sources("data.train")}
        return [_inheriting(source, namesakes.get(source.name)) for source in sources]


def lists_sources(value: Any) -> bool:
    """A list is one of rows, unless some item is a path or has only a source's keys."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, str | Path | DataSource) or _spells_a_source(item) for item in value
    )


def _inheriting(source: DataSource, parent: DataSource | None) -> DataSource:
    if parent is None:
        return source
    unset = [name for name in _READING if getattr(source, name) is None]
    return source.model_copy(
        update={"reward": source.reward or parent.reward, **{n: getattr(parent, n) for n in unset}}
    )
