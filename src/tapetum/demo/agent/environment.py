"""The model names the red circle's corner, and is then shown its digit, which was too small to read."""

import re

from PIL import Image

CENTRES = {"top left": (256, 256), "top right": (768, 256), "bottom left": (256, 768), "bottom right": (768, 768)}


class Magnifier:
    def __init__(self, blank: bool = False) -> None:
        self.blank = blank  # shows that the digit cannot be known without the picture

    def reset(self, image: str, corner: str, answer: str, corner_reward: float = 0.0, **row: object) -> None:
        self.image = image
        self.corner = corner
        self.digit = answer
        self.corner_reward = corner_reward  # only the training rows have one
        self.looked = False

    def step(self, text: str) -> tuple[object, float, bool]:
        if self.looked:
            return None, float(re.findall(r"\d", text)[:1] == [self.digit]), True
        if re.findall(r"top|bottom|left|right", text.lower()) != self.corner.split():
            return None, 0.0, True
        self.looked = True
        x, y = CENTRES[self.corner]
        with Image.open(self.image) as image:
            crop = image.crop((x - 16, y - 16, x + 16, y + 16)).resize((256, 256), Image.Resampling.BICUBIC)
        shown = Image.new("RGB", crop.size, "white") if self.blank else crop
        return [shown, "What number is shown? Give a very brief answer."], self.corner_reward, False
