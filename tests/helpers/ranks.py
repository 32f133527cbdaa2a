"""Run a function on gloo ranks, and compare a learner on ranks with the learner of one process."""

import copy
import functools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from episodes import play
from support import OnGroups, answered_rows, assemble, mixed_rows, relative_error, replies, sample

from tapetum.cli import main
from tapetum.launch.worker import Rank
from tapetum.learn.backends.distributed import DistributedBackend
from tapetum.learn.packing import MicroBatch
from tapetum.model.flops import tower_flops
from tapetum.parallel.layout import choose_layout
from tapetum.parallel.world import World
from tapetum.run.checkpoints import Checkpoint
from tapetum.utils.network import local_only
from tapetum.utils.regions import Box

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preloaded"])
# Two completions to a micro-batch at most, so that a group of five leaves one over.
LIMITS, BUDGET = (30, 1, 28, 26, 29), 150


def nothing():
    pass


def _rank(function, rank, size, store, device, arguments):
    os.environ.update(local_only())
    torch.set_num_threads(1)
    with World(rank, size, rank, size, lambda: torch.distributed.FileStore(store, size)).joined(torch.device(device)):
        function(*arguments)


def _start(*processes):
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # for the preloaded modules
        for process in processes:
            process.start()


def _command(words, stderr):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    os.dup2(stderr.fileno(), 2)
    stderr.close()
    sys.exit(main(words))


class ForkedCommand:
    """`tapetum WORDS`, like `Popen` with its stderr piped, in a process that has its imports behind it."""

    def __init__(self, *words):
        ours, theirs = FORKS.Pipe(duplex=False)
        self._process = FORKS.Process(target=_command, args=(words, theirs))
        _start(self._process)
        self.stderr = os.fdopen(os.dup(ours.fileno()))
        self.pid = self._process.pid
        ours.close()
        theirs.close()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self):
        with self:
            return None, self.stderr.read()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            self._process.kill()
        self._process.join()
        self.stderr.close()


def on_ranks(size, function, *arguments, device="cpu"):
    """Fails as soon as one rank does, and fails if they hang."""
    with tempfile.TemporaryDirectory() as folder:
        each = [(function, rank, size, f"{folder}/store", device, arguments) for rank in range(size)]
        waiting = processes = [FORKS.Process(target=_rank, args=own) for own in each]
        try:
            _start(*processes)
            while waiting:
                assert multiprocessing.connection.wait([p.sentinel for p in waiting], 400), "the ranks hang"
                waiting = [process for process in waiting if process.is_alive()]
                assert not any(process.exitcode for process in processes), "a rank failed; see its stderr"
        finally:
            for process in processes:
                process.kill()


def learner_on_ranks(model, keys):
    parts = assemble(model, answered_rows(), **keys)
    parts.layout = choose_layout(parts.config, parts.spec, torch.distributed.get_world_size())
    return OnGroups(Rank(parts, parts.layout).learner, parts)


def save(learner, folder):
    """As a checkpoint, from which every rank's moments can be read whole."""
    wait = torch.distributed.barrier if isinstance(learner.backend, DistributedBackend) else nothing
    folder.mkdir(exist_ok=True)
    learner.save(folder)
    wait()
    if getattr(learner.backend, "rank", 0) == 0:
        files = [path.name for path in folder.glob("*.safetensors")]
        (folder / "state.json").write_text(json.dumps({"format": 2, "step": learner.version, "files": files}))
    wait()


def read(folder, model, kind):
    checkpoint, tensors = Checkpoint(folder), {}
    for name, weight in model.trained_weights().items():
        tensors[name] = torch.empty(weight.shape)
        key = f"weights/{name}" if kind == "weights" else f"optimizer/{name}/{kind}"
        checkpoint.read_into(tensors[name], key, Box.of(weight.shape))
    return tensors


def update(learner, groups):
    """Its FLOPs leave out a trained tower's: layouts pack differently, and each micro-batch encodes its own images."""
    metrics = learner.update(groups, 1e-4)
    if learner.model.trains_tower:
        media = [[item for tree in batch.trees for item in tree.media] for batch in learner.micro_batches(groups)]
        own = 3.0 * learner.backend.reports * sum(tower_flops(learner.model.spec, items) for items in media)
        metrics["flops"] -= learner.backend.all_reduce(np.array([own])).item()
    return metrics


@functools.cache
def one_process(model, settings, turns):
    """One update to leave the start, where LoRA's first factor has no gradient. Then the update to compare with."""
    parts = assemble(model, answered_rows(), **dict(settings))
    learner, engine = parts.learner_and_engine(parts.model())
    engine.stops, folder = frozenset(), Path(tempfile.mkdtemp(dir=model.parent))
    supervised = parts.config.method == "sft"
    learner.update(replies(parts) if supervised else sample(parts, engine), 3e-3)
    engine.refresh(1)
    save(learner, folder / "before")
    if supervised:
        groups = replies(parts)
    elif turns:
        groups = play(parts, engine)[0]
    else:
        groups = sample(parts, engine, LIMITS, seed=1)
        if dict(settings)["optim.tokens_per_microbatch"] <= BUDGET:
            assert len(learner.micro_batches(groups)[-1].samples) == 1
    metrics = update(learner, groups)
    save(learner, folder / "after")
    return learner.model, groups, metrics, folder


