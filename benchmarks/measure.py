"""Time one workload through the real trainer, and print one JSON line. `benchmarks.run` starts this."""

import gc
import json
import os
import resource
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil
import torch

from benchmarks import floor
from benchmarks.small_card import simulate_card
from benchmarks.workloads import ALL
from tapetum import demo
from tapetum.commands.check import expected_memory
from tapetum.config.load import load_config
from tapetum.launch.run import open_trainer
from tapetum.model.flops import decoder_flops
from tapetum.parallel.world import World
from tapetum.rollout.player import TRAINING_STREAM
from tapetum.trainer.parts import Parts
from tapetum.types import Sample
from tapetum.utils.device import Room, pick_device
from tapetum.utils.network import local_only


def configure(workload, model, rows, output):
    keys = {
        "output": output,
        "steps": workload.steps,
        "model.path": model,
        "data.train": rows,
        "data.eval": None,
        "data.shuffle": False,
        "reward": f"{Path(__file__).with_name('reward.py')}:reward",
        "rollout": {"prompts": workload.prompts, "group": workload.group, "max_new_tokens": workload.new_tokens},
        **workload.keys,
    }
    if workload.supervised:
        method = "dpo" if workload.paired else "sft"
        keys |= {"method": method, f"{method}.rows": workload.prompts, "rollout": {}, "reward": []}
    if workload.owns_loop:
        keys["agent"] = f"{Path(__file__).with_name('agent.py')}:play"
    elif workload.turns > 1:
        keys["environment"] = f"{Path(__file__).with_name('environment.py')}:Screens"
        keys |= {"environment_kwargs.median": workload.wait, "rollout.max_turns": workload.turns}
    return load_config(Path(demo.__file__).with_name("config.yaml") if workload.family == "demo" else None, keys)


def timed_steps(config):
    """Which steps count, and how they are averaged."""
    # With staleness, the first steps fill the decode batch and the last drain it. Those between vary widely.
    stale = config.rollout.max_staleness
    return (slice(4, -stale), fmean) if stale else (slice(1, None), median)


def native_engine(trainer):
    engine = trainer.player.sampler.engine
    return getattr(engine, "local", engine)


def fix_lengths(trainer, workload, sampled):
    """Random weights have no reason to stop, so the workload decides the lengths. Keeps the groups in `sampled`."""
    if workload.family != "demo":
        native_engine(trainer).stops = frozenset()
    source, player = trainer.source, trainer.player
    request, batch = player.request, source.batch

    def limited(problem, seed, params):
        limits = workload.limits(seed[-1]) if seed[1] == TRAINING_STREAM else None
        return replace(request(problem, seed, params), limits=limits)

    def kept(step):
        sampled.clear()  # a real run holds no earlier batch, whose pinned pixels would make the pool grow
        result = batch(step)
        sampled.extend(result.drawn)
        return result

    player.request = limited
    source.batch = kept


def head_seconds(trainer, groups):
    """The output head alone, forward and backward, on the update's micro-batches."""
    model = trainer.learner.model
    samples = [Sample.of(window) for group in groups for one in group.episodes for window in one.windows]
    sizes = [sum(tree.predicted for tree in batch.trees) for batch in trainer.learner.backend.pack(samples)]
    hidden = torch.randn(max(sizes), model.spec.hidden, device=model.device, dtype=model.dtype, requires_grad=True)
    targets = torch.zeros(max(sizes), dtype=torch.int64, device=model.device)
    return floor.seconds(lambda: [model.head(hidden[:n], targets[:n], 1.0)[0].sum().backward() for n in sizes], 1)


def compiled_kernels():
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")))


def peak_gib():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_supervised(trainer, workload):
    lines = []
    for _ in range(workload.steps):
        start = time.perf_counter()
        line = trainer.train_step()
        floor.wait()
        seconds = time.perf_counter() - start
        flops = line["mfu"] * line["step_seconds"] * trainer.metrics.peak
        lines.append({**line, "step_seconds": seconds, "flops": flops, "mfu": flops / seconds / trainer.metrics.peak})
    result = {key: median(line[key] for line in lines[1:]) for key in lines[0]}
    work = [(line["flops"], np.zeros(0), np.zeros(0)) for line in lines[1:]]
    return {**result, "peak_gib": peak_gib(), "step_mfu": result["mfu"]}, work


def measure(trainer, workload):
    engine, sampled, lines, work = native_engine(trainer), [], [], []
    model = engine.model
    fix_lengths(trainer, workload, sampled)
    for step in range(workload.steps):
        engine.prefill_seconds = engine.decode_seconds = engine.decode_steps = 0
        start = time.perf_counter()
        line = trainer.train_step()
        floor.wait()
        line["step_seconds"] = time.perf_counter() - start  # with the logs written and the device idle
        if step == 0:
            startup, compiled = time.time() - psutil.Process().create_time(), compiled_kernels()
        work.append((floor.matrix_flops(model.spec, sampled, trainer.config), *floor.decode_work(model, sampled)))
        if workload.wait:  # its waits, and the rest of its time is spent in the engine
            line["longest_wait_seconds"] = max(e.transcript.waited for group in sampled for e in group.episodes)
        line |= {"prefill_seconds": engine.prefill_seconds, "decode_seconds": engine.decode_seconds}
        lines.append({**line, "token_ms": 1000 * engine.decode_seconds / max(1, engine.decode_steps)})
        print(
            {key: round(value, 3) for key, value in lines[-1].items() if key.endswith(("seconds", "_ms"))},
            file=sys.stderr,
        )
    timed, middle = timed_steps(trainer.config)
    result = {key: middle([line[key] for line in lines[timed]]) for key in lines[0] if lines[0][key] is not None}
    cuda = model.device.type == "cuda"
    result |= {"peak_gib": peak_gib(), "startup_seconds": startup, "recompiled": compiled_kernels() - compiled}
    result |= {"prompt_tokens": len(sampled[0].problem.prompt), "tied": max(line["tied"] for line in lines)}
    if cuda:
        world = World(0, 1, 0, 1, None) if workload.one_rank else None
        room = Room.of_gpu(Room.of(model.device).capacity)
        prompts = [len(group.problem.prompt) for group in sampled]
        estimated = expected_memory(Parts(trainer.config, ExitStack(), world), room, prompts)
        result["estimate_gib"] = sum(estimated.values()) / 2**30
    if workload.card:
        result["card_gb"] = workload.card
    if model.spec.experts:
        flops = decoder_flops(model.spec, floor.trees_of(sampled), 3, 3, head=False)
        result["layer_mfu"] = flops / (result["update_seconds"] - head_seconds(trainer, sampled)) / trainer.metrics.peak
    return result, work[timed]


def main(name, model, rows, output):
    gc.freeze()  # as the command line does after its imports
    if ALL[name].card:
        simulate_card(ALL[name].card)
    with ExitStack() as cleanup:
        os.environ.update(local_only())
        world = World(0, 1, 0, 1, torch.distributed.HashStore) if ALL[name].one_rank else None
        trainer = open_trainer(configure(ALL[name], model, rows, output), cleanup, world)
        result, work = (measure_supervised if ALL[name].supervised else measure)(trainer, ALL[name])
    rate, bandwidth = floor.ceilings(pick_device(), trainer.learner.model.dtype)
    result |= {"tflops": rate / 1e12, "tb_per_second": bandwidth / 1e12}
    _, middle = timed_steps(trainer.config)
    print(json.dumps({**result, "floor_seconds": middle(floor.least_seconds(step, rate, bandwidth) for step in work)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
