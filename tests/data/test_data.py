"""Files, row conventions and the order of rows."""

import asyncio
import base64
import json
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as tf
from support import assemble, build_problems, encoded, noise, take, write_lines

import tapetum
from tapetum.data import dataset
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.data.tables import open_table
from tapetum.errors import PromptTooLong, UserError

ROWS = [{"problem": 'Größe, "zwei";\nZeilen?', "answer": "007"}, {"problem": "When?", "answer": "2024-01-01"}]
CSV = 'problem{0}answer\n"Größe, ""zwei"";\nZeilen?"{0}007\n\nWhen?{0}2024-01-01\n{0}\n'
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"


def read(source, key="data.train"):
    table = open_table(source if isinstance(source, datasets.Dataset | dict) else str(source), key)
    return [table.read(index)[0] for index in range(len(table))]


@pytest.fixture
def build(checkpoint):
    def one(row, **keys):
        parts = assemble(checkpoint(), [row] if isinstance(row, dict) else row, **keys)
        built = asyncio.run(parts.problems("data.train").build(0))
        if isinstance(built, Exception):
            raise built
        return built

    return one


def fingerprint(problem):
    return problem.prompt.ids.tolist(), [item.key for item in problem.prompt.media], problem.task.answer


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a[1].JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n  \r\n") + "\r\n\r\n"),
        ("a.jsonl", "\ufeff" + LINES),
        ("a.json", LINES),
        ("a.json", "\ufeff\n" + json.dumps(ROWS, indent=2)),
        ("a.csv", CSV.format(",")),
        ("a.csv", "\ufeff" + CSV.format(";").replace("7\n", "7\r\n").replace("r\n", "r\r\n")),
        ("a.csv", CSV.format(",").replace(",007\n", ", 007 \n  ")),
        ("a.tsv", "\n" + CSV.format("\t")),
        ("a.csv", "Questions, second batch\nMade on Monday; do not edit\n\n" + CSV.format(",")),
        ("a.csv", "Questions;;\n;;\n" + CSV.format(";").replace("r\n", "r;\n")),
        ("a.csv", "\ufeffsep=|\r\n" + CSV.format("|")),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n\n", "has no rows"),
        ("a.jsonl", b'{"problem": "a"}\n\n{"problem": \n', r"a.jsonl, row 1 \(line 3\): not valid JSON"),
        ("a.jsonl", b'["problem"]\n', "row 0.*must map column names"),
        ("a.jsonl", '{"problem": "ö"}'.encode("cp1252"), "UTF-8"),
        ("a.csv", "problem\nö".encode("cp1252"), "cannot read .*a.csv.*utf-8"),
        ("a.csv", b"problem,answer\na,b,c\n", "cannot read .*a.csv.*Expected 2 columns"),
        ("a.csv", b"problem,problem\na,b\n", "problem appears twice"),
        ("a.parquet", b"PAR1 half", "cannot read .*a.parquet"),
        ("a.xlsx", b"", "none of the kinds .parquet"),
        ("a.jsonl", b'{"text": "a"}', r"columns are \['text'\]. Set data.columns.prompt"),
        ("a.jsonl", rb'{"problem": "\ud83d"}', "surrogate"),
    ],
)
def test_bad_files_are_named(checkpoint, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        assemble(checkpoint(), tmp_path / name).problems("data.train").vet()


def test_folders_of_shards_and_their_splits(tmp_path):
    (tmp_path / "data").mkdir()
    for name, numbers in {"train-00000": range(70), "train-00001": range(70, 75), "test-00000": [99]}.items():
        pq.write_table(pa.table({"n": list(numbers)}), tmp_path / f"data/{name}.parquet", row_group_size=33)
    (tmp_path / "dataset_info.json").write_text("{}")
    table = open_table(str(tmp_path), "data.train")
    assert [table.read(index)[0]["n"] for index in range(74, -1, -1)] == list(range(74, -1, -1))
    assert table.where(71).endswith("train-00001.parquet, row 1")
    assert read(tmp_path, "data.eval") == read(f"{tmp_path}@test") == [{"n": 99}]
    with pytest.raises(UserError, match="has the splits test, train"):
        read(f"{tmp_path}@dev")


def test_parquet_reads_only_the_row_groups_it_needs(tmp_path):
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "a.parquet", row_group_size=100)
    table = open_table(str(tmp_path / "a.parquet"), "data.train")
    assert table.read(777)[0] == {"n": 777} and len(table.parts[0].rows._spool) == 100


