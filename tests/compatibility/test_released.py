"""What was written for or by a release keeps working.

`released/` holds a small random model, its data, and run folders of two steps that b7539f8 wrote with them, or 51b0bdf
where their names say so. `/ROOT` stands for that folder. `adafactor-blocks` was written with optimizer blocks of 2,048
values. `keys.json` has every released key, `recipes/` the recipes, and `digests.json` b7539f8's digests of some of
`tests/cases`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, assemble, final_weights

import tapetum
from tapetum.cli import main
from tapetum.config.load import KEYS, flatten, load_config, read_file
from tapetum.run.folder import read_lines
from tapetum.run.kept import newest_checkpoint

RELEASED = Path(__file__).with_name("released")
RUNS = ["full", "lora", "adafactor", "two-ranks"]
RUNS += [f"51b0bdf-{name}" for name in ("best", "episodes", "sft", "two-ranks")]
TIMED = ("seconds", "second", "mfu")


@pytest.fixture
def root(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    for file in folder.glob("*/config.yaml"):
        file.write_text(file.read_text().replace("/ROOT", str(folder)))
    return folder


def sampled_ids(run):
    steps = (read_lines(file) for file in sorted(run.glob("rollouts/*.jsonl")))
    return [[completion["ids"] for group in groups for completion in group["completions"]] for groups in steps]


def assert_same_run(ours, theirs):
    assert sampled_ids(ours) == sampled_ids(theirs)
    torch.testing.assert_close(final_weights(ours), final_weights(theirs), rtol=0, atol=1e-5)
    for name in ("metrics.jsonl", "eval.jsonl"):
        logged = {line["step"]: line for line in read_lines(ours / name)}
        for line in read_lines(theirs / name):
            steady = [key for key in read_lines(RELEASED / "lora" / name)[0] if key in line and not key.endswith(TIMED)]
            expected = {key: line[key] for key in steady}
            assert {key: logged[line["step"]][key] for key in steady} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_exports_reports_resumes_and_is_repeated(root, name):
    run, config = root / name, root / name / "config.yaml"
    tapetum.export(run, root / "exported/final")
    torch.testing.assert_close(final_weights(root / "exported"), final_weights(run), rtol=0, atol=0)
    assert 'id="step-2"' in tapetum.report(run).read_text()

    train = tapetum.sft if name.endswith("sft") else tapetum.train
    again = {"config": config, "output": root / "again", "parallel.processes": 1}
    assert_same_run(train(**again).path, run)

    resumed = train(config=config, steps=3)
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3]
    assert_same_run(resumed.path, train(**again, steps=3).path)


def test_adafactors_column_moments_of_several_blocks_are_merged(root):
    run, name = root / "adafactor-blocks", "optimizer/embedding.weight/{}/exp_avg_sq_col"
    saved = newest_checkpoint(run)
    stored = load_file(saved.folder / saved.state["files"][0])
    parts = assemble(root / "model", **{"optim.name": "adafactor"})
    learner, _ = parts.learner_and_engine(parts.model())
    learner.restore(saved)
    expected = (128 * stored[name.format(0)] + 128 * stored[name.format(1)] + 64 * stored[name.format(2)]) / 320
    torch.testing.assert_close(dict(learner.backend.state())[name.format(0)], expected)
    assert len(tapetum.train(config=run / "config.yaml", steps=3).metrics) == 3


@pytest.mark.parametrize(("name", "keys", "digest"), json.loads((RELEASED / "digests.json").read_text()))
def test_rows_that_are_now_read_otherwise_keep_their_released_digest(name, keys, digest):
    assert assemble(RELEASED / "model", ROOT / "tests/cases" / name, **keys).problems("data.train").digest(1) == digest


def test_a_released_run_still_refuses_other_rows_and_keeps_its_model(root):
    rows, config = root / "rows.jsonl", root / "lora/config.yaml"
    before = rows.read_text()
    rows.write_text(before.replace("Picture 4", "Picture 9"))
    with pytest.raises(tapetum.UserError, match=r"data\.train: was '6 rows"):
        tapetum.train(config=config, steps=3)
    rows.write_text(before)
    shutil.rmtree(root / "lora/checkpoints")
    with pytest.raises(tapetum.UserError, match="holds a finished model"):
        tapetum.train(config=config)


def test_a_program_that_uses_every_public_name(root):
    def correct(completions, answer, **columns):
        return [len(text) + (right in text) for text, right in zip(completions, answer, strict=True)]

    small = {"rollout": {"prompts": 2, "group": 2, "max_new_tokens": 4}, "scoring": {"workers": 1}}
    rows = root / "rows.jsonl"
    run = tapetum.train(root / "model", {"train": rows, "eval": rows}, correct, output=root / "new", steps=2, **small)
    assert isinstance(run, tapetum.Run) and run.path == root / "new"
    assert [line["step"] for line in run.metrics] == [1, 2] and [line["step"] for line in run.evaluations] == [0, 2]
    line = tapetum.evaluate(model=run.path / "final", data=rows, reward=correct, eval={"samples": 2}, **small)
    assert line["reward"] == run.evaluations[-1]["reward"] and {"pass@1", "pass@2"} < line.keys()
    assert tapetum.export(run=run.path, folder=root / "mine") == root / "mine"
    assert tapetum.report(run=run.path) == run.path / "report.html"
    with pytest.raises(tapetum.UserError):
        tapetum.train(stepz=1)
    assert {"Run", "UserError", "evaluate", "export", "report", "train"} <= set(tapetum.__all__)


def test_the_documented_python_of_51b0bdf(root):
    """The calls of its README and of its pages on runs, algorithms and agents."""

    class Colours:
        def reset(self, seed, **row):
            return [Image.new("RGB", (64, 64), "red"), "Which colour is this?"]

        def step(self, text):
            return None, float(len(text)), True

    def advantage(rewards):
        return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)

    def loss(logprobs, old_logprobs, advantages):
        ratio = (logprobs - old_logprobs).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)

    small = {"rollout": {"prompts": 2, "group": 2, "max_new_tokens": 4}, "scoring": {"workers": 1}}
    own = {"algorithm": {"advantage": advantage, "loss": loss}, "callbacks": [lambda event, line: line["step"] == 2]}
    assert len(tapetum.train(root / "model", environment=Colours, output=root / "a", **small, **own).metrics) == 2
    assert len(tapetum.sft(root / "model", root / "replies.jsonl", output=root / "b", epochs=2).metrics) == 1
    best = root / "51b0bdf-best"
    assert tapetum.evaluate(best, step="best")["reward"] == max(
        x["reward"] for x in read_lines(best / "eval.jsonl")[1:]
    )
    assert tapetum.export(best, root / "my-model", step="best").is_dir()
    assert tapetum.report(best, root / "a").name == "comparison.html"


def test_every_released_key_is_still_known():
    assert set(json.loads((RELEASED / "keys.json").read_text())) <= KEYS.keys()


@pytest.mark.parametrize("recipe", sorted(RELEASED.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_released_recipe_means_the_same(recipe):
    loaded = flatten(load_config(recipe).model_dump(mode="json"))
    written = read_file(recipe)
    plain = written.keys() - {"output", "reward", "data.template", "tools", "rollout.stop"}
    assert {key: loaded[key] for key in plain} == {key: written[key] for key in plain}


def test_every_released_command_and_flag(root, capsys):
    config = str(root / "lora/config.yaml")
    (root / "responses.jsonl").write_text('{"response": "1", "answer": "1"}\n')
    for words in (
        ["check", config],
        ["train", config, "steps=3"],
        ["eval", config, "eval.rows=1"],
        ["score", str(root / "responses.jsonl"), "reward=exact_match", "scoring.workers=1"],
        ["report", str(root / "lora")],
        ["export", str(root / "lora"), str(root / "exported")],
    ):
        assert main(words) == 0, capsys.readouterr().err
    for words in (["--version"], ["--help"], ["-h"], ["demo", "--help"]):
        with pytest.raises(SystemExit, match="0"):
            main(words)
