"""Sets that have images and labels, and no question."""

from pathlib import Path

import datasets
import pytest
from support import assemble, build_problems, noise, quick_train, write_lines

import tapetum
from tapetum.chat.messages import text_of
from tapetum.commands.predict import as_json
from tapetum.config.data import DataConfig
from tapetum.data.folders import media_files
from tapetum.data.rows import RowReader
from tapetum.data.tables import open_table
from tapetum.errors import UserError
from tapetum.interop.rows import Reading
from tapetum.rewards.builtin import exact_match, multiple_choice
from tapetum.run.folder import read_lines

ASK = {"data.template": "Which animal?"}


def classes(*names):
    rows = datasets.Dataset.from_dict({"image": [noise(0), noise(1)], "label": [0, 1]})
    return rows.cast_column("label", datasets.ClassLabel(names=list(names)))


@pytest.mark.parametrize("stored", [False, True])
def test_a_class_is_graded_and_learnt_by_its_name(checkpoint, tmp_path, stored):
    rows = classes("cat", "guide_dog")
    if stored:
        rows.to_parquet(tmp_path / "rows.parquet")
        rows = str(tmp_path / "rows.parquet")
    problem = build_problems(assemble(checkpoint(), rows, **ASK))[1]
    assert "Which animal?" in problem.text and problem.task.prompt == "Which animal?"
    given = ("guide_dog", "Guide dog.", "1", "cat", "0")
    assert [exact_match(text, problem.task.answer) for text in given] == [1, 1, 1, 0, 0]
    parts = assemble(checkpoint(), rows, method="sft", **ASK, **{"data.columns.response": "label"})
    assert build_problems(parts, "data.train/replies")[1].replies[0].text.startswith("guide_dog")


def test_a_classs_number_is_not_taken_for_another_name(checkpoint):
    counts, letters = (
        build_problems(assemble(checkpoint(), classes(*names), **ASK))[1].task.answer for names in (("1", "2+"), "AB")
    )
    assert (exact_match("2+", counts), exact_match("1", counts), multiple_choice("B", letters)) == (1, 0, 1)


def test_a_class_is_found_among_a_rows_options(checkpoint):
    rows = classes("cat", "dog").add_column("question", ["Which?"] * 2).add_column("options", [["dog", "cat"]] * 2)
    assert [problem.task.answer for problem in build_problems(assemble(checkpoint(), rows))] == ["B", "A"]


@pytest.mark.slow
def test_a_reward_gets_the_number_and_the_files_have_the_name(checkpoint, tmp_path):
    def reward(completions, label):
        return [[0.25, 0.75][number] if str(number) in "01" else 0 for number in label]

    rows = classes("cat", "dog")
    run = quick_train(checkpoint(), rows, tmp_path, reward, steps=1, **ASK, **{"data.eval": rows})
    assert run.evaluations[-1]["reward"] == 0.5
    assert [group["answer"] for group in read_lines(tmp_path / "evaluations/step-000001.jsonl")] == ["cat", "dog"]
    assert '"label": "dog"' in as_json(tapetum.predict(tmp_path, **{"data.eval": rows})[1])


