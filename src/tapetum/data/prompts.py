"""A row into token ids, positions and pixels, by the model's own chat template and processor."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tapetum.chat.template import ChatTemplate
from tapetum.config.data import DataConfig
from tapetum.data.images import load_image
from tapetum.data.positions import Grid, mrope_positions
from tapetum.data.processing import MediaProcessor, Processed
from tapetum.data.references import MediaRef, stored_form
from tapetum.data.rows import Row
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.interop.swift import Objects
from tapetum.model.files.pretrained import Pretrained
from tapetum.types import Array, Problem, RowImage, Segment, Unprocessed, text_positions

CHARACTERS_PER_TOKEN = 64  # more than any tokenizer reaches, so longer text is refused without tokenizing it


class Rendered(NamedTuple):
    """A template's text, cut at its images."""

    texts: list[str]
    processed: list[Processed]


def _placeholder_pattern(pretrained: Pretrained) -> re.Pattern[str]:
    """With the markers around it, which some processors replace or read too."""
    config = pretrained.spec.config
    tokens = "|".join(map(re.escape, sorted(pretrained.media_tokens))) or "(?!)"
    forms = []
    for kind in ("vision", "image", "video"):
        ends = [getattr(config, f"{kind}_{end}_token_id", None) for end in ("start", "end")]
        if None not in ends and all(markers := pretrained.tokenizer.convert_ids_to_tokens(ends)):
            forms.append(f"{re.escape(markers[0])}(?:{tokens}){re.escape(markers[1])}")
    return re.compile("({})".format("|".join([*forms, tokens])))


