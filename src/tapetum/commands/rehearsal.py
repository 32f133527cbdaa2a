"""One episode with scripted turns in place of a model's, for `tapetum check`."""

import json
import re
from collections.abc import Callable
from typing import Any

from tapetum.errors import brief
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine, Request, SequenceId, Turn
from tapetum.rollout.episode import LiveEpisode
from tapetum.rollout.player import open_group, sampling_params
from tapetum.trainer.parts import Parts
from tapetum.types import Problem, Segment, Transcript

Show = Callable[[str], None]


def shown(parts: Parts, segment: Segment) -> str:
    """A run of placeholders appears once."""
    return re.sub(r"(<[^<>]+>)\1+", r"\1", parts.pretrained.detokenize(segment.ids.tolist()))


async def play_environment(parts: Parts, problem: Problem, response: str, scorer: Scorer, show: Show) -> Transcript:
    """One turn, which calls the first tool if there is one, and then the response."""
    assert parts.environments is not None
    script = [response]
    if schemas := parts.environments.tool_schemas:
        script.insert(0, f"</think><tool_call>{json.dumps(_example_call(schemas[0]['function']))}</tool_call>")
    async with parts.environments.pool.worker() as worker:
        live = LiveEpisode(worker, parts.preprocess, parts.config.rollout, scorer.wants_environments)
        (opening,) = await open_group([live], problem, (0,), parts.environments)
        show(f"row {problem.row} as the model sees it, before its placeholders are expanded:\n{opening.problem.text}")
        for text in script:
            ids = parts.pretrained.tokenizer(text, add_special_tokens=False)["input_ids"]
            show(f"scripted turn: {brief(text, 300)}")
            if not await live.respond(Turn(SequenceId(0, 0), Segment.sampled(ids, [0] * len(ids), 0), truncated=False)):
                show(f"the episode ends, with a reward of its own of {live.transcript.reward}")
                return live.transcript
            show(f"the model then sees: {brief(shown(parts, live.history.segments[-1]), 2000)}")
        with live.failing_alone(excused=False):
            await live.finish()
    return live.transcript


class _ScriptedEngine(Engine):
    """Gives the same reply to everything."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids
        self._asked: list[SequenceId] = []

    @property
    def busy(self) -> bool:
        return bool(self._asked)

    def submit(self, request: Request) -> None:
        self._asked.append(SequenceId(request.id, 0))

    def extend(self, sequence: SequenceId, observation: Segment, max_new_tokens: int) -> None:
        self._asked.append(sequence)

    def release(self, sequence: SequenceId) -> None:
        return

    async def step(self) -> list[Turn]:
        asked, self._asked = self._asked, []
        return [Turn(sequence, Segment.sampled(self.ids, [0] * len(self.ids), 0), False) for sequence in asked]


async def play_agent(parts: Parts, problem: Problem, response: str, scorer: Scorer, show: Show) -> Transcript:
    ids = parts.pretrained.tokenizer(response, add_special_tokens=False)["input_ids"]
    group = await parts.player(_ScriptedEngine(ids), scorer).play(problem, (0,), sampling_params(parts.config, 1))
    transcript = group.episodes[0].transcript
    assert transcript is not None
    show(f"the agent's first request as the model sees it, before its placeholders are expanded:\n{group.problem.text}")
    for turn in transcript.turns:
        role = (
            "scripted turn" if turn["role"] == "assistant" else f"{turn['role']}, with {len(turn['images'])} image(s)"
        )
        branch = f" (branch {turn['branch']})" if "branch" in turn else ""
        show(f"{role}{branch}: {brief(turn['text'], 300)}")
    if transcript.failure and transcript.call_errors:
        show("the agent asks for a call or for JSON, which the scripted turn is not, so the rest of it was not tried")
        transcript.failure = None
    else:
        show(f"the episode ends, with a reward of its own of {transcript.reward}")
    return transcript


def _example_call(function: dict[str, Any]) -> dict[str, Any]:
    examples = {"integer": 1, "number": 1, "boolean": True, "array": [0, 0, 100, 100], "object": {}}
    parameters = function.get("parameters") or {}
    arguments = {}
    for name in parameters.get("required", ()):
        described = parameters["properties"][name]
        arguments[name] = (described.get("enum") or [examples.get(str(described.get("type")), "text")])[0]
    return {"name": function["name"], "arguments": arguments}
