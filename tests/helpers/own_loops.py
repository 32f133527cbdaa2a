"""Agents as users write them. The processes that run them load this file, so it imports little."""

import asyncio
import base64
import io
import json
import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
from games import observation_after, picture
from openai import AsyncOpenAI, OpenAI


def image_part(image):
    image.save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def shown(turn):
    return {"role": "user", "content": [image_part(picture(100 + turn)), {"type": "text", "text": f"Screen {turn}."}]}


def varied(text):
    return zlib.crc32(text.encode()) % 100 / 100


def ask(client, messages, **parameters):
    return client.chat.completions.create(model="any", messages=messages, **parameters).choices[0].message


def appends(base_url, api_key, messages):
    client = OpenAI(base_url=base_url, api_key=api_key)
    for turn in range(3):
        reply = ask(client, messages, temperature=0)
        messages += [reply, shown(turn)]
    return varied(reply.content)


async def streams_and_trims(base_url, api_key, messages):
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    for turn in range(3):
        stream = await client.chat.completions.create(model="any", messages=messages, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        messages += [{"role": "assistant", "content": [{"type": "text", "text": f" {text.strip()}\n"}]}, shown(turn)]
    return varied(text)


def edits(base_url, api_key, messages):
    """It takes its second question back, and then sums up its first reply."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    first = ask(client, messages)
    ask(client, [*messages, first, shown(0)])
    ask(client, [*messages, first, {**shown(0), "content": [*shown(0)["content"], {"type": "text", "text": "Sure?"}]}])
    summed_up = [*messages, {"role": "assistant", "content": "In short: yes."}, shown(0)]
    return varied(ask(client, [*summed_up, ask(client, summed_up), shown(1)]).content)


def forks(base_url, api_key, messages):
    client = OpenAI(base_url=base_url, api_key=api_key)
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: ask(client, messages), range(2)))
        list(threads.map(lambda _: ask(client, [*messages, replies[0], shown(0)]), range(2)))
    return varied(replies[0].content + replies[1].content)


def like_the_game(base_url, api_key, messages):
    """`games.Game`, with the loop in the agent."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    total = 0.0
    for _ in range(3):
        reply = ask(client, messages)
        observation, done = observation_after(reply.content)
        total += zlib.crc32(reply.content.encode()) % 10 / 10
        if done:
            break
        parts = [{"type": "text", "text": one} if isinstance(one, str) else image_part(one) for one in observation]
        messages += [reply, {"role": "user", "content": parts}]
    return total


def smolagent(problem):
    from smolagents import CodeAgent, OpenAIModel

    agent = CodeAgent([], OpenAIModel("policy"), max_steps=2, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Use code."  # its own has 9,000 characters, which are tokens here
    return varied(str(agent.run(problem, images=[picture(100)])))


def tool_calling_smolagent(problem):
    """It sends tool_choice=required."""
    from smolagents import OpenAIModel, ToolCallingAgent

    agent = ToolCallingAgent([], OpenAIModel("policy"), max_steps=2, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Use tools."
    return varied(str(agent.run(problem, images=[picture(100)])))


def misbehaves(base_url, api_key, messages, fault, folder):
    """Only the first episode to come has the fault. Each notes its key."""
    client = OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    try:
        Path(folder, "first").touch(exist_ok=False)
    except FileExistsError:
        fault = None
    Path(folder, f"key-{api_key}").write_text(json.dumps([os.getpid(), fault]))
    if fault == "silent":
        return 1.0
    reply = ask(client, messages)
    if fault == "hangs":
        time.sleep(600)
    while fault == "keeps asking":
        try:
            ask(client, messages)
        except openai.BadRequestError:
            time.sleep(0.01)
    if fault == "dies":
        os._exit(1)
    return {"raises": lambda: 1 / 0, "text": lambda: "an answer"}.get(fault, lambda: varied(reply.content))()


def tries_old_keys(base_url, api_key, messages, folder, answer):
    """A row's `answer` tells which keys are of an earlier step."""
    for file in Path(folder).glob("*"):
        if not file.name.startswith(answer):
            try:
                ask(OpenAI(base_url=base_url, api_key=file.name[1:]), messages)
                raise RuntimeError("an old key worked")
            except openai.AuthenticationError:
                pass
    Path(folder, answer + api_key).touch()
    return varied(ask(OpenAI(), messages).content)


def never_stops(base_url, api_key, messages):
    client = OpenAI(base_url=base_url, api_key=api_key)
    while True:
        messages += [ask(client, messages, max_tokens=3), {"role": "user", "content": "Go on."}]


def leaves_it_to_the_reward(messages):
    openai.chat.completions.create(model="any", messages=messages)


def loses_points(base_url, api_key, messages, folder, answer):
    """Its rewards are negative. On the row 0, the first episode to come goes on for ever."""
    with suppress(FileExistsError):
        if answer == "0":
            Path(folder, "first").touch(exist_ok=False)
            never_stops(base_url, api_key, messages)
    return -1 - varied(ask(OpenAI(), messages).content)


async def notes_its_loop(messages, folder):
    """It leaves a task behind."""
    assert len(asyncio.all_tasks()) == 1
    loop = asyncio.get_running_loop()
    loop.episodes = getattr(loop, "episodes", 0) + 1
    loop.left = asyncio.ensure_future(asyncio.sleep(600))
    Path(folder, f"episode-{loop.episodes}").touch()
    return varied(
        (await AsyncOpenAI().chat.completions.create(model="any", messages=messages)).choices[0].message.content
    )


def extracts(messages):
    ask(OpenAI(), messages, response_format={"type": "json_object"})
    return 1.0


async def with_the_agents_sdk(problem):
    """With its defaults, which are the Responses API and a reasoning effort. It raises at a turn that is cut."""
    from agents import Agent, Runner, trace
    from agents.tracing.traces import NoOpTrace

    assert isinstance(trace("uploaded"), NoOpTrace)
    agent, items = Agent(name="Looker"), [{"role": "user", "content": problem}]
    for turn in range(2):
        url = image_part(picture(100 + turn))["image_url"]["url"]
        items.append({"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]})
        result = await Runner.run(agent, items)
        items = result.to_input_list()
    return varied(result.final_output)
