"""A conversation from the data as an episode to train on, with the ids that sampling it would have given."""

import math
import re
from dataclasses import replace
from itertools import cycle

import numpy as np

from tapetum.data.chat import text_part
from tapetum.data.history import History
from tapetum.data.messages import Message, text_of
from tapetum.data.objects import declared_objects
from tapetum.data.prompts import CHARACTERS_PER_TOKEN, PromptBuilder, Rendered
from tapetum.data.rows import Row
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.types import Episode, Problem, RowImage, Segment

_QUESTION = {"role": "user", "content": [text_part("a")]}
_OPENED_THOUGHT = re.compile(r"<think>\s*(</think>\s*)?$")
_BOX = re.compile(r"[\[(]\s*\d+(\.\d+)?\s*,\s*\d+(\.\d+)?[\s)]*,[\s(]*\d+(\.\d+)?\s*,\s*\d+(\.\d+)?\s*[\])]")


def _media_count(messages: list[Message]) -> int:
    return sum(part["type"] != "text" for message in messages for part in message["content"])


def _reply_places(messages: list[Message]) -> list[int]:
    """Up to the last that is trained on. A greeting before any question is a part of the prompt."""
    asked = next((place for place, message in enumerate(messages) if message["role"] == "user"), 0)
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant" and place > asked]
    while places and not _is_target(messages[places[-1]]):
        places.pop()
    return places


def _is_target(reply: Message) -> bool:
    says_something = text_of(reply).strip() or reply.get("tool_calls") or reply.get("reasoning_content")
    return reply.get("loss") is not False and bool(says_something)


def may_be_in_doubt(row: Row) -> bool:
    """Whether it has boxes or thoughts, which can conflict with the settings."""
    replies = str([message for message in row.messages if message["role"] == "assistant"])
    return bool(row.media and _BOX.search(replies)) or "</think>" in replies or "reasoning_content" in replies


def problem_with_replies(builder: PromptBuilder, index: int, row: Row) -> Problem:
    return ReplyBuilder(builder)(index, row)


