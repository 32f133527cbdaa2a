"""A published model, as its files describe it."""

import re
from collections.abc import Sequence
from functools import cached_property

import torch

from tapetum.chat.formats import format_of, marks_a_reply
from tapetum.chat.template import Speaker
from tapetum.config.schema import ModelConfig
from tapetum.model.architecture.spec import read_spec
from tapetum.model.files.adapter import AdaptedSource, Adapter
from tapetum.model.files.source import Source, find_model
from tapetum.model.files.vocabulary import PROCESSOR_SETTINGS, banned_ids, call_settings, load_processor, stop_ids
from tapetum.utils.files import read_json


class Pretrained:
    """A model's config, processor and special ids. The weight files are opened when `source` is first asked for."""

    def __init__(self, settings: ModelConfig) -> None:
        self.settings = settings
        self.dtype: torch.dtype = getattr(torch, settings.dtype or "float32")
        self.name = str(settings.path)
        adapter = settings.lora.path
        self.folder = folder = find_model(self.name, weights=False, code=settings.trust_remote_code)
        self.spec = read_spec(folder, settings.implementation, settings.trust_remote_code, self.name)
        stored = read_json(folder / PROCESSOR_SETTINGS) if (folder / PROCESSOR_SETTINGS).exists() else {}
        self.processor_settings = call_settings(stored) | settings.processor
        self.processor = load_processor(folder, self.spec, self.processor_settings)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        own = getattr(self.processor, "response_template", None) or getattr(self.tokenizer, "response_template", None)
        self.format = format_of(self.spec.config.model_type, str(self.processor.chat_template), own)
        self.stops = stop_ids(folder, self.processor, self.spec, self.format)
        self.adapter = None if adapter is None else Adapter(adapter, self.spec)

    @property
    def speaker(self) -> Speaker:
        family, tokenizer = self.spec.family, self.tokenizer
        # A processor, unlike a tokenizer, adds its first token where the template leaves that out.
        adds_bos = family.opaque and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        stops = tokenizer.convert_ids_to_tokens(sorted(self.stops))
        return Speaker(self.processor, self.format, stops, bool(family.tower), tokenizer.bos_token if adds_bos else "")

    @cached_property
    def banned(self) -> list[int]:
        return banned_ids(self.processor, self.spec)

    @cached_property
    def media_tokens(self) -> set[str]:
        """What a chat template writes for an image or a clip, and what the processor makes of that."""
        written = (getattr(self.processor, f"{kind}_token", None) for kind in ("image", "video"))
        placeholders = self.tokenizer.convert_ids_to_tokens(self.spec.placeholders)
        return {*placeholders, *map(str, filter(None, written))} if self.spec.family.tower else set()

    @property
    def takes_video(self) -> bool:
        return hasattr(self.processor, "video_processor")

    @cached_property
    def source(self) -> Source:
        folder = find_model(self.name)
        if self.adapter is None or self.spec.family.hf:
            return Source(folder, self.spec)
        return AdaptedSource(folder, self.spec, self.adapter, self.dtype)

    @cached_property
    def control_tokens(self) -> set[str]:
        """Those that mark turns or media. Other special tokens, such as those around a box, may stand in a prompt."""
        tokenizer = self.tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        ids = [*self.stops, *(index for index in self.banned if index < len(tokenizer))]
        named = {*tokenizer.convert_ids_to_tokens(ids), tokenizer.bos_token, tokenizer.pad_token, "<|im_start|>"}
        return (named & special) | self.media_tokens

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        shown = re.compile(r"</?\w{3,}>")
        hidden = self.control_tokens | {self.tokenizer.unk_token}
        return frozenset(
            index
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
            and (token.content in hidden or not (shown.fullmatch(token.content) or marks_a_reply(token.content)))
        )

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Without special tokens, but for tags and the marks of thoughts, calls and answers, which rewards look for."""
        kept = [[index for index in ids if index not in self._hidden_ids] for ids in sequences]
        if len(kept) == 1:  # a batch would wake other threads, and wait for the interpreter afterwards
            return [self.detokenize(kept[0])]
        return self.tokenizer.backend_tokenizer.decode_batch(kept, skip_special_tokens=False)

    def detokenize(self, ids: Sequence[int]) -> str:
        """With every special token."""
        return self.tokenizer.backend_tokenizer.decode(list(ids), skip_special_tokens=False)
