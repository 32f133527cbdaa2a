"""What rewards are told of a row's images, and boxes in each family's coordinates."""

import pytest
from support import ROOT, assemble, build_problems, encoded, noise, quick_train, verdicts, write_lines

from tapetum.types import Answer

SMALL = {"model.processor.max_pixels": 224 * 112, "scoring.workers": 1}


def score(parts, text):
    return verdicts(parts.config, build_problems(parts)[0].task, [Answer(text, [])])[0]


@pytest.mark.parametrize(
    ("family", "box"), [("qwen2_5_vl", "[56, 28, 112, 112]"), ("qwen3_vl", "[250, 250, 500, 1000]")]
)
def test_box_iou_takes_the_familys_coordinates_against_original_pixels(checkpoint, caplog, family, box):
    rows = [{"problem": "Where?", "image": noise(0, (800, 400)), "answer": [200, 100, 400, 400]}]

    def iou(text, boxes):
        return score(assemble(checkpoint(family), rows, reward="box_iou", **SMALL, **{"data.boxes": boxes}), text).score

    assert iou(box, "pixels") == iou("[200, 100, 400, 400]", "model") == pytest.approx(1) and not caplog.text


def test_rewards_get_sizes_and_paths_that_open_from_anywhere(checkpoint, tmp_path):
    def facts(image_paths, image_sizes, resized_sizes):
        import os

        from PIL import Image

        os.chdir("/")
        assert [Image.open(path).size for path in image_paths] == image_sizes
        return resized_sizes[0][0]

    def trl(completions, **columns):
        return [facts(*(columns[name][0] for name in ("image_paths", "image_sizes", "resized_sizes")))]

    def verl(solution_str, image_paths, image_sizes, resized_sizes):
        return facts(image_paths, image_sizes, resized_sizes)

    def easyr1(reward_input):
        return {"overall": facts(*(reward_input[name] for name in ("image_paths", "image_sizes", "resized_sizes")))}

    noise(0, (800, 400)).save(tmp_path / "a.png")
    file = write_lines(tmp_path / "rows.jsonl", [{"problem": "?", "image": "a.png"}])
    inline = [{"problem": "?", "images": [noise(0, (800, 400)), encoded(noise(1), "JPEG")]}]
    for rows in (file, inline):
        verdict = score(assemble(checkpoint("qwen2_5_vl"), rows, reward=[trl, verl, easyr1], **SMALL), "")
        assert (verdict.error, verdict.extras) == (None, {"trl": 224, "verl": 224, "easyr1": 224})


def test_the_recipe_scores_the_models_scale_against_pixels(checkpoint, tmp_path):
    rows = [{"problem": "the cup", "image": noise(0, (200, 100)), "answer": [50, 25, 100, 100]}] * 2
    keys = {"config": ROOT / "recipes/grounding-qwen3-vl-8b-lora.yaml", "steps": 1}
    run = quick_train(checkpoint(), rows, tmp_path, None, **keys, **{"data.response_prefix": "[250, 250, 500, 1000]"})
    assert run.metrics[0]["reward"] == pytest.approx(1)
