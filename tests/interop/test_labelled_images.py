"""Sets that have images and labels, and no question."""

from pathlib import Path

import datasets
import pytest
from support import assemble, build_problems, noise, quick_train, write_lines

import tapetum
from tapetum.chat.messages import text_of
from tapetum.commands.predict import as_json
from tapetum.config.data import DataConfig
from tapetum.data.rows import RowReader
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
