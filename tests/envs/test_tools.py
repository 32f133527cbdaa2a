"""Describing a function, and the built-in tool and environment."""

import numpy as np
import pytest
from PIL import Image

from tapetum.data.references import MediaRef
from tapetum.envs.gym import Gymnasium
from tapetum.envs.tools import PromptImage, function_schema, zoom


def test_a_function_without_a_docstring_is_described_too():
    def add(a: int, b=2):
        return a + b

    assert function_schema(add)["function"]["parameters"]["required"] == ["a"]


def test_zoom_crops_the_original_in_the_familys_coordinates():
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 2000, 3), np.uint8)
    images = [PromptImage(MediaRef("image", Image.fromarray(pixels)), (200, 100))]
    for in_pixels, box in ((True, [20, 10, 60, 999]), (False, [100, 100, 300, 1000])):
        assert np.array_equal(zoom(images, in_pixels, 10**7, box), pixels[100:, 200:600])
    for arguments in ({"bbox_2d": [5, 5, 5, 9]}, {"bbox_2d": [1, 2]}, {"bbox_2d": [0, 0, 9, 9], "img_idx": 1}):
        with pytest.raises(ValueError):
            zoom(images, False, 10**7, **arguments)


def test_the_real_frozenlake_is_won_and_lost():
    lake = Gymnasium("FrozenLake-v1", is_slippery=False)
    frame, question = lake.reset(0)
    assert frame.shape == (256, 256, 3) and "left, down, right, up" in question
    assert lake.step("Jump!")[:3] == (f"That is no action. {question}", 0, False)
    moves = ["Down.", "not up but down", "<answer>right</answer> or left", "right", "DOWN", "right"]
    assert [lake.step(move)[1:3] for move in moves] == [(0, False)] * 5 + [(1, True)]
    lake.reset(0)
    assert [lake.step(move)[1:3] for move in ("right", "down")] == [(0, False), (0, True)]
    lake.close()


def test_an_environment_with_continuous_actions():
    pendulum = Gymnasium("Pendulum-v1")
    pendulum.reset(0)
    assert pendulum.step("Push with -1.5")[0].ndim == 3 and "no action" in pendulum.step("Push with 99")[0]
    pendulum.close()
