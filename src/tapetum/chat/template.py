"""Messages into text, by the model's own chat template."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from tapetum.chat.formats import ChatFormat, any_of, marks_a_reply
from tapetum.chat.messages import Message, has_media, text_of, text_part
from tapetum.chat.replies import parse_reply
from tapetum.chat.thoughts import PROMPTED_THOUGHT, leading_thought, opens_a_thought, with_think_tags
from tapetum.chat.tools import with_call_ids, with_results_as_user_turns, with_safe_results, with_tools_as_text
from tapetum.errors import RowError, UserError, brief

# These stand for a reply's own text, which a template might cut or rearrange.
_ANSWER = "tapetum-reply"
_THOUGHT = "tapetum-thought"


def _said(role: str, text: str, **more: Any) -> Message:
    return {"role": role, "content": [text_part(text)], **more}


def _calling(*names: str, arguments: Mapping[str, str] = {"key": _ANSWER}) -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": dict(arguments)}} for name in names]
    return {"role": "assistant", "content": [], "tool_calls": calls}


QUESTION = _said("user", "a")
RESULT = _said("tool", "returned")


class Speaker(NamedTuple):
    """What a template needs to know of its model."""

    processor: Any
    format: ChatFormat
    stops: Iterable[str]
    sees: bool
    bos: str  # where the processor adds that token to a text which lacks it


class ChatTemplate:
    """`variables` are the template's own. What it can take is found by trying, since templates drop the rest.

    `response_prefix` is text that starts every reply.
    """

    def __init__(self, speaker: Speaker, variables: Mapping[str, Any], response_prefix: str = "") -> None:
        self.speaker = speaker
        self.format = speaker.format
        self.variables = variables
        self.response_prefix = response_prefix
        self.tokenizer = getattr(speaker.processor, "tokenizer", speaker.processor)
        self.turn_end = re.compile(any_of([*speaker.stops, *self.format.turn_ends]))
        source = speaker.processor.chat_template
        self._source = source if isinstance(source, str) else None
        # SmolVLM2's files have no template for clips. Its processor's code has one.
        self._video_source = getattr(inspect.getmodule(type(speaker.processor)), "DEFAULT_CHAT_TEMPLATE", self._source)
        self._result_marks = re.compile(any_of(self.format.result))
        self._variants: dict[str, ChatTemplate] = {}
        self.takes_parts = cache(self._takes_parts)
        self.call_start = lru_cache(256)(self._call_start)
        self._opening = self._try([QUESTION])
        # The template may write it already, as some do with <think>.
        self.added_prefix = "" if self._opening.rstrip().endswith(response_prefix.rstrip() or "\0") else response_prefix

    def reads(self, variable: str) -> bool:
        return variable in str(self._source)

    def with_variables(self, own: Mapping[str, Any]) -> "ChatTemplate":
        """For a row that has its own."""
        if not own:
            return self
        if unknown := [name for name in own if name != "enable_thinking" and not self.reads(name)]:
            raise RowError(f"its chat_template_kwargs has {brief(unknown[0])}, which the chat template does not read")
        if (key := json.dumps(own, default=str)) not in self._variants:
            if len(self._variants) > 16:
                self._variants.clear()
            self._variants[key] = ChatTemplate(self.speaker, {**self.variables, **own}, self.response_prefix)
        return self._variants[key]

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, reply: bool = True) -> str:
        """With `reply`, it ends by opening the assistant's turn."""
        messages = with_safe_results(list(map(self._with_thought_apart, messages)), self._result_marks)
        uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if uses_tools and not self.takes_tools:
            messages = with_tools_as_text(messages, tools or [])
            tools = None
        elif any(one["role"] == "tool" and has_media(one) for one in messages) and not self._shows_images_in_results:
            messages = with_results_as_user_turns(messages)
        try:
            text = self._apply(self._as_taken(messages), tools, reply)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template refuses it: {brief(str(error), 300)}") from None
        _require_shown(messages, text)
        return text + (self.added_prefix if reply else "")

    def ends_in_a_thought(self, text: str) -> bool:
        """Whether the template has opened one at the end of this prompt."""
        return opens_a_thought(text.removesuffix(self.added_prefix))

    def continuation(self, messages: list[Message]) -> str:
        """All that follows a reply's own text: the end of its turn, these messages, and the next turn's opening."""
        names = [message.get("name") or "unknown" for message in messages if message["role"] == "tool"]
        with_calls = bool(names) and self._results_need_calls
        messages = [{key: value for key, value in one.items() if key != "tool_call_id"} for one in messages]
        text = self.render([QUESTION, _calling(*names) if with_calls else _said("assistant", _ANSWER), *messages])
        _, found, after = text.partition(_ANSWER)
        if not found:
            raise RowError("the chat template drops a reply that is not the last")
        return after[len(self._before_the_end(after)) :] if with_calls else after

    def reply_text(self, reply: Message, before: str) -> str:
        """What the model has to write after the text `before`, up to the end of its turn."""
        text = self._whole_reply(self._with_thought_apart(reply))
        prompted = PROMPTED_THOUGHT.search(before[-64:])
        prefix = "" if prompted else self.added_prefix
        prompted = prompted or PROMPTED_THOUGHT.search(before.removesuffix(prefix)[-64:])
        if prompted and prompted["open"]:
            text = text.lstrip()
            if "</think>" not in with_think_tags(text):
                text = self.format.written_thought.format("") + text
            text = text.removeprefix(prompted[0].rstrip())
            text = text.removeprefix(prompted[0][len(prompted[0].rstrip()) :])
        elif prompted and self.format.thought[1] in text and (parts := leading_thought(text)):
            if parts[0]:
                raise UserError(
                    "A reply has a thought, and the chat template leaves the model no place to think. "
                    "See model.template_kwargs, such as enable_thinking."
                )
            text = parts[1]
        return text.lstrip().removeprefix(prefix.strip()) if prefix else text

    def with_call_started(self, text: str, names: tuple[str, ...]) -> str:
        """For a reply that has to call one of these tools. `text` ends by opening it, and any thought is closed."""
        if not (start := self.call_start(names)):
            return text
        return text + self.reply_text(_calling(names[0], arguments={}), text).partition(start)[0] + start

    def _call_start(self, names: tuple[str, ...]) -> str:
        """What all calls of these tools begin with. It ends between two tokens, as the model's own text would."""
        if not names:
            return ""
        replies = [reply for name in names for reply in (_calling(name, arguments={}), _calling(name))]
        texts = [self.reply_text(reply, "") for reply in replies]
        texts = [(leading_thought(text) or ["", text])[1].lstrip() for text in texts]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(*encoded["input_ids"], strict=False))))
        return texts[0][: encoded["offset_mapping"][0][shared - 1][1]] if shared else ""

    def _whole_reply(self, reply: Message) -> str:
        """As the template writes a last reply, but for the opening that every turn has, and the end."""
        own = {_ANSWER: text_of(reply), _THOUGHT: reply.get("reasoning_content", "")}
        marked = {mark: text.replace(text.strip(), mark, 1) if text.strip() else "" for mark, text in own.items()}
        stand_in = {"role": "assistant", "content": [text_part(marked[_ANSWER])] if marked[_ANSWER] else []}
        stand_in |= {"reasoning_content": marked[_THOUGHT]} if marked[_THOUGHT] else {}
        stand_in |= {"tool_calls": reply["tool_calls"]} if reply.get("tool_calls") else {}
        if not stand_in["content"] and "tool_calls" not in stand_in:  # which some templates refuse
            stand_in["content"] = [text_part(_ANSWER)]
        text = self._after_the_opening(self.render([QUESTION, stand_in], reply=False))
        text = self._before_the_end(text) if "tool_calls" in stand_in else text.removesuffix(self._closing)
        if marked[_THOUGHT] and _THOUGHT not in text:
            text = self.format.written_thought.format(_THOUGHT) + text.lstrip()
        if marked[_ANSWER] and _ANSWER not in text:
            raise RowError("the chat template drops the text of a reply")
        return re.sub(any_of(own), lambda mark: own[mark[0]].strip(), text)

    def _after_the_opening(self, text: str) -> str:
        opening = PROMPTED_THOUGHT.sub("", self._opening)
        if text.startswith(opening):
            return text.removeprefix(opening)
        if not text.startswith(opening.rstrip()):  # LLaVA-OneVision's two differ by a space
            raise RowError("the chat template opens a reply otherwise than it renders one")
        return text.removeprefix(opening.rstrip()).lstrip()

    def _before_the_end(self, text: str) -> str:
        end = self.turn_end.search(text)
        return text[: end.start()] if end else text

    def _with_thought_apart(self, message: Message) -> Message:
        """Where the template writes thoughts. Another family's tags stay text if it gives the model no thought."""
        if message["role"] != "assistant" or has_media(message) or not (parts := leading_thought(text_of(message))):
            return message
        is_own = self.format.thought[1] in text_of(message)
        closed = PROMPTED_THOUGHT.search(self._opening) and not opens_a_thought(self._opening)
        if not self.writes_thoughts or (closed and not is_own):
            return message
        thought = "\n".join(filter(None, [message.get("reasoning_content"), parts[0]]))
        return {**message, "reasoning_content": thought, "content": [text_part(parts[1])] if parts[1] else []}

    @cached_property
    def _closing(self) -> str:
        return self._try([QUESTION, _said("assistant", _ANSWER)], reply=False).partition(_ANSWER)[2]

    @cached_property
    def writes_thoughts(self) -> bool:
        reply = _said("assistant", _ANSWER, reasoning_content=_THOUGHT)
        return _THOUGHT in self._try([QUESTION, reply], reply=False)

    @cached_property
    def takes_tools(self) -> bool:
        """Whether it lists them, shows their results, and writes calls in a form that is read."""
        function = {"name": "listed", "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._try([QUESTION, _calling("called"), RESULT], [{"type": "function", "function": function}])
        if "listed" not in text or "returned" not in text:
            return False
        written = self._try([QUESTION, _calling("called")], reply=False)
        written = written.removeprefix(PROMPTED_THOUGHT.sub("", self._opening).rstrip())
        calls = parse_reply(self._before_the_end(written), False, self.format, {"called": {}}).calls
        return calls == [("called", {"key": _ANSWER}, None)]

    @cached_property
    def _results_need_calls(self) -> bool:
        return self.takes_tools and "returned" not in self._try([QUESTION, _said("assistant", "b"), RESULT])

    @cached_property
    def _shows_images_in_results(self) -> bool:
        with_image = {**RESULT, "content": [*RESULT["content"], {"type": "image"}]}
        without, shown = (self._try([QUESTION, _calling("called"), result]) for result in (RESULT, with_image))
        return self.takes_parts("tool") and shown not in ("", without) and "'image'" not in shown

    def _takes_parts(self, role: str = "user") -> bool:
        """Otherwise it takes a message of that role as one string."""
        probe = _said(role, "probe")
        around = {"system": [probe, QUESTION], "assistant": [QUESTION, probe], "tool": [QUESTION, _calling("f"), probe]}
        messages = around.get(role, [probe])
        others = self._as_taken([message for message in messages if message is not probe])
        try:
            text = self._apply(
                with_call_ids([probe if one is probe else others.pop(0) for one in messages]), None, True
            )
        except Exception:
            return False
        return self.speaker.sees and "probe" in text and not re.search("['\"]text['\"]", text)

    def _as_taken(self, messages: list[Message]) -> list[Message]:
        taken = []
        for message in with_call_ids(messages):
            if not self.takes_parts(message["role"]):
                message = {**message, "content": text_of(message)}
            elif message["role"] == "system" and not has_media(message):  # Gemma 3 reads only its first part
                message = {**message, "content": [text_part(text_of(message))]}
            taken.append(message)
        return taken

    def _try(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, reply: bool = True) -> str:
        try:
            return self._apply(self._as_taken(messages), tools, reply)
        except Exception:
            return ""

    def _apply(self, messages: list[Message], tools: list[dict[str, Any]] | None, reply: bool) -> str:
        options = {"tools": tools or None, "add_generation_prompt": reply, **self.variables}
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        source = self._video_source if any(part["type"] == "video" for part in parts) else self._source
        text = self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        return self.speaker.bos + text.removeprefix(self.speaker.bos)

    def special_tokens(self) -> set[str]:
        """Those that it marks turns with."""
        text = self._try([QUESTION, _said("assistant", "a"), QUESTION]) + self._try([_said("system", "a"), QUESTION])
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        return {token for token in special if token in text + self._opening and not marks_a_reply(token)}


def _require_shown(messages: list[Message], text: str) -> None:
    """By each text's longest word, since a template may trim or escape it. Earlier replies lose their thoughts."""
    for message in messages:
        for part in message["content"] if message["role"] != "assistant" else ():
            if max(re.findall(r"[a-zA-Z0-9]+", part.get("text", "")[:200]), key=len, default="") not in text:
                raise RowError(f"the chat template drops the text of a message whose role is {brief(message['role'])}")