def test_dataset_objects_saved_datasets_and_hub_names(tmp_path, monkeypatch):
    both = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1]))
    both.save_to_disk(tmp_path)
    assert read(both) == read(tmp_path) == ROWS and read(both, "data.eval") == ROWS[:1]
    assert read(both["train"].select([1, 0])) == ROWS[::-1]
    assert read(both["test"].with_transform(lambda batch: {"problem": batch["answer"]})) == [{"problem": "007"}]
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, split: {"org/set": both}[name][split]
    )  # the hub, simulated
    assert read("org/set@test") == ROWS[:1]
    with pytest.raises(UserError, match="org/typo is not a file or folder, and the hub did not give it"):
        read("org/typo")


def test_every_convention_gives_the_same_prompt(build, tmp_path):
    image, png = noise(0), encoded(noise(0))
    image.save(tmp_path / "a b.png")
    url, stored = "data:image/png;base64," + base64.b64encode(png).decode(), {"bytes": png, "path": "gone.png"}
    parts = [{"type": "image", "text": None, "video": None}, {"type": "text", "text": "How?", "video": None}]
    rows = [
        {
            "prompt": [{"role": "user", "content": "<image>How?"}],
            "images": [stored],
            "reward_model": {"ground_truth": "3"},
        },
        {"problem": "<image>How?", "images": [png], "videos": None, "answer": "3"},
        {"prompt": [{"role": "user", "content": parts}], "image": image, "solution": "3"},
        {
            "prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, "How?"]}],
            "answer": "3",
        },
        {" Question": "<image1>How?", "IMAGE": url, "Answer": "3", "solution": "long"},
        {"problem": "How?", "images": [{"image": f"file://{tmp_path}/a b.png"}], "answer": None, "solution": "3"},
    ]
    expected = fingerprint(build({"problem": "<image>How?", "images": [image], "answer": "3"}))
    assert [fingerprint(build(row)) for row in rows] == [expected] * len(rows)
    (tmp_path / "a.csv").write_text("problem;images;answer\nHow?;['a b.png'];3\n")
    pq.write_table(pa.Table.from_pylist(rows[:1]), tmp_path / "verl.parquet")
    typed = datasets.Dataset.from_list(rows[2:3])
    typed.to_parquet(tmp_path / "trl.parquet")
    for source in (
        "a.csv",
        "verl.parquet",
        "trl.parquet",
        write_lines(tmp_path / "a.jsonl", [{**rows[4], "IMAGE": "a b.png"}]),
    ):
        assert fingerprint(build(tmp_path / source)) == expected
    assert fingerprint(build(typed)) == expected
    named = {"data.columns": {"prompt": "q", "images": "img", "answer": "meta.gold"}}
    assert fingerprint(build({"q": "How?", "img": image, "meta": {"gold": "3"}, "answer": "no"}, **named)) == expected


def test_message_contents_of_mixed_type_in_parquet(build, tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    kind = pa.list_(pa.struct({"role": pa.string(), "content": pa.json_()}))
    as_text = pa.array([[{**turn, "content": json.dumps(turn["content"])} for turn in turns]])
    pq.write_table(pa.table({"prompt": as_text.cast(kind)}), tmp_path / "a.parquet")
    assert build(tmp_path / "a.parquet").text == build({"prompt": turns}).text


def test_each_shuffled_row_keeps_its_own_images(checkpoint, build, tmp_path):
    rows = [{"problem": f"Row {n}", "images": [encoded(noise(n + k)) for k in range(n % 3)] or None} for n in range(9)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "0.parquet")
    rows.append({"problem": "A shard whose images are all null", "images": None})
    pq.write_table(pa.Table.from_pylist(rows[-1:]), tmp_path / "1.parquet")
    loader = PromptLoader(assemble(checkpoint(), tmp_path).problems("data.train"), 5, Cursor())
    drawn = take(loader, 9) + take(loader, 11)
    order = [problem.row for problem in drawn]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]
    assert all(fingerprint(problem) == fingerprint(build(rows[problem.row])) for problem in drawn[:10])
    resumed = PromptLoader(loader.dataset, 5, Cursor(drawn=7))
    assert [problem.row for problem in take(resumed, 13)] == order[7:]


