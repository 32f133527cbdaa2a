"""Messages into text, by the model's own chat template."""

import inspect
import json
import re
from functools import cached_property
from typing import Any

from tapetum.data.messages import Message, text_of
from tapetum.errors import RowError, brief
from tapetum.model.files.pretrained import Pretrained

_TOOL_PROMPT = """You can call these functions:
<tools>
{}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>"""
_READABLE_CALL = re.compile(r'<tool_call>\s*(<function=|\{[^<]*")called|\{"name": "called", "parameters"')
_REPLY = "tapetum-reply"


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


class ChatTemplate:
    """`variables` are the template's own. What it can take is found by trying, since templates drop the rest.

    `response_prefix` is text that starts every reply.
    """

    def __init__(self, pretrained: Pretrained, variables: dict[str, Any], response_prefix: str = "") -> None:
        self.tokenizer = pretrained.tokenizer
        self.variables = variables
        source = pretrained.processor.chat_template
        self._source = source if isinstance(source, str) else None
        # SmolVLM2's files have no template for clips. Its processor's code has one.
        self._video_source = getattr(
            inspect.getmodule(type(pretrained.processor)), "DEFAULT_CHAT_TEMPLATE", self._source
        )
        # A processor, unlike a tokenizer, adds its first token where the template leaves that out.
        adds_bos = pretrained.spec.family.opaque and self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id
        self._bos = self.tokenizer.bos_token if adds_bos else ""
        probe = self._try([{"role": "user", "content": [text_part("probe")]}])
        self.takes_parts = bool(pretrained.spec.family.tower) and "probe" in probe and "'text'" not in probe
        self.response_prefix = response_prefix
        opening = self._try(self._as_taken([{"role": "user", "content": [text_part("probe")]}]))
        # The template may write it already, as some do with <think>.
        self.added_prefix = "" if opening.rstrip().endswith(response_prefix.rstrip() or "\0") else response_prefix

    @cached_property
    def takes_tools(self) -> bool:
        """And writes their calls in a form that is read."""
        function = {"name": "listed", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"type": "function", "function": {"name": "called", "arguments": {}}}
        messages = [
            {"role": "user", "content": [text_part("probe")]},
            {"role": "assistant", "content": [], "tool_calls": [call]},
            {"role": "tool", "content": [text_part("returned")]},
        ]
        text = self._try(self._as_taken(messages), [{"type": "function", "function": function}])
        return all(word in text for word in ("listed", "returned")) and bool(_READABLE_CALL.search(text))

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, reply: bool = True) -> str:
        """With `reply`, it ends by opening the assistant's turn."""
        uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if uses_tools and not self.takes_tools:
            messages = _with_tools_as_text(messages, tools or [])
            tools = None
        elif any(m["role"] == "tool" and _has_media(m) for m in messages) and not self._shows_images_in_results:
            messages = _with_results_as_user_turns(messages)
        try:
            return self._apply(self._as_taken(messages), tools, reply) + (self.added_prefix if reply else "")
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template refuses it: {brief(str(error), 300)}") from None

    def continuation(self, messages: list[Message]) -> str:
        """All that follows a reply's own text: the end of its turn, these messages, and the next turn's opening."""
        before = [{"role": "user", "content": [text_part("a")]}, {"role": "assistant", "content": [text_part(_REPLY)]}]
        _, found, after = self.render([*before, *messages]).partition(_REPLY)
        texts = [part["text"] for message in messages for part in message["content"] if part["type"] == "text"]
        if not found or any(word not in after for text in texts for word in re.findall(r"[a-zA-Z0-9]+", text)[:1]):
            raise RowError("the chat template drops a reply, or the message after it")
        return after

    @cached_property
    def closing(self) -> str:
        """What follows the text of a conversation's last reply."""
        turns = [{"role": "user", "content": [text_part("a")]}, {"role": "assistant", "content": [text_part(_REPLY)]}]
        return self.render(turns, reply=False).partition(_REPLY)[2]

    @cached_property
    def _shows_images_in_results(self) -> bool:
        def text(*result: dict[str, str]) -> str:
            return self._try([{"role": "user", "content": [text_part("a")]}, {"role": "tool", "content": list(result)}])

        with_image = text(text_part("b"), {"type": "image"})
        return with_image not in ("", text(text_part("b"))) and "'image'" not in with_image

    def _as_taken(self, messages: list[Message]) -> list[Message]:
        if self.takes_parts:
            return messages
        return [{**message, "content": text_of(message)} for message in messages]

    def _try(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return self._apply(messages, tools, reply=True)
        except Exception:
            return ""

    def _apply(self, messages: list[Message], tools: list[dict[str, Any]] | None, reply: bool) -> str:
        options = {"tools": tools or None, "add_generation_prompt": reply, **self.variables}
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        source = self._video_source if any(part["type"] == "video" for part in parts) else self._source
        text = self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        return self._bos + text.removeprefix(self._bos)

    def special_tokens(self) -> set[str]:
        """Those that it marks turns with."""
        turns = [{"role": role, "content": [text_part("a")]} for role in ("user", "assistant", "user")]
        text = self._try(self._as_taken(turns)) + self._try(self._as_taken(turns[:1]))
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return {token for token in special if token in text and not re.fullmatch(r"</?think>", token)}


def _has_media(message: Message) -> bool:
    return any(part["type"] != "text" for part in message["content"])


def _with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            result.append(message)
            continue
        content = [text_part("<tool_response>\n"), *message["content"], text_part("\n</tool_response>")]
        if before is not None and before["role"] == "tool":
            result[-1]["content"] += [text_part("\n"), *content]
        else:
            result.append({"role": "user", "content": content})
    return result


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """In the format that Qwen's models learn, for a template that has none."""
    result: list[Message] = []
    for message in _with_results_as_user_turns(messages):
        content = list(message["content"])
        for call in message.get("tool_calls", ()):
            written = json.dumps(call["function"], ensure_ascii=False, default=str)
            content.append(text_part(("\n" if content else "") + f"<tool_call>\n{written}\n</tool_call>"))
        result.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": content})
    if tools:
        listing = _TOOL_PROMPT.format("\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools))
        if result[0]["role"] == "system":
            others = [part for part in result[0]["content"] if part["type"] != "text"]
            result[0]["content"] = [*others, text_part(f"{text_of(result[0])}\n\n{listing}")]  # Gemma reads one part
        else:
            result.insert(0, {"role": "system", "content": [text_part(listing)]})
    return result