class PromptBuilder:
    """`config` holds no rows. With `keep_png`, images also keep the form that a server's own processor takes."""

    def __init__(
        self, pretrained: Pretrained, config: DataConfig, keep_images: int | None = None, keep_png: bool = False
    ) -> None:
        self.tokenizer = pretrained.tokenizer
        self.pretrained = pretrained
        self.spec = pretrained.spec
        self.config = config
        self.keep_images = keep_images
        self.template = ChatTemplate(pretrained.speaker, pretrained.settings.template_kwargs, config.response_prefix)
        self.process = MediaProcessor(pretrained, config, keep_png)
        self.limit = config.max_prompt_tokens
        self.limit_name = f"data.max_prompt_tokens={self.limit}"
        if self.limit >= self.spec.context:
            self.limit = self.spec.context - 1
            self.limit_name = f"the model's context of {self.spec.context}"
        self._encode = lru_cache(64)(self._encode_anew)  # observations tend to repeat their text
        control = pretrained.control_tokens | self.template.special_tokens()
        self.control_token = re.compile("|".join(map(re.escape, sorted(control))) or "(?!)")
        if typed := self.control_token.search(config.response_prefix):
            raise UserError(f"data.response_prefix holds {typed[0]}, which the model would read as a control token")
        self._placeholder = _placeholder_pattern(pretrained)

    def vet(self, row: Row) -> None:
        """The faults that show without opening any media."""
        self.template.with_variables(row.variables)
        texts = ["".join(part.get("text", "\0") for part in message["content"]) for message in row.messages]
        texts += [str({**message, "content": None}) for message in row.messages]
        for text in (*texts, str(row.tools)):
            if typed := self.control_token.search(text):
                raise RowError(f"the text holds {typed[0]}, which the model would read as a control token")
            _require_unicode(text)
        self.vet_media(row.media)

    def vet_media(self, media: Sequence[MediaRef]) -> None:
        for item in media:
            if self.pretrained.settings.text_only:
                raise RowError(f"it has {item.kind}s, and model.text_only leaves out the vision tower")
            if not self.spec.family.tower or (item.kind == "video" and not self.pretrained.takes_video):
                raise RowError(f"it has {item.kind}s, which a {self.spec.config.model_type} model cannot take")
            if item.kind == "video" and self.process.keep_png:
                raise RowError("it has videos, whose frames vLLM would choose anew. Use rollout.engine=native")
            if not self.template.takes_parts("user"):
                raise RowError(f"it has {item.kind}s, and this model's chat template takes no images, only text")

    def problem(self, index: int, row: Row) -> Problem:
        self.vet(row)
        limit = self.limit
        text = self.template.with_variables(row.variables).render(row.messages, row.tools)
        if len(text) > CHARACTERS_PER_TOKEN * limit:
            raise PromptTooLong(f"{len(text)} characters cannot fit {self.limit_name}")
        rendered = self.with_media(text, row.media, math.inf if self.keep_images else limit)
        if len(rendered.processed) < len(row.media):
            raise PromptTooLong(
                f"{len(rendered.processed)} of its {len(row.media)} images take more than {self.limit_name}. "
                "model.processor.max_pixels would shrink them"
            )
        images = self.row_images(row.media, rendered.processed)
        if row.objects is not None:
            rendered = rendered._replace(texts=list(map(Objects(row.objects, images).fill, rendered.texts)))
        prompt = self.tokenize(rendered, self.images_to_drop([rendered]))
        if len(prompt) > limit:
            raise PromptTooLong(f"its {len(prompt)} tokens are more than {self.limit_name}")
        thumbnails = tuple(item.thumbnail for item in rendered.processed)
        task = replace(row.task, images=images)
        return Problem(
            index,
            prompt,
            task,
            text,
            thumbnails,
            (row, rendered.processed),
            in_thought=self.template.ends_in_a_thought(text),
        )

    def row_images(self, media: Sequence[MediaRef], processed: Sequence[Processed]) -> tuple[RowImage, ...]:
        images = []
        for reference, item in zip(media, processed, strict=True):
            if reference.kind == "image":
                extent = item.seen_size if self.pretrained.format.boxes_in_pixels else (1000, 1000)
                load = partial(
                    load_image, reference.cell, reference.folders, self.config.max_image_pixels, reference.page
                )
                images.append(RowImage(stored_form(reference), load, item.size, item.seen_size, extent))
        return tuple(images)

    def continuation(self, messages: list[dict[str, Any]], variables: dict[str, Any], last_token: int) -> str:
        """The text from a sampled turn to the next one's opening."""
        text = self.template.with_variables(variables).continuation(messages)
        if last_token in self.pretrained.stops:  # the model has ended its turn itself
            return text.removeprefix(self.pretrained.detokenize([last_token]))
        return text

    def with_media(self, text: str, media: Sequence[MediaRef | Processed], limit: float) -> Rendered:
        """It stops after the first image that goes past `limit` tokens."""
        texts, placeholders = self.cut_at_media(text, len(media))
        processed: list[Processed] = []
        several = sum(isinstance(item, MediaRef) and item.kind == "image" for item in media) > 1
        for item, placeholder in zip(media, placeholders, strict=True):
            processed.append(item if isinstance(item, Processed) else self.process(item, placeholder, several))
            limit -= processed[-1].tokens
            if limit < 0:
                break
        return Rendered(texts, processed)

    def cut_at_media(self, text: str, count: int) -> tuple[list[str], list[str]]:
        """The texts around its `count` placeholders, and those."""
        _require_unicode(text)
        pieces = self._placeholder.split(text)
        if len(pieces) // 2 != count:
            raise RowError(f"the chat template shows {len(pieces) // 2} of its {count} images and clips")
        return pieces[::2], pieces[1::2]

    def images_to_drop(self, context: Sequence[Rendered | Segment]) -> int:
        """How many of the oldest `rollout.keep_images` leaves out."""
        images = sum(len(part.processed) for part in context if isinstance(part, Rendered))
        return max(0, images - (self.keep_images or images))

    def tokenize(self, rendered: Rendered, dropped: int = 0) -> Segment:
        """Without the first `dropped` of its images."""
        kept = rendered.processed[dropped:]

        def text_with(expansions: list[str]) -> str:
            between = [""] * dropped + expansions + [""]
            return "".join(piece + media for piece, media in zip(rendered.texts, between, strict=True))

        grids = tuple(grid for item in kept for grid in item.grids)
        ids, positions = self._encode(text_with([item.text for item in kept]), grids)
        pngs = tuple(item.png for item in kept if item.png is not None)
        unprocessed = None
        if pngs:
            unprocessed = Unprocessed(self._encode(text_with([item.placeholder for item in kept]), ())[0], pngs)
        media = tuple(part for item in kept for part in item.media)
        return Segment(ids.copy(), positions.copy(), media, unprocessed=unprocessed)

    def joined(self, context: Sequence[Rendered | Segment]) -> Segment:
        """Without the images that `rollout.keep_images` drops. Sampled ids stay as they are."""
        dropped = self.images_to_drop(context)
        segments = []
        for part in context:
            if isinstance(part, Rendered):
                segments.append(self.tokenize(part, min(dropped, len(part.processed))))
                dropped = max(0, dropped - len(part.processed))
            else:
                segments.append(part)
        return Segment.join(segments)

    def _encode_anew(self, text: str, grids: tuple[Grid, ...]) -> tuple[Array, Array]:
        """Ids and positions."""
        ids = np.asarray(self.tokenizer(text, add_special_tokens=False)["input_ids"], np.int64)
        return ids, mrope_positions(np.isin(ids, self.spec.placeholders), grids) if grids else text_positions(len(ids))


def _require_unicode(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise RowError("the text holds half of a Unicode surrogate pair")
