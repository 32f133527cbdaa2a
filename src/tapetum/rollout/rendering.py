"""What an environment gives, as tokens. These functions run wherever the `Preprocessor` puts them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tapetum.chat.messages import Message, text_of, text_part
from tapetum.chat.tools import disarmed
from tapetum.data.prompts import CHARACTERS_PER_TOKEN, PromptBuilder, Rendered
from tapetum.data.references import MediaRef
from tapetum.data.rows import Row
from tapetum.envs.observations import Part
from tapetum.errors import RowError, valid_text
from tapetum.types import Problem, RowImage, Segment


class Shown(NamedTuple):
    """A prompt or an observation, before any model's template and processor."""

    messages: list[Message]
    media: list[MediaRef]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = {}  # of the chat template


class Opening(NamedTuple):
    """An episode's prompt: the row's, with the tools and with what `reset` gave."""

    problem: Problem
    rendered: Rendered
    added: Shown  # what `reset` gave, as one message
    added_text: str
    added_images: tuple[RowImage, ...]


def as_template_takes(builder: PromptBuilder, messages: list[Message]) -> Shown:
    """An observation's text stays text, whatever control tokens it spells."""
    taken = []
    media = []
    for message in messages:
        content: list[Part] = []
        for part in message["content"]:
            if part["type"] == "image":
                media.append(MediaRef("image", part["image"], options=part["options"]))
                content.append({"type": "image"})
            else:
                before = content.pop()["text"] if content and content[-1]["type"] == "text" else ""
                content.append(text_part(disarmed(valid_text(before + part["text"]), builder.control_token)))
        taken.append({**message, "content": content or ([text_part("")] if message["role"] == "tool" else [])})
    return Shown(taken, media)


def render_images(builder: PromptBuilder, parts: list[Part]) -> list[Any]:
    """The images among what `reset` gave, processed."""
    shown = as_template_takes(builder, [{"role": "user", "content": parts}])
    builder.vet_media(shown.media)
    return builder.with_media(builder.template.render(shown.messages), shown.media, math.inf).processed


def after_row(row: Row, added: Shown) -> Shown:
    """The row's prompt with what `reset` gave."""
    (message,) = added.messages
    *earlier, last = row.messages
    if last["role"] == "user":
        messages = [*earlier, {**last, "content": last["content"] + message["content"]}]
    else:
        messages = [*row.messages, message] if message["content"] else row.messages
    return Shown(messages, [*row.media, *added.media], added.tools or row.tools, row.variables)


def open_episode(
    builder: PromptBuilder, problem: Problem, parts: list[Part], images: list[Any], tools: list[dict[str, Any]]
) -> Opening:
    """`images` are those of `parts`, processed."""
    row: Row = problem.source[0]
    added = as_template_takes(builder, [{"role": "user", "content": parts}])
    added = added._replace(tools=tools, variables=row.variables)
    shown = after_row(row, added)
    text = builder.template.with_variables(row.variables).render(shown.messages, shown.tools)
    rendered = builder.with_media(text, [*problem.source[1], *images], math.inf)
    prompt = builder.tokenize(rendered, builder.images_to_drop([rendered]))
    if len(prompt) > builder.limit:
        raise RowError(f"with its tools and its first observation, the prompt is over {builder.limit_name}")
    prompt = replace(prompt, origin=None if added.media else problem.prompt.origin)
    thumbnails = tuple(item.thumbnail for item in rendered.processed)
    problem = replace(problem, prompt=prompt, text=text, thumbnails=thumbnails)
    return Opening(problem, rendered, added, text_of(added.messages[0]), builder.row_images(added.media, images))


def render_observation(
    builder: PromptBuilder, shown: Shown, last_token: int, room: float
) -> tuple[Rendered, Segment] | None:
    """All from the end of a turn to the next one's opening. None if it takes far more than `room` tokens."""
    builder.vet_media(shown.media)
    text = builder.continuation(shown.messages, shown.variables, last_token)
    if len(text) > CHARACTERS_PER_TOKEN * room:
        return None
    rendered = builder.with_media(text, shown.media, room)
    return (rendered, builder.tokenize(rendered)) if len(rendered.processed) == len(shown.media) else None
