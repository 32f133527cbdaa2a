"""Episodes with environments and tools: their tokens, their gradients, and their failures."""

import json
import shutil
from collections import namedtuple
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from games import observation_after, picture
from oracle import Oracle
from support import (
    ROOT,
    Completion,
    Sampled,
    assemble,
    build_problems,
    generate,
    mixed_rows,
    relative_error,
    request_for,
    scored,
    set_advantages,
)

from tapetum.memory.cache import page_bytes
from tapetum.rollout.engine import SequenceId, Turn
from tapetum.rollout.episode import LiveEpisode
from tapetum.rollout.player import Player, open_group, sampling_params
from tapetum.types import Group, Segment
from tapetum.utils.event_loop import gather
from tools.make_checkpoint import FAMILIES, TEXT_ONLY

GAMES = f"{ROOT}/tests/helpers/games.py"
Played = namedtuple("Played", "problem episode transcript")
GAME = {"environment": f"{GAMES}:Game", "rollout.group": 4, "rollout.max_new_tokens": 6, "rollout.max_turns": 4}


def play(parts, engine, **sampling):
    player = parts.player(engine, parts.open_scorer())
    parts.wait_for_user_code()
    params = replace(sampling_params(parts.config, parts.config.rollout.group), **sampling)
    plays = [player.play(problem, (0, problem.row), params) for problem in build_problems(parts)]
    return list(map(Sampled.of, parts.thread.run(gather(plays))))


def images_after(parts, episode):
    """For each turn, those that the game answered it with, worked out again from the sampled ids."""
    turns = [segment.ids.tolist() for segment in episode.segments if segment.is_sampled]
    spoken = [ids[:-1] if ids[-1] in parts.pretrained.stops else ids for ids in turns[:-1]]
    observations = [observation_after(parts.pretrained.detokenize(ids))[0] for ids in spoken]
    return [[item for item in one if not isinstance(item, str) and parts.spec.family.tower] for one in observations]


def assert_exact(parts, learner, groups, seen):
    oracle = Oracle(parts.pretrained.name, parts.device)
    for episode, expected in oracle.backward(parts.config.data.train, groups, observed=seen).items():
        assert np.abs(episode.logprobs - expected.numpy()).max() < 1e-4
    learner.backend.optimizer.grads.zero_()
    learner.accumulate(groups, learner.micro_batches(groups))
    for name, ours, theirs in oracle.gradient_pairs(learner.model):
        assert relative_error(ours, theirs) < 1e-3 or max(ours.norm(), theirs.norm()) < 1e-7, name


def played_case(checkpoint, family, memory=None):
    visual = family not in TEXT_ONLY
    keys = {**GAME, "environment_kwargs.images": visual, "model.train_vision": visual}
    parts = assemble(checkpoint(family), mixed_rows(family)[:2], **keys)
    learner, engine = parts.learner_and_engine(parts.model())
    if memory:
        engine = parts.engine(learner.model, memory * page_bytes(parts.spec, learner.model.dtype))
    groups = scored(parts, play(parts, engine))
    seen = {e: [{"images": images} for images in images_after(parts, e)] for g in groups for e in g.episodes}
    return parts, learner, engine, groups, seen


@pytest.mark.parametrize("family", FAMILIES)
def test_episodes_equal_one_plain_pass(checkpoint, family):
    parts, learner, _, groups, seen = played_case(checkpoint, family)
    assert len({len(episode.segments) for episode in seen}) > 1
    assert_exact(parts, learner, groups, seen)


def test_after_preemption(checkpoint, monkeypatch):
    monkeypatch.setattr("tapetum.rollout.native.scheduler._HEADROOM", 1)
    monkeypatch.setattr("tapetum.rollout.native.engine.slot_bytes", lambda *_: 0)
    parts, learner, engine, groups, seen = played_case(checkpoint, "qwen3_5_moe", memory=6)
    assert engine.scheduler.preemptions
    assert_exact(parts, learner, groups, seen)


