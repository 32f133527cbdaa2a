"""A drawn task as a folder of images, rows and a config."""

import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from tapetum.run.folder import staged

COLORS = ["red", "green", "blue", "yellow"]
Draw = Callable[[random.Random, str, int], tuple[Image.Image, dict[str, Any]]]  # from a split and a row's number


def write_folder(folder: Path, draw: Draw, counts: dict[str, int], copied: list[Path], column: str) -> Path:
    """Unless it is there already. Gives the config's path."""
    if not folder.exists():
        with staged(folder) as partial:
            (partial / "images").mkdir()
            rng = random.Random(0)
            for split, count in counts.items():
                lines = []
                for index in range(count):
                    path = f"images/{split}-{index:03}.png"
                    image, row = draw(rng, split, index)
                    image.save(partial / path)
                    lines.append(json.dumps({**row, column: [path] if column == "images" else path}) + "\n")
                (partial / f"{split}.jsonl").write_text("".join(lines))
            for file in copied:
                shutil.copyfile(file, partial / file.name)
    return folder / "config.yaml"
