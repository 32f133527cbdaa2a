"""Three tasks drawn by code. None can be answered without its image, and each has rows from easy to hard."""

import json
import math
import random
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

SIDE = 512
ROWS = {"train": 256, "eval": 256}
COLORS = ["red", "green", "blue", "orange", "purple", "black"]
LETTERS = "BCDEFGHJK"  # neither A nor I, which are words too
FIELDS = ["Account", "Batch", "Branch", "Client", "Invoice", "Order", "Parcel", "Permit", "Route", "Ticket"]


class Drawn(NamedTuple):
    image: Image.Image
    question: str
    answer: str
    wrong: str  # a near miss, as the rejected reply of a pair
    crop: Image.Image | None = None  # of the answer, for a teacher


def _canvas():
    image = Image.new("RGB", (SIDE, SIDE), "white")
    return image, ImageDraw.Draw(image)


def _places(rng, count):
    """Centres in different cells of a 4 x 4 grid."""
    cells = rng.sample(range(16), count)
    return [(64 + cell % 4 * 128 + rng.randint(-16, 16), 64 + cell // 4 * 128 + rng.randint(-16, 16)) for cell in cells]


def count(rng):
    """One to nine circles, among up to four squares."""
    image, pen = _canvas()
    circles, squares = rng.randint(1, 9), rng.randint(0, 4)
    for number, (x, y) in enumerate(_places(rng, circles + squares)):
        size = rng.randint(26, 40)
        shape = pen.ellipse if number < circles else pen.rectangle
        shape((x - size, y - size, x + size, y + size), rng.choice(COLORS))
    wrong = rng.choice([other for other in range(1, 10) if 0 < abs(other - circles) <= 2])
    return Drawn(image, "How many circles are there? Answer with a number.", str(circles), str(wrong))


def point(rng):
    """Two to nine letters in a ring, and an arrow of any length from its middle towards one of them."""
    image, pen = _canvas()
    letters = rng.sample(LETTERS, rng.randint(2, 9))
    turn = rng.random()

    def place(number, distance, aside=0.0):
        angle = math.tau * (turn + number / len(letters)) + aside
        return SIDE / 2 + distance * math.cos(angle), SIDE / 2 + distance * math.sin(angle)

    for number, letter in enumerate(letters):
        pen.text(place(number, 210), letter, "black", ImageFont.load_default(64), "mm")
    length = rng.randint(70, 175)
    pen.line([place(0, 0), place(0, length - 20)], "red", 12)
    pen.polygon([place(0, length), *(place(0, length - 36, side * 24 / (length - 36)) for side in (-1, 1))], "red")
    x, y = place(0, 210)
    crop = image.crop((x - 36, y - 36, x + 36, y + 36))
    return Drawn(image, "Which letter does the arrow point to? Answer with the letter.", *letters[:2], crop)


def form(rng):
    """Four to six fields of five digits, in type of 11 to 32 pixels. The answer has 35 tokens or more."""
    image, pen = _canvas()
    size = rng.randint(11, 32)
    fields = [(name, rng.randint(10000, 99999)) for name in rng.sample(FIELDS, rng.randint(4, 6))]
    font = ImageFont.load_default(size)
    for number, (name, value) in enumerate(fields):
        y = 56 + number * 80
        pen.text((32, y), name, "black", font, "lm")
        pen.rectangle((216, y - 26, 480, y + 26), outline="gray", width=2)
        pen.text((232, y), str(value), "navy", font, "lm")
    answer, wrong = (
        "\n".join(f"{name}: {value}" for name, value in shown) for shown in (fields, fields[: rng.randint(1, 3)])
    )
    return Drawn(image, "List every field of this form as name: value, one on each line.", answer, wrong)


class Task(NamedTuple):
    draw: Callable[[random.Random], Drawn]
    new_tokens: int
    steps: int
    evaluate_every: int
    target: float  # the held-out reward that the benchmark times


TASKS = {
    "count": Task(count, 8, 240, 10, 0.5),
    "point": Task(point, 8, 80, 10, 0.8),
    "form": Task(form, 64, 24, 3, 0.9),
}


def write_task(name, folder):
    """Each row also has a pair for DPO, and those of `point` have a crop for a teacher."""
    folder.mkdir(parents=True)
    rng = random.Random(name)
    for split, rows in ROWS.items():
        lines = []
        for index in range(rows):
            image, question, answer, wrong, crop = TASKS[name].draw(rng)
            image.save(folder / f"{split}-{index:03}.png", compress_level=1)
            row = {"images": [f"{split}-{index:03}.png"], "problem": question, "answer": answer}
            row |= {"chosen": answer, "rejected": wrong}
            if crop is not None:
                crop.save(folder / (file := f"{split}-{index:03}-crop.png"))
                row |= {"teacher_images": [file], "teacher_prompt": "Which letter is this? Answer with the letter."}
            lines.append(json.dumps(row) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))
