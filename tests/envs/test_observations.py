"""What environments and tools return."""

import enum
import io
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image
from support import encoded, noise

from tapetum.data.images import load_image
from tapetum.envs.observations import Nonsense, observation_parts, result_parts


class Message(str, enum.Enum):  # noqa: UP042, as most users still write it
    GO = "go on"


@pytest.mark.parametrize("read", [observation_parts, result_parts])
@pytest.mark.parametrize("value", [Message.GO, [{"type": "text", "text": Message.GO}]])
def test_a_string_enum_is_its_text(read, value):
    (part,) = read(value)
    assert part["text"] == "go on" and b"Message" not in pickle.dumps(part)


def test_every_form_of_image_keeps_the_pixels_that_it_had_when_returned(tmp_path):
    image = noise(0, (9, 5))
    frame = np.array(image)
    image.save(path := tmp_path / "screen.png")
    blocks = [{"image": path}, {"image": None, "text": None, "path": str(path)}, {"image": encoded(image)}]
    blocks += [{"image": frame}, {"image_url": {"url": image}}]
    parts = observation_parts([image, frame, *({"type": "image", **block} for block in blocks)])
    path.unlink()
    frame[:] = 0
    image.paste(0, (0, 0, 9, 5))
    assert [load_image(part["image"], [], 100).tobytes() for part in parts] == [noise(0, (9, 5)).tobytes()] * 7


@dataclass
class Hit:
    page: int
    image: Image.Image


@pytest.mark.parametrize(
    "result",
    [
        [{"page": 1, "image": noise(1)}, {"page": 2, "image": noise(2)}],
        {"hits": [{"page": 1, "image": encoded(noise(1))}, {"page": 2, "image": np.array(noise(2))}]},
        (Hit(1, noise(1)), Hit(2, noise(2))),
    ],
)
def test_a_tools_images_are_shown_however_deep_they_lie(result):
    parts = result_parts(result)
    assert [part["text"] for part in parts[::2]] == ["{'page': 1}", "{'page': 2}"]
    shown = [load_image(part["image"], [], 10**6).tobytes() for part in parts[1::2]]
    assert shown == [noise(1).tobytes(), noise(2).tobytes()]


def closed():
    with Image.open(io.BytesIO(encoded(noise(0, (9, 5))))) as image:
        return image


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (Image.new("RGB", (0, 7)), "empty, with 0 x 7 pixels"),
        (np.zeros((0, 0, 3), np.uint8), "empty"),
        (closed(), "closed"),
        (np.zeros((3, 8, 8), np.float32), r"float32 and shape \(3, 8, 8\)"),
        ({"type": "image", "image": object()}, "given as object"),
        ({"type": "image"}, "expected a path"),
        ({"type": "image", "image": "absent.png"}, "absent.png: there is no such file.*its full path$"),
        ({"type": "image", "image": noise(0, (9, 5)), "max_pixels": -1}, "max_pixels must be a positive number"),
    ],
)
def test_an_unusable_image_is_named_in_the_environments_process(observation, message):
    with pytest.raises(Nonsense, match=message):
        observation_parts(observation)
