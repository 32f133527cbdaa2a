"""Images, clips and their positions."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers
from oracle import Oracle
from packaging.version import Version
from PIL import Image
from support import assemble, build_problems, encoded, noise, write_lines

from tapetum.config.data import DataConfig
from tapetum.data.images import load_image
from tapetum.data.positions import Grid, mrope_positions
from tapetum.data.references import MediaRef
from tapetum.data.video import load_video as load_reference
from tapetum.errors import RowError


def load_video(cell, folder, config, **options):
    return load_reference(MediaRef("video", cell, (folder,), options), config)


def pixels(data):
    return np.asarray(load_image(data, [Path()], 10**6)).tolist()


def test_transparency_is_composited_on_white():
    rgba = Image.fromarray(np.array([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 255, 255]]], np.uint8))
    assert pixels(encoded(rgba)) == pixels(rgba) == [[[255, 255, 255], [127, 127, 127], [0, 0, 255]]]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 0, 200, 0])
    assert pixels(encoded(palette, transparency=0)) == [[[255, 255, 255], [0, 200, 0]]]
    assert pixels(encoded(palette.convert("RGB"), transparency=(9, 9, 9))) == [[[255, 255, 255], [0, 200, 0]]]


def test_images_look_as_in_a_viewer():
    ramp = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert pixels(encoded(ramp)) == [[[0] * 3, [100] * 3, [255] * 3]]
    assert np.allclose(pixels(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")), [255, 0, 0], atol=2)
    exif = Image.Exif()
    exif[0x0112] = 6
    assert pixels(encoded(noise(0, (3, 2)), exif=exif)) == np.rot90(noise(0, (3, 2)), -1).tolist()


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "idefics3"])
@pytest.mark.parametrize("size", [(1, 1), (2048, 9), (3, 1), (1, 900)])
def test_extreme_shapes_are_resized_or_padded(checkpoint, family, size):
    parts = assemble(checkpoint(family), [{"problem": "?", "images": [noise(0, size)]}])
    (problem,) = build_problems(parts)
    assert (
        sum(item.tokens for item in problem.prompt.media)
        == np.isin(problem.prompt.ids, parts.spec.placeholders).sum()
        > 0
    )


def test_a_thin_image_stays_usable_when_its_options_shrink_it(checkpoint):
    rows = [{"problem": "?", "images": [{"image": noise(0, (2000, 10)), "max_pixels": 3000}]}]
    (problem,) = build_problems(assemble(checkpoint("glm4v"), rows))
    assert problem.prompt.media[0].tokens > 0


def test_an_empty_image_is_a_rows_fault():
    with pytest.raises(RowError, match="empty, with 0 x 0 pixels"):
        pixels(Image.new("RGB", (0, 0)))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (encoded(noise(0), "JPEG")[:900], "truncated"),
        (encoded(Image.new("1", (2000, 2000)))[:100], "2000 x 2000 pixels is more than data.max_image_pixels"),
        (b"not an image", "cannot identify"),
        ("gone.png", "gone.png"),
        ("https://example.invalid/a.png", "URLs are not fetched"),
        ("data:image/png;base64,A", "cannot use the image"),
        (7, "expected a path"),
    ],
    ids=range(7),
)
def test_unusable_images(cell, message):
    with pytest.raises(RowError, match=message):
        pixels(cell)


def write_clip(path, frames=120, times=None):
    """At 30 fps, each frame as bright as twice its number."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"g": "25", "crf": "8"})
        stream.width, stream.height, stream.pix_fmt = 96, 64, "yuv420p"
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((64, 96, 3), 2 * number, np.uint8), "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_30_fps_clip_read_at_2_fps(tmp_path, suffix):
    clip = load_video(write_clip(tmp_path / f"a.{suffix}").name, tmp_path, DataConfig())
    assert (clip.indices, clip.fps, clip.length) == ([0, 17, 34, 51, 68, 85, 102, 119], 30, 120)
    assert np.abs(clip.frames.mean((1, 2, 3)) / 2 - clip.indices).max() < 0.9


