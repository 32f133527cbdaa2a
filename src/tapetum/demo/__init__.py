"""The demo task: name the colour of one of four circles."""

import json
import random
import shutil
from pathlib import Path

from PIL import Image, ImageDraw

from tapetum.run.folder import staged

CORNERS = {"top left": (128, 128), "top right": (384, 128), "bottom left": (128, 384), "bottom right": (384, 384)}
QUESTION = "<image>What color is the {} circle? Answer with one word."
COLORS = ["red", "green", "blue", "yellow"]


def draw_problem(rng: random.Random, corner: str) -> tuple[Image.Image, str]:
    image = Image.new("RGB", (512, 512), "white")
    colors = dict(zip(CORNERS, rng.sample(COLORS, 4), strict=True))
    for name, (x, y) in CORNERS.items():
        centre = x + rng.randint(-30, 30), y + rng.randint(-30, 30)
        ImageDraw.Draw(image).circle(centre, rng.randint(50, 80), colors[name])
    return image, colors[corner]


def write_task(folder: Path) -> Path:
    """Write the data, config and reward, unless they are there already. Gives the config's path."""
    if not folder.exists():
        with staged(folder) as partial:
            (partial / "images").mkdir()
            rng = random.Random(0)
            for split, count in (("train", 128), ("eval", 64)):
                lines = []
                for index in range(count):
                    corner = list(CORNERS)[index % 4]
                    path = f"images/{split}-{index:03}.png"
                    image, answer = draw_problem(rng, corner)
                    image.save(partial / path)
                    problem = QUESTION.format(corner)
                    lines.append(json.dumps({"problem": problem, "images": [path], "answer": answer}) + "\n")
                (partial / f"{split}.jsonl").write_text("".join(lines))
            for name in ("config.yaml", "reward.py"):
                shutil.copyfile(Path(__file__).with_name(name), partial / name)
    return folder / "config.yaml"