def _train_on_rank(model, keys, groups, before, after, prepare):
    prepare()
    learner, errors = learner_on_ranks(model, keys), [0.0]
    learner.restore(Checkpoint(before))

    def compare(batch, scored):
        if batch.groups and keys.get("method") != "sft":
            sampled = np.concatenate([one.logprobs for one in batch.samples])
            errors.append(float(np.abs(scored.logprobs.cpu().numpy() - sampled).max()))

    with torch.no_grad():
        learner.backend.run(learner.backend.policy, learner.micro_batches(groups), 1.0, compare)
    assert max(errors) < 1e-4, f"log-probabilities differ by {max(errors)}"
    metrics = update(learner, groups)
    save(learner, after)
    stream = {name: learner.backend.gather(name).cpu() for name in learner.model.trained_weights()}
    if learner.backend.rank == 0:
        torch.save((metrics, stream), after / "results.pt")
    for completion in groups[1].episodes:  # one tied group: nothing to learn, and most ranks get nothing at all
        completion.advantage = 0.0
    needs_no_advantage = bool(keys.keys() & {"algorithm.kl", "algorithm.entropy", "teacher.path", "method"})
    assert learner.update(groups[1:2], 0.0)["grad_norm"] == 0 or needs_no_advantage


def assert_matches_one_process(model, size, layout, folder, prepare=nothing, device="cpu", turns=False, **settings):
    """With a first beta of 0 and no clipping, AdamW's first moment is the gradient itself."""
    base = {"optim.betas": (0.0, 0.9), "optim.max_grad_norm": None, "optim.tokens_per_microbatch": BUDGET}
    settings = {**base, "device": device, **settings}
    whole, groups, expected, saved = one_process(model, tuple(settings.items()), turns)
    keys = {**settings, **{f"parallel.{name}": value for name, value in layout.items()}}
    on_ranks(size, _train_on_rank, model, keys, copy.copy(groups), saved / "before", folder, prepare, device=device)
    metrics, stream = torch.load(folder / "results.pt")
    ours, theirs = (read(path, whole, "exp_avg") for path in (folder, saved / "after"))
    errors = {name: relative_error(ours[name], theirs[name]) for name in theirs}
    assert max(errors.values()) < 1e-3, sorted(errors.items(), key=lambda pair: -pair[1])[:5]
    assert all(gradient.any() for gradient in theirs.values())
    torch.testing.assert_close(metrics, expected, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(stream, read(folder, whole, "weights"), rtol=0, atol=0)
    torch.testing.assert_close(stream, read(saved / "after", whole, "weights"), rtol=0, atol=2e-5)
    print(f"largest gradient error {max(errors.values()):.1e}")


def follow_the_single_learner(model, keys, folder):
    """On each rank: the gradient to bf16's precision, then a checkpoint that restores every bit."""
    keys = {**keys, "optim.betas": (0.0, 0.9), "optim.tokens_per_microbatch": BUDGET}
    parts = assemble(model, mixed_rows(), **{key: value for key, value in keys.items() if "parallel" not in key})
    single, engine = parts.learner_and_engine(parts.model())
    groups, sharded = sample(parts, engine, LIMITS), learner_on_ranks(model, keys)
    torch.distributed.broadcast_object_list(groups)
    own = f"single{sharded.backend.rank}"
    expected, metrics = (learner.update(groups, 1e-4) for learner in (single, sharded))
    assert metrics["logprob_gap"] < 0.03 and abs(metrics["grad_norm"] / expected["grad_norm"] - 1) < 0.02
    gradients = []
    for name, learner in {own: single, "sharded": sharded}.items():
        save(learner, folder / name)
        gradients.append(torch.cat([x.flatten() for x in read(folder / name, single.model, "exp_avg").values()]))
    print(f"gradient error {relative_error(*gradients):.4f}, logprob_gap {metrics['logprob_gap']:.4f}")
    assert relative_error(*gradients) < 0.05
    sharded.restore(Checkpoint(folder / "single0"))
    save(sharded, folder / "restored")
    for kind in ("weights", "exp_avg_sq"):
        torch.testing.assert_close(
            *(read(folder / n, single.model, kind) for n in ("single0", "restored")), rtol=0, atol=0
        )
    with torch.no_grad():  # filler alone, as on a rank that has no group
        sharded.backend.run(sharded.backend.policy, [MicroBatch()], 1.0, lambda batch, scored: None)
    sharded.backend.run(sharded.backend.policy, [MicroBatch()], 1.0, lambda batch, scored: scored.logprobs.sum())
    assert sharded.backend.step(0.0) == 0
