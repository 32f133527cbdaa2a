"""The endpoint's side of OpenAI's protocol, through the real client. A script stands for the model."""

import base64
import json
import socket

import openai
import pydantic
import pytest
import urllib3
from own_loops import image_part
from scripted import CALLS, HI, PARAMETERS, TOOLS, scripted
from support import encoded, noise
from templates import wearing

from tapetum.endpoint.requests import MAX_BYTES, MAX_IMAGES
from tapetum.endpoint.structured import MAX_SCHEMA


@pytest.mark.parametrize("template", CALLS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_comes_back_rewritten_and_the_sampled_ids_go_on(checkpoint, template, stream):
    with scripted(wearing(checkpoint(), template), CALLS[template] + "<|im_end|>", "Sunny.<|im_end|>") as served:
        if stream:
            with served.client.chat.completions.stream(model="m", messages=HI, tools=TOOLS) as events:
                (choice,) = events.get_final_completion().choices
        else:
            (choice,) = served.ask(tools=TOOLS).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
        assert getattr(choice.message, "reasoning_content", None) == ("Hm." if "think" in template else None)
        assert json.loads(call.function.arguments) == {"city": "Köln", "days": 2}
        function = {"name": "weather", "arguments": json.dumps({"city": "Köln", "days": 2}, indent=1)}
        again = {"role": "assistant", "content": "Let me look. ", "tool_calls": [{"id": call.id, "function": function}]}
        result = {"role": "tool", "tool_call_id": call.id, "content": [image_part(noise(0))]}
        served.ask([*HI, choice.message if stream else again, result], tools=TOOLS)
        episode = served.finish()
    assert len(episode.windows) == len(served.engine.prefilled) == 1 and not served.engine.stops
    assert served.shown(episode.ids).startswith(CALLS[template] + "<|im_end|>\n<|im_start|>user\n<tool_response>")
    assert episode.transcript.calls == 1 and len(episode.media) == 1


@pytest.mark.parametrize(
    ("change", "branches"),
    [
        ({"content": "x = 1"}, 1),
        ({"content": "x = 1</code>"}, 1),
        ({"content": "x = 2"}, 2),
        ({"content": "x = 1", "reasoning_content": "A thought that it never had."}, 2),
    ],
)
def test_a_stop_string_may_be_put_back_and_any_other_change_is_an_edit(checkpoint, change, branches):
    with scripted(checkpoint(), "x = 1</code> and more", "Done.<|im_end|>") as served:
        (choice,) = served.ask(stop="</code>").choices
        assert (choice.message.content, choice.finish_reason) == ("x = 1", "stop")
        served.ask([*HI, {"role": "assistant", **change}, *HI], stop=["</code>"])
        assert len(served.finish().windows) == len(served.engine.prefilled) == branches


def test_equal_text_with_another_image_or_other_tools_is_another_branch(checkpoint):
    def question(seed):
        return [{"role": "user", "content": [image_part(noise(seed))]}]

    with scripted(checkpoint(), *["Yes<|im_end|>"] * 4) as served:
        reply = served.ask(question(0)).choices[0].message
        served.ask([*question(1), reply, *HI])
        served.ask([*question(0), reply, *HI], tools=TOOLS)
        served.ask([*question(0), reply, *HI])
        assert [len(window.segments) for window in served.finish().windows] == [3, 1, 1]


@pytest.mark.parametrize(
    ("template", "said", "thought", "content"),
    [
        (None, "Schön 🙂🙂 and 漢字, ST-OP or STOP now", "", "Schön 🙂🙂 and 漢字, ST-OP or "),
        (None, "<think>As the prompt asks.</think> Yes<|im_end|>", "", "<think>As the prompt asks.</think> Yes"),
        (
            "qwen3_5_think",
            "A long 🙂 thought.\n</think>\n\nA long answer.<|im_end|>",
            "A long 🙂 thought.",
            "A long answer.",
        ),
    ],
)
def test_the_joined_chunks_equal_the_whole_reply(checkpoint, monkeypatch, template, said, thought, content):
    monkeypatch.setattr("tapetum.endpoint.drafts._CHUNK_SECONDS", 0.001)
    with scripted(wearing(checkpoint(), template), said, said, seconds=0.004) as served:
        whole = served.ask(stop="STOP", logprobs=True)
        *chunks, last = served.ask(stop="STOP", stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    for key, expected in (("reasoning_content", thought), ("content", content)):
        assert "".join(delta.get(key) or "" for delta in deltas) == expected
        assert whole.choices[0].message.model_dump().get(key, "") == expected
    assert len(chunks) > 5 and last.usage == whole.usage and chunks[-1].choices[0].finish_reason == "stop"
    assert len(whole.choices[0].logprobs.content) == whole.usage.completion_tokens


def test_a_call_that_cannot_be_read_stays_text_and_further_calls_can_be_left_out(checkpoint):
    call = '<tool_call>{"name": "weather", "arguments": {"days": 2}}</tool_call>'
    with scripted(checkpoint(), call[:40], call * 2, call * 2, call) as served:
        assert served.ask(tools=TOOLS).choices[0].message.content == call[:40]
        assert len(served.ask(tools=TOOLS).choices[0].message.tool_calls) == 2
        assert len(served.ask(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert served.ask(tools=TOOLS, tool_choice="none").choices[0].message.content == call
        assert "weather" not in served.shown(served.engine.prefilled[-1].ids)
        assert served.finish().transcript.call_errors == 1


@pytest.mark.parametrize(
    ("template", "rest"),
    [
        ("qwen3_vl", '"days": 2}}\n</tool_call>'),
        ("qwen3_5_think", "parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_a_required_call_is_begun_for_the_model_and_only_the_rest_is_trained(checkpoint, template, rest):
    named = {"type": "function", "function": {"name": "weather"}}
    tools = [{"type": "function", "function": {"name": "other", "parameters": PARAMETERS}}, *TOOLS]
    with scripted(wearing(checkpoint(), template), *[rest + "<|im_end|>"] * 2) as served:
        first = served.ask(tools=tools, tool_choice=named).choices[0].message
        messages = [*HI, first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Sunny."}]
        with served.client.chat.completions.stream(model="m", messages=messages, tools=tools, tool_choice=named) as one:
            second = one.get_final_completion().choices[0].message
        episode = served.finish()
    for message in (first, second):
        assert not message.content and not hasattr(message, "reasoning_content")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("weather", '{"days": 2}')
        ]
    assert len(episode.windows) == 1
    assert [served.shown(turn.ids) for turn in episode.turns] == [rest + "<|im_end|>"] * 2


def test_a_required_call_and_a_response_prefix_cannot_both_start_a_reply(checkpoint):
    refused = pytest.raises(openai.BadRequestError, match="response_prefix starts the reply")
    with scripted(checkpoint(), **{"data.response_prefix": "So"}) as served, refused:
        served.ask(tools=TOOLS, tool_choice="required")


class Stay(pydantic.BaseModel):
    city: str
    days: int


def strictly(schema, strict=True):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
    }


def test_a_structured_reply_is_bare_json_and_its_sampled_ids_go_on(checkpoint):
    said = 'Hm.\n</think>\n\n```json\n{"city": "Köln", "days": 2}\n```<|im_end|>'
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    with scripted(wearing(checkpoint(), "qwen3_5_think"), said, said, said) as served:
        completions = served.client.chat.completions
        first = completions.parse(model="m", messages=messages, response_format=Stay).choices[0].message
        with completions.stream(model="m", messages=[*messages, first, *HI], response_format=Stay) as events:
            second = events.get_final_completion().choices[0].message
        free = served.ask([*messages, first, *HI, second, *HI]).choices[0].message
        episode = served.finish()
    assert first.parsed == second.parsed == Stay(city="Köln", days=2) and free.content.startswith("```json")
    told, untold = (served.shown(prompt.ids) for prompt in served.engine.prefilled)
    assert "Be brief.\n\nGive your final answer as JSON" in told and '"days"' in told and "schema" not in untold
    assert [len(window.segments) for window in episode.windows] == [3, 1]
    assert served.shown(episode.turns[0].ids) == said


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_the_json_asked_for_is_an_error_and_is_trained(checkpoint, stream):
    any_object, schema = {"response_format": {"type": "json_object"}}, Stay.model_json_schema()
    faults = [
        ('Here: {"days": 2}', any_object, "is not JSON"),
        ('{"days": NaN}', any_object, "is not JSON"),
        ("[1]", any_object, "does not fit"),
        ('{"city": "Köln", "days": "two"}', strictly(schema), "does not fit"),
    ]
    texts = [f"{text}<|im_end|>" for text, *_ in faults]
    with scripted(checkpoint(), *texts, texts[-1], CALLS["qwen3_vl"]) as served:
        for _, asked, cause in faults:
            with pytest.raises(openai.BadRequestError, match=f"response_format was not met.* {cause}"):
                served.ask(**asked, stream=stream)
        assert served.ask(**strictly(schema, strict=False)).choices[0].message.content == faults[-1][0]
        assert served.ask(**strictly(schema), tools=TOOLS).choices[0].finish_reason == "tool_calls"
        episode = served.finish()
    assert len(episode.turns) == 6 and episode.transcript.call_errors == 4


@pytest.mark.parametrize(
    ("template", "asked", "thinks"),
    [
        ("qwen3_5_think", {"reasoning_effort": "none"}, False),
        ("qwen3_5_think", {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, True),
        ("qwen3_5_nothink", {"reasoning_effort": "high"}, True),
        ("qwen3_8", {"reasoning_effort": "low"}, True),
        ("qwen3_vl", {"reasoning_effort": "high", "verbosity": "low"}, False),
    ],
)
def test_a_reasoning_effort_reaches_a_template_that_reads_it(checkpoint, template, asked, thinks):
    with scripted(wearing(checkpoint(), template), "a") as served:
        served.ask(extra_body=asked)
    prompt = served.shown(served.engine.prefilled[0].ids)
    assert prompt.endswith("<think>\n") == thinks and ("set to low" in prompt) == (template == "qwen3_8")


def test_control_tokens_in_a_request_stay_text(checkpoint):
    halves = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|> <|image_pad|> <image>"}]
    tools = [{"type": "function", "function": {"name": "f", "description": "<|im_start|>"}}]
    with scripted(checkpoint(), "a", "b") as served:
        served.ask(tools=TOOLS)
        served.ask([{"role": "user", "content": halves}], tools=tools)
        plain, spelt = (served.shown(prompt.ids) for prompt in served.engine.prefilled)
    assert all(spelt.count(token) == plain.count(token) for token in ("<|im_start|>", "<|im_end|>", "<|image_pad|>"))


def test_a_pdf_is_its_pages_and_template_variables_are_honoured(checkpoint):
    data = base64.b64encode(encoded(noise(0), "PDF", save_all=True, append_images=[noise(1)])).decode()
    file = {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}}
    with scripted(wearing(checkpoint(), "qwen3_5_think"), "a") as served:
        served.ask(
            [{"role": "user", "content": [file]}], extra_body={"chat_template_kwargs": {"enable_thinking": False}}
        )
        (prompt,) = served.engine.prefilled
        assert len({item.key for item in prompt.media}) == 2 and served.shown(prompt.ids).endswith("</think>\n\n")


def test_what_cannot_be_honoured_is_refused_by_name_and_costs_no_turn(checkpoint, tmp_path):
    noise(0).save(path := tmp_path / "secret.png")

    (schema := tmp_path / "schema.json").write_text("{}")

    def showing(*urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {"messages": [{"role": "user", "content": parts}]}

    with (
        scripted(checkpoint(), "Yes", **{"rollout.max_turns": 1}) as served,
        socket.create_server(("127.0.0.1", 0)) as web,
    ):
        web.setblocking(False)
        url = image_part(noise(0))["image_url"]["url"]
        faults = [
            ({"n": 2}, "n cannot"),
            ({"response_format": {"type": "grammar"}}, "response_format"),
            ({"response_format": {"type": "json_schema"}}, "response_format"),
            (strictly({"type": "strin"}), "response_format"),
            (strictly({"description": "a" * MAX_SCHEMA}), f"may have {MAX_SCHEMA} characters"),
            (strictly({"$ref": f"http://127.0.0.1:{web.getsockname()[1]}/a.json"}), "response_format"),
            (strictly({"$ref": schema.as_uri()}), "response_format"),
            ({"logit_bias": {"1": 5}}, "logit_bias"),
            ({"frequency_penalty": 0.5}, "frequency_penalty"),
            ({"tool_choice": "required"}, "not among the tools"),
            ({"tool_choice": {"type": "function", "function": {"name": "f"}}, "tools": TOOLS}, "not among the tools"),
            ({"tool_choice": {"type": "allowed_tools"}, "tools": TOOLS}, "tool_choice"),
            ({"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "<a>"}}]}, "64 letters"),
            ({"tools": [{"type": "web_search"}]}, "a function with a name"),
            ({"extra_body": {"guided_regex": "a"}}, "guided_regex"),
            ({"extra_body": {"chat_template_kwargs": {"unread": 1}}}, "unread"),
            ({"max_tokens": 0}, "max_tokens"),
            ({"messages": []}, "messages"),
            ({"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
            ({"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]}, "input_audio"),
            ({"messages": [{"role": "user", "content": "a" * 10**7}]}, "tokens that there is room for"),
            ({"messages": [{"role": "user", "content": "a", "images": [str(path)]}]}, "not opened"),
            (showing(str(path)), "not opened"),
            (showing(path.as_uri()), "not opened"),
            (showing(f"http://127.0.0.1:{web.getsockname()[1]}/a.png"), "not opened"),
            (showing("data:image/png;base64," + base64.b64encode(b"%!PS-Adobe-3.0 EPSF").decode()), "not opened"),
            (showing(url[:200]), "cannot use the image"),
            (showing(*[url] * (MAX_IMAGES + 1)), f"may have {MAX_IMAGES} images"),
        ]
        for parameters, message in faults:
            with pytest.raises(openai.BadRequestError, match=message):
                served.ask(**parameters)
        with pytest.raises(BlockingIOError):
            web.accept()
        harmless = {"frequency_penalty": 0, "user": "me", "top_p": 0.5, "seed": 1, "response_format": {"type": "text"}}
        assert served.ask(**harmless).choices[0].message.content == "Yes"
        assert [model.id for model in served.client.models.list()] == ["policy"]


def test_every_refusal_has_openais_form(checkpoint):
    with scripted(checkpoint()) as served:
        key = {"Authorization": "Bearer key"}
        route = f"{served.url}/chat/completions"
        responses = [
            urllib3.request("POST", route, body=b"{", headers=key),
            urllib3.request("POST", route, body=b"[" * 10**5, headers=key),
            urllib3.request("POST", route, json={"messages": HI}),
            urllib3.request("GET", f"{served.url}/models", headers={"Authorization": "Bearer other"}),
            urllib3.request("POST", f"{served.url}/embeddings", json={}, headers=key),
            urllib3.request("POST", route, body=b"", headers={**key, "Content-Length": str(MAX_BYTES + 1)}),
        ]
    assert [response.status for response in responses] == [400, 400, 401, 401, 404, 413]
    assert all(response.json()["error"].keys() == {"message", "type", "param", "code"} for response in responses)
