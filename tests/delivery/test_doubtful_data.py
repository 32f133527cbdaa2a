"""Data that could be read in two ways is read rightly, or stops the run before it trains."""

import json
import shutil

import pytest
from support import VARIED, answered_rows, assemble, build_problems, mixed_rows, noise, quick_train, write_lines

import tapetum
from tapetum.cli import main
from tapetum.rewards.builtin import box_iou
from tapetum.run.folder import read_lines


def first_group(run):
    return read_lines(run.path / "rollouts/step-000001.jsonl")[0]


def refused(message, train, output):
    with pytest.raises(tapetum.UserError, match=message):
        train()
    assert not (output / "metrics.jsonl").exists()


def test_box_iou_has_to_know_the_coordinates(checkpoint, tmp_path):
    rows = [{"problem": "<image>Where?", "images": [noise(1)], "answer": [1, 2, 30, 40]}]
    refused("data.boxes=pixels", lambda: quick_train(checkpoint(), rows, tmp_path, "box_iou"), tmp_path)


def test_supervised_boxes_follow_the_resize(checkpoint, tmp_path):
    rows = [{"problem": "<image>Where?", "images": [noise(1, (560, 280))], "response": "At [100, 50, 560, 280]."}]

    def train(name, **keys):
        keys |= {"model.processor.max_pixels": 112 * 56, "sft.rows": 1}
        return tapetum.sft(checkpoint("qwen2_5_vl"), rows, output=tmp_path / name, steps=1, **keys)

    refused("data.boxes=pixels", lambda: train("unset"), tmp_path / "unset")
    for given, box in (("pixels", "[20, 10, 112, 56]"), ("model", "[100, 50, 560, 280]")):
        assert box in first_group(train(given, **{"data.boxes": given}))["completions"][0]["text"]


def test_boxes_in_fractions_of_the_image(checkpoint):
    fractions, written = [0.1, 0.2, 0.5, 1.0], "[100, 200, 500, 1000]"
    assert box_iou(written, fractions, [(560, 280)], [(1000, 1000)], "pixels") == pytest.approx(1)
    rows = [{"problem": "<image>Where?", "images": [noise(1, (560, 280))], "response": f"At {fractions}."}]
    parts = assemble(checkpoint(), rows, method="sft", **{"data.boxes": "pixels"})
    assert written in build_problems(parts, "data.train/replies")[0].replies[0].text


def test_a_box_with_a_width_and_a_height_is_not_taken_for_corners():
    with pytest.raises(ValueError, match="a width and a height"):
        box_iou("[300, 200, 340, 250]", [300, 200, 40, 50])


def test_a_thought_is_trained_on_where_the_template_has_no_place_for_it(checkpoint, tmp_path):
    reply = {"role": "assistant", "content": "Red.", "reasoning_content": "It glows."}
    rows = [{"messages": [{"role": "user", "content": "Hi"}, reply]}]
    run = tapetum.sft(checkpoint("qwen2_5_vl"), rows, output=tmp_path, steps=1, **{"sft.rows": 1})
    assert first_group(run)["completions"][0]["text"].startswith("<think>\nIt glows.\n</think>\n\nRed.")


def test_nothing_runs_past_the_models_context(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 48}))
    rows = [{"problem": "Hi", "answer": "1", "response": "Ho"}, {"problem": "x" * 60, "answer": "1", "response": "Ho"}]
    run = quick_train(model, rows, tmp_path / "grpo", steps=1, **{"rollout.max_new_tokens": 100})
    group = first_group(run)
    assert len(group["prompt_ids"]) + max(len(one["ids"]) for one in group["completions"]) == 48
    assert run.metrics[0]["overlong_rows"] > 0
    rows[1] = {"problem": "Hi", "response": "x" * 60}
    assert tapetum.sft(model, rows, output=tmp_path / "sft", steps=1).metrics[0]["overlong_rows"] > 0


