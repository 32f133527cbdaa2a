"""The demo task: name the colour of one of four circles."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

from tapetum.demo.task import COLORS, write_folder

CORNERS = {"top left": (128, 128), "top right": (384, 128), "bottom left": (128, 384), "bottom right": (384, 384)}
QUESTION = "<image>What color is the {} circle? Answer with one word."


def draw_problem(rng: random.Random, corner: str) -> tuple[Image.Image, str]:
    image = Image.new("RGB", (512, 512), "white")
    colors = dict(zip(CORNERS, rng.sample(COLORS, 4), strict=True))
    for name, (x, y) in CORNERS.items():
        centre = x + rng.randint(-30, 30), y + rng.randint(-30, 30)
        ImageDraw.Draw(image).circle(centre, rng.randint(50, 80), colors[name])
    return image, colors[corner]


def write_task(folder: Path) -> Path:
    def draw_row(rng: random.Random, split: str, index: int) -> tuple[Image.Image, dict[str, str]]:
        corner = list(CORNERS)[index % 4]
        image, answer = draw_problem(rng, corner)
        return image, {"problem": QUESTION.format(corner), "answer": answer}

    copied = [Path(__file__).with_name(name) for name in ("config.yaml", "reward.py")]
    return write_folder(folder, draw_row, {"train": 128, "eval": 64}, copied, column="images")
