"""The endpoint's side of OpenAI's Responses API, through the real client."""

import base64
import copy
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from own_loops import image_part
from scripted import CALLS, HI, PARAMETERS, TOOLS, scripted
from support import encoded, noise
from templates import wearing

from tapetum.endpoint import responses
from tapetum.endpoint.requests import Refusal, read_body

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
URL = image_part(noise(0))["image_url"]["url"]


def streamed(served, **asked):
    """Every event has to be what the client's types say."""
    events = list(served.client.responses.create(model="m", stream=True, **asked))
    for number, event in enumerate(events):
        assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    return events


@pytest.mark.parametrize(("template", "stream"), [("qwen3_vl", False), ("qwen3_5_think", True)])
def test_items_come_back_with_a_results_image_and_the_sampled_ids_go_on(checkpoint, template, stream):
    with scripted(wearing(checkpoint(), template), CALLS[template] + "<|im_end|>", "Sunny.<|im_end|>") as served:
        asked = {"model": "m", "instructions": "Be brief.", "tools": FLAT_TOOLS}
        if stream:
            with served.client.responses.stream(input="Hi", **asked) as events:
                first = events.get_final_response()
        else:
            first = Response.model_validate(served.client.responses.create(input="Hi", **asked).to_dict())
        *thoughts, _, call = first.output
        assert [item.content[0].text for item in thoughts] == ["Hm."] * stream and first.output_text == "Let me look."
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Köln", "days": 2})
        picture = [{"type": "input_image", "image_url": URL, "detail": "auto"}]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": picture}
        served.client.responses.create(input=[*HI, *first.output, result], **asked)
        episode = served.finish()
    assert len(episode.windows) == len(served.engine.prefilled) == len(episode.media) == 1
    assert served.shown(episode.ids).startswith(CALLS[template] + "<|im_end|>\n<|im_start|>user\n<tool_response>")


def test_a_request_gives_the_prompt_of_the_same_chat(checkpoint):
    pdf = f"data:application/pdf;base64,{base64.b64encode(encoded(noise(1), 'PDF')).decode()}"
    schema = {"name": "a", "schema": {"type": "object"}, "strict": True}
    parts = [{"type": "input_file", "filename": "a.pdf", "file_data": pdf}, {"type": "input_text", "text": "Hi"}]
    chat_parts = [{"type": "file", "file": {"file_data": pdf}}, {"type": "text", "text": "Hi"}]
    with scripted(wearing(checkpoint(), "qwen3_5_think"), *["{}<|im_end|>"] * 2) as served:
        response = served.client.responses.create(
            model="m",
            instructions="Be brief.",
            input=[{"role": "user", "content": parts}],
            tools=FLAT_TOOLS,
            text={"format": {"type": "json_schema", **schema}, "verbosity": "low"},
            reasoning={"effort": "none"},
            include=["reasoning.encrypted_content"],
        )
        completion = served.ask(
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": chat_parts}],
            tools=TOOLS,
            response_format={"type": "json_schema", "json_schema": schema},
            reasoning_effort="none",
        )
    ours, chats = served.engine.prefilled
    assert ours.content == chats.content and len(ours.media) == 1
    assert response.output_text == "{}" and response.usage.total_tokens == completion.usage.total_tokens


def test_the_joined_deltas_equal_the_items(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.endpoint.drafts._CHUNK_SECONDS", 0.001)
    said = CALLS["qwen3_5_think"].replace("Let me look.", "Let me look 🙂 at it for a while.")
    with scripted(wearing(checkpoint(), "qwen3_5_think"), said, seconds=0.002) as served:
        events = streamed(served, input="Hi", tools=FLAT_TOOLS)
    thought, message, call = items = events[-1].response.output
    for place, text in enumerate([thought.content[0].text, message.content[0].text, call.arguments]):
        own = [event for event in events if getattr(event, "output_index", None) == place]
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        assert own[0].item.id == items[place].id and own[-1].item == items[place]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_a_named_call_and_a_token_limit_are_honoured(checkpoint):
    with scripted(wearing(checkpoint(), "qwen3_vl"), '"days": 2}}\n</tool_call>', "A long reply") as served:
        named = {"type": "function", "name": "weather"}
        (call,) = streamed(served, input="Hi", tools=FLAT_TOOLS, tool_choice=named)[-1].response.output
        served.client.responses.create(model="m", input="Hi", max_output_tokens=3)
        assert call.arguments == '{"days": 2}' and len(served.finish().turns[1]) == 3


def test_what_cannot_be_honoured_is_refused_by_name_and_costs_no_turn(checkpoint):
    def showing(**part):
        return {"input": [{"role": "user", "content": [part]}]}

    faults = [
        ({"previous_response_id": "resp_1"}, "previous_response_id.*whole history"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"max_tool_calls": 1}, "max_tool_calls"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"extra_body": {"n": 2}}, "n is a parameter of"),
        ({"tools": [{"type": "web_search"}]}, "a function with a name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": 1}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "needs a role"),
        (showing(type="input_image", file_id="file-1"), "not opened"),
        (showing(type="input_file", file_url="a.pdf"), "not opened"),
    ]
    with scripted(checkpoint(), "Yes", **{"rollout.max_turns": 1}) as served:
        for parameters, message in faults:
            with pytest.raises(openai.BadRequestError, match=message):
                served.client.responses.create(**{"model": "m", "input": "Hi", **parameters})
        assert served.client.responses.create(model="m", input="Hi", store=False).output_text == "Yes"


def test_a_field_of_any_other_type_is_read_or_refused():
    parts = [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": URL}]
    body = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": parts},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": parts},
        ],
        "tools": FLAT_TOOLS,
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": {"type": "json_schema", "strict": True, "schema": PARAMETERS, "description": "A stay."}},
        "reasoning": {"effort": "low"},
    }

    def changed(value):
        yield from (None, 1, True, "", "a", [], [[1]], {}, {"a": []})
        for key, item in (
            value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
        ):
            for other in changed(item):
                (whole := copy.copy(value))[key] = other
                yield whole

    refused = 0
    for other in changed(body):
        try:
            responses.read(read_body(json.dumps(other).encode()))
        except Refusal:
            refused += 1
    assert refused > 100 and responses.read(body).required == ("weather",)
