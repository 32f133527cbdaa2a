"""Small inputs, and shortcuts to the parts of a run."""

import asyncio
import io
import json
import os
import weakref
import zlib
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import tapetum
from tapetum.algorithm.advantages import custom_advantage, with_advantages
from tapetum.algorithm.selection import counted, minibatch, minibatches
from tapetum.config.load import load_config
from tapetum.learn.stage import ScoringModel, Stage, StageInput
from tapetum.methods.distillation import teacher_samples, with_teacher_logprobs
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Request, SamplingParams
from tapetum.run.export import write_model
from tapetum.trainer import parts as trainer_parts
from tapetum.trainer.resolve import resolve_training
from tapetum.types import Episode, Group, Sample, Verdict, Window

ROOT = Path(__file__).parents[2]
VARIED = f"{ROOT}/benchmarks/reward.py:reward"
# Published configs and MATH-Vision problems are not ours to ship. Tests that need them skip where they are absent.
OUTSIDE_DATA = Path(os.environ.get("TAPETUM_TEST_DATA", ROOT / "no outside data"))


def noise(seed, size=(64, 96)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mixed_rows(family="qwen3_vl", video=True):
    """Text, one image, two images of which one is shared with another row, and a clip beside an image."""
    rows = [{"problem": "Only text here, and long enough to fill more than one page of the cache.", "answer": "0"}]
    if family in ("qwen2", "qwen3", "llama"):
        return [*rows, {"problem": "Hi", "answer": "1"}, {"problem": "A third question?", "answer": "2"}]
    rows.append({"problem": "<image>What?", "images": [noise(1)], "answer": "1"})
    rows.append({"problem": "Is <image> like <image>?", "images": [noise(2, (128, 64)), noise(1)], "answer": "2"})
    if video and family != "idefics3":
        frames = [noise(10 + frame, (128, 96)) for frame in range(4)]
        rows.append({"problem": "See <video> and <image>", "videos": [frames], "images": [noise(3)], "answer": "3"})
    return rows


def answered_rows(family="qwen3_vl"):
    return [{**row, "response": "It is" + " so" * number} for number, row in enumerate(mixed_rows(family))]


def paired_rows(family="qwen3_vl"):
    return [{**row, "chosen": "It is" + " so" * n, "rejected": "No!"} for n, row in enumerate(mixed_rows(family))]


def image_rows_file(folder, count=6):
    rows = []
    for index in range(count):
        noise(index).save(folder / f"{index}.png")
        rows.append({"problem": f"Picture {index}?", "images": [f"{index}.png"] * (index % 3), "answer": str(index)})
    return write_lines(folder / "rows.jsonl", rows)


class Parts(trainer_parts.Parts):
    """The pieces of a run, with shortcuts."""

    def __init__(self, config, world=None):
        super().__init__(resolve_training(config), ExitStack(), world)
        self.spec = self.loader.spec
        self.skeleton = self.loader.skeleton
        self.model = self.load

    def _closed_at_the_end(self, pool):
        weakref.finalize(self, pool.close)

    def problems(self, key="data.train"):
        return self.dataset(key.removesuffix("/replies"), key.endswith("/replies") and (self.method.replies or 1))

    def engine(self, model, memory=None, kept=None):
        """`memory` is for its cache, unless the config has its own."""
        if memory is None or self.config.rollout.cache_gib:
            return self.local_engine(model)
        kept = memory if kept is None else kept
        return self.local_engine(model, memory=replace(self.memory, cache=memory, cache_in_update=kept))

    def learner_and_engine(self, model):
        learner = self.local_learner(model)
        return OnGroups(learner, self), self.engine_beside(learner.backend)

    def export(self, model, folder):
        write_model(model, self.pretrained, folder)


def assemble(model, rows=None, **keys):
    return Parts(load_config(None, {"model.path": model, "data.train": rows, "model.dtype": "float32", **keys}))


@dataclass(eq=False)
class Completion:
    """An episode with a reward and an advantage that a test can set."""

    episode: Episode
    reward: float | None = None
    advantage: float = 0.0
    teacher_logprobs = None

    @classmethod
    def of(cls, prompt, segments, truncated=False, routes=None, **values):
        window = Window(prompt, tuple(segments), routes)
        return cls(Episode(window.segments, (window,), truncated=truncated), **values)

    def __getattr__(self, name):
        episode = object.__getattribute__(self, "episode")
        if name == "routes":
            return episode.windows[-1].routes and episode.windows[-1].routes.rest
        return getattr(episode.sampled if name in ("logprobs", "versions") else episode, name)

    def __len__(self):
        return len(self.episode)


@dataclass(eq=False)
class Sampled:
    """A group that a test can change."""

    problem: object
    episodes: list

    @classmethod
    def of(cls, group):
        return cls(group.problem, list(map(Completion, group.episodes)))

    @property
    def frozen(self):
        episodes = [one.episode for one in self.episodes]
        verdicts = [Verdict(one.reward) for one in self.episodes]
        taught = [one.teacher_logprobs for one in self.episodes]
        return Group(self.problem, episodes, verdicts, [one.advantage for one in self.episodes], taught)


def samples_of(groups):
    return [Sample.of(window) for group in groups for one in group.episodes for window in one.windows]


class OnGroups:
    """A learner that takes groups, and makes samples of them as its method does."""

    def __init__(self, learner, parts):
        self.learner = learner
        self.parts = parts

    def __getattr__(self, name):
        return getattr(self.learner, name)

    def logprobs(self, samples, *model):
        """Only the first rank gives samples, and gets their scores."""
        if getattr(getattr(self.learner, "backend", None), "rank", 0):
            return self.learner.logprobs([], *model) or [sample.logprobs for sample in samples]
        return self.learner.logprobs(samples, *model)

    def _frozen(self, groups):
        config = self.parts.config
        if self.parts.teacher:
            frozen = [group.frozen for group in groups]
            rows = self.parts.teacher_rows()
            shown = [asyncio.run(teacher_samples(rows, group, counted(group, config))) for group in frozen]
            for group, taught in zip(groups, with_teacher_logprobs(frozen, shown, self), strict=True):
                for completion, logprobs in zip(group.episodes, taught.teacher_logprobs, strict=True):
                    completion.teacher_logprobs = logprobs
        return [group.frozen for group in groups]

    def minibatch(self, groups):
        if self.parts.method.on_policy:
            return minibatch(self._frozen(groups), self.parts.config)
        return self.parts.method.minibatch([group.problem for group in groups])

    def update(self, groups, lr):
        if self.parts.method.on_policy:
            return self.learner.update(minibatches(self._frozen(groups), self.parts.config), lr)
        return self.learner.update([self.minibatch(groups)], lr)

    def gap(self, groups):
        return self.learner.gap(samples_of(groups))

    def micro_batches(self, groups):
        return self.learner.backend.pack(self.minibatch(groups).samples)

    def accumulate(self, groups, batches, old=None):
        return self.learner.accumulate(batches, self.minibatch(groups).denominator, old)


_problems = {}  # by their prompts


def request_for(problem, *arguments, **keywords):
    _problems[problem.prompt] = problem
    return Request(problem.prompt, *arguments, **keywords)


def step(engine):
    return asyncio.run(engine.step())


def generate(engine, requests):
    """Yields each request's index with its group of one turn, as soon as that is complete."""
    waiting = {request.id: (index, request, {}) for index, request in enumerate(requests)}
    for request in requests:
        engine.submit(request)
    with asyncio.Runner() as runner:
        while waiting:
            for turn in runner.run(engine.step()):
                index, request, done = waiting[turn.sequence.request]
                done[turn.sequence.number] = Completion.of(request.prompt, [turn.segment], turn.truncated, turn.routes)
                if len(done) == len(request.max_tokens):
                    del waiting[request.id]
                    yield index, Sampled(_problems.get(request.prompt), [done[n] for n in sorted(done)])


def score_batch(model, batch, temperature):
    stage = Stage(model)
    return stage(StageInput(ScoringModel(stage, model.features, replay=True), batch, temperature))


def take(loader, count):
    return [problem for _, problem in asyncio.run(loader.take(count))]


def verdicts(config, task, answers, step=0):
    async def scoring():
        await scorer.load()
        return await scorer.score(task, answers, step)

    with closing((scorer := Scorer(config)).pool):
        return asyncio.run(scoring())


def build_problems(parts, table="data.train"):
    problems = parts.problems(table)
    built = [asyncio.run(problems.build(index)) for index in range(len(problems))]
    errors = [error for error in built if isinstance(error, Exception)]
    assert not errors, errors
    return built


def replies(parts):
    problems = build_problems(parts, "data.train/replies")
    return [Sampled(problem, list(map(Completion, problem.replies))) for problem in problems]


def sample(parts, engine, limits=(1, 9, 2, 5), seed=0, **sampling):
    """A scored group for every row, with completions of uneven lengths."""
    settings = SamplingParams(len(limits), max(limits), parts.config.rollout.temperature, **sampling)
    problems = build_problems(parts)
    requests = [request_for(problem, (seed, problem.row), settings, limits) for problem in problems]
    groups = [group for _, group in sorted(generate(engine, requests), key=lambda pair: pair[0])]
    return scored(parts, groups)


def tokens(groups):
    return [[episode.ids.tolist() for episode in group.episodes] for group in groups]


def scored(parts, groups):
    for group in groups:
        for episode in group.episodes:
            episode.reward = zlib.crc32(episode.ids.tobytes()) % 100 / 100
        set_advantages(group, parts.config.algorithm, max(episode.length for episode in group.episodes))
    return groups


def set_advantages(group, algorithm, limit):
    advantages = with_advantages(group.frozen, algorithm, limit, custom_advantage(algorithm)).advantages
    for completion, advantage in zip(group.episodes, advantages, strict=True):
        completion.advantage = advantage


def relative_error(ours, reference):
    return ((ours.double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-30)).item()


QUICK = {
    "steps": 2,
    "model.dtype": "float32",
    "rollout.prompts": 2,
    "rollout.group": 4,
    "rollout.max_new_tokens": 5,
    "optim.lr": 1e-3,
    "scoring.workers": 1,
}


def quick_train(model, rows, output, reward=VARIED, **keys):
    return tapetum.train(model, rows, reward, output=output, **{**QUICK, **keys})


def arguments(model, rows, output, **keys):
    """The same run for the command line."""
    keys = {**QUICK, "model.path": model, "data.train": rows, "output": output, "reward": VARIED, **keys}
    return [f"{key}={value}" for key, value in keys.items()]


def exhaustive(*values):
    """A case of a slow test that CI leaves to the others."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def final_weights(run):
    return load_file(Path(run) / "final/model.safetensors")


class NotingReads(TorchDispatchMode):
    """Finds the operations that would wait for a GPU, or send it values from the host."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        waits = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}
        self.found |= {operation.overloadpacket.__name__} & waits
        return operation(*arguments, **options or {})
