"""A sampled reply into its thought, its answer and its calls."""

import json
import random

import pytest
from trl import chat_template_utils

from tapetum.chat.formats import QWEN, format_of
from tapetum.chat.replies import parse_reply

PROPERTIES = {
    "text": {"type": "string"},
    "box": {"type": "array", "items": {"type": "integer"}},
    "on": {"type": "boolean"},
}
TOOLS = {"f": {"parameters": {"properties": PROPERTIES, "required": list(PROPERTIES)}}}
ARGUMENTS = {"text": "12", "box": [1, 2], "on": True}
WRITTEN = json.dumps(ARGUMENTS)
JSON = f'<tool_call>\n{{"name": "f", "arguments": {WRITTEN}}}\n</tool_call>'


def tags(**values):
    return (
        "<tool_call>\n<function=f>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        + "</function>\n</tool_call>"
    )


CALLS = {
    "Qwen": JSON,
    "Qwen3.5": tags(**ARGUMENTS),
    "Qwen3.5, unwrapped": tags(**ARGUMENTS).removeprefix("<tool_call>\n"),
    "GLM": "<tool_call>f\n"
    + "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>" for k, v in ARGUMENTS.items())
    + "</tool_call>",
    "Gemma": '<|tool_call>call:f{box:[1,2],on:true,text:<|"|>12<|"|>}<tool_call|>',
    "Mistral": f"[TOOL_CALLS]f[ARGS]{WRITTEN}",
    "Mistral 3.2": f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{WRITTEN}",
    "Mistral 3.1": f'[TOOL_CALLS][{{"name": "f", "arguments": {WRITTEN}, "id": "a1b2c3d4e"}}]',
    "Llama": f'{{"name": "f", "parameters": {WRITTEN}}}',
    "with the wrong types": '<tool_call>{"name": "f", "arguments": {"text": 12, "box": "[1.0, \'2\']", "on": "true"}}',
}


def calls(text, opened=False, tools=TOOLS):
    return parse_reply(text, opened, QWEN, tools).calls


@pytest.mark.parametrize("family", CALLS)
def test_each_familys_calls(family):
    assert parse_reply(CALLS[family], False, QWEN, TOOLS) == ("", "", [("f", ARGUMENTS, None)], "")


@pytest.mark.parametrize(
    ("opening", "closing"), [("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]")]
)
def test_what_is_drafted_in_a_thought_is_neither_answer_nor_call(opening, closing):
    draft = JSON.replace('"f"', '"draft"')
    for text, opened in ((f"{draft}{closing}Now: {JSON}", True), (f"{opening}{draft}{closing}Now:{JSON}", False)):
        assert parse_reply(text, opened, QWEN, TOOLS)[:3] == (draft, "Now:", [("f", ARGUMENTS, None)])
    for text, opened in ((draft, True), (opening + draft, False)):
        assert parse_reply(text, opened, QWEN, TOOLS)[:3] == (draft, "", [])


@pytest.mark.parametrize(
    "inside",
    [
        *("{", "[]", '{"arguments": {}}', '{"name": "f", "arguments": 3}', "<function=f>", "[" * 9999),
        '{"name": "f", "args": {"text": "a"}}',
        '{"name": "f", "arguments": {"text": "a", "text": "b"}}',
        '{"name": "f"}\n{"name": "f"}',
        "<function=f><parameter=text>a</parameter><parameter=on>true</function>",
        "<function=f><parameter=text>a<parameter=on>true</parameter></function>",
        "<function=f><parameter=text>a</parameter><parameter=text>b</parameter></function>",
        "f<arg_key>text</arg_key><arg_value>a</arg_value><arg_key>on</arg_key>",
    ],
    ids=lambda text: text[:40],
)
def test_a_call_that_is_half_readable_is_a_fault(inside):
    first, second = calls(f"<tool_call>{inside}</tool_call>{JSON}")
    assert "cannot read" in first.fault and second.fault is None


@pytest.mark.parametrize("family", CALLS)
def test_no_call_that_is_cut_short_runs_with_parts_missing(family):
    for end in range(len(CALLS[family])):
        assert all(call.fault or call.arguments == ARGUMENTS for call in calls(CALLS[family][:end]))


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "string"}, "  two\n lines ", "  two\n lines "),
        ({"type": "array", "items": {"type": "string"}}, "['a', 2]", ["a", "2"]),
        ({"type": "integer"}, "3.0", 3),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({}, "3", 3),
        *(
            ({"type": kind}, text, ValueError)
            for kind, text in (("integer", "2.5"), ("array", "a, b"), ("boolean", "1"))
        ),
        ({"type": "object"}, '{"a": ', ValueError),
    ],
    ids=str,
)
def test_a_value_takes_its_schemas_type_or_is_a_fault(schema, text, expected):
    (call,) = calls(tags(x=text), tools={"f": {"parameters": {"properties": {"x": schema}, "required": ["x"]}}})
    if expected is ValueError:
        assert "the argument x must be of type" in call.fault
    else:
        assert call.arguments == {"x": expected} and type(call.arguments["x"]) is type(expected)


def test_another_syntax_is_read_by_the_checkpoints_response_template():
    own = format_of("lfm2", "", chat_template_utils.lfm2_2_5_template)
    text = "Looking.<|tool_call_start|>[f(text='12', box=[1, 2], on=True)]<|tool_call_end|>"
    assert parse_reply(text, False, own, TOOLS)[1:3] == ("Looking.", [("f", ARGUMENTS, None)])
    assert parse_reply("No call.", False, own, TOOLS)[1:3] == ("No call.", [])


def test_any_jumble_of_marks_is_parsed():
    rng = random.Random(0)
    pieces = [piece for call in CALLS.values() for piece in call.replace("<", "\0<").split("\0")] + [
        "<think>",
        "</think>",
    ]
    for _ in range(3000):
        for call in calls("".join(rng.choices(pieces, k=rng.randint(1, 8)))):
            assert call.fault or isinstance(call.arguments, dict)
