"""Train a pretrained SmolVLM on three tasks, and report held-out reward against seconds and completions.

    python -m benchmarks.learning.run [ARM ...] [--tasks ...] [--seeds ...] [--at-once N] [--folder DIR]

A run that the folder already holds is not repeated. The table and the curves cover all that it holds.
"""

import argparse
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from pathlib import Path

from benchmarks.learning import rewards, settings
from benchmarks.learning.report import draw_curves, show_table
from benchmarks.learning.tasks import TASKS, write_task
from tapetum.run.folder import read_lines

OURS = {
    "tapetum": ("train", {"data.select": "uniform"}),
    "history": ("train", {"data.select": "history"}),
    "default-rate": ("train", {"optim.lr": None}),
    "default-rate-no-lora": ("train", {"optim.lr": None, "model.lora.rank": 0}),
    "dpo": ("dpo", {}),
    "self-distillation": (
        "train",
        {"teacher.path": settings.MODEL, "teacher.processor": settings.PROCESSOR, "reward": []},
    ),
}
THEIRS = {"trl": "transformers", "trl-vllm": "vllm"}


def command(arm, task, seed, steps, rows, output):
    if arm in THEIRS:
        return ["benchmarks.learning.trl_run", task, rows, output, seed, steps, THEIRS[arm]]
    verb, own = OURS[arm]
    reward = f"{rewards.__file__}:{task}"
    keys = {
        "output": str(output), "steps": steps, "seed": seed, "reward": reward, "eval.reward": reward,
        "model.path": settings.MODEL, "model.processor": settings.PROCESSOR, "model.lora.rank": settings.RANK,
        "data.train": str(rows / "train.jsonl"), "data.eval": str(rows / "eval.jsonl"),
        "rollout.prompts": settings.PROMPTS, "rollout.group": settings.GROUP,
        "rollout.max_new_tokens": TASKS[task].new_tokens, "optim.lr": settings.LEARNING_RATE,
        "eval.every": settings.EVALUATE_EVERY, "checkpoint.every": 0,
        "rollout.cache_gib": 1,  # which leaves room for other runs
    }  # fmt: skip
    return [
        "tapetum",
        verb,
        *(f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in (keys | own).items()),
    ]


def curve_of(output):
    """The first step is start-up, for both trainers: kernels compile in it. It counts as long as the second."""
    metrics = read_lines(output / "metrics.jsonl")
    seconds = [0, *accumulate(line["step_seconds"] for line in [metrics[1], *metrics[1:]])]
    groups = [0, *accumulate(line["groups"] for line in metrics)]
    return [
        {
            "step": step,
            "seconds": round(seconds[step], 2),
            "completions": groups[step] * settings.GROUP,
            "reward": reward,
        }
        for step, reward in ((line["step"], line["reward"]) for line in read_lines(output / "eval.jsonl"))
    ]


def train(folder, arm, task, seed, steps):
    output = folder / f"{arm}-{task}-{seed}"
    shutil.rmtree(output, ignore_errors=True)
    words = map(str, command(arm, task, seed, steps, folder / task, output))
    with output.with_name(f"{output.name}.log").open("w") as log:
        if subprocess.run([sys.executable, "-m", *words], stdout=log, stderr=log).returncode:
            print(f"{output.name} failed. See {log.name}", file=sys.stderr)
            return False
    with (folder / "curves.jsonl").open("a") as file:
        file.write(json.dumps({"arm": arm, "task": task, "seed": seed, "curve": curve_of(output)}) + "\n")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arms", nargs="*", default=["tapetum", "history", "trl"], help=", ".join([*OURS, *THEIRS]))
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    parser.add_argument("--steps", default=settings.STEPS, type=int)
    parser.add_argument("--at-once", default=1, type=int, help="runs that share the GPU, which slows each")
    parser.add_argument("--folder", type=Path, default=Path("runs/learning"))
    given = parser.parse_args()
    if unknown := set(given.arms) - {*OURS, *THEIRS}:
        parser.error(f"unknown arm {unknown.pop()}")
    folder = given.folder.absolute()
    for task in given.tasks:
        if not (folder / task).exists():
            write_task(task, folder / task)
    done = {(run["arm"], run["task"], run["seed"]) for run in read_lines(folder / "curves.jsonl")}
    wanted = [run for run in product(given.arms, given.tasks, given.seeds) if run not in done]
    with ThreadPoolExecutor(given.at_once) as pool:
        finished = list(pool.map(lambda run: train(folder, *run, given.steps), wanted))
    if runs := read_lines(folder / "curves.jsonl"):
        show_table(runs)
        draw_curves(runs, folder / "learning.svg")
    return not all(finished)


if __name__ == "__main__":
    sys.exit(main())
