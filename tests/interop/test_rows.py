"""Rows as other tools' documents describe them, each beside the same row in our own form. All were written for this."""

import asyncio
import base64
import copy
import functools
import json
import operator

import pytest
from support import assemble, build_problems, encoded, noise, quick_train, write_lines
from templates import as_trained, wearing

from tapetum.cli import main
from tapetum.errors import RowError, UserError

PNG = base64.b64encode(encoded(noise(0))).decode()
URL = f"data:image/png;base64,{PNG}"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
STOCK = {"name": "stock", "description": "Counts.", "parameters": PARAMETERS}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(item, **more):
    return {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}, **more}


SEEING = {
    "messages": [say("system", "Be brief."), say("user", "<image>Colour?"), say("assistant", "Red.")],
    "images": [URL],
}
TWO_TURNS = {
    "messages": [say("user", "<image>A?"), say("assistant", "a"), say("user", "B?"), say("assistant", "b")],
    "images": [URL],
}
THINKING = {"messages": [say("user", "Prime?"), say("assistant", "No.", reasoning_content="It is 7 times 13.")]}
CALLING = {
    "tools": [{"type": "function", "function": STOCK}],
    "messages": [
        say("user", "Bolts?"),
        say("assistant", "", tool_calls=[call("bolts")]),
        say("tool", "14"),
        say("assistant", "Fourteen."),
    ],
}
TWO_CALLS = {
    "messages": [
        say("user", "Both?"),
        say("assistant", "", tool_calls=[call("bolts"), call("nuts")]),
        say("tool", "14"),
        say("tool", "3"),
        say("assistant", "17"),
    ]
}
ARGUMENTS = json.dumps({"item": "bolts"})
SAME = {
    "OpenAI: a developer message": (
        {"messages": [say("developer", "Be brief."), *SEEING["messages"][1:]], "images": [URL]},
        SEEING,
    ),
    "ms-swift: an image between tags": (
        {"system": "Be brief.", "query": f"<img>{URL}</img>Colour?", "response": "Red."},
        SEEING,
    ),
    "OpenAI: functions and function_call": (
        {
            "functions": [STOCK],
            "messages": [
                say("user", "Bolts?"),
                say("assistant", None, function_call={"name": "stock", "arguments": ARGUMENTS}),
                say("function", "14", name="stock"),
                say("assistant", "Fourteen."),
            ],
        },
        CALLING,
    ),
    "OpenAI: results that came back out of order": (
        {
            "messages": [
                say("user", "Both?"),
                say("assistant", None, tool_calls=[call("bolts", id="a"), call("nuts", id="b")]),
                say("tool", "3", tool_call_id="b"),
                say("tool", "14", tool_call_id="a"),
                say("assistant", "17"),
            ]
        },
        TWO_CALLS,
    ),
    "OpenAI: a logged reply, with a refusal": (
        {
            "messages": [
                say("user", "Hack it."),
                say("assistant", None, refusal="I cannot.", annotations=[], audio=None),
            ]
        },
        {"problem": "Hack it.", "response": "I cannot."},
    ),
    "OpenAI Responses: items": (
        {
            "tools": [{"type": "function", **STOCK}],
            "input": [
                say("user", [{"type": "input_text", "text": "Bolts?"}], type="message"),
                {"type": "function_call", "call_id": "c", "name": "stock", "arguments": ARGUMENTS},
                {"type": "function_call_output", "call_id": "c", "output": "14"},
            ],
            "output": [
                say(
                    "assistant",
                    [{"type": "output_text", "text": "Fourteen.", "annotations": []}],
                    type="message",
                    status="completed",
                )
            ],
        },
        CALLING,
    ),
    "Anthropic: system blocks and a base64 image": (
        {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                say(
                    "user",
                    [
                        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
                        {"type": "text", "text": "Colour?"},
                    ],
                ),
                say("assistant", "Red."),
            ],
        },
        SEEING,
    ),
    "Anthropic: tool_use and input_schema": (
        {
            "tools": [{"name": "stock", "description": "Counts.", "input_schema": PARAMETERS}],
            "messages": [
                say("user", "Bolts?"),
                say("assistant", [{"type": "tool_use", "id": "t", "name": "stock", "input": {"item": "bolts"}}]),
                say("user", [{"type": "tool_result", "tool_use_id": "t", "content": "14"}]),
                say("assistant", "Fourteen."),
            ],
        },
        CALLING,
    ),
    "Anthropic: a thinking block": (
        {
            "messages": [
                say("user", "Prime?"),
                say(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "It is 7 times 13.", "signature": "x"},
                        {"type": "text", "text": "No."},
                    ],
                ),
            ]
        },
        THINKING,
    ),
    "Gemini: contents and a system instruction": (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
            "contents": [
                {
                    "role": "user",
                    "parts": [{"inlineData": {"mimeType": "image/png", "data": PNG}}, {"text": "Colour?"}],
                },
                {"role": "model", "parts": [{"text": "Red."}]},
            ],
        },
        SEEING,
    ),
    "Gemini: function calls": (
        {
            "tools": [{"functionDeclarations": [STOCK]}],
            "contents": [
                {"role": "user", "parts": [{"text": "Bolts?"}]},
                {"role": "model", "parts": [{"functionCall": {"name": "stock", "args": {"item": "bolts"}}}]},
                {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": "14"}}]},
                {"role": "model", "parts": [{"text": "Fourteen."}]},
            ],
        },
        CALLING,
    ),
    "Ollama: images inside a message": (
        {"messages": [say("system", "Be brief."), say("user", "Colour?", images=[PNG]), say("assistant", "Red.")]},
        SEEING,
    ),
    "gpt-oss: thinking": (
        {"messages": [say("user", "Prime?", thinking=None), say("assistant", "No.", thinking="It is 7 times 13.")]},
        THINKING,
    ),
    "a thought both inline and as a field": (
        {
            "messages": [
                say("user", "Prime?"),
                say("assistant", "<think>It is 7 times 13.</think>No.", reasoning="It is 7 times 13."),
            ]
        },
        THINKING,
    ),
    "LLaMA-Factory: Alpaca with a system prompt and images": (
        {"instruction": "<image>Colour?", "input": "", "output": "Red.", "system": "Be brief.", "images": [URL]},
        SEEING,
    ),
    "LLaMA-Factory: Alpaca with history": (
        {"instruction": "B?", "output": "b", "history": [["<image>A?", "a"]], "images": [URL]},
        TWO_TURNS,
    ),
    "LLaMA-Factory: several calls in one turn": (
        {
            "conversations": [
                {"from": "human", "value": "Both?"},
                {"from": "function_call", "value": json.dumps([call("bolts")["function"], call("nuts")["function"]])},
                {"from": "observation", "value": "14"},
                {"from": "observation", "value": "3"},
                {"from": "gpt", "value": "17"},
            ]
        },
        TWO_CALLS,
    ),
    "ms-swift: pairs of human and assistant": (
        {
            "conversation": [{"human": "<image>A?", "assistant": "a"}, {"human": "B?", "assistant": "b"}],
            "images": [URL],
        },
        TWO_TURNS,
    ),
    "ms-swift: loss_scale of 0": (
        {
            "messages": [
                say("user", "A?"),
                say("assistant", "a", loss_scale=0),
                say("user", "B?"),
                say("assistant", "b"),
            ]
        },
        {"messages": [say("user", "A?"), say("assistant", "a", loss=False), say("user", "B?"), say("assistant", "b")]},
    ),
    "ms-swift: system_prompt beside a question": (
        {"system_prompt": "Be brief.", "question": "<image>Colour?", "response": "Red.", "images": [URL]},
        SEEING,
    ),
    "TRL: a prompt column beside the whole conversation": (
        {"prompt": "A?", "prompt_id": "9f", **TWO_TURNS},
        TWO_TURNS,
    ),
    "TRL: parts with an index": (
        {
            "images": [noise(1), noise(0)],
            "messages": [
                say(
                    "user",
                    [
                        {"type": "image", "index": 1, "text": None},
                        {"type": "text", "text": "or", "index": None},
                        {"type": "image", "index": 0, "text": None},
                    ],
                ),
                say("assistant", [{"type": "text", "text": "Red.", "index": None}]),
            ],
        },
        {"problem": "<image>or<image>", "images": [noise(0), noise(1)], "response": "Red."},
    ),
    "The Cauldron: texts": (
        {
            "images": [URL],
            "texts": [
                {"user": "A?", "assistant": "a", "source": "VQAv2"},
                {"user": "B?", "assistant": "b", "source": "VQAv2"},
            ],
        },
        TWO_TURNS,
    ),
    "a reply that is an object": (
        {"messages": [say("user", "Read."), say("assistant", {"total": 3, "tip": None, "paid": True})]},
        {"problem": "Read.", "response": '{"total": 3, "tip": null, "paid": true}'},
    ),
    "a response that has a null": (
        {"problem": "Read.", "response": {"total": 3, "tip": None}},
        {"problem": "Read.", "response": '{"total": 3, "tip": null}'},
    ),
}


