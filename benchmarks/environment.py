"""A screen that changes after every turn, and differs in every episode."""

import os
import random
import time

from PIL import Image

SIDE = 448


def new_screen():
    return Image.frombytes("RGB", (56, 56), os.urandom(56 * 56 * 3)).resize((SIDE, SIDE))


class Screens:
    """With a `median`, a turn waits that many seconds, times a log-normal factor that the seed and text decide."""

    def __init__(self, median=0.0):
        self.median = median

    def reset(self, seed):
        self.seed = seed

    def step(self, text):
        time.sleep(self.median * random.Random(f"{self.seed} {text}").lognormvariate(0, 1))
        return new_screen(), 0.0, False
