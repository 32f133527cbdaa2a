"""Train a pretrained SmolVLM on three tasks, and report held-out reward against seconds and completions.

    python -m benchmarks.learning.run [ARM ...] [--tasks ...] [--seeds ...] [--at-once N] [--folder DIR]

A run that the folder already holds is not repeated. The table and the curves cover all that it holds.

Runs that share a GPU slow each other unevenly. So with `--at-once`, a short run alone gives each arm's seconds a step.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from pathlib import Path
from statistics import median

from benchmarks.learning import rewards, settings
from benchmarks.learning.report import report
from benchmarks.learning.tasks import TASKS, write_task
from tapetum.run.folder import read_lines

OURS = {
    "tapetum": ("train", {}),
    "default-rate": ("train", {"optim.lr": None}),
    "default-rate-no-lora": ("train", {"optim.lr": None, "model.lora.rank": 0}),
    "refills": ("train", {"algorithm.max_refills": 3}),
    "dpo": ("dpo", {}),
    "self-distillation": (
        "train",
        {"teacher.path": settings.MODEL, "teacher.processor": settings.PROCESSOR, "reward": []},
    ),
}
THEIRS = {"trl": "transformers", "trl-vllm": "vllm"}
# Otherwise glibc gives a batch's pixels back, and two thirds of TRL's image processing goes to faulting them in again.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def command(arm, task, seed, steps, rows, output, shared=False):
    if arm in THEIRS:  # runs that share a GPU fit only in smaller micro-batches, which give the same gradient
        return ["benchmarks.learning.trl_run", task, rows, output, seed, steps, THEIRS[arm], 4 if shared else 1]
    verb, own = OURS[arm]
    reward = f"{rewards.__file__}:{task}"
    keys = {
        "output": str(output), "steps": steps, "seed": seed, "reward": reward, "eval.reward": reward,
        "model.path": settings.MODEL, "model.processor": settings.PROCESSOR, "model.lora.rank": settings.RANK,
        "data.train": str(rows / "train.jsonl"), "data.eval": str(rows / "eval.jsonl"),
        "rollout.prompts": settings.PROMPTS, "rollout.group": settings.GROUP,
        "rollout.max_new_tokens": TASKS[task].new_tokens, "optim.lr": settings.LEARNING_RATE,
        "eval.every": TASKS[task].evaluate_every, "checkpoint.every": 0,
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


def train(folder, arm, task, seed, steps, shared=False):
    """Gives the run's folder, or None if it failed."""
    output = folder / f"{arm}-{task}-{seed}-{steps}"
    shutil.rmtree(output, ignore_errors=True)
    words = map(str, command(arm, task, seed, steps, folder / task, output, shared))
    # With a thread on every core, another busy process or two make TRL's step ten times as long.
    theirs = KEEP_HEAP | {"OMP_NUM_THREADS": "1" if shared else "8"}
    variables = os.environ | (theirs if arm in THEIRS else {})
    with output.with_name(f"{output.name}.log").open("w") as log:
        if subprocess.run([sys.executable, "-m", *words], stdout=log, stderr=log, env=variables).returncode:
            print(f"{output.name} failed. See {log.name}", file=sys.stderr)
            return None
    return output


def keep(path, line):
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def learn(folder, arm, task, seed, shared=False):
    if output := train(folder, arm, task, seed, TASKS[task].steps, shared):
        keep(folder / "curves.jsonl", {"arm": arm, "task": task, "seed": seed, "curve": curve_of(output)})
    return output


def time_alone(folder, arm, task):
    if output := train(folder, arm, task, 0, settings.TIMED_STEPS):
        seconds = median(line["step_seconds"] for line in read_lines(output / "metrics.jsonl")[1:])
        keep(folder / "timings.jsonl", {"arm": arm, "task": task, "step_seconds": seconds})
    return output


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arms", nargs="*", default=["tapetum", "trl"], help=", ".join([*OURS, *THEIRS]))
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2], type=int)
    parser.add_argument("--at-once", default=1, type=int, help="runs that share the GPU")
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
        finished = list(pool.map(lambda run: learn(folder, *run, given.at_once > 1), wanted))
    if given.at_once > 1:
        timed = {(line["arm"], line["task"]) for line in read_lines(folder / "timings.jsonl")}
        finished += [time_alone(folder, *run) for run in product(given.arms, given.tasks) if run not in timed]
    report(folder, folder / "learning.svg")
    return not all(finished)


if __name__ == "__main__":
    sys.exit(main())
