"""How each family marks turns, thoughts, calls, results, answers and boxes. Its template does the rest."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

Marks = tuple[str, str]  # opening and closing


@dataclass(frozen=True)
class ChatFormat:
    signs: tuple[str, ...] = ()  # a template that holds one of these has this format
    turn_ends: tuple[str, ...] = ("<|im_end|>", "<end_of_utterance>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
    thought: Marks = ("<think>", "</think>")
    written_thought: str = "<think>\n{}\n</think>\n\n"  # for a template that does not write one itself
    call: Marks = ("<tool_call>", "</tool_call>")
    result: tuple[str, ...] = ("<tool_response>", "</tool_response>")  # what a tool's own text must not spell
    final_answer: Marks = ("<answer>", "</answer>")
    other_marks: tuple[str, ...] = ()  # within calls
    y_first_key: str | None = None  # a box under this JSON key is y1, x1, y2, x2
    boxes_in_pixels: bool = False  # of the resized image, and not on a scale of 0 to 1000
    response_template: dict[str, Any] | None = field(default=None, compare=False)  # the checkpoint's own


QWEN = ChatFormat()  # which families without marks of their own are taught too
GLM = ChatFormat(
    signs=("[gMASK]", "<|user|>"),
    turn_ends=("<|user|>", "<|observation|>", "<|end|>"),
    written_thought="<think>{}</think>",
    result=(*QWEN.result, "<|observation|>"),
    final_answer=("<|begin_of_box|>", "<|end_of_box|>"),
    other_marks=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
GEMMA = ChatFormat(
    signs=("<|turn>",),
    turn_ends=("<turn|>", "<|tool_response>"),
    thought=("<|channel>thought", "<channel|>"),
    written_thought="<|channel>thought\n{}\n<channel|>",
    call=("<|tool_call>", "<tool_call|>"),
    result=(*QWEN.result, "<|tool_response>", "<tool_response|>", '<|"|>'),
    other_marks=('<|"|>',),
    y_first_key="box_2d",
)
MISTRAL = ChatFormat(
    signs=("[INST]",),
    turn_ends=("</s>",),
    thought=("[THINK]", "[/THINK]"),
    written_thought="[THINK]{}[/THINK]",
    call=("[TOOL_CALLS]", ""),
    result=(*QWEN.result, "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CONTENT]"),
    other_marks=("[ARGS]", "[CALL_ID]"),
)
FORMATS = (GLM, GEMMA, MISTRAL, QWEN)
_BOXES_IN_PIXELS = ("qwen2_5_vl",)


def format_of(model_type: str, template: str, response_template: dict[str, Any] | None = None) -> ChatFormat:
    """The template decides, since a fine-tune may wear another family's."""
    found = next((one for one in FORMATS if any(sign in template for sign in one.signs)), QWEN)
    return replace(found, boxes_in_pixels=model_type in _BOXES_IN_PIXELS, response_template=response_template)


def any_of(marks: Any) -> str:
    """A pattern that matches the longest of them."""
    return "|".join(map(re.escape, sorted(set(filter(None, marks)), key=lambda mark: (-len(mark), mark)))) or "(?!)"


# A reply is read by every family's marks, since `tapetum score` may not know who wrote it. No two are confused.
THOUGHT_OPENS = any_of(one.thought[0] for one in FORMATS)
THOUGHT_CLOSES = any_of(one.thought[1] for one in FORMATS)
REPLY_MARKS = {mark for one in FORMATS for mark in (*one.thought, *one.call, *one.final_answer, *one.other_marks)}
_Y_FIRST = re.compile(rf"""(?<!\w)(?:{any_of(one.y_first_key for one in FORMATS)})["']?\s*[:=][\s\[(]*$""")


def marks_a_reply(token: str) -> bool:
    """Such a token stays in the text that rewards read, even if the tokenizer calls it special."""
    return any(mark.startswith(token) for mark in REPLY_MARKS)


def is_y_first(text: str, start: int) -> bool:
    """For the box that starts there."""
    return bool(_Y_FIRST.search(text[max(0, start - 40) : start]))