@pytest.fixture
def model(checkpoint):
    return wearing(checkpoint("qwen3_5"), "qwen3_5_think")


def pixels(model, row):
    (problem,) = build_problems(assemble(model, [row], method="sft"), "data.train/replies")
    return [item.key for item in problem.prompt.media]


LOGGED = {
    "OpenAI: a logged request and its completion": (
        {
            "request": {"model": "m", "tools": CALLING["tools"], "messages": CALLING["messages"][:-1]},
            "response": {"object": "chat.completion", "choices": [{"index": 0, "message": CALLING["messages"][-1]}]},
        },
        CALLING,
    ),
    "OpenAI: a batch's request and its response": (
        {
            "body": {"input": "Prime?"},
            "response": {"status_code": 200, "body": {"object": "response", "output": THINKING["messages"][1:]}},
        },
        THINKING,
    ),
    "Gemini: a logged answer": (
        {"prompt": "A?", "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": "a"}]}}]}},
        {"prompt": "A?", "response": "a"},
    ),
}


@pytest.mark.parametrize("name", SAME | LOGGED)
def test_a_row_reads_as_its_equal(model, name):
    theirs, ours = (SAME | LOGGED)[name]
    assert as_trained(model, theirs) == as_trained(model, ours) and pixels(model, theirs) == pixels(model, ours)


