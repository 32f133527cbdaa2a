"""A request's messages into what the model reads."""

import asyncio
from collections.abc import Mapping
from typing import Any

from tapetum.chat.messages import Message
from tapetum.chat.tools import disarmed, with_instruction, with_joined_texts
from tapetum.data.preprocessor import Preprocessor
from tapetum.data.processing import Processed
from tapetum.data.prompts import CHARACTERS_PER_TOKEN, PromptBuilder, Rendered
from tapetum.data.references import MediaRef
from tapetum.endpoint.requests import Chat, NoRoom, Picture, Refusal


def pictures_of(messages: list[Message]) -> list[Picture]:
    return [part["picture"] for message in messages for part in message["content"] if part["type"] == "image"]


def _process(builder: PromptBuilder, image: MediaRef, placeholder: str, several: bool) -> Processed:
    return builder.process(image, placeholder, several)


class Renderer:
    """It processes each image once, however often that is sent. `variables` are the chat template's."""

    def __init__(self, preprocess: Preprocessor, variables: Mapping[str, Any] = {}) -> None:
        self.preprocess = preprocess
        self.builder = preprocess.builder
        self.variables = variables
        self._processed: dict[tuple[str, bool], asyncio.Future[Processed]] = {}

    def know(self, images: Mapping[str, Processed], several: bool) -> None:
        """Those of a row, by their keys."""
        for key, processed in images.items():
            self._processed[key, several] = known = asyncio.get_running_loop().create_future()
            known.set_result(processed)

    def whole_text(self, chat: Chat) -> str:
        template = self.builder.template.with_variables(self._variables(chat))
        instruction = chat.parameters.response_format.instruction
        messages = with_instruction(chat.messages, instruction) if instruction else chat.messages
        return self._started(chat, template.render(self._for_template(messages), self._as_text(chat.tools)))

    def following_text(self, chat: Chat, messages: list[Message], last_token: int) -> str:
        """From a sampled turn, through the `messages` after it, to the next turn's opening."""
        text = self.builder.continuation(self._for_template(messages), self._variables(chat), last_token)
        return self._started(chat, text)

    def _started(self, chat: Chat, text: str) -> str:
        if chat.required and self.builder.template.response_prefix:
            raise Refusal("tool_choice cannot be honoured, since data.response_prefix starts the reply", "tool_choice")
        return self.builder.template.with_call_started(text, chat.required)

    async def with_images(self, text: str, messages: list[Message], room: int) -> Rendered:
        """`text` shows the `messages`. It is refused as soon as it is seen to take far more than `room` tokens."""
        too_long = NoRoom(f"The messages take more than the {room} tokens that there is room for")
        if len(text) > CHARACTERS_PER_TOKEN * room:
            raise too_long
        pictures = pictures_of(messages)
        texts, placeholders = self.builder.cut_at_media(text, len(pictures))
        processed: list[Processed] = []
        for picture, placeholder in zip(pictures, placeholders, strict=True):
            key = picture.key, len(pictures) > 1
            if key not in self._processed:
                self._processed[key] = asyncio.ensure_future(
                    self.preprocess(_process, picture.reference, placeholder, key[1])
                )
            processed.append(await asyncio.shield(self._processed[key]))
            if sum(item.tokens for item in processed[-(self.builder.keep_images or 0) :]) > room:
                raise too_long
        return Rendered(texts, processed)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if (effort := chat.parameters.reasoning_effort) is not None:  # as in vLLM
            offered = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            implied = {name: value for name, value in offered.items() if self.builder.template.reads(name)}
        return {**self.variables, **implied, **self._as_text(chat.parameters.chat_template_kwargs)}

    def _for_template(self, messages: list[Message]) -> list[Message]:
        self.builder.vet_media([picture.reference for picture in pictures_of(messages)])
        taken = []
        for message in messages:
            content: list[dict[str, str]] = []
            for part in message["content"]:
                if part["type"] == "image":
                    content.append({"type": "image"})
                else:
                    content.append(part)
            if self.builder.control_token.search("".join(part.get("text", "\0").strip() for part in content)):
                content = with_joined_texts(content)  # or a template would join the halves of that token
            taken.append({**message, "content": content})
        return self._as_text(taken)

    def _as_text(self, value: Any) -> Any:
        """Whatever control tokens a client spells stay text."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        return disarmed(value, self.builder.control_token) if isinstance(value, str) else value