def test_markers(build):
    a, b = noise(0), noise(1, (64, 64))
    swapped = build({"problem": "<image2> or <image 1>, <image2>?", "images": [a, b]})
    assert fingerprint(swapped) == fingerprint(build({"problem": "<image> or <image>, <image>?", "images": [b, a, b]}))
    phi = build({"problem": "<|image_2|> or <|image_1|>, <|image_2|>?", "images": [a, b]})
    assert fingerprint(phi) == fingerprint(swapped)
    assert f"user\n{PICTURE * 2}Which?" in build({"problem": "Which?", "images": [a, b]}).text
    for problem, images in (
        ("<image>", []),
        ("<image>", [a, b]),
        ("<image><image>", [a]),
        ("<image2>", [a]),
        ("<image0>", [a]),
    ):
        with pytest.raises(UserError, match=r"row 0: the prompt has \d image marker"):
            build({"problem": problem, "images": images})


@pytest.mark.parametrize("cell", ["a.PNG", ["a.jpg"], {"bytes": b"x", "path": None}, noise(0)])
def test_images_under_another_name_are_never_overlooked(build, cell):
    with pytest.raises(UserError, match=r"Set data\.columns\.images=img"):
        build({"problem": "What?", "img": cell})
    assert not build({"problem": "What?", "img": cell}, **{"data.columns.images": ""}).prompt.media


def test_a_named_column_must_exist(checkpoint):
    with pytest.raises(UserError, match=r"data\.columns\.images: no row .* under pic"):
        assemble(checkpoint(), ROWS, **{"data.columns.images": "pic"}).problems("data.train").vet()


@pytest.mark.parametrize("token", ["<|image_pad|>", "<|im_end|>"])
def test_typed_control_tokens_are_refused(build, token):
    with pytest.raises(UserError, match=r"row 0: the text holds <\|"):
        build({"problem": f"Say {token} now"})
    with pytest.raises(UserError, match="the text holds"):
        build({"prompt": [{"role": "user", "content": [token[:4], token[4:]]}]})


def test_system_prompt_and_template(build, tmp_path):
    row = {"problem": "<image>Is {{ 7*7 }} {x}?", "images": [noise(0)], "options": ["a", "b"]}
    assert build(row).text == f"<|im_start|>user\n{PICTURE}Is {{{{ 7*7 }}}} {{x}}?<|im_end|>\n<|im_start|>assistant\n"
    (tmp_path / "t.jinja").write_text("\ufeff{{ content | trim }} Of: {{ options | join('/') }}\n")
    for template in (tmp_path / "t.jinja", "{{ content }} Of: {{ options | join('/') }}"):
        text = build(row, data={"template": template, "system_prompt": "Think."}).text
        assert text.startswith(
            f"<|im_start|>system\nThink.<|im_end|>\n<|im_start|>user\n{PICTURE}Is {{{{ 7*7 }}}} {{x}}? Of: a/b<"
        )
    with pytest.raises(UserError, match=r"row 0: data\.template: 'hint' is undefined"):
        build(row, data={"template": "{{ hint }}"})
    with pytest.raises(UserError, match=r"data\.template must be"):
        build(row, data={"template": "{problem} step by step"})


def test_length_counts_after_expansion_and_long_rows_are_dropped_whole(checkpoint, build):
    rows = [
        {"problem": "?", "images": [noise(0, (512, 512))]},
        {"problem": "?", "images": [noise(0)]},
        {"problem": "x" * 10**7},
    ]
    problems = assemble(checkpoint(), rows, **{"data.max_prompt_tokens": 100, "data.max_bad_rows": 0}).problems(
        "data.train"
    )
    loader = PromptLoader(problems, None, Cursor())
    assert [problem.row for problem in take(loader, 2)] == [1, 1] and loader.cursor.overlong == 3
    assert isinstance(asyncio.run(problems.build(2)), PromptTooLong)
    with pytest.raises(UserError, match=r"no usable row.*max_prompt_tokens=5"):
        take(PromptLoader(assemble(checkpoint(), rows, **{"data.max_prompt_tokens": 5}).problems(), 0, Cursor()), 1)