def test_a_rows_own_template_variables(model):
    row = {"problem": "Prime?", "response": "No."}
    expected = as_trained(model, row, **{"model.template_kwargs.enable_thinking": False})
    assert as_trained(model, {**row, "chat_template_kwargs": {"enable_thinking": False}}) == expected
    assert as_trained(model, {**row, "enable_thinking": False}) == expected != as_trained(model, row)


LETTERED = "Which is north?\nA. Ohio\nB. Maine<"
VQA = {
    "ScienceQA": (
        {"choices": ["Ohio", "Maine"], "answer": 1, "hint": "See the map.", "solution": "It is."},
        f"See the map.\n{LETTERED}",
        "B",
    ),
    "AI2D": ({"options": ["Ohio", "Maine"], "answer": "1"}, LETTERED, "B"),
    "MMMU": ({"options": "['Ohio', 'Maine']", "answer": "B"}, LETTERED, "B"),
    "MMBench": ({"A": "Ohio", "B": "Maine", "C": "nan", "D": None, "answer": "B"}, LETTERED, "B"),
    "A-OKVQA": ({"choices": ["Ohio", "Maine"], "correct_choice_idx": 1}, LETTERED, "B"),
    "ARC": ({"choices": {"text": ["Ohio", "Maine"], "label": ["A", "B"]}, "answerKey": "B"}, LETTERED, "B"),
    "ARC, from 1": ({"choices": {"text": ["Ohio", "Maine"], "label": ["1", "2"]}, "answerKey": "1"}, LETTERED, "A"),
    "by letter": ({"options": {"A": "Ohio", "B": "Maine", "C": None}, "answer": "B"}, LETTERED, "B"),
    "by letter, in a CSV cell": ({"options": "{'A': 'Ohio', 'B': 'Maine'}", "answer": "(B)"}, LETTERED, "B"),
    "by letter, out of order": ({"options": {"B": "Maine", "A": "Ohio"}, "answer": "B"}, LETTERED, "B"),
    "SEED-Bench": ({"choice_a": "Ohio", "choice_b": "Maine", "answer": "B"}, LETTERED, "B"),
    "MVBench": ({"candidates": ["Ohio", "Maine"], "answer": "B"}, LETTERED, "B"),
    "DocVQA": ({"answers": ["Maine", "ME"]}, "Which is north?<", ["Maine", "ME"]),
    "VQAv2": (
        {"multiple_choice_answer": "maine", "answers": [{"answer": "ohio", "answer_id": 1}]},
        "Which is north?<",
        "maine",
    ),
    "SQuAD": ({"answers": {"text": ["Maine"], "answer_start": [7]}}, "Which is north?<", ["Maine"]),
    "ChartQA": ({"label": ["Maine"], "human_or_machine": 0}, "Which is north?<", ["Maine"]),
}


@pytest.mark.parametrize("name", VQA)
def test_the_hubs_question_sets(checkpoint, name):
    columns, text, answer = VQA[name]
    (problem,) = build_problems(assemble(checkpoint(), [{"question": "Which is north?", **columns}]))
    assert f"user\n{text}" in problem.text and problem.task.answer == answer