class ReplyBuilder:
    """Each reply is rendered as if it were the last, since templates drop the thinking of earlier ones."""

    def __init__(self, builder: PromptBuilder) -> None:
        self.builder = builder
        self.template = builder.template
        stops = builder.tokenizer.convert_ids_to_tokens(sorted(builder.pretrained.stops))
        self._stop = re.compile("|".join(re.escape(token) for token in stops if token))

    def __call__(self, index: int, row: Row) -> Problem:
        builder = self.builder
        limit = builder.limit
        builder.vet(row)
        messages = row.messages
        places = _reply_places(messages)
        if not places:
            raise RowError("it has no reply to train on: no assistant message or response. See data.columns.response")
        if _media_count([messages[place] for place in places]):
            raise RowError("a reply holds an image or a clip, which a model cannot write")
        texts = [self.template.render(messages[: places[0]], row.tools)]  # context and replies, in turn
        for place, following in zip(places, [*places[1:], None], strict=True):
            after = self.template.continuation([_QUESTION] if following is None else messages[place + 1 : following])
            if (stop := self._stop.search(after)) is None:
                raise RowError("the chat template ends a reply with none of the model's end tokens")
            texts += [self._reply_text(messages[place]) + after[: stop.end()], after[stop.end() :]]
        texts.pop()
        if sum(map(len, texts)) > CHARACTERS_PER_TOKEN * limit:
            raise PromptTooLong(f"{sum(map(len, texts))} characters cannot fit {self.builder.limit_name}")

        media = row.media[: _media_count(messages[: places[-1]])]
        parts = self._with_media(texts, row, places, limit)
        processed = [item for part in parts for item in part.processed]
        images = builder.row_images(media, processed)
        if (objects := declared_objects(row.task.columns, images)) is not None:
            parts = [part._replace(texts=list(map(objects.fill, part.texts))) for part in parts]
        else:
            parts[1::2] = [Rendered([self._with_model_boxes(text, images)], []) for text in texts[1::2]]
        prompt = builder.tokenize(parts[0], builder.images_to_drop(parts[:1]))
        history = History(builder, parts[0], prompt)
        for number, place in enumerate(places):
            if number:
                between = parts[2 * number]
                history.add_observation(between, builder.tokenize(between), history.rewritten(between))
            reply = builder.tokenize(parts[2 * number + 1])
            history.add_turn(Segment.written(self._checked(reply).ids) if _is_target(messages[place]) else reply)
            if len(history) > limit:
                raise PromptTooLong(f"its {len(history)} tokens are more than {builder.limit_name}")
        text = "\n".join(part.texts[0] for part in parts[1::2])
        episode = Episode(tuple(history.segments), tuple(history.windows), text)
        thumbnails = tuple(item.thumbnail for item in processed)
        return Problem(index, prompt, replace(row.task, images=images), texts[0], thumbnails, replies=(episode,))

    def _with_media(self, texts: list[str], row: Row, places: list[int], limit: int) -> list[Rendered]:
        parts = []
        room = math.inf if self.builder.keep_images else limit
        start = 0
        for place, context, reply in zip(places, texts[::2], texts[1::2], strict=True):
            media = row.media[start : _media_count(row.messages[:place])]
            parts += [self.builder.with_media(context, media, room), Rendered([reply], [])]
            room -= sum(item.tokens for item in parts[-2].processed)
            start += len(media)
            if room < 0:
                raise PromptTooLong(f"its images take more than {self.builder.limit_name}")
        return parts

    def _checked(self, reply: Segment) -> Segment:
        if np.isin(reply.ids, self.builder.pretrained.banned).any():
            raise RowError("a reply holds a token that the model may never write")
        return reply

    def _reply_text(self, reply: Message) -> str:
        """What the model has to write after the opening that it is given."""
        template = self.template
        opened = template.render([_QUESTION])
        whole = template.render([_QUESTION, reply], reply=False).removesuffix(template.closing)
        written, closed, _ = text_of(reply).partition("</think>")
        thought = (
            (reply.get("reasoning_content") or (written if closed else "")).strip().removeprefix("<think>").strip()
        )
        if whole.startswith(opened):
            text = whole.removeprefix(opened)
        else:
            text = self._after_other_opening(opened, whole, thought)
        return text if thought in text else f"<think>\n{thought}\n</think>\n\n{text.lstrip()}"

    def _after_other_opening(self, opened: str, whole: str, thought: str) -> str:
        """The opening ends with a response prefix or a thinking tag, and the reply is rendered without it."""
        tag = _OPENED_THOUGHT.search(opened)
        header = opened[: tag.start()] if tag else opened.removesuffix(self.template.added_prefix)
        header = header.rstrip(" ")
        if not whole.startswith(header):
            raise RowError("the chat template opens a reply otherwise than it renders one")
        text = whole.removeprefix(header)
        if tag is None:
            return text.lstrip().removeprefix(self.template.added_prefix.strip())
        answer = text.rpartition("</think>")[2].lstrip()
        if tag[1] and thought:
            raise UserError("A reply has a thought, and model.template_kwargs leaves the model no place to think.")
        if tag[1]:
            return answer
        if thought and thought in text:
            return text.lstrip().removeprefix("<think>").lstrip("\n" if opened.endswith("\n") else "")
        return f"{thought}\n</think>\n\n{answer}"

    def _with_model_boxes(self, reply: str, images: tuple[RowImage, ...]) -> str:
        """Boxes in the first image's own pixels are rescaled to the coordinates that the model writes."""
        given = self.builder.config.boxes
        if not images or given == "model" or not _BOX.search(reply):
            return reply
        image = images[0]
        if given == "pixels":
            return _BOX.sub(lambda box: _rescaled(box[0], image), reply)
        if self.builder.spec.family.boxes_in_pixels and not np.allclose(image.resized, image.size, rtol=0.05):
            raise UserError(
                "A reply holds a box, and its image is resized from {} x {} to {} x {}, in whose pixels this model "
                "writes boxes. Set data.boxes=pixels to have them rescaled, or data.boxes=model if they already "
                "are.".format(*image.size, *image.resized)
            )
        return reply


def _rescaled(box: str, image: RowImage) -> str:
    scales = cycle(extent / size for extent, size in zip(image.extent, image.size, strict=True))
    return re.sub(r"[\d.]+", lambda number: str(round(float(number[0]) * next(scales))), box)
