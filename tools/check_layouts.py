"""Check every layout and every way to sync vLLM against one process, on this machine's GPUs or on CPU ranks.

    python -m tools.check_layouts [--ranks N] [--only TEXT] [KEY=VALUE ...]

Each check trains a tiny model with experts for three steps in float32, through `tapetum train`. A layout passes if
its rewards and weights equal one process's. vLLM's samples are not seeded, so a sync passes if `logprob_gap` stays
small at a rate that would expose stale weights. Keys go to the vLLM runs, as in rollout.vllm.command=PATH.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from tapetum.config.load import load_config
from tapetum.errors import UserError
from tapetum.rollout.vllm.process import find_command
from tapetum.run.folder import read_lines
from tools.make_checkpoint import make

DEGREES = ("tensor", "context", "expert", "pipeline")
GAP, WEIGHTS = 1e-3, 1e-4
REWARD = "def reward(completion_ids):\n    return [sum(ids) % 10 / 10 for ids in completion_ids]\n"
# Adam divides by a gradient's size, so a small epsilon would blow rounding up into the weights.
KEYS = {
    "steps": 3, "model.dtype": "float32", "rollout.prompts": 4, "rollout.group": 4, "rollout.max_new_tokens": 6,
    "optim.lr": 3e-3, "optim.eps": 1e-3, "scoring.workers": 1,
}  # fmt: skip


def layouts(ranks, gpus):
    """Each check's name, its keys, and why it cannot run here, if so."""
    megatron = "" if gpus and importlib.util.find_spec("megatron") else "it needs GPUs and megatron-core"
    for backend, lacking in {"torch": "", "megatron": megatron}.items():
        for degrees in [(), *combinations(DEGREES, 1), *combinations(DEGREES, 2)]:
            needed = max(2, 2 ** len(degrees))
            keys = {f"parallel.{name}": 2 for name in degrees} | {"parallel.backend": backend}
            keys["parallel.processes"] = needed if degrees else min(ranks, 4)
            name = f"{backend}: {' x '.join(degrees) or 'data'}"
            yield name, keys, lacking or (f"it needs {needed} ranks" if needed > ranks else "")


def syncs(gpus, own):
    try:
        lacking = (
            find_command(load_config(None, {"rollout.vllm.command": own.get("rollout.vllm.command", "vllm")})) and ""
        )
    except UserError:
        lacking = "give rollout.vllm.command"
    keys = {"rollout.engine": "vllm", **own}
    yield "vLLM: disk", keys | {"rollout.vllm.transport": "disk"}, lacking
    yield "vLLM: disk, two learners", keys | {"parallel.processes": 2}, lacking or ("it needs 2 GPUs" * (gpus == 1))
    yield "vLLM: ipc", keys | {"rollout.vllm.transport": "ipc"}, lacking or ("it needs a GPU" * (gpus < 1))
    apart = {"rollout.vllm.transport": "nccl", "rollout.vllm.gpus": 1}
    yield "vLLM: nccl", keys | apart, lacking or ("it needs 2 GPUs" * (gpus < 2))


def write_task(folder):
    rows = []
    for number in range(6):
        pixels = np.random.default_rng(number).integers(0, 256, (64, 64 + 32 * number, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append(json.dumps({"problem": f"Picture {number}?", "images": [f"{number}.png"] * (number % 3)}))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "reward.py").write_text(REWARD)
    model = make("qwen3_vl_moe", folder / "model")
    return {"model.path": model, "data.train": folder / "rows.jsonl", "reward": f"{folder}/reward.py:reward"}


def train(keys, folder):
    """Gives its last words if it fails."""
    words = [f"{key}={value}" for key, value in {**KEYS, **keys, "output": folder}.items()]
    ran = subprocess.run([sys.executable, "-m", "tapetum", "train", *words], capture_output=True, text=True)
    return ran.stderr[-2000:] if ran.returncode else ""


def compared(run, alone):
    """Whether it passes, and its figures. `alone` is None where the samples cannot be the same."""
    lines = read_lines(run / "metrics.jsonl")
    gap = max(line["logprob_gap"] for line in lines)
    if alone is None:
        return gap < GAP and all(line["grad_norm"] for line in lines), f"logprob_gap {gap:.1e}"
    same = [line["reward"] for line in lines] == [line["reward"] for line in read_lines(alone / "metrics.jsonl")]
    ours, theirs = (load_file(folder / "final/model.safetensors") for folder in (run, alone))
    apart = max((ours[name] - theirs[name]).abs().max().item() for name in theirs)
    figures = f"logprob_gap {gap:.1e}, weights {apart:.1e} apart" + ("" if same else ", other rewards")
    return same and gap < GAP and apart < WEIGHTS, figures


def main():
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--ranks", type=int, default=gpus or 4, help="the most to use")
    parser.add_argument("--only", default="", help="the checks whose names hold this")
    given = parser.parse_args()
    own = dict(word.split("=", 1) for word in given.keys)
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        task, alone = write_task(Path(scratch)), Path(scratch, "alone")
        if error := train(task, alone):
            sys.exit(f"One process fails:\n{error}")
        for number, (name, keys, lacking) in enumerate([*layouts(given.ranks, gpus), *syncs(gpus, own)]):
            if given.only not in name:
                continue
            if lacking:
                print(f"not run  {name}: {lacking}", flush=True)
                continue
            error = train(task | keys, run := Path(scratch, str(number)))
            passed, figures = (False, error) if error else compared(run, None if "rollout.engine" in keys else alone)
            print(f"{'passed ' if passed else 'FAILED '}  {name}: {figures}", flush=True)
            failed += not passed
    return failed


if __name__ == "__main__":
    sys.exit(main())
