"""Other trainers' rows, options inside a row's media, and files that change or are passed over."""

import asyncio
import base64
import json
import random
import time
import tracemalloc
from fractions import Fraction

import av
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import assemble, build_problems, encoded, noise, write_lines

from tapetum.config.data import DataConfig
from tapetum.config.load import load_config
from tapetum.data import processing, video
from tapetum.data.references import MediaRef
from tapetum.data.tables import open_table
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.types import Problem


@pytest.fixture
def build(checkpoint):
    def one(rows, family="qwen3_vl", **keys):
        return build_problems(assemble(checkpoint(family), [rows] if isinstance(rows, dict) else rows, **keys))[0]

    return one


def seen(problem):
    return problem.text, [item.key for item in problem.prompt.media], problem.task.answer


def test_conversations_of_every_kind_give_one_prompt(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "labels").mkdir()
    noise(0).save("pictures/a.png")
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "<image>Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "How many?"},
    ]
    reply = {"role": "assistant", "content": "3"}
    names = {"user": "human", "assistant": "gpt"}
    share_gpt = [{"from": names[turn["role"]], "value": turn["content"]} for turn in [*chat[1:], reply]]
    rows = [
        {"messages": [*chat, reply], "images": ["pictures/a.png"]},
        {"conversations": share_gpt, "system": "Be brief.", "image": "pictures\\a.png"},
        {"prompt": json.dumps(chat), "image": base64.b64encode(encoded(noise(0))).decode(), "answer": "3"},
        {"prompt": repr([*chat, reply]), "image_1": "pictures/a.png", "image_2": None},
    ]
    expected = seen(build({"prompt": chat, "image": noise(0), "answer": "3"}))
    for row in rows:  # the paths start at the working folder, not beside the file
        problem = build(write_lines(tmp_path / "labels/rows.jsonl", [row]))
        assert seen(problem) == expected and problem.task.prompt[-1]["content"] == "How many?"


def test_numbered_columns_go_by_their_numbers(build):
    row = {"question": "<image 3> or <image 1>?", "image_3": noise(3), "image_1": noise(1), "image_2": None}
    assert seen(build(row)) == seen(build({"question": "<image> or <image>?", "images": [noise(3), noise(1)]}))


def test_stored_tool_calls_keep_their_shape(build, tmp_path):
    def row(name, arguments):
        call = {"function": {"name": name, "arguments": arguments}}
        turns = [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "ok"},
        ]
        return {"messages": turns}

    pq.write_table(pa.Table.from_pylist([row("a", {"x": 1}), row("b", {"y": 2})]), tmp_path / "a.parquet")
    turns = [("human", "Go"), ("function_call", '{"name": "a", "arguments": {"x": 1}}'), ("observation", "ok")]
    share_gpt = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    for rows in (tmp_path / "a.parquet", row("a", '{"x": 1}'), share_gpt):
        assert '<tool_call>\n{"name": "a", "arguments": {"x": 1}}\n</tool_call>' in build(rows).text
    assert "hammer" not in build({"problem": "?", "tools": ["hammer"]}).text


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({"max_pixels": 128 * 128}, (1, 4, 10)),
        ({"max_pixels": 2048}, (1, 2, 4)),  # below the processor's own least
        ({"min_pixels": 512 * 512}, (1, 24, 46)),
        ({"resized_height": 96, "resized_width": 64}, (1, 6, 4)),
        ({"max_pixels": None}, (1, 12, 24)),
    ],
)
def test_an_images_options_in_its_cell_or_its_part(build, options, grid):
    image = noise(0, (400, 200))
    in_part = {"prompt": [{"role": "user", "content": [{"type": "image", **options}, "?"]}], "image": image}
    for row in ({"problem": "?", "images": [{"image": image, **options}]}, in_part):
        assert build(row).prompt.media[0].grid == grid


