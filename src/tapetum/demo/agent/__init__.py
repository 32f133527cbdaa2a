"""The agent demo's task: find the red circle, and then read its digit."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from tapetum.demo.agent.environment import CENTRES
from tapetum.demo.task import COLORS, write_folder

QUESTION = "<image>Where is the red circle: top left, top right, bottom left or bottom right?"


def draw_problem(rng: random.Random, split: str, index: int) -> tuple[Image.Image, dict[str, Any]]:
    image = Image.new("RGB", (1024, 1024), "white")
    pen = ImageDraw.Draw(image)
    corner = list(CENTRES)[index % 4]
    others = rng.sample([color for color in COLORS if color != "red"], 3)
    digits = dict(zip(CENTRES, rng.choices("0123456789", k=4), strict=True))
    for name, (x, y) in CENTRES.items():
        centre = x + rng.randint(-40, 40), y + rng.randint(-40, 40)
        pen.circle(centre, rng.randint(110, 160), "red" if name == corner else others.pop())
        pen.circle((x, y), 24, "white")
        pen.text((x, y), digits[name], "black", ImageFont.load_default(22), anchor="mm")
    row = {"problem": QUESTION, "corner": corner, "answer": digits[corner]}
    return image, {**row, "corner_reward": 1.0} if split == "train" else row


def write_task(folder: Path) -> Path:
    copied = [Path(__file__).with_name(name) for name in ("config.yaml", "environment.py", "agent.py")]
    return write_folder(folder, draw_problem, {"train": 64, "eval": 64}, copied, column="image")
