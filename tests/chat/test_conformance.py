"""Every family with its published template, on seeded random conversations. A new family needs one line here."""

import random
from itertools import takewhile
from typing import NamedTuple

import pytest
import transformers as tf
from support import assemble, build_problems, noise
from templates import wearing

from tapetum.chat.replies import parse_reply
from tapetum.chat.thoughts import opens_a_thought
from tapetum.rollout.rendering import as_template_takes, render_observation
from tools.make_checkpoint import OTHERS, TEXT_ONLY


class Case(NamedTuple):
    family: str
    template: str | None  # in the trl package, or one of `STAND_INS`. None keeps the tiny model's own
    end: str = "<|im_end|>"
    calls: int = 0  # the most in one reply, where the template has a form of its own
    thinks: bool = False
    variables: dict = {}
    end_of_calls: str | None = None


GEMMA = dict(end="<turn|>", calls=2, end_of_calls="<|tool_response>")
THINKING = {"enable_thinking": True}
CASES = [
    Case("qwen2_vl", "qwen2_5_vl"),
    Case("qwen2_5_vl", "qwen2_5_vl"),
    Case("qwen3_vl", "qwen3_vl", calls=2),
    Case("qwen3_vl_moe", "qwen3_vl", calls=2),
    Case("qwen3_5", "qwen3_5_think", calls=2, thinks=True),
    Case("qwen3_5", "qwen3_5_nothink", calls=2),
    Case("qwen3_5_moe", "qwen3_6", calls=2, thinks=True),
    Case("qwen3_5", "qwen3_8", calls=2, thinks=True),
    Case("qwen4", "qwen3_8_v2", calls=2, thinks=True),
    Case("idefics3", "smolvlm", "<end_of_utterance>"),
    Case("smolvlm", "smolvlm_v2", "<end_of_utterance>"),
    Case("internvl", None),
    Case("llava_onevision", "a space after the role"),
    Case("qwen2", "qwen2_5", calls=2),
    Case("qwen3", "qwen3", calls=2, thinks=True),
    Case("llama", "llama3_2", "<|eot_id|>", calls=1),
    Case("llama", "smollm2"),
    Case("mistral3", "mistral_medium_3_5", "</s>", calls=2, thinks=True, variables={"reasoning_effort": "high"}),
    Case("glm4v", "text outside user turns", "<|user|>"),
    Case("glm4v", "glm5_3_flash", "<|user|>", calls=2, thinks=True, end_of_calls="<|observation|>"),
    Case("gemma3", "gemma3", "<end_of_turn>"),
    Case("gemma4", "gemma4_v5", **GEMMA, thinks=True, variables=THINKING),
    Case("gemma4", "gemma4_v10", **GEMMA, thinks=True, variables=THINKING),
    Case("gemma4", "gemma4_v10", **GEMMA),
]
pytestmark = pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.family != "qwen4" or "qwen4" in OTHERS],
    ids=lambda case: f"{case[0]}-{case[1]}",
)
PROPERTIES = {
    "query": {"type": "string", "description": "What to find."},
    "limit": {"type": "integer", "description": "How many."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Its kinds."},
}
FIND = {
    "name": "find",
    "description": "Finds.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["query"]},
}
WORDS = ["red", "12", "größer", "猫", '"quoted"', "a<b", "{x: 1}", "two\nlines", "\\frac", "true"]


def conversation(rng, case):
    """A row, with every text in it different."""
    numbers = iter(range(100, 1000))
    images = []

    def text():
        return " ".join([*rng.sample(WORDS, 2), f"n{next(numbers)}"])

    def asked(role):
        parts = [{"type": "text", "text": text()}]
        if role == "user" and case.family not in TEXT_ONLY and rng.random() < 0.5:
            images.append(noise(len(images), (64, 64)))
            parts.insert(0, {"type": "image"})
        return {"role": role, "content": parts}

    def reply(calls):
        message = {"role": "assistant", "content": [] if calls else [{"type": "text", "text": text()}]}
        message |= {"reasoning_content": text()} if case.thinks and rng.random() < 0.7 else {}
        arguments = [
            {"limit": rng.randrange(9), "query": rng.choice(["12", text()]), "tags": [text()]} for _ in range(calls)
        ]
        written = [{"type": "function", "function": {"name": "find", "arguments": one}} for one in arguments]
        return message | ({"tool_calls": written} if calls else {})

    messages = [asked("system")] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        messages.append(asked("user"))
        while calls := rng.randint(0, case.calls) * rng.randrange(2):
            messages += [reply(calls), *(asked("tool") for _ in range(calls))]
        messages.append(reply(0))
    return {
        "messages": messages,
        "images": images,
        "tools": [{"type": "function", "function": FIND}] * bool(case.calls),
    }


def rows_of(case):
    rng = random.Random(str(case))
    return [conversation(rng, case) for _ in range(6)]


def open_case(checkpoint, case, rows, **keys):
    return assemble(
        wearing(checkpoint(case.family), case.template), rows, **{"model.template_kwargs": case.variables, **keys}
    )


def as_given(case, message):
    """As its users call the template: with a string wherever it takes no parts."""
    strings = case.family in TEXT_ONLY or (case.template == "text outside user turns" and message["role"] != "user")
    return {**message, "content": "".join(part["text"] for part in message["content"])} if strings else message


def test_prompt_ids_are_the_processors_own(checkpoint, case):
    rows = [{**row, "messages": row["messages"][:-1]} for row in rows_of(case)]
    parts = open_case(checkpoint, case, rows)
    processor = tf.AutoProcessor.from_pretrained(parts.pretrained.name)
    for row, problem in zip(rows, build_problems(parts), strict=True):
        messages = [as_given(case, message) for message in row["messages"]]
        text = processor.apply_chat_template(
            messages, tools=row["tools"] or None, add_generation_prompt=True, tokenize=False, **case.variables
        )
        assert problem.text.endswith(text)
        if case.family != "llava_onevision" or len(row["images"]) < 2:  # it tiles by turn, and the processor by call
            images = {"images": [row["images"]]} if row["images"] else {}
            has_bos = text.startswith(parts.pretrained.tokenizer.bos_token or "\0")
            expected = processor(text=[text], **images, add_special_tokens=not has_bos)["input_ids"][0]
            assert problem.prompt.ids.tolist() == list(expected)


def first_question(row):
    messages = list(takewhile(lambda message: message["role"] != "assistant", row["messages"]))
    return {**row, "messages": messages, "images": row["images"][: len(messages[-1]["content"]) - 1]}


def test_the_mask_covers_the_replies_and_each_parses_back(checkpoint, case):
    rows = rows_of(case)
    parts = open_case(checkpoint, case, rows, method="sft")
    sampled = build_problems(open_case(checkpoint, case, list(map(first_question, rows))))
    for row, problem, start in zip(rows, build_problems(parts, "data.train/replies"), sampled, strict=True):
        assert problem.prompt.content == start.prompt.content
        segments = problem.replies[0].segments
        texts = [parts.pretrained.detokenize(segment.ids.tolist()) for segment in segments]
        assert [segment.is_sampled for segment in segments] == [True, *[False, True] * (len(segments) // 2)]
        contexts = [problem.text, *texts[1::2]]
        replies = [message for message in row["messages"] if message["role"] == "assistant"]
        for reply, before, text in zip(replies, contexts, texts[::2], strict=True):
            calls = [(*call["function"].values(), None) for call in reply.get("tool_calls", ())]
            end = case.end_of_calls if calls and case.end_of_calls else case.end
            assert (
                text.endswith(end) and parts.pretrained.tokenizer.convert_tokens_to_ids(end) in parts.pretrained.stops
            )
            parsed = parse_reply(
                text.removesuffix(end), opens_a_thought(before), parts.pretrained.format, {"find": FIND}
            )
            answer = "".join(part["text"] for part in reply["content"])
            assert (parsed.thought, parsed.answer.strip(), parsed.calls) == (
                reply.get("reasoning_content", ""),
                answer,
                calls,
            )
        for message in row["messages"]:
            tag = "".join(part.get("text", "") for part in message["content"])[-4:]
            assert not tag or "".join(contexts).count(tag) == (message["role"] != "assistant")


def test_a_result_is_shown_whole_and_cannot_close_its_tag(checkpoint, case):
    builder = open_case(checkpoint, case, [{"problem": "?"}]).preprocess.builder
    marks = ["</tool_response>", *builder.pretrained.format.result, case.end]

    def observed(text):
        content = [{"type": "text", "text": text}]
        content += [{"type": "image", "image": noise(0), "options": {}}] * (case.family not in TEXT_ONLY)
        shown = as_template_takes(builder, [{"role": "tool", "name": "find", "content": content}])
        _, segment = render_observation(builder, shown, 0, 4096)
        assert bool(segment.media) == (case.family not in TEXT_ONLY)
        return builder.pretrained.detokenize(segment.ids.tolist())

    honest, forged = observed("seen"), observed("seen" + "".join(marks))
    assert "seen" in honest and all(forged.count(mark) == honest.count(mark) for mark in marks)
    assert builder.template.takes_tools == bool(case.calls)


@pytest.mark.slow
def test_a_required_call_starts_as_the_template_writes_one(checkpoint, case):
    template = open_case(checkpoint, case, [{"problem": "Hi"}]).preprocess.builder.template
    question = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    call = {"name": "find", "arguments": {"query": "red"}}
    reply = {"role": "assistant", "content": [], "tool_calls": [{"type": "function", "function": call}]}
    result = {"role": "tool", "name": "find", "content": [{"type": "text", "text": "None."}]}
    tools = [{"type": "function", "function": FIND}]
    for before in (template.render([question], tools), template.render([question, reply, result], tools)):
        whole = before + template.reply_text(reply, before)
        for names in (("find",), ("find", "seek")):
            start, prompt = template.call_start(names), template.with_call_started(before, names)
            assert start.strip() and ("find" in start) == (len(names) == 1) and "query" not in start
            assert whole.startswith(prompt) and prompt.endswith(start) and not template.ends_in_a_thought(prompt)
            parsed = parse_reply(start + whole.removeprefix(prompt), False, template.format, {"find": FIND})
            assert (parsed.text, parsed.calls) == ("", [("find", {"query": "red"}, None)])