@pytest.mark.parametrize("fault", ["trained on", "swapped"])
def test_a_spoilt_observation_fails_the_comparison(checkpoint, fault):
    parts, learner, _, groups, seen = played_case(checkpoint, "qwen3_vl")
    oracle = Oracle(checkpoint(), parts.device)
    oracle.backward(parts.config.data.train, groups, observed=seen)
    other = groups[1].problem.prompt.media[0]
    for episode in seen:
        segments = list(episode.segments)
        for place, segment in enumerate(segments):
            if fault == "swapped" and segment.media:
                segments[place] = replace(
                    segment, media=(replace(other, grid=segment.media[0].grid),) * len(segment.media)
                )
            elif fault == "trained on" and not segment.media and not segment.is_sampled:
                segments[place] = Segment.sampled(segment.ids, np.full(len(segment), -9), 0)
        episode.episode = Completion.of(episode.windows[0].prompt, segments).episode
    learner.accumulate(groups, learner.micro_batches(groups))
    assert max(relative_error(ours, theirs) for _, ours, theirs in oracle.gradient_pairs(learner.model)) > 0.1


@pytest.mark.parametrize(("family", "average", "keep"), [("qwen3_vl_moe", "token", 2), ("qwen3_5", "sequence", 1)])
def test_a_window_of_images_equals_one_pass_a_turn(checkpoint, family, average, keep):
    row = mixed_rows()[1]
    keys = {**GAME, "rollout.keep_images": keep, "algorithm.average": average}
    parts = assemble(checkpoint(family), [row], **keys)
    learner, engine = parts.learner_and_engine(parts.model())
    (group,) = scored(parts, play(parts, engine))
    assert any(len(episode.windows) > 2 for episode in group.episodes)
    oracle = Oracle(checkpoint(family), parts.device)
    start, end = parts.spec.config.vision_start_token_id, parts.spec.config.vision_end_token_id
    for episode in group.episodes:
        context, images = group.problem.prompt.ids, list(row["images"])
        for number, added in enumerate([*images_after(parts, episode), []]):
            while len(images) > keep:  # the oldest goes, with its markers
                context = np.delete(context, slice(np.argmax(context == start), np.argmax(context == end) + 1))
                images.pop(0)
            turn = episode.segments[2 * number]
            whole = oracle.logprobs({"problem": ""}, [*context, *turn.ids], observed=[{"images": images}], bare=True)
            logprobs = whole[-len(turn) :]
            assert np.abs(logprobs.detach().cpu().numpy() - turn.logprobs).max() < 1e-4
            tokens = sum(e.length for e in group.episodes) if average == "token" else 4 * episode.length
            (-episode.advantage * logprobs.sum() / tokens).backward()
            context = np.concatenate([context, *(s.ids for s in episode.segments[2 * number : 2 * number + 2])])
            images += added
    learner.accumulate([group], learner.micro_batches([group]))
    assert max(relative_error(ours, theirs) for _, ours, theirs in oracle.gradient_pairs(learner.model)) < 1e-3


@pytest.mark.parametrize("start", ["same", "differs"])
def test_each_episode_is_trained_behind_the_prompt_that_its_reset_gave(checkpoint, start):
    parts = assemble(checkpoint("qwen3_vl_moe"), mixed_rows()[:2], **GAME, **{"environment_kwargs.start": start})
    learner, engine = parts.learner_and_engine(parts.model())
    groups = play(parts, engine)
    for group in groups:  # no reward is its group's mean, which would leave that episode out
        for number, episode in enumerate(group.episodes):
            episode.reward = 2**number
        set_advantages(group, parts.config.algorithm, 1000)
    trees = [tree for batch in learner.micro_batches(groups) for tree in batch.trees]
    assert len(trees) == (2 if start == "same" else 8) and all(tree.prompt.media for tree in trees)
    assert learner.update(groups, 0.0)["logprob_gap"] < 1e-5