@pytest.mark.parametrize(
    ("options", "given", "in_other_rows", "answer"),
    [
        (["1", "2", "3"], "1", "0", "B"),
        (["1", "2", "3"], "1", "Ohio", "1"),
        (["1", "2", "3"], 1, 0, "B"),
        (["1", "2", "3"], 1, "Ohio", 1),
        (["C", "A", "B"], "A", "B", "A"),
        (["C", "A", "B"], "A", "Ohio", "A"),
    ],
)
def test_an_answer_with_two_readings_follows_its_set(checkpoint, options, given, in_other_rows, answer):
    other = {"question": "North?", "options": ["Ohio", "Maine"], "answer": in_other_rows}
    rows = [{"question": "Which?", "options": options, "answer": given}, other]
    problem = build_problems(assemble(checkpoint(), rows))[0]
    assert problem.task.answer == answer
    assert (f"A. {options[0]}" in problem.text) == (in_other_rows != "Ohio")


def test_score_reads_such_an_answer_as_training_does(tmp_path, capsys):
    rows = [
        {"question": "Legs?", "options": ["1", "2", "3"], "answer": "1", "response": "B"},
        {"question": "North?", "options": ["Ohio", "Maine"], "answer": "1", "response": "A"},
    ]
    assert main(["score", str(write_lines(tmp_path / "rows.jsonl", rows)), "reward=exact_match"]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"problem": "<audio>Who?", "response": "Ann.", "audios": ["a.wav"]}, "audios"),
        ({"prompt": "A?", "response": {"choices": [{"message": say("assistant", "a")}] * 2}}, "choices"),
        ({"prompt": "A?", "response": "a", "image_url": "https://example.org/get?id=3"}, "image_url"),
        ({"prompt": "A?", "response": "a", "meta": {"image": URL}}, "meta.image"),
        ({"prompt": "Sky?", "completion": "Green.", "label": False}, "label"),
        ({"messages": [say("user", "A?"), say("assistant", "a", loss_scale=2.0)]}, "loss_scale"),
        ({"messages": [say("user", "A?", attachments=["a.pdf"]), say("assistant", "a")]}, "attachments"),
        ({"messages": [say("user", "A?"), say("assistant", "<think>one</think>a", reasoning="another")]}, "thought"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_stops_the_run_by_name(model, row, named):
    with pytest.raises(UserError, match=named):
        assemble(model, [row], method="sft").problems("data.train/replies").vet()


def places(value, path=()):
    """Of every object within a row, but for those whose keys are the user's own data."""
    if isinstance(value, dict):
        yield path
    own = ("arguments", "args", "input", "parameters", "input_schema", "cache_control")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key not in own or not path:
            yield from places(item, (*path, key))


@pytest.mark.parametrize("name", SAME)
def test_an_unknown_field_is_used_or_named(model, name):
    """In turn, each object of the row gets one. A whole column is named among those that the model is not shown."""
    rows = []
    for path in places(SAME[name][0]):
        rows.append(copy.deepcopy(SAME[name][0]))
        functools.reduce(operator.getitem, path, rows[-1])["novel"] = "worth"
    parts = assemble(model, rows, method="sft")
    dataset = parts.problems("data.train/replies")
    for number, path in enumerate(places(SAME[name][0])):
        if path:
            built = asyncio.run(dataset.build(number))
            assert "novel" in (str(built) if isinstance(built, RowError) else built.text + built.replies[0].text), path
    (alone,) = assemble(model, rows[:1], method="sft").problems("data.train/replies").sets
    alone.vet()
    assert alone.roles.endswith("novel")


def test_a_field_can_be_left_out_on_purpose(model):
    row = {"messages": [say("user", "A?", mood="calm"), say("assistant", "a", weight=0.5)], "audios": ["a.wav"]}
    assert as_trained(model, row, **{"data.ignore": "mood,weight,audios"}) == as_trained(
        model, {"problem": "A?", "response": "a"}
    )
    row = {"question": "North?", "options": ["Ohio", "Maine"], "answer": "B"}
    for keys, count in (({"data.ignore": "options"}, 0), ({"data.template": "{{ content }} {{ options | join }}"}, 1)):
        assert build_problems(assemble(model, [row], **keys))[0].text.count("Maine") == count


def test_a_runs_first_lines_say_what_each_column_does(checkpoint, tmp_path, caplog):
    quick_train(checkpoint(), [{"Question": "?", "image": noise(0), "solution": "1", "level": 3}], tmp_path, steps=1)
    said = "data.train: prompt from question; answer from solution; images from image; not shown to the model: level"
    assert said in caplog.text
