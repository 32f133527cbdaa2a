"""Small inputs, and shortcuts to the parts of a run."""

import io
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import tapetum
from tapetum.algorithm.advantages import set_advantages
from tapetum.config.load import load_config
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.learn.stage import ScoringModel, Stage, StageInput
from tapetum.rollout.engine import Request, SamplingParams, generate
from tapetum.run.export import write_model
from tapetum.trainer.build import build_learner, open_teacher_views
from tapetum.trainer.engines import engine_beside, native_engine
from tapetum.trainer.setup import open_dataset, open_model, resolve
from tapetum.trainer.source import with_reply
from tapetum.trainer.teaching import open_teacher
from tapetum.utils.device import pick_device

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


def image_rows_file(folder, count=6):
    rows = []
    for index in range(count):
        noise(index).save(folder / f"{index}.png")
        rows.append({"problem": f"Picture {index}?", "images": [f"{index}.png"] * (index % 3), "answer": str(index)})
    return write_lines(folder / "rows.jsonl", rows)


class Parts:
    """The pieces of a run, each built when a test asks for it."""

    def __init__(self, config):
        self.config = resolve(config)
        self.loader = open_model(self.config)
        self.pretrained = self.loader.pretrained
        self.spec = self.pretrained.spec
        self.device = pick_device(config.device)
        self.teacher = open_teacher(self.config, self.pretrained)
        self.skeleton = self.loader.skeleton

    def problems(self, key):
        return open_dataset(self.config, self.pretrained, key)

    def model(self):
        return self.loader.load(self.device)

    def engine(self, model, memory=None):
        return native_engine(self.config.rollout, self.pretrained, model, memory)

    def learner_and_engine(self, model):
        backend = SingleDeviceBackend(model, self.loader, self.config)
        teacher = self.teacher and SingleDeviceBackend(self.teacher.load(self.device), self.teacher, self.config)
        return build_learner(self.config, backend, teacher), engine_beside(self.config, backend)

    def export(self, model, folder):
        write_model(model, self.pretrained, folder)


def assemble(model, rows=None, **keys):
    return Parts(load_config(None, {"model.path": model, "data.train": rows, "model.dtype": "float32", **keys}))


def score_batch(model, batch, temperature):
    stage = Stage(model)
    return stage(StageInput(ScoringModel(stage, model.features, replay=True, lora=True), batch, temperature))


def build_problems(parts, table="data.train"):
    problems = parts.problems(table)
    built = [problems.build(index) for index in range(len(problems))]
    errors = [error for error in built if isinstance(error, Exception)]
    assert not errors, errors
    return built


def replies(parts):
    return list(map(with_reply, build_problems(parts, "data.train/replies")))


def sample(parts, engine, limits=(1, 9, 2, 5), seed=0, **sampling):
    """A scored group for every row, with completions of uneven lengths."""
    settings = SamplingParams(len(limits), max(limits), parts.config.rollout.temperature, **sampling)
    requests = [Request(problem, (seed, problem.row), settings, limits) for problem in build_problems(parts)]
    groups = [group for _, group in sorted(generate(engine, requests), key=lambda pair: pair[0])]
    return scored(parts, groups)


def tokens(groups):
    return [[episode.ids.tolist() for episode in group.episodes] for group in groups]


def scored(parts, groups):
    for group in groups:
        for episode in group.episodes:
            episode.reward = zlib.crc32(episode.ids.tobytes()) % 100 / 100
        set_advantages(group, parts.config.algorithm, max(episode.length for episode in group.episodes))
    if parts.teacher:
        open_teacher_views(parts.config, parts.teacher, 0).add_to(groups)
    return groups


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
