"""Files in the shapes that people bring, from `cases/`, each run from its own folder. `expected` is model-labelled."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, assemble, build_problems, quick_train
from templates import as_trained, wearing

import tapetum
from tapetum.cli import main
from tapetum.data.images import load_image
from tapetum.run.folder import read_lines


@pytest.fixture
def case(monkeypatch):
    return lambda name: monkeypatch.chdir(ROOT / "tests/cases" / name)


def scores(capsys, *words, file="responses.jsonl"):
    assert main(["score", file, "scoring.workers=1", *words]) == 0, capsys.readouterr().err
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("name", "reward"),
    [
        ("math-answer-tags", "math"),
        ("math-false-matches", "math"),
        ("math-plain-notation", "math"),
        ("choice-later-option", "multiple_choice"),
        ("box-several", "box_iou"),
        ("gemma-box-order", "box_iou"),
        ("math-ratio-zero", "math"),
        ("math-unclosed-think", "math"),
        ("reward-process-pool", "reward.py:compute_score"),
        ("verl-answer-shadows-ground-truth", "reward.py:compute_score"),
        ("readme-reward-on-chat-rows", "reward.py:correct"),
        ("easyr1-older-reward", "reward.py:compute_score"),
        ("reward-package-import", "rewards/mine.py:compute_score"),
        ("reward-sibling-shadows-library", "reward_score/mine.py:compute_score"),
    ],
)
def test_scores(case, capsys, name, reward):
    case(name)
    lines = scores(capsys, f"reward={reward}")
    assert lines and [line["reward"] for line in lines] == [line.get("expected", 1) for line in lines]


def test_r1v_needs_a_setting_that_the_error_names(case, capsys):
    case("r1v-reward")
    assert main(["score", "responses.jsonl", "reward=reward.py:accuracy", "scoring.workers=1"]) == 2
    assert "set scoring.completions=messages" in capsys.readouterr().err
    assert scores(capsys, "reward=reward.py:accuracy", "scoring.completions=messages")[0]["reward"] == 1


def test_lists_in_csv_cells(case, capsys, checkpoint):
    case("csv-lists")
    assert scores(capsys, "reward=exact_match", file="responses.csv")[0]["reward"] == 1
    (problem,) = build_problems(assemble(checkpoint(), "train.csv"))
    assert problem.text == "<|im_start|>user\nWhat is 1+1?<|im_end|>\n<|im_start|>assistant\n"


ONE_IMAGE = [(1, 4, 4)]


@pytest.mark.parametrize(
    ("name", "rows", "keys", "grids"),
    [
        ("json-string-messages", "train.jsonl", {"data.columns.prompt": "message"}, [ONE_IMAGE]),
        ("llava-conversations", "train.jsonl", {}, [ONE_IMAGE]),
        ("assistant-last", "train.jsonl", {}, [ONE_IMAGE]),
        ("inline-and-column-image", "train.jsonl", {}, [ONE_IMAGE]),
        ("verl-row-max-pixels", "train.parquet", {}, [[(1, 8, 8)]]),
        ("verl-row-video-frames", "train.parquet", {}, [[(2, 4, 4)]]),
        ("frame-folder", "train.jsonl", {}, [[(2, 4, 4)]]),
        ("image-root", "labels/train.jsonl", {"data.media_root": "pictures"}, [ONE_IMAGE]),
        ("several-train-files", ["one.parquet", "two.parquet"], {}, [ONE_IMAGE] * 2),
        ("several-train-files", "*.parquet", {}, [ONE_IMAGE] * 2),
    ],
)
def test_rows(case, checkpoint, name, rows, keys, grids):
    case(name)
    problems = build_problems(assemble(checkpoint(), rows, **keys))
    assert [[item.grid for item in problem.prompt.media] for problem in problems] == grids
    for problem in problems:
        assert problem.task.answer == "1" and problem.text.count("<|im_start|>") == 2 and "{" not in problem.text


@pytest.mark.parametrize("roles", [["images"], ["videos"], ["images", "videos"]])
def test_one_column_of_clips_and_images(case, checkpoint, roles):
    case("video-r1-path")
    clip, image = build_problems(assemble(checkpoint(), "train.json", **{f"data.columns.{r}": "path" for r in roles}))
    assert (clip.text.count("video_pad"), clip.text.count("image_pad")) == (1, 0)
    assert (image.text.count("video_pad"), image.text.count("image_pad")) == (0, 1)


@pytest.mark.parametrize("template", ["qwen3_vl", "qwen2_5_vl"])
def test_tool_calls_and_tool_lists_reach_the_prompt(case, checkpoint, tmp_path, template):
    case("tool-calls")
    model = shutil.copytree(checkpoint(), tmp_path / "m")
    shutil.copy(
        Path(find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja", model / "chat_template.jinja"
    )
    (problem,) = build_problems(assemble(model, "train.jsonl"))
    assert '"description": "crop"' in problem.text and len(problem.prompt.media) == 2
    assert 'Let me look.\n<tool_call>\n{"name": "zoom", "arguments": {"bbox": [1, 2, 30, 40]}}' in problem.text


def check(model, *words):
    return main(["check", f"model.path={model}", "reward=format", "scoring.workers=1", *words])


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("csv-open-quote", "train.csv", "a quote opens on line 3"),
        ("null-image-column", "train.jsonl", "column image_path"),
    ],
)
def test_refused(case, checkpoint, capsys, name, rows, message):
    case(name)
    assert check(checkpoint(), f"data.train={rows}") == 2 and message in capsys.readouterr().err


def test_a_list_of_files_on_the_command_line(case, checkpoint, capsys):
    case("several-train-files")
    assert (
        check(checkpoint(), "data.train=[one.parquet,two.parquet]") == 0
        and "2 rows, 2 usable" in capsys.readouterr().out
    )


@pytest.mark.parametrize("name", ["grounding-tokens", "sft-special-tags"])
def test_special_tokens_that_mark_neither_turns_nor_media(case, checkpoint, tmp_path, name):
    case(name)
    model = shutil.copytree("overlay", shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "m"), dirs_exist_ok=True)
    assert check(model, "data.train=train.jsonl") == 0
    pretrained = assemble(model).pretrained
    assert pretrained.decode([pretrained.tokenizer.encode("<answer>1</answer><|im_end|>")]) == ["<answer>1</answer>"]


def test_a_template_that_takes_only_text(case, checkpoint, tmp_path, capsys):
    case("text-only-template")
    model = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "m")
    shutil.copy("chat_template.jinja", model)
    assert check(model, "data.train=train.jsonl") == 2 and "template takes no images" in capsys.readouterr().err
    assert "user\nHi<|im_end|>" in build_problems(assemble(model, [{"problem": "Hi"}]))[0].text


@pytest.mark.parametrize("name", ["i32.tiff", "f01.tiff", "bit12.png"])
def test_integer_and_float_images_are_not_black(case, name):
    case("dark-integer-images")
    assert np.asarray(load_image(name, [Path()], 10**6))[60, 60].min() >= 254


def test_a_thin_image_is_shrunk_before_it_is_padded(case):
    case("thin-image")
    assert load_image("thin.png", [Path()], 64 * 10**6).size == (145, 28963)


def test_a_broken_avif_is_skipped_and_counted(case, checkpoint, tmp_path):
    case("broken-avif")
    assert quick_train(checkpoint(), "train.jsonl", tmp_path).metrics[-1]["bad_rows"] == 1


@pytest.mark.parametrize(
    ("name", "reward"),
    [
        *(("glm-box-answer", reward) for reward in ("math", "exact_match", "multiple_choice")),
        *(("gemma4-thought-graded", reward) for reward in ("math", "exact_match")),
    ],
)
def test_graders_know_each_familys_marks(case, capsys, name, reward):
    case(name)
    lines = scores(capsys, f"reward={reward}", file=f"{reward}.jsonl")
    assert lines and [line["reward"] for line in lines] == [line["expected"] for line in lines]


def test_gemmas_thought_is_learnt_and_not_graded(case, checkpoint, tmp_path, capsys):
    case("gemma4-thought-graded")
    keys = {"steps": 120, "optim.lr": 3e-3, "sft.rows": 1, "model.template_kwargs.enable_thinking": True}
    run = tapetum.sft(wearing(checkpoint("gemma4"), "gemma4_v5"), "train.jsonl", output=tmp_path / "run", **keys)
    assert (
        tapetum.evaluate(run.path, "train.jsonl", "exact_match", output=tmp_path, **{"scoring.workers": 1})["reward"]
        == 1
    )
    (line,) = scores(capsys, "reward=exact_match", file=str(tmp_path / "completions-1.jsonl"))
    assert (line["response"], line["reward"]) == ("<|channel>thought\nIt has whiskers.\n<channel|>cat", 1)


@pytest.mark.parametrize("keys", [{}, {"data.columns.prompt": "instruction"}], ids=str)
def test_alpacas_input_follows_its_instruction(case, checkpoint, keys):
    case("alpaca-input")
    first, second = as_trained(checkpoint(), "train.json", **keys)
    assert "user\nPut these words in alphabetical order.\npear, apple, fig<|im_end|>" in first
    assert "user\nName a primary colour.<|im_end|>" in second


def stock(item):
    return f'<tool_call>\n{{"name": "stock", "arguments": {{"item": "{item}"}}}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("name", "family", "template", "trained", "context"),
    [
        ("call-loss-false", "qwen3_vl", "qwen3_vl", [stock("bolts"), "Fourteen.<|im_end|>"], stock("blots")),
        ("split-reply", "qwen3_vl", "qwen3_vl", ["42.<|im_end|>"], "assistant\nThe product is [["),
        ("reasoning-key", "qwen3_5", "qwen3_5_think", ["7 times 13 makes 91.\n</think>\n\nNo.<|im_end|>"], "k>\n[["),
        ("qwen38-double-think", "qwen3_5", "qwen3_8", ["3 times 17 makes 51.\n</think>\n\nNo.<|im_end|>"], "k>\n[["),
        ("glm41-template", "glm4v", "text outside user turns", ["Red.<|user|>"], "<|system|>\nBe brief.<|user|>"),
        ("typed-value-parts", "qwen3_vl", "qwen3_vl", ["Red.<|im_end|>"], "<|vision_end|>What colour is the square?"),
        ("gemma4-sft", "gemma4", "gemma4_v10", ["Red.<turn|>"], "<|turn>model\n<|channel>thought\n<channel|>[["),
        ("gemma4-sft", "llava_onevision", "a space after the role", ["Red.<|im_end|>"], "<|im_start|>assistant\n[["),
        (
            "thought-before-call", "qwen3_5", "qwen3_5_think",
            [
                "The store will know.\n</think>\n\n<tool_call>\n<function=stock>\n<parameter=item>\nbolts\n"
                "</parameter>\n</function>\n</tool_call><|im_end|>",
                "\n</think>\n\nFourteen.<|im_end|>",
            ],
            "<tool_response>\n14\n</tool_response>",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)  # fmt: skip
def test_what_is_trained_on(case, checkpoint, capsys, name, family, template, trained, context):
    case(name)
    assert main(["check", f"model.path={wearing(checkpoint(family), template)}", "data.train=train.jsonl"]) == 0
    shown = capsys.readouterr().out.partition("between [[ and ]]:")[2]
    assert re.findall(r"\[\[(.*?)\]\]", shown, re.S) == trained and context in shown


@pytest.mark.parametrize(
    ("name", "tool", "results"),
    [("xml-two-functions", "stock", ["14 bolts left", "14 nuts left"]), ("xml-list-as-string", "count", ["2 items"])],
)
def test_calls_in_tags(case, checkpoint, tmp_path, name, tool, results):
    case(name)
    keys = {"data.response_prefix": Path("turn.txt").read_text(), "model.template_kwargs.enable_thinking": False}
    keys |= {"tools": [f"tools.py:{tool}"], "steps": 1, "rollout.max_new_tokens": 1, "rollout.max_turns": 2}
    quick_train(wearing(checkpoint("qwen3_5"), "qwen3_5_think"), "train.jsonl", tmp_path, **keys)
    turns = read_lines(tmp_path / "rollouts/step-000001.jsonl")[0]["completions"][0]["turns"]
    assert [turn["text"] for turn in turns if turn["role"] == "tool"] == results


def test_verls_function_tools(case, checkpoint, capsys):
    case("verl-function-tool")
    assert check(checkpoint(), "data.train=train.jsonl", "tools=[tools.py:stock,tools.py:look_up_price]") == 0
    shown = capsys.readouterr().out
    assert '"name": "stock"' in shown and '"name": "price"' in shown and "14 text left" in shown