def test_a_varying_frame_rate_keeps_source_times(tmp_path):
    clip = load_video(write_clip(tmp_path / "a.mp4", 4, [0, 1, 60, 90]).read_bytes(), tmp_path, DataConfig())
    assert np.array(clip.indices) / clip.fps == pytest.approx([0, 1 / 30, 2, 3], abs=0.5 / clip.fps)


def test_video_settings_and_limits(checkpoint, tmp_path):
    path = write_clip(tmp_path / "a.mp4")

    def load(cell=path, **video):
        return load_video(cell, tmp_path, DataConfig(video=video))

    assert len(load(fps=5).frames) == 20 and len(load(fps=5, max_frames=7).frames) == 6
    assert load(write_clip(tmp_path / "one.mp4", 1)).indices == load([noise(0)]).indices == [0, 0]
    assert load([noise(n) for n in range(10)], max_frames=4).indices == [0, 3, 6, 9]
    for cell, settings, message in [
        (path, {"max_seconds": 3}, "4 s is longer than data.video.max_seconds=3"),
        (path.read_bytes()[:500], {}, "cannot use the video"),
        ([noise(0), noise(0, (9, 9))], {}, "differ in size"),
    ]:
        with pytest.raises(RowError, match=message):
            load(cell, **settings)
    rows = [{"problem": "?", "clip": [[noise(0, (256, 256))] * 4]}]
    for family, side in (("qwen2_vl", 8), ("qwen3_vl", 8)):
        keys = {"data.video.max_pixels": 128 * 128, "data.columns.videos": "clip"}
        assert build_problems(assemble(checkpoint(family), rows, **keys))[0].prompt.media[0].grid == (2, side, side)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_clip_from_a_file_is_sampled_once(checkpoint, tmp_path, family):
    write_clip(tmp_path / "a.mp4")
    parts = assemble(checkpoint(family), write_lines(tmp_path / "a.jsonl", [{"problem": "<video>?", "video": "a.mp4"}]))
    (problem,) = build_problems(parts)
    assert problem.prompt.media[0].grid[0] == 4
    times = np.unique(problem.prompt.positions[0, np.isin(problem.prompt.ids, parts.spec.placeholders)])
    if family == "qwen3_vl":
        text = parts.pretrained.tokenizer.decode(problem.prompt.ids, skip_special_tokens=True)
        assert "<0.3 seconds><1.4 seconds><2.5 seconds><3.7 seconds>" in text
    else:  # a patch of frames spans a second, which Qwen2.5-VL counts as two positions
        assert np.diff(times).tolist() == [2 if family == "qwen2_5_vl" else 1] * 3


def test_positions_by_hand():
    mask = np.array([0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 0], bool)
    assert mrope_positions(mask, [Grid(1, 2, 1), Grid(3, 1, 2, 2.5)]).tolist() == [
        [0, 1, 1, 3, 4, 4, 6, 6, 9, 9, 10],
        [0, 1, 2, 3, 4, 4, 4, 4, 4, 4, 10],
        [0, 1, 1, 3, 4, 5, 4, 5, 4, 5, 10],
    ]
    with pytest.raises(RowError, match=r"8 media placeholders, and its 1 grid\(s\) cover 2"):
        mrope_positions(mask, [Grid(1, 2, 1)])
    with pytest.raises(RowError, match="does not match its run"):
        mrope_positions(mask, [Grid(3, 1, 2), Grid(1, 2, 1)])


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="its text overlaps a long clip's times")
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
@torch.no_grad()
def test_a_long_clip_at_an_odd_rate_equals_transformers(checkpoint, family):
    row = {
        "problem": "<video> and <image>?",
        "videos": [[noise(n) for n in range(14)]],
        "images": [noise(0)],
        "fps": 1.5,
    }
    (problem,) = build_problems(assemble(checkpoint(family), [row], **{"data.video.fps": 1.5}))
    oracle = Oracle(checkpoint(family))
    inputs = {key: value for key, value in oracle.inputs(row).items() if not key.startswith("pixel")}
    assert problem.prompt.positions.tolist() == oracle.model.model.get_rope_index(**inputs)[0][:, 0].tolist()