def test_limits_end_an_episode_and_cut_no_observation(checkpoint):
    keys = {**GAME, "rollout.max_turns": 3, "rollout.max_episode_tokens": 62, "rollout.group": 8}
    parts = assemble(checkpoint(), mixed_rows()[:2], **keys)
    episodes = [e for group in play(parts, parts.engine(parts.model())) for e in group.episodes]
    assert max(map(len, episodes)) <= 62 and all(episode.mask[-1] for episode in episodes)
    for episode in episodes:
        assert sum(item.tokens for item in episode.media) == np.isin(episode.ids, parts.spec.placeholders).sum()
    assert any(episode.truncated and len(episode.segments) < 5 for episode in episodes)


@pytest.mark.parametrize("steps", [1, 16])
def test_stop_strings_end_a_turn(checkpoint, monkeypatch, steps):
    monkeypatch.setattr("tapetum.rollout.native.decode._CPU_STEPS", steps)
    parts = assemble(checkpoint("qwen3_5"), mixed_rows()[:1], **{**GAME, "rollout.max_new_tokens": 30})
    learner, engine = parts.learner_and_engine(parts.model())
    request = request_for(build_problems(parts)[0], (0, 0), sampling_params(parts.config, 1))
    ((_, free),) = generate(engine, [request])
    ids = free.episodes[0].ids.tolist()
    end = next(n for n in range(4, 30) if parts.pretrained.detokenize(ids[n - 2 : n]).isascii())
    stops = [parts.pretrained.detokenize(ids[end - 2 : end]), *"aeiou"]
    ((_, cut),) = generate(engine, [replace(request, params=replace(request.params, stop=stops[:1]))])
    assert cut.episodes[0].ids.tolist() == ids[:end] and not cut.episodes[0].truncated
    groups = scored(parts, play(parts, engine, stop=stops))
    turns = [part.ids.tolist() for one in groups[0].episodes for part in one.segments[:-1:2]]
    assert any(stop in parts.pretrained.detokenize(ids) for ids in turns for stop in stops)
    assert not any(stop in parts.pretrained.detokenize(ids[:-1]) for ids in turns for stop in stops)
    assert learner.update(groups, 0.0)["logprob_gap"] < 1e-5


def test_a_faulty_environment_fails_its_episode_alone_and_is_closed(checkpoint, tmp_path):
    faults = {
        "reset": "KeyError: 'no such level'",
        "die": "its process died",
        "exit": "SystemExit: 3",
        "hang": "rollout.env_timeout=3",
        "shape": "step must return",
        "nan": "finite number",
        "observation": "an observation must be",
    }
    rows = [{"problem": "?", "folder": str(tmp_path), "fault": fault} for fault in faults]
    keys = {**GAME, "environment": f"{GAMES}:Fragile", "rollout.env_timeout": 3, "rollout.env_workers": 12}
    parts = assemble(checkpoint(), rows, **keys)
    for group, message in zip(play(parts, parts.engine(parts.model())), faults.values(), strict=True):
        (error,) = [one.transcript.failure.error for one in group.episodes if one.transcript.failure]
        assert message in error and sum(len(episode.segments) == 5 for episode in group.episodes) == 3
    assert not list(tmp_path.glob("open-*"))


def test_no_episode_waits_for_another(checkpoint, tmp_path):
    """One episode's first step returns only when the three others have played to their ends."""
    rows = [{"problem": "?", "folder": str(tmp_path), "fault": "slow"}]
    parts = assemble(checkpoint(), rows, **{**GAME, "environment": f"{GAMES}:Fragile"})
    (group,) = play(parts, parts.engine(parts.model()))
    assert [(episode.transcript.failure, len(episode.segments)) for episode in group.episodes] == [(None, 5)] * 4


