"""A row into token ids, positions and pixels, by the model's own chat template and processor."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from tapetum.config.schema import Config
from tapetum.data.chat import ChatTemplate
from tapetum.data.positions import mrope_positions
from tapetum.data.processing import MediaProcessor, Processed
from tapetum.data.references import MediaRef
from tapetum.data.rows import Row
from tapetum.errors import PromptTooLong, RowError
from tapetum.model.pretrained import Pretrained
from tapetum.types import Problem, Segment, text_positions

_CHARACTERS_PER_TOKEN = 64  # more than any tokenizer reaches, so longer text is refused without tokenizing it


class PromptBuilder:
    def __init__(self, pretrained: Pretrained, config: Config, pin: bool = False) -> None:
        self.tokenizer = pretrained.tokenizer
        self.spec = pretrained.spec
        self.config = config
        self.template = ChatTemplate(pretrained, config.model.template_kwargs)
        self.process = MediaProcessor(pretrained, config.data, getattr(torch, str(config.model.dtype)), pin)
        control = pretrained.control_tokens | self.template.special_tokens()
        self.control_token = re.compile("|".join(map(re.escape, sorted(control))) or "(?!)")
        # With the markers around it, which some processors replace too.
        placeholders = "|".join(map(re.escape, self.tokenizer.convert_ids_to_tokens(self.spec.placeholders))) or "(?!)"
        self._placeholder = re.compile(rf"(<\|vision_start\|>(?:{placeholders})<\|vision_end\|>|{placeholders})")
        self.tokenizer("")  # the first call sets truncation, which is not safe from several threads

    def vet(self, row: Row) -> None:
        """The faults that show without opening any media."""
        texts = ["".join(part.get("text", "\0") for part in message["content"]) for message in row.messages]
        texts += [str({**message, "content": None}) for message in row.messages]
        for text in (*texts, str(row.tools)):
            if typed := self.control_token.search(text):
                raise RowError(f"the text holds {typed[0]}, which the model would read as a control token")
            _require_unicode(text)
        self.vet_media(row.media)

    def vet_media(self, media: Sequence[MediaRef]) -> None:
        for item in media:
            if self.config.model.text_only:
                raise RowError(f"it has {item.kind}s, and model.text_only leaves out the vision tower")
            if not self.spec.family.tower or (item.kind == "video" and not self.spec.family.video_time):
                raise RowError(f"it has {item.kind}s, which a {self.spec.config.model_type} model cannot take")
            if not self.template.takes_parts:
                raise RowError(f"it has {item.kind}s, and this model's chat template takes no images, only text")

    def __call__(self, index: int, row: Row) -> Problem:
        self.vet(row)
        text = self.template.render(row.messages, row.tools)
        prompt, processed = self.encode(text, row.media, self.config.data.max_prompt_tokens)
        return Problem(index, prompt, row.task, text, tuple(item.thumbnail for item in processed))

    def encode(self, text: str, media: Sequence[MediaRef], limit: int) -> tuple[Segment, list[Processed]]:
        """Rendered text with its media. It stops at the first image that goes past `limit` tokens."""
        if len(text) > _CHARACTERS_PER_TOKEN * limit:
            raise PromptTooLong(f"{len(text)} characters cannot fit data.max_prompt_tokens={limit}")
        _require_unicode(text)
        pieces = self._placeholder.split(text)
        if len(pieces) // 2 != len(media):
            raise RowError(f"the chat template shows {len(pieces) // 2} of its {len(media)} images and clips")
        processed: list[Processed] = []
        tokens = 0
        for number, item in enumerate(media):
            processed.append(self.process(item, pieces[2 * number + 1]))
            pieces[2 * number + 1] = processed[-1].text
            tokens += processed[-1].tokens
            if tokens > limit and number + 1 < len(media):
                raise PromptTooLong(
                    f"{number + 1} of its {len(media)} images take more than data.max_prompt_tokens={limit}. "
                    "model.processor.max_pixels would shrink them"
                )
        ids = np.asarray(self.tokenizer("".join(pieces), add_special_tokens=False)["input_ids"], np.int64)
        if len(ids) > limit:
            raise PromptTooLong(f"its {len(ids)} tokens are more than data.max_prompt_tokens={limit}")
        grids = [grid for item in processed for grid in item.grids]
        positions = mrope_positions(np.isin(ids, self.spec.placeholders), grids) if grids else text_positions(len(ids))
        return Segment(ids, positions, tuple(part for item in processed for part in item.media)), processed


def _require_unicode(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise RowError("the text holds half of a Unicode surrogate pair")
