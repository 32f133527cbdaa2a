"""A conversation from the data as an episode to train on, with the ids that sampling it would have given."""

import math
import re
from dataclasses import replace
from itertools import cycle, groupby, takewhile

import numpy as np

from tapetum.chat.formats import is_y_first
from tapetum.chat.messages import Message, joined_reply, text_of
from tapetum.chat.template import QUESTION, RESULT
from tapetum.chat.thoughts import leading_thought
from tapetum.data.history import History
from tapetum.data.prompts import CHARACTERS_PER_TOKEN, PromptBuilder, Rendered
from tapetum.data.references import same_media
from tapetum.data.rows import Row
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.interop.swift import Objects
from tapetum.types import Episode, Problem, RowImage, Segment

_BOX = re.compile(r"[\[(]\s*\d+(\.\d+)?\s*,\s*\d+(\.\d+)?[\s)]*,[\s(]*\d+(\.\d+)?\s*,\s*\d+(\.\d+)?\s*[\])]")


def _media_count(messages: list[Message]) -> int:
    return sum(part["type"] != "text" for message in messages for part in message["content"])


def _reply_places(messages: list[Message], start: int = 0) -> list[int]:
    """From `start` up to the last that is trained on. A greeting before any question is a part of the prompt."""
    asked = next((place for place, message in enumerate(messages) if message["role"] == "user"), 0)
    places = [place for place in range(max(start, asked + 1), len(messages)) if messages[place]["role"] == "assistant"]
    while places and not _is_target(messages[places[-1]]):
        places.pop()
    return places


def _is_target(reply: Message) -> bool:
    says_something = text_of(reply).strip() or reply.get("tool_calls") or reply.get("reasoning_content")
    return reply.get("loss") is not False and bool(says_something)


def may_be_in_doubt(row: Row) -> bool:
    """Whether it has boxes or thoughts, which can conflict with the settings."""
    replies = [message for message in row.messages if message["role"] == "assistant"]
    thinks = any("reasoning_content" in reply or leading_thought(text_of(reply)) for reply in replies)
    return thinks or bool(row.media and _BOX.search(str(replies)))


def problem_with_replies(builder: PromptBuilder, index: int, row: Row) -> Problem:
    build = ReplyBuilder(builder, row)
    if row.rejected is None:
        if not (places := _reply_places(row.messages)):
            raise RowError("it has no reply to train on: no assistant message or response. See data.columns.response")
        return build(index, row, places)
    chosen, rejected = (build(index, *both) for both in zip((row, row.rejected), _pair_places(row), strict=True))
    pair = chosen.replies + rejected.replies
    if len({Segment.join(reply.segments).content for reply in pair}) == 1:
        raise RowError("its chosen and rejected replies are the same")
    if any(len(reply.windows) > 1 for reply in pair):
        raise RowError("rollout.keep_images drops an image in the middle of a reply, which a pair cannot have")
    return replace(chosen, replies=pair)


def _pair_places(row: Row) -> list[list[int]]:
    """Those of the replies in each conversation. The turns that both begin with are the prompt."""
    assert row.rejected is not None
    chosen, rejected = row.messages, row.rejected.messages
    if chosen == rejected and chosen[-1]["role"] == "assistant":
        raise RowError("its chosen and rejected replies are the same")
    start = sum(takewhile(bool, map(dict.__eq__, chosen, rejected)))
    places = [_reply_places(messages, start) for messages in (chosen, rejected)]
    if not all(places):
        raise RowError("its chosen or its rejected reply is missing or empty. See data.columns.chosen and .rejected")
    shown = zip(row.media[: _media_count(chosen[:start])], row.rejected.media, strict=False)
    if (
        places[0][0] != start
        or places[1][0] != start
        or not all(same_media(a.cell, b.cell, a.folders) for a, b in shown)
    ):
        raise RowError("its chosen and rejected conversations differ before their replies do, so they share no prompt")
    return places


