"""A published model, as its files describe it."""

from functools import cached_property
from typing import Any

from tapetum.model.source import Source, find_model
from tapetum.model.spec import read_spec
from tapetum.model.vocabulary import banned_ids, load_processor, stop_ids


class Pretrained:
    """A model's config, processor and special ids. The weight files are opened when `source` is first asked for."""

    def __init__(self, name: str, processor_settings: dict[str, Any]) -> None:
        self.name = name
        folder = find_model(name, weights=False)
        self.spec = read_spec(folder)
        self.processor = load_processor(folder, self.spec, processor_settings)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.stops = stop_ids(folder, self.processor, self.spec)

    @cached_property
    def banned(self) -> list[int]:
        return banned_ids(self.tokenizer, self.spec)

    @cached_property
    def source(self) -> Source:
        return Source(find_model(self.name), self.spec)
