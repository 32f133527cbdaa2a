"""The endpoint with the real client, and a script in place of the model."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from support import assemble, build_problems

from tapetum.endpoint.context import Renderer
from tapetum.endpoint.episode import AgentEpisode
from tapetum.endpoint.group import SharedStart
from tapetum.endpoint.server import Endpoint
from tapetum.rollout.engine import Engine, SequenceId, Turn, stop_string_end
from tapetum.rollout.player import sampling_params
from tapetum.types import Segment

HI = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}}]


class Script(Engine):
    """Says its texts in turn, a token a step. It notes each context that it had to read from the start."""

    def __init__(self, pretrained, texts, seconds):
        self.pretrained, self.texts, self.seconds = pretrained, iter(texts), seconds
        self.prefilled, self.turns, self.stops = [], {}, {}

    busy = property(lambda self: bool(self.turns))

    def submit(self, request):
        self.prefilled.append(request.prompt)
        self.stops[sequence := SequenceId(request.id, 0)] = request.params.stop
        self.extend(sequence, None, request.max_tokens[0])

    def extend(self, sequence, observation, max_new_tokens):
        ids = self.pretrained.tokenizer(next(self.texts), add_special_tokens=False)["input_ids"][:max_new_tokens]
        stop = self.stops[sequence]
        self.turns[sequence] = [], ids[: stop_string_end(ids, 0, stop, self.pretrained.detokenize) if stop else None]

    def release(self, sequence):
        del self.stops[sequence]

    def drawn(self, sequence):
        return self.turns.get(sequence, [[]])[0]

    async def step(self):
        await asyncio.sleep(self.seconds)
        for drawn, ids in self.turns.values():
            drawn.append(ids[len(drawn)])
        ended = [(sequence, ids) for sequence, (drawn, ids) in self.turns.items() if drawn == ids]
        return [Turn(one, Segment.sampled(self.turns.pop(one)[1], [-1] * len(ids), 0), False) for one, ids in ended]


@contextmanager
def scripted(model, *texts, seconds=0, **keys):
    parts = assemble(model, [{"problem": "Hi"}], **keys)
    thread, engine, endpoint = parts.thread, Script(parts.pretrained, texts, seconds), Endpoint("policy")

    async def start():
        await endpoint.start()
        shared = SharedStart(sampler, Renderer(parts.preprocess), problem, (0,), sampling_params(parts.config, 1))
        return AgentEpisode(shared, 0, parts.config.rollout)

    async def close():
        live.shared.no_longer_awaits(0)
        await endpoint.close()

    with parts.cleanup:
        sampler, (problem,) = parts.sampler(engine), build_problems(parts)
        live = thread.run(start())
        client = openai.OpenAI(base_url=endpoint.url, api_key="key", max_retries=0)
        with endpoint.answering("key", live.respond), client:
            yield SimpleNamespace(
                client=client,
                ask=lambda messages=HI, **more: client.chat.completions.create(model="m", messages=messages, **more),
                url=endpoint.url,
                engine=engine,
                finish=lambda: thread.run(live.finish()),
                shown=parts.pretrained.detokenize,
            )
        thread.run(close())


CALLS = {
    "qwen3_vl": 'Let me look.\n<tool_call>\n{"name": "weather", "arguments": {"days":2,"city":"Köln"}}\n</tool_call>',
    "qwen3_5_think": "Hm.\n</think>\n\nLet me look.\n\n<tool_call>\n<function=weather>\n"
    "<parameter=days>\n2\n</parameter>\n<parameter=city>\nKöln\n</parameter>\n</function>\n</tool_call>",
}