def test_media_that_the_model_would_not_see_stop_the_run(checkpoint, tmp_path):
    noise(1).save(tmp_path / "a.png")
    noise(2).save(tmp_path / "b.png")
    row = {"problem": "<image>Hi", "images": ["a.png"], "answer": "1"}
    rows = write_lines(tmp_path / "rows.jsonl", [{**row, "option": "b.png"}])
    refused(
        "column option seems to hold media", lambda: quick_train(checkpoint(), rows, tmp_path / "a"), tmp_path / "a"
    )
    quick_train(checkpoint(), rows, tmp_path / "b", steps=1, **{"data.columns.images": "images"})
    write_lines(rows, [{**row, "id": "0042.jpg", "file_name": "a.png"}])
    quick_train(checkpoint(), rows, tmp_path / "c", steps=1)


def test_each_page_of_a_tiff_is_an_image(checkpoint, tmp_path):
    pages = [noise(1), noise(2, (128, 64)), noise(3)]
    pages[0].save(tmp_path / "scan.tiff", save_all=True, append_images=pages[1:])
    runs = [
        quick_train(checkpoint(), [{"problem": text, "images": images, "answer": "1"}], tmp_path / str(len(images)))
        for text, images in (("See <image>", [str(tmp_path / "scan.tiff")]), ("See " + "<image>" * 3, pages))
    ]
    assert first_group(runs[0]) == first_group(runs[1])


def test_an_animation_is_not_taken_for_its_first_frame(checkpoint, tmp_path, capsys):
    noise(1).save(tmp_path / "a.gif", save_all=True, append_images=[noise(2)])
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": "Hi", "images": ["a.gif"], "answer": "1"}])
    assert main(["check", f"model.path={checkpoint()}", f"data.train={rows}", f"reward={VARIED}"]) == 2
    assert "animation" in capsys.readouterr().err


def test_files_that_a_folder_would_leave_unread_stop_the_run(checkpoint, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_lines(data / "a.jsonl", mixed_rows()[:1])
    (data / "labels.json").write_text('{"0": "cat"}')
    quick_train(checkpoint(), data, tmp_path / "a", steps=1)
    (data / "b.csv").write_text("problem,answer\nHi,1\n")
    refused("would not be read: b.csv", lambda: quick_train(checkpoint(), data, tmp_path / "b"), tmp_path / "b")


def test_an_unknown_media_option_stops_the_run(checkpoint, tmp_path):
    rows = [{**answered_rows()[1], "images": [{"image": noise(1), "max_pixel": 4096}]}]
    refused("option max_pixel is unknown", lambda: quick_train(checkpoint(), rows, tmp_path), tmp_path)


def test_score_gives_real_ids_or_none(checkpoint, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def last(completion_ids):\n    return [ids[-1] for ids in completion_ids]")
    rows = write_lines(tmp_path / "rows.jsonl", [{"response": "Hi<|im_end|>"}])
    words = ["score", str(rows), f"reward={tmp_path}/r.py:last", "scoring.workers=1"]
    assert main(words) == 2 and "Give model.path" in capsys.readouterr().err
    assert main([*words, f"model.path={checkpoint()}"]) == 0
    added = json.loads((checkpoint() / "tokenizer.json").read_text())["added_tokens"]
    assert json.loads(capsys.readouterr().out)["reward"] == next(t["id"] for t in added if t["content"] == "<|im_end|>")


def test_score_converts_boxes_only_with_the_model_that_wrote_them(checkpoint, tmp_path, capsys):
    noise(1, (200, 100)).save(tmp_path / "a.png")
    row = {"response": "[0, 0, 500, 500]", "answer": [0, 0, 100, 50], "images": ["a.png"]}
    words = ["score", str(write_lines(tmp_path / "rows.jsonl", [row])), "reward=box_iou", "data.boxes=pixels"]
    assert main(words) == 2 and "needs model.path" in capsys.readouterr().err
    assert main([*words, f"model.path={checkpoint()}"]) == 0 and json.loads(capsys.readouterr().out)["reward"] == 1
