"""Build a trainer from a config. Whatever can be refused is refused before the weights are read."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from tapetum.data.dataset import PromptDataset
from tapetum.data.digest import digest_version
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.errors import UserError
from tapetum.evaluation.held_out import HeldOut
from tapetum.learn.learner import Learner
from tapetum.methods.base import Method, Supplies
from tapetum.rollout.engine import Engine
from tapetum.run.checkpoints import IN_PIECES, WHOLE, Checkpoint
from tapetum.run.folder import RunFolder
from tapetum.run.kept import newest_checkpoint
from tapetum.run.monitors import Monitors, import_trackers
from tapetum.run.settings import affecting_training, changed_settings, describe_changes
from tapetum.run.signals import Signals
from tapetum.trainer.callbacks import Callbacks
from tapetum.trainer.devices import require_fp8, require_ranks, vet_device
from tapetum.trainer.loop import Trainer
from tapetum.trainer.metrics import StepMetrics
from tapetum.trainer.parts import Parts
from tapetum.trainer.recorder import Recorder
from tapetum.trainer.servers import find_servers, synced_engine

log = logging.getLogger("tapetum")
# Gives a learner that spans the ranks, and their native engines as one, unless vLLM samples.
StartRanks = Callable[[Parts, Signals], tuple[Learner, Engine | None]]


def vet_training(parts: Parts) -> None:
    """What `check` and a run both refuse, before they open any data."""
    config = parts.config
    import_trackers(config)
    parts.method.objective()
    vet_device(config, parts.device)
    if parts.sampling_device and config.rollout.precision:
        require_fp8(parts.sampling_device)
    if config.model.quantize and not config.model.lora.enabled:
        raise UserError("model.quantize freezes the base, so it needs model.lora.rank or model.lora.path")


def build_trainer(parts: Parts, start_ranks: StartRanks) -> Trainer:
    config, method = parts.config, parts.method
    method.vet()
    scorer = parts.open_scorer()
    callbacks = Callbacks(config)
    vet_training(parts)
    if lacking := parts.loader.spec.not_native:
        log.info("transformers runs this model, which is slower: the native path does not have %s.", lacking)
    layout = parts.layout
    local_ranks = parts.world.local_size if parts.world else layout.ranks if layout else 1
    if layout is not None:
        require_ranks(config, parts.device, parts.memory, local_ranks)
    on_vllm = method.samples and config.rollout.engine == "vllm"
    servers = find_servers(parts, local_ranks) if on_vllm else None
    parts.start_user_code()
    dataset, *held_out = parts.datasets()
    for rows in (dataset, *held_out):
        rows.vet()
        for one in filter(lambda one: one.roles, rows.sets):
            log.info("%s: %s", one.label, one.roles)
        for row in () if rows.replies else rows.first_rows():
            scorer.vet(row.task, bool(row.media))
    identity = {"data.train": dataset.digest(), "sizes": dataset.sizes, **parts.identity}
    teacher_rows = parts.teacher_rows()
    for one in filter(lambda one: "teacher_" in one.roles, teacher_rows.sets if teacher_rows else ()):
        log.info("%s, for the teacher: %s", one.label, one.roles)
    parts.wait_for_user_code()
    folder = parts.cleanup.enter_context(closing(RunFolder(Path(config.output))))
    folder.claim()
    checkpoint = newest_checkpoint(folder.path)
    sizes = dataset.sizes if checkpoint is None else _sizes_at(checkpoint, dataset, identity)
    _announce(method, folder, checkpoint)

    signals = Signals()
    learner: Learner
    if layout is None:
        learner = local = parts.local_learner(parts.load())
        engine: Engine | None = parts.engine_beside(local.backend) if method.samples and not on_vllm else None
    else:
        learner, engine = start_ranks(parts, signals)
    if servers is not None:
        engine = synced_engine(parts, servers, learner)
    player = None if engine is None else parts.player(engine, scorer)
    cursor = Cursor()
    if checkpoint is not None:
        learner.restore(checkpoint)
        cursor = Cursor(**checkpoint.state["cursor"])
        log.info("Resuming %s after step %d", folder.path, learner.version)
    prompts = PromptLoader(dataset, config.seed if config.data.shuffle else None, cursor)
    prompts.take_appended_rows(sizes)
    source = method.source(Supplies(parts.thread, prompts, learner, player, teacher_rows))

    sets = [HeldOut(rows, config, parts.thread) for rows in held_out]
    monitors = Monitors(config, learner.version, folder.run_id(resumed=checkpoint is not None), parts.cleanup)
    kind = WHOLE if layout is None else IN_PIECES
    digest = sets[0].digest if sets else ""
    recorder = Recorder(folder, config, parts.pretrained, monitors, identity, kind, learner.version, digest)
    if checkpoint is None:
        recorder.begin()
    metrics = StepMetrics(parts)
    return Trainer(method, learner, player, source, sets, metrics, recorder, signals, prompts.cursor, callbacks)


def _sizes_at(checkpoint: Checkpoint, dataset: PromptDataset, identity: dict[str, Any]) -> list[int]:
    """The sizes that the training sets had then. Refuses another model, and rows that were not merely appended to."""
    saved = checkpoint.state["identity"]
    sizes = dataset.sizes_at(saved["data.train"], saved.get("sizes"))
    digest = saved["data.train"] if sizes else dataset.digest(digest_version(saved["data.train"]))
    checkpoint.require_same({**identity, "data.train": digest, "sizes": saved.get("sizes")})
    return sizes or dataset.sizes


def _announce(method: Method, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Refuse to start over on a finished model, and say what is about to differ from what the user may expect."""
    config = method.config
    if checkpoint is None and (folder.path / "final").exists():
        raise UserError(
            f"output: {folder.path} holds a finished model and no checkpoint, so training would start over and replace "
            f"it. Set another output; to train that model further, also set model.path={folder.path / 'final'}."
        )
    changes = changed_settings(folder.path, config) if checkpoint else {}
    if checkpoint is not None and (step := checkpoint.state["step"]) >= config.steps:
        if config.steps == step:
            changes.pop("steps", None)
        if ignored := affecting_training(changes):
            cause = f"The run in {folder.path} is already at step {step}, so nothing would be trained with:"
            raise UserError("\n  ".join([cause, *describe_changes(ignored), "Raise steps, or set another output."]))
        log.info("The run is already at step %d. Raise steps to train it further.", step)
    else:
        log.info("Training to step %d at a learning rate of %g.", config.steps, config.optim.lr)
    if changes:
        log.warning("\n  ".join(["Settings that differ from before:", *describe_changes(changes)]))
    if note := method.note():
        log.warning(note)