def test_bad_rows_are_skipped_up_to_a_cap(checkpoint, monkeypatch):
    half = encoded(noise(0), "JPEG")[:900]
    rows = [{"problem": "?", "images": [half]}, {"problem": "ok"}, {"problem": "<image>"}]
    monkeypatch.setattr(dataset, "VETTED_ROWS", 2)

    def drawn(cap):
        problems = assemble(checkpoint(), rows, **{"data.max_bad_rows": cap}).problems("data.train")
        problems.vet()
        loader = PromptLoader(problems, None, Cursor())
        return [problem.row for problem in take(loader, 3)], loader.cursor.bad

    assert drawn(2) == ([1, 1, 1], [0, 2])
    with pytest.raises(UserError, match=r"data\.max_bad_rows=1 .*row 2"):
        drawn(1)


def test_processor_settings(checkpoint, build):
    row = {"problem": "?", "images": [noise(0, (512, 512))]}
    assert build(row).prompt.media[0].tokens == 256
    assert build(row, **{"model.processor.max_pixels": 128 * 128}).prompt.media[0].tokens == 16
    assert (
        build({**row, "images": [noise(0, (8, 8))]}, **{"model.processor.min_pixels": 96 * 96}).prompt.media[0].tokens
        == 9
    )
    with pytest.raises(UserError, match=r"model\.processor\.max_pixel\. Did you mean max_pixels"):
        build(row, **{"model.processor.max_pixel": 5})
    small = {"do_image_splitting": False, "size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    (problem,) = build_problems(
        assemble(checkpoint("idefics3"), [row], **{"model.processor": {**small, "image_seq_len": 4}})
    )
    assert np.sum([item.tokens for item in problem.prompt.media]) == 4
    with pytest.raises(UserError, match="gives 4 tokens, but image_seq_len is 16"):
        build_problems(assemble(checkpoint("idefics3"), [row], **{"model.processor": small}))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_change_in_a_late_row_changes_the_fingerprint(checkpoint, tmp_path, suffix):
    def digest(last):
        rows, path = (
            [{"problem": "?", "answer": "1"}] * 1500 + [{"problem": "?", "answer": last}],
            tmp_path / f"a.{suffix}",
        )
        write_lines(path, rows) if suffix == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), path)
        return assemble(checkpoint(), path).problems("data.train").digest()

    assert digest("1") == digest("1") != digest("2")


def test_notes_above_a_header_of_unusual_names(tmp_path):
    (tmp_path / "a.csv").write_text("Batch 2\n\nq,kind\nWhy?,question\n")
    assert read(tmp_path / "a.csv") == [{"q": "Why?", "kind": "question"}]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("internvl", {"crop_to_patches": False}),
        ("internvl", {"max_patches": 2}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}),
    ],
    ids=str,
)
def test_settings_that_a_processor_would_overrule_take_effect_and_are_exported(checkpoint, tmp_path, family, settings):
    row = {"problem": "?", "images": [noise(0, (200, 64))], "response": "a"}
    parts = assemble(checkpoint(family), [row], **{"model.processor": settings})
    ((problem,), (usual,)) = build_problems(parts), build_problems(assemble(checkpoint(family), [row]))
    processor = tf.AutoProcessor.from_pretrained(checkpoint(family))
    expected = processor(text=[problem.text], images=[row["images"]], add_special_tokens=False, **settings)
    assert problem.prompt.ids.tolist() == list(expected["input_ids"][0]) != usual.prompt.ids.tolist()
    run = tapetum.sft(
        checkpoint(family), [row], output=tmp_path, steps=1, **{"model.processor": settings, "sft.rows": 1}
    )
    assert build_problems(assemble(run.path / "final", [row]))[0].prompt.content == problem.prompt.content


def test_settings_that_the_model_depends_on_are_refused(checkpoint):
    with pytest.raises(UserError, match=r"model\.processor\.patch_size cannot be changed"):
        assemble(checkpoint(), **{"model.processor.patch_size": 8})


def test_frames_get_the_size_that_the_tower_takes(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("internvl"), tmp_path / "model")
    processor = tf.AutoProcessor.from_pretrained(model)
    processor.video_processor.size = {"height": 24, "width": 24}
    processor.save_pretrained(model)
    (problem,) = build_problems(assemble(model, [{"problem": "?", "videos": [[noise(0), noise(1)]]}]))
    assert problem.prompt.media[0].pixels.shape[-2:] == (32, 32)
