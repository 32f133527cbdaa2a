"""Time one workload through `tapetum train`, and print one JSON line. `benchmarks.run` starts this.

Nothing in the trainer is changed. Completions end on end tokens, so the engine cannot know their lengths beforehand.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import floor
from benchmarks.measure import configure, timed_steps
from benchmarks.workloads import ALL
from tapetum.run.folder import read_lines
from tapetum.run.settings import config_text
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve
from tapetum.types import Episode, Group, Segment, Window
from tapetum.utils.device import pick_device


def with_end_tokens(model, one_in, seed, folder):
    """The same model, with one token in `one_in` as an end token. Random weights then give geometric lengths.

    They favour some tokens, so a set of them has a mean length of its own. Each seed takes another set.
    """
    folder.mkdir()
    for file in model.iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file.absolute())
    vocabulary = json.loads((model / "config.json").read_text())["text_config"]["vocab_size"]
    ends = list(range((one_in // 2 + seed) % one_in, vocabulary, one_in))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


def rollouts_path(config, step):
    return Path(config.output, "rollouts", f"step-{step:06}.jsonl")


def train(config, file, steps, card):
    """The seconds from the start to the first step's rollouts on disk, and from each step's to the next's."""
    file.write_text(config_text(config, []))
    groups = min(config.log.groups, config.rollout.prompts)
    program = ["benchmarks.small_card", str(card)] if card else ["tapetum"]
    times = [time.perf_counter()]
    with subprocess.Popen([sys.executable, "-m", *program, "train", file], stdout=sys.stderr) as process:
        try:
            for step in range(1, steps + 1):
                path = rollouts_path(config, step)
                while not path.exists() or path.read_bytes().count(b"\n") < groups:
                    if process.poll() is not None:
                        sys.exit(f"tapetum train ended before step {step}")
                    time.sleep(0.002)
                times.append(time.perf_counter())
        finally:
            process.kill()  # its checkpoint is not timed
    return np.diff(times).tolist()


def logged_groups(parts, step):
    groups = []
    for record in read_lines(rollouts_path(parts.config, step)):
        problem = parts.thread.run(parts.dataset("data.train", False).build(record["row"]))
        turns = [(Segment.sampled(one["ids"], one["logprobs"], 0),) for one in record["completions"]]
        groups.append(Group(problem, [Episode(turn, (Window(problem.prompt, turn),)) for turn in turns]))
    return groups


def floors(parts, steps):
    config, model = parts.config, parts.loader.skeleton().to(parts.loader.dtype)
    ceilings = floor.ceilings(pick_device(), parts.loader.dtype)
    for step in steps:
        groups = logged_groups(parts, step)
        work = floor.matrix_flops(model.spec, groups, config), *floor.decode_work(model, groups)
        yield floor.least_seconds(work, *ceilings)


def main(name, model, rows, output, seed=0):
    model, output = Path(model), Path(output)
    workload = replace(ALL[name], keys={**ALL[name].keys, "seed": int(seed)})
    if workload.mean_length:
        model = with_end_tokens(model, workload.mean_length, int(seed), output / "model")
    config = configure(workload, str(model), rows, str(output / "run"))
    timed, middle = timed_steps(config)
    steps = range(1, workload.steps + 1)[timed]
    seconds = train(config, output / "config.yaml", steps[-1], workload.card)
    lines = read_lines(output / "run" / "metrics.jsonl")
    keys = "sample_seconds", "update_seconds", "sync_seconds", "length", "tied"
    result = {key: middle([lines[step - 1][key] for step in steps]) for key in keys}
    result |= {"step_seconds": middle([seconds[step - 1] for step in steps]), "startup_seconds": seconds[0]}
    result["logprob_gap"] = max(line["logprob_gap"] for line in lines)
    if workload.prompts <= config.log.groups:  # or else only some of the lengths are known
        with ExitStack() as cleanup:
            result["floor_seconds"] = middle(floors(Parts(resolve(config), cleanup), steps))
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