def test_a_folder_for_each_class(checkpoint, tmp_path):
    for number, name in enumerate(["train/cat/1.png", "train/dog/1.jpg", "val/dog/2.png", "val/.hidden/3.png"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        noise(number).save(tmp_path / name)

    def answers(key, path):
        parts = assemble(checkpoint(), str(path), **ASK, **{"data.eval": str(path)})
        return [(problem.task.answer, len(problem.prompt.media)) for problem in build_problems(parts, key)]

    assert answers("data.train", tmp_path) == answers("data.train", tmp_path / "train") == [("cat", 1), ("dog", 1)]
    assert answers("data.eval", tmp_path) == answers("data.eval", tmp_path / "val") == [("dog", 1)]


def labels_in(folder, names, key="data.train", split=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    table = open_table(f"{folder}{split}", key)
    rows = [table.read(index) for index in range(len(table))]
    assert all((root / row["image"]).is_file() for row, root in rows)
    return [(Path(row["image"]).stem, row["label"]) for row, _ in rows]


@pytest.mark.parametrize(
    ("names", "train", "held_out"),
    [
        ("xray/xray/train/ill/1.png xray/xray/test/well/2.png", "ill", "well"),
        ("Train/cat/1.png Test/dog/2.png", "cat", "dog"),
        ("train/train/cat/1.png test/test/dog/2.png", "cat", "dog"),
        ("train/n01/images/1.JPEG train/n01/n01_boxes.txt val/images/2.JPEG", "n01", None),
        ("images/train/1.jpg labels/train/1.txt images/val/2.jpg", None, None),
        ("train/images/1.jpg train/labels/1.txt valid/images/2.jpg", None, None),
    ],
)
def test_published_folders_keep_their_splits_and_classes(tmp_path, names, train, held_out):
    assert labels_in(tmp_path, names.split()) == [("1", train)]
    assert labels_in(tmp_path, [], "data.eval") == [("2", held_out)]


def test_folders_that_may_be_splits_or_classes_are_not_mixed(tmp_path):
    with pytest.raises(UserError, match="could be Testing or cat"):
        labels_in(tmp_path, ["scans/Training/cat/1.png", "scans/Testing/cat/2.png"])
    assert labels_in(tmp_path, [], split="@Training") == [("1", "cat")]
    with pytest.raises(UserError, match="has the splits testing, training"):
        labels_in(tmp_path, [], split="@val")


def test_a_train_is_a_vehicle(tmp_path):
    assert labels_in(tmp_path, ["bus/1.png", "car/2.png", "train/3.png"]) == [
        ("1", "bus"),
        ("2", "car"),
        ("3", "train"),
    ]


def test_linked_folders_are_read_once(tmp_path):
    labels_in(tmp_path, ["set/cat/1.png", "elsewhere/2.png"], split="@set")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/latest").symlink_to(tmp_path / "set/cat")
    (tmp_path / "set/cat/again").symlink_to(tmp_path / "set")
    assert labels_in(tmp_path / "set", []) == [("1", "cat"), ("2", "dog")]
    assert list(media_files(str(tmp_path / "set"), "data.eval")) == ["cat/1.png", "dog/2.png"]


def test_the_first_rows_hold_each_class_in_proportion(tmp_path):
    names = [f"{label}/{number}.png" for label, size in (("bus", 20), ("car", 10)) for number in range(size)]
    labels = [label for _, label in labels_in(tmp_path, names, "data.eval")]
    assert len(labels) == 30 and sorted(labels[:6]) == ["bus"] * 4 + ["car"] * 2


@pytest.mark.parametrize("column", ["file_name", "image_path"])
def test_an_image_folders_metadata(checkpoint, tmp_path, column):
    noise(0).save(tmp_path / "a.png")
    write_lines(tmp_path / "metadata.jsonl", [{column: "a.png", "thing": "cat"}])
    (problem,) = build_problems(assemble(checkpoint(), str(tmp_path), **{"data.template": "Find the {{ thing }}."}))
    assert "Find the cat." in problem.text and len(problem.prompt.media) == 1


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"question": "Why?"}, "Be brief.", "own question would be lost"),
        ({"frage": "Why?"}, "{{ content }} Be brief.", "Set data.columns.prompt"),
        ({"label": "cat"}, "Find the {label}.", "must be Jinja"),
        ({"label": "cat"}, "prompts/gone", "must be a Jinja file"),
        ({"label": "cat"}, "my prompts/gone.jinja", "must be a Jinja file"),
    ],
)
def test_a_template_never_hides_a_mistake(checkpoint, row, template, message):
    with pytest.raises(UserError, match=message):
        assemble(checkpoint(), [row], **{"data.template": template}).problems("data.train").vet()


@pytest.mark.parametrize("template", ["Which animal?", "Is it a {{ label }}?"])
def test_a_teachers_prompt_takes_the_place_of_a_whole_question(template):
    read = RowReader(DataConfig(template=template), Reading(teacher=True))
    row = read({"label": "cat", "teacher_prompt": "It purrs. Which animal?"}, Path())
    assert text_of(row.messages[0]) == "It purrs. Which animal?"