def write_clip(path, codec="libx264", kind=None):
    """Four seconds at 25 fps, each frame as bright as twice its number."""
    with av.open(path, "w", kind) as container:
        stream = container.add_stream(codec, 25, {"g": "12", "bf": "2" if codec in ("libx264", "mpeg2video") else "0"})
        stream.width, stream.height, stream.bit_rate = 96, 64, 10**6
        stream.pix_fmt = {"mjpeg": "yuvj420p", "gif": "gray"}.get(codec, "yuv420p")
        for number in range(100):
            frame = av.VideoFrame.from_ndarray(np.full((64, 96, 3), 2 * number, np.uint8), "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def load(cell, **options):
    return video.load_video(MediaRef("video", cell, options=options), DataConfig())


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((suffix, "libx264") for suffix in ("ts", "avi", "flv", "h264", "mov", "mkv")),
        ("mpg", "mpeg2video"),
        ("webm", "libvpx"),
        ("avi", "mjpeg"),
        ("wmv", "wmv2"),
        ("gif", "gif"),
    ],
)
def test_every_container(tmp_path, suffix, codec):
    clip = load(write_clip(tmp_path / f"a.{suffix}", codec))
    numbers = np.linspace(0, 99, 8).round()
    assert np.array(clip.indices) / clip.fps == pytest.approx(numbers / 25, abs=0.05)
    assert np.abs(clip.frames.mean((1, 2, 3)) / 2 - numbers).max() < 1.3


def test_a_clips_options(build, tmp_path):
    path = write_clip(tmp_path / "a.mp4")
    assert [
        len(load(path, **o).frames) for o in ({"nframes": 6}, {"fps": 4}, {"min_frames": 11}, {"max_frames": 5})
    ] == [6, 16, 12, 4]
    assert load(path, video_start=1, video_end=2.5).indices == [25, 37, 50, 62]
    assert load([noise(0)] * 4, sample_fps=0.5).fps == 0.5
    for options, grid in (({"resized_height": 64, "resized_width": 128}, (4, 4, 8)), ({"max_pixels": 2048}, (4, 2, 2))):
        assert build({"problem": "?", "videos": [{"video": str(path), **options}]}).prompt.media[0].grid == grid
    for options, message in (({"nframes": 200}, "its 100 frames"), ({"video_start": 9}, "no frame lies")):
        with pytest.raises(RowError, match=message):
            load(path, **options)


def test_frames_in_a_folder_or_a_flat_list(build, tmp_path):
    frames = [noise(number) for number in range(12)]
    for number, frame in enumerate(frames):
        frame.save(tmp_path / f"frame{number}.png")
    (tmp_path / "notes.txt").touch()
    paths = [str(tmp_path / f"frame{number}.png") for number in range(12)]
    expected = seen(build({"problem": "<video>?", "videos": [frames]}))
    for cell in (str(tmp_path), paths, frames):
        assert seen(build({"problem": "<video>?", "video": cell})) == expected


def test_large_frames_are_shrunk_as_they_are_read(monkeypatch):
    monkeypatch.setattr(video, "MAX_CLIP_PIXELS", 4 * 32 * 48)
    assert load([noise(0)] * 4).frames.shape == (4, 48, 32, 3)


def test_many_photos_are_opened_one_at_a_time_and_only_up_to_the_limit(checkpoint, monkeypatch):
    opened, load_image = [], processing.load_image
    monkeypatch.setattr(processing, "load_image", lambda *given: opened.append(1) or load_image(*given))
    row = {"problem": "?", "images": [encoded(Image.new("RGB", (640, 640)))] * 30}
    built = asyncio.run(assemble(checkpoint(), [row], **{"data.max_prompt_tokens": 1000}).problems().build(0))
    assert isinstance(built, PromptTooLong) and "3 of its 30 images" in str(built) and len(opened) == 3


def test_rows_may_be_appended_but_not_rewritten(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"n": 1}\n{"n": 2}')
    table = open_table(str(path), "data.train")
    path.write_text('{"n": 1}\n{"n": 2}\n{"n": 3}\n')
    assert table.read(1)[0] == {"n": 2} and len(table) == 2
    path.write_text('{"n": 1}\n{"n": 7}\n')
    with pytest.raises(UserError, match=r"a\.jsonl was rewritten"):
        table.read(1)
    pq.write_table(pa.table({"n": [1, 2]}), path := tmp_path / "a.parquet")
    table = open_table(str(path), "data.train")
    pq.write_table(pa.table({"n": [1, 7]}), path)
    with pytest.raises(UserError, match=r"a\.parquet was rewritten"):
        table.read(1)


