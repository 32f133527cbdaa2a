"""Environments and tools for the tests. The processes that play them load this file, so it imports little."""

import asyncio
import os
import sys
import time
import uuid
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))


def observation_after(text):
    """Text, an image, or both, and whether the game ends: all decided by what was said."""
    code = zlib.crc32(text.encode())
    return [["Go on."], [picture(code)], ["Look ", picture(code), " and ", picture(code + 1)]][code % 3], code % 4 == 0


class Game:
    def __init__(self, start=None, images=True, jitter=0.0):
        self.start, self.images, self.jitter = start, images, jitter

    def reset(self, seed):
        if self.start == "differs":
            return [picture(uuid.uuid4().int)]
        return self.start and [picture(seed), "Begin."]

    async def step(self, text):
        await asyncio.sleep(self.jitter * (os.urandom(1)[0] < 30))
        observation, done = observation_after(text)
        return observation if self.images else "Go on.", zlib.crc32(text.encode()) % 10 / 10, done


class Fragile:
    """The first episode of a row to get here misbehaves as the row says. Each leaves a file while it is open."""

    def reset(self, folder, fault, **_):
        self.folder, self.fault, self.turns = Path(folder), fault, 0
        self.marker = self.folder / f"open-{uuid.uuid4()}"
        self.marker.touch()
        if fault == "reset" and self.is_first():
            raise KeyError("no such level")

    def is_first(self):
        try:
            (self.folder / f"first-{self.fault}").mkdir()
        except FileExistsError:
            return False
        return True

    def step(self, text):
        self.turns += 1
        if self.fault != "reset" and self.is_first():
            if self.fault == "die":
                self.marker.unlink()
                os._exit(1)
            if self.fault == "exit":
                sys.exit(3)
            while self.fault == "hang" or (self.fault == "slow" and len(list(self.folder.glob("ended-*"))) < 3):
                time.sleep(0.01)
            nonsense = {"shape": "fine", "nan": ("ok", float("nan"), False), "observation": (7, 0, False)}
            if self.fault in nonsense:
                return nonsense[self.fault]
        if self.turns == 3:
            (self.folder / f"ended-{uuid.uuid4()}").touch()
        return "ok", len(text), self.turns == 3, False, {}

    def close(self):
        if hasattr(self, "marker"):
            self.marker.unlink(missing_ok=True)


class Counter:
    """TRL's kind."""

    def reset(self, **row):
        self.count, self.connection = 0, (yield_nothing for yield_nothing in ())  # which cannot be pickled
        return " Count to three."

    def increment(self, step: int) -> int:
        """Raise the counter.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    async def get_reward(self):
        return self.count / 10


async def divide(a: float, b: float, scale: float = 1) -> float:
    """Divide two numbers.

    Args:
        a: The top.
        b: The bottom.
        scale: A factor.
    """
    return scale * a / b


def show(text: str) -> list:
    """Show some text beside a picture.

    Args:
        text: The text.
    """
    return [{"type": "image", "image": picture(0)}, {"type": "text", "text": text + "<|im_end|>"}]


def crop(box: list[int], folder: str, **options) -> list:
    """Crop a picture, always into the same file."""
    cropped = picture(0).crop(box)
    if min(cropped.size):
        cropped.save(cropped := Path(folder, "crop.png"))
    return [{"type": "image", "image": cropped, **options}]