class ReplyBuilder:
    """Each reply is rendered as if it were the last, since templates drop the thinking of earlier ones."""

    def __init__(self, builder: PromptBuilder, row: Row) -> None:
        self.builder = builder
        self.template = builder.template.with_variables(row.variables)
        self._opening: Rendered | None = None  # these two are made once for both replies of a pair
        self._prompt: Segment | None = None

    def __call__(self, index: int, row: Row, places: list[int]) -> Problem:
        builder = self.builder
        limit = builder.limit
        builder.vet(row)
        messages = row.messages
        if _media_count([messages[place] for place in places]):
            raise RowError("a reply holds an image or a clip, which a model cannot write")
        texts = self._texts(row, places)
        if sum(map(len, texts)) > CHARACTERS_PER_TOKEN * limit:
            raise PromptTooLong(f"{sum(map(len, texts))} characters cannot fit {self.builder.limit_name}")

        media = row.media[: _media_count(messages[: places[-1]])]
        parts = self._with_media(texts, row, places, limit)
        processed = [item for part in parts for item in part.processed]
        images = builder.row_images(media, processed)
        if row.objects is not None:
            objects = Objects(row.objects, images)
            parts = [part._replace(texts=list(map(objects.fill, part.texts))) for part in parts]
        else:
            parts[1::2] = [Rendered([self._with_model_boxes(text, images)], []) for text in texts[1::2]]
        prompt = self._prompt = self._prompt or builder.tokenize(parts[0], builder.images_to_drop(parts[:1]))
        history = History(builder, parts[:1], prompt)
        for number, place in enumerate(places):
            if number:
                between = parts[2 * number]
                history.add_observation(between, builder.tokenize(between), history.rewritten(between))
            before, written = texts[2 * number : 2 * number + 2]
            for segment in self._segments(messages[place], before, written, parts[2 * number + 1]):
                history.add_turn(segment)
            if len(history) > limit:
                raise PromptTooLong(f"its {len(history)} tokens are more than {builder.limit_name}")
        text = "\n".join(part.texts[0] for part in parts[1::2])
        episode = Episode(tuple(history.segments), tuple(history.windows), text)
        thumbnails = tuple(item.thumbnail for item in processed)
        return Problem(index, prompt, replace(row.task, images=images), texts[0], thumbnails, replies=(episode,))

    def _texts(self, row: Row, places: list[int]) -> list[str]:
        """Context and replies, in turn. A reply has its end token."""
        texts = [self.template.render(row.messages[: places[0]], row.tools)]
        for place, following in zip(places, [*places[1:], None], strict=True):
            reply = row.messages[place]
            imagined = [RESULT if reply.get("tool_calls") else QUESTION]
            after = self.template.continuation(imagined if following is None else row.messages[place + 1 : following])
            if (end := self.template.turn_end.search(after)) is None:
                raise RowError("the chat template ends a reply with none of the model's end tokens")
            texts += [self.template.reply_text(reply, texts[-1]) + after[: end.end()], after[end.end() :]]
        return texts[:-1]

    def _with_media(self, texts: list[str], row: Row, places: list[int], limit: int) -> list[Rendered]:
        parts: list[Rendered] = []
        room = math.inf if self.builder.keep_images else limit
        start = 0
        for place, context, reply in zip(places, texts[::2], texts[1::2], strict=True):
            media = row.media[start : _media_count(row.messages[:place])]
            known = None if parts else self._opening
            parts += [known or self.builder.with_media(context, media, room), Rendered([reply], [])]
            self._opening = parts[0]
            room -= sum(item.tokens for item in parts[-2].processed)
            start += len(media)
            if room < 0:
                raise PromptTooLong(f"its images take more than {self.builder.limit_name}")
        return parts

    def _segments(self, reply: Message, before: str, written: str, final: Rendered) -> list[Segment]:
        """A reply's tokens, in runs that are trained on or not. `final` is `written` with its boxes filled in."""
        ids = self.builder.tokenize(final).ids
        trained = [_is_target(reply)] * len(ids)
        if "pieces" in reply:
            if final.texts != [written]:
                raise RowError("a reply has boxes to rescale, and only a part of it is trained on")
            trained = self._trained_tokens(reply["pieces"], before, written)
        if np.isin(ids[trained], self.builder.pretrained.banned).any():
            raise RowError("a reply holds a token that the model may never write")
        runs = groupby(zip(trained, ids.tolist(), strict=True), lambda pair: pair[0])
        return [(Segment.written if own else Segment.text)([token for _, token in run]) for own, run in runs]

    def _trained_tokens(self, pieces: list[Message], before: str, written: str) -> list[bool]:
        """A token belongs to the piece in which it ends."""
        starts = (self.template.reply_text(joined_reply(pieces[:count]), before) for count in range(1, len(pieces)))
        ends = np.maximum.accumulate([sum(takewhile(bool, map(str.__eq__, start, written))) for start in starts])
        offsets = self.builder.tokenizer(written, add_special_tokens=False, return_offsets_mapping=True)
        return [pieces[np.searchsorted(ends, end)].get("loss", True) for _, end in offsets["offset_mapping"]]

    def _with_model_boxes(self, reply: str, images: tuple[RowImage, ...]) -> str:
        """Boxes in the first image's own pixels are rescaled to the coordinates that the model writes."""
        given = self.builder.config.boxes
        if not images or given == "model" or not _BOX.search(reply):
            return reply
        image = images[0]
        if given == "pixels":
            return _BOX.sub(lambda box: _rescaled(box, image), reply)
        if self.builder.pretrained.format.boxes_in_pixels and not np.allclose(image.resized, image.size, rtol=0.05):
            raise UserError(
                "A reply holds a box, and its image is resized from {} x {} to {} x {}, in whose pixels this model "
                "writes boxes. Set data.boxes=pixels to have them rescaled, or data.boxes=model if they already "
                "are.".format(*image.size, *image.resized)
            )
        return reply


def _rescaled(box: re.Match[str], image: RowImage) -> str:
    in_fractions = max(map(float, re.findall(r"[\d.]+", box[0]))) <= 1
    by_axis = [extent / (1 if in_fractions else size) for extent, size in zip(image.extent, image.size, strict=True)]
    scales = cycle(reversed(by_axis) if is_y_first(box.string, box.start()) else by_axis)
    return re.sub(r"[\d.]+", lambda number: str(round(float(number[0]) * next(scales))), box[0])