def test_lists_and_globs_in_a_config_file_start_beside_it(tmp_path):
    for name in ("a.jsonl", "b.jsonl", "c.json"):
        write_lines(tmp_path / name, [{"file": name}])
    (tmp_path / "c.yaml").write_text("data: {train: [c.json, '*.jsonl']}")
    config = load_config(tmp_path / "c.yaml")
    table = open_table(config.model_dump(mode="json")["data"]["train"], "data.train")
    assert [table.read(index)[0]["file"] for index in range(3)] == ["c.json", "a.jsonl", "b.jsonl"]


def test_a_hub_set_with_subsets(monkeypatch):
    def load_dataset(name, subset=None, *, split):  # the hub, simulated
        if subset is None:
            raise ValueError("Config name is missing. Please pick one among the available configs: ['Art']")
        return datasets.Dataset.from_list([{"asked": [name, subset, split]}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert open_table("org/set:Art@dev", "data.train").read(0)[0] == {"asked": ["org/set", "Art", "dev"]}
    with pytest.raises(UserError, match=r"org/set:SUBSET.*Art"):
        open_table("org/set", "data.train")


KEYS = ["role", "content", "from", "value", "type", "text", "image", "video", "tool_calls", "function", "name", "bytes"]
KEYS += ["arguments", "max_pixels", "fps", "nframes", "path", "parameters", "resized_height", "resized_width"]
TEXTS = ["user", "assistant", "tool", "function_call", "image", "video", "text", "<image>", "<video>", "<image7>", ""]
TEXTS += [
    "a.png",
    "a.mp4",
    "[",
    "[[]]",
    '[{"role": 1}]',
    "{",
    "\ud83d",
    "\0",
    "data:,",
    "data:",
    "/",
    "x" * 5000,
    "[" * 3000 + "]",
]


def any_json(rng, depth=0):
    kind = rng.randrange(4 if depth > 3 else 9)
    if kind < 4:
        return rng.choice([rng.choice(TEXTS), rng.choice(TEXTS), None, rng.choice([True, 0, -1, 1.5, 1e308, 10**400])])
    if kind < 6:
        return [any_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    value = {rng.choice(KEYS): any_json(rng, depth + 1) for _ in range(rng.randrange(4))}
    return value | rng.choice(
        [{}, {"role": rng.choice(TEXTS[:4]), "content": any_json(rng, depth + 1)}, {"image": "a.png"}]
    )


@pytest.mark.parametrize("seed", range(3))
def test_any_json_gives_a_prompt_or_a_short_error_that_names_the_row(checkpoint, tmp_path, seed):
    rng = random.Random(seed)
    noise(0).save(tmp_path / "a.png")
    columns = ["prompt", "messages", "images", "videos", "image_1", "answer", "tools", "system", "other"]
    rows = [
        {"question": "?"} | {name: any_json(rng) for name in rng.sample(columns, rng.randint(1, 3))} for _ in range(700)
    ]
    path = write_lines(tmp_path / "a.jsonl", [*rows, *(any_json(rng) for _ in range(50))])
    with path.open("a") as file:
        file.writelines('{"prompt": ' + "[" * depth + "]" * depth + "}\n" for depth in (400, 900, 10**5))
    dataset = assemble(checkpoint(), path, **{"model.processor.max_pixels": 65536}).problems("data.train")
    tracemalloc.start()
    start = time.process_time()
    built = [asyncio.run(dataset.build(index)) for index in range(len(dataset))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert time.process_time() - start < 120 and peak < 2**28  # against an endless loop or a blow-up, not for speed
    for index, result in enumerate(built):
        assert isinstance(result, Problem) or (f"row {index} " in str(result) and len(str(result)) < 1000)
    assert 100 < sum(isinstance(result, Problem) for result in built) < 600
