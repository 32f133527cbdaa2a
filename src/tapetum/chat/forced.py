"""The start of a reply that has to be a tool call. It is given to the model, so every later token is freely sampled."""

from functools import lru_cache
from itertools import takewhile

from tapetum.chat.messages import Message
from tapetum.chat.template import ChatTemplate
from tapetum.chat.thoughts import leading_thought


def _calling(name: str, **arguments: str) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": [], "tool_calls": [call]}


@lru_cache(maxsize=256)
def call_start(template: ChatTemplate, names: tuple[str, ...]) -> str:
    """What all calls of these tools begin with. It ends between two tokens, as the model's own text would."""
    if not names:
        return ""
    replies = [reply for name in names for reply in (_calling(name), _calling(name, key="value"))]
    texts = [template.reply_text(reply, "") for reply in replies]
    texts = [(leading_thought(text) or ["", text])[1].lstrip() for text in texts]
    encoded = template.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(*encoded["input_ids"], strict=False))))
    return texts[0][: encoded["offset_mapping"][0][shared - 1][1]] if shared else ""


def with_call_started(template: ChatTemplate, text: str, names: tuple[str, ...]) -> str:
    """`text` ends by opening a reply. A thought that it opens is closed."""
    if not (start := call_start(template, names)):
        return text
    return text + template.reply_text(_calling(names[0]), text).partition(start)[0] + start
