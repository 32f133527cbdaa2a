"""Sampling with and without speculation, on pretrained SmolVLM: `python -m benchmarks.speculation [PROMPTS GROUP]`.

In `copy`, the model writes out a JSON list that its prompt holds. In `free`, it describes an image. No row comes twice.
At temperature 1, so small a model soon strays from the list.
"""

import json
import random
import sys
import tempfile
from statistics import median

import torch

import tapetum
from benchmarks.learning import settings
from benchmarks.learning.tasks import FIELDS, count, form
from benchmarks.reward import reward

STEPS, NEW_TOKENS = 24, 256  # the first ten or so capture graphs, and pass before the image workers have started


def copy_row(rng):
    records = json.dumps([{"field": rng.choice(FIELDS), "value": rng.randint(10000, 99999)} for _ in range(20)])
    return {
        "problem": f"<image>These are the records:\n{records}\nWrite them out as JSON.",
        "images": [form(rng).image],
    }


def free_row(rng):
    return {"problem": "<image>Describe this image in great detail.", "images": [count(rng).image]}


TASKS = {"copy": (copy_row, '[{"field":'), "free": (free_row, "")}


def measure(task, temperature, prompts, group, speculate):
    make_row, prefix = TASKS[task]
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        run = tapetum.train(
            {"path": settings.MODEL, "processor": settings.PROCESSOR, "lora": {"rank": settings.RANK}},
            {"train": [make_row(rng) for _ in range(STEPS * prompts)], "response_prefix": prefix},
            reward,
            output=folder,
            steps=STEPS,
            rollout={
                "prompts": prompts,
                "group": group,
                "max_new_tokens": NEW_TOKENS,
                "temperature": temperature,
                "speculate": speculate,
            },
        )
    return [median(line[key] for line in run.metrics[1:]) for key in ("length", "sample_seconds", "tokens_per_pass")]


def main(prompts, group):
    lines = ["| Task | Temperature | Mean length | Seconds without | With | Times as fast | `tokens_per_pass` |"]
    lines.append("|-" * 7 + "|")
    for case in (("copy", 0.6), ("copy", 1.0), ("free", 1.0)):
        (_, without, _), (length, seconds, rate) = (measure(*case, prompts, group, choice) for choice in (False, True))
        figures = f"{length:.0f} | {without:.2f} | {seconds:.2f} | {without / seconds:.2f} | {rate:.2f}"
        lines.append(f"| `{case[0]}` | {case[1]} | {figures} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or ((4, 8) if torch.cuda.is_available() else (1, 4))))