def scripted(parts, *turns, ending="<|im_end|>"):
    """An episode whose turns are these texts."""
    environments = parts.environments
    parts.wait_for_user_code()
    problem = build_problems(parts)[0]

    async def played():
        async with environments.pool.worker() as worker:
            live = LiveEpisode(worker, parts.preprocess, parts.config.rollout, snapshot=True)
            (opening,) = await open_group([live], problem, (0,), environments)
            for text in turns:
                ids = parts.pretrained.tokenizer.encode(text + ending, add_special_tokens=False)
                await live.respond(Turn(SequenceId(0, 0), Segment.sampled(ids, [0] * len(ids), 0), not ending))
            return Played(opening.problem, live.episode, live.transcript)

    live = parts.thread.run(played())
    assert live.transcript.failure is None
    return live


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def with_template(checkpoint, tmp_path, family, template):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    shutil.copy(
        Path(find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja", folder / "chat_template.jinja"
    )
    return folder


TEMPLATES = [
    ("qwen2_5_vl", "qwen2_5_vl"),
    ("qwen3_vl", "qwen3_vl"),
    ("qwen3_5", "qwen3_5_think"),
    ("idefics3", "idefics3"),
]


@pytest.mark.parametrize(("family", "template"), TEMPLATES)
@pytest.mark.parametrize("ended", [True, False])
def test_the_ids_between_turns_are_the_real_templates(checkpoint, tmp_path, family, template, ended):
    parts = assemble(with_template(checkpoint, tmp_path, family, template), mixed_rows()[:1], **GAME)
    end = "<end_of_utterance>" if family == "idefics3" else "<|im_end|>"
    said = next(
        text for text in "abcdefghij" if len(observation_after(text)[0]) == 4 and not observation_after(text)[1]
    )
    live = scripted(parts, said, ending=end if ended else "")
    items = observation_after(said)[0]
    content = [{"type": "text", "text": item} if isinstance(item, str) else {"type": "image"} for item in items]
    messages = [{"role": role, "content": [{"type": "text", "text": "#"}]} for role in ("user", "assistant")]
    processor = Oracle(parts.pretrained.name).processor
    text = processor.apply_chat_template([*messages, {"role": "user", "content": content}], add_generation_prompt=True)
    expected = processor(text=[said + text.rpartition("#")[2]], images=items[1::2], add_special_tokens=False)
    assert live.episode.ids.tolist() == list(expected["input_ids"][0])
    assert live.episode.mask.sum() == 1 + ended


@pytest.mark.parametrize(("family", "template"), TEMPLATES[:3])
def test_tools_are_listed_and_their_results_and_errors_are_shown(checkpoint, tmp_path, family, template):
    tools = [{"function": f"{GAMES}:divide", "kwargs": {"scale": 10}}, f"{GAMES}:show", "zoom"]
    parts = assemble(with_template(checkpoint, tmp_path, family, template), mixed_rows()[1:2], tools=tools)
    first = call("divide", a=1, b=4) + call("divide", a=1, b=0) + call("nope") + "<tool_call>{</tool_call>"
    second = call("show", text="Here") + call("image_zoom_in_tool", bbox_2d=[0, 0, 500, 500])
    live = scripted(parts, *(f"</think>{text}" for text in (first, second, "Done")))
    assert (
        all(word in live.problem.text for word in ("The bottom.", "image_zoom_in_tool"))
        and "A factor" not in live.problem.text
    )
    results, pictures = (parts.pretrained.detokenize(live.episode.segments[place].ids) for place in (1, 3))
    assert results.startswith("\n<|im_start|>user\n<tool_response>\n2.5\n</tool_response>\n<tool_response>\nError: ")
    assert all(
        cause in results for cause in ("division by zero", "there is no tool nope", "cannot read this tool call")
    )
    assert len(live.episode.media) == 2 and "Here<\u200b|im_end|>" in pictures and pictures.count("<|im_end|>") == 1
    assert (live.transcript.calls, live.transcript.call_errors, live.episode.truncated) == (6, 3, False)


def test_a_tools_crops_are_shown_as_each_call_left_them(checkpoint, tmp_path):
    tools = [{"function": f"{GAMES}:crop", "kwargs": {"folder": str(tmp_path)}}]
    parts = assemble(checkpoint(), [{"problem": "?"}], tools=tools, **{"model.processor.min_pixels": 1024})
    whole = [0, 0, 96, 64]
    calls = [call("crop", box=box) for box in (whole, [0, 0, 32, 64], [5, 5, 5, 5])]
    live = scripted(parts, "".join(calls) + call("crop", box=whole, max_pixels=1024))
    assert [item.grid for item in live.episode.media] == [(1, 4, 6), (1, 4, 2), (1, 2, 2)]
    assert live.transcript.call_errors == 1 and "empty" in live.transcript.turns[3]["text"]


def test_call_markers_that_are_special_tokens_are_still_seen(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    tokenizer = assemble(folder).pretrained.tokenizer
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    live = scripted(assemble(folder, mixed_rows()[:1], tools=f"{GAMES}:divide"), call("divide", a=1, b=2))
    assert live.transcript.turns[-1]["text"] == "0.5"


def verdict_of(parts, live):
    player = Player(parts.config, None, parts.preprocess, parts.open_scorer())
    parts.wait_for_user_code()
    return parts.thread.run(player.score(Group(live.problem, [live.episode]), 0)).verdicts[0]


def test_trls_classes_and_rewards_and_no_reward_for_an_observation(checkpoint):
    def trl(completions, environments, conversation, **_):
        assert [message["role"] for message in conversation[0]] == ["user", "assistant", "tool", "assistant"]
        assert completions[0][0]["tool_calls"][0]["function"]["name"] == "increment" and "42" not in completions[0]
        return [environments[0].count]

    def one_string(solution_str):
        return "42" in solution_str

    rows = [{"prompt": [{"role": "user", "content": "Hi."}], "answer": "42"}]
    keys = {"environment": f"{GAMES}:Counter", "reward": [trl, one_string, "math", "exact_match"], "scoring.workers": 1}
    parts = assemble(checkpoint(), rows, **keys)
    live = scripted(parts, call("increment", step=40) + call("increment", step=2), "Done")
    assert "Hi. Count to three.<|im_end|>" in live.problem.text and live.transcript.turns[2]["text"] == "42"
    live.transcript.messages.pop(1)
    verdict = verdict_of(parts, live)
    assert verdict.extras == {"environment": 4.2, "trl": 42, "one_string": 0, "math": 0, "exact_match": 0}, verdict
    assert verdict.score == 46.2


VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Crop(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self.images = {}

    async def create(self, instance_id=None, **kwargs):
        assert not self.images
        self.images["id"] = kwargs["create_kwargs"]["image"]
        return "id", ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(image=[self.images[instance_id]], text=parameters["label"]), self.config["bonus"], {}

    async def release(self, instance_id, **kwargs):
        del self.images[instance_id]
"""


def test_a_verl_tool_class_without_verl(checkpoint, tmp_path):
    (tmp_path / "crop.py").write_text(VERL_TOOL)
    schema = {"type": "function", "function": {"name": "crop", "description": "Crops.", "parameters": {}}}
    tool = {"function": f"{tmp_path}/crop.py:Crop", "kwargs": {"config": {"bonus": 0.25}, "tool_schema": schema}}
    row = {"problem": "?", "extra_info": {"tools_kwargs": {"crop": {"create_kwargs": {"image": picture(1)}}}}}
    live = scripted(assemble(checkpoint(), [row], tools=[tool]), *[call("crop", label="a cat")] * 2, "Done")
    assert (live.transcript.reward, len(live.episode.media), live.transcript.turns[1]["text"]) == (0.5, 2, "a cat")
    assert "Crops." in live.problem.text and torch.equal(*(item.pixels for item in live.episode.media))
