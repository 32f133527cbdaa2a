"""Build a trainer from a config. Whatever can be refused is refused before the weights are read."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tapetum.algorithm.advantages import custom_advantage
from tapetum.algorithm.objectives import build_objective, ratio_note
from tapetum.config.load import flatten
from tapetum.config.schema import Config
from tapetum.data.dataset import WITH_REPLIES, PromptDataset
from tapetum.data.digest import digest_version
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.errors import UserError
from tapetum.learn.backends.base import Backend
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.learn.learner import Learner, LocalLearner
from tapetum.learn.teacher import Teacher
from tapetum.model.flops import peak_flops
from tapetum.model.load import ModelLoader
from tapetum.model.pretrained import Pretrained
from tapetum.parallel.layout import Layout, choose_layout
from tapetum.parallel.world import World
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine
from tapetum.run.checkpoints import IN_PIECES, WHOLE, Checkpoint
from tapetum.run.folder import RunFolder
from tapetum.run.kept import newest_checkpoint
from tapetum.run.monitors import Monitors, import_trackers
from tapetum.run.settings import affecting_training, changed_settings, describe_changes
from tapetum.run.signals import Signals
from tapetum.trainer.callbacks import Callbacks
from tapetum.trainer.collector import open_collector
from tapetum.trainer.engines import engine_beside, find_servers, vllm_engine
from tapetum.trainer.evaluation import Evaluation, Evaluator, LossEvaluator, held_out_digest
from tapetum.trainer.loop import Trainer
from tapetum.trainer.metrics import StepMetrics
from tapetum.trainer.preflight import require_devices
from tapetum.trainer.recorder import Recorder
from tapetum.trainer.setup import (
    data_threads,
    open_dataset,
    open_environments,
    open_model,
    plain_path_note,
    require_a_task,
    start_image_workers,
    vet_machine,
)
from tapetum.trainer.source import BatchSource, ReplySource, RolloutSource
from tapetum.trainer.teaching import TeacherViews, open_teacher, teacher_config
from tapetum.utils.device import pick_device

log = logging.getLogger("tapetum")
# Gives a learner that spans the ranks, and their native engines as one, unless vLLM samples.
StartRanks = Callable[[Layout, ModelLoader, ModelLoader | None, Signals], tuple[Learner, Engine | None]]
_FIXED_FOR_A_RUN = (
    "method", "seed", "model.dtype", "model.train_vision", "model.text_only", "model.lora", "model.processor",
    "model.template_kwargs", "data.shuffle", "optim.name",
)  # fmt: skip


def identity(config: Config, pretrained: Pretrained) -> dict[str, Any]:
    """What a checkpoint depends on, apart from the data."""
    values = flatten(config.model_dump(mode="json", fallback=repr))
    if pretrained.adapter is not None:
        values["model.lora.path"] = f"an adapter with digest {pretrained.adapter.fingerprint}"
        values["model.lora.alpha"] = None
    for key in ("model.lora.path", "model.lora.targets"):  # which the first release's checkpoints lack
        if values[key] is None:
            del values[key]
    fixed = {}
    for key in _FIXED_FOR_A_RUN:
        section = {name: value for name, value in values.items() if name.startswith(f"{key}.")}
        fixed[key] = section or values.get(key)
    fixed["model.implementation"] = "transformers" if pretrained.spec.family.plain else "native"
    fixed["model.quantize"] = config.model.quantize
    return {"model.path": f"weights with digest {pretrained.source.fingerprint}", **fixed}


def build_learner(config: Config, backend: Backend, teacher: Backend | None = None) -> LocalLearner:
    updates = 1 if config.method == "sft" else config.algorithm.updates
    scoring = None if teacher is None else Teacher(teacher, config.rollout.temperature)
    return LocalLearner(backend, build_objective(config), updates, scoring)


def _local_learner(config: Config, loader: ModelLoader, teacher: ModelLoader | None) -> LocalLearner:
    device = pick_device(config.device)
    backend = SingleDeviceBackend(loader.load(device), loader, config)
    frozen = None if teacher is None else SingleDeviceBackend(teacher.load(device), teacher, teacher_config(config))
    return build_learner(config, backend, frozen)


def open_datasets(config: Config, pretrained: Pretrained) -> dict[str, PromptDataset]:
    """By their tables, the training rows first."""
    suffix = WITH_REPLIES if config.method == "sft" else ""
    tables = [f"data.train{suffix}"]
    if config.data.eval is not None:
        tables += dict.fromkeys([f"data.eval{suffix}", *(["data.eval"] if config.samples else [])])
    return {table: open_dataset(config, pretrained, table) for table in tables}


def open_teacher_views(config: Config, teacher: ModelLoader | None, threads: int) -> TeacherViews | None:
    if teacher is None:
        return None
    dataset = open_dataset(teacher_config(config), teacher.pretrained, "data.train")
    try:
        dataset.vet()
    except UserError as error:
        raise UserError(f"teacher.path: it cannot be shown {error}") from None
    return TeacherViews(dataset, threads)


def _announce(config: Config, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Refuse to start over on a finished model, and say what is about to differ from what the user may expect."""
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
    if config.method == "grpo" and (note := ratio_note(config.algorithm, config.rollout)):
        log.warning(note)


def _open_folder(
    config: Config, dataset: PromptDataset, run_identity: dict[str, Any], cleanup: ExitStack
) -> tuple[RunFolder, Checkpoint | None, list[int]]:
    """Also gives the sizes that the training sets had at the checkpoint."""
    folder = cleanup.enter_context(closing(RunFolder(Path(config.output))))
    folder.claim()
    checkpoint = newest_checkpoint(folder.path)
    sizes = None
    if checkpoint is not None:
        saved = checkpoint.state["identity"]
        sizes = dataset.sizes_at(saved["data.train"], saved.get("sizes"))
        digest = saved["data.train"] if sizes else dataset.digest(digest_version(saved["data.train"]))
        checkpoint.require_same({**run_identity, "data.train": digest, "sizes": saved.get("sizes")})
    _announce(config, folder, checkpoint)
    return folder, checkpoint, sizes or dataset.sizes


def build_trainer(config: Config, cleanup: ExitStack, world: World | None, start_ranks: StartRanks) -> Trainer:
    """`config` is resolved. `world` is a launcher's. `cleanup` closes what this opens."""
    require_a_task(config)
    import_trackers(config)
    scorer = cleanup.enter_context(closing(Scorer(config)))
    callbacks = Callbacks(config)
    build_objective(config)
    custom_advantage(config.algorithm)
    vet_machine(config)
    device = pick_device(config.device)
    loader = open_model(config)
    pretrained = loader.pretrained
    if note := plain_path_note(pretrained):
        log.info(note)
    teacher = open_teacher(config, pretrained)
    environments = open_environments(config, pretrained, cleanup)
    layout = choose_layout(config, pretrained.spec, world.size if world else None)
    ranks = layout.ranks if layout else 1
    local_ranks = world.local_size if world else ranks
    if layout is not None:
        require_devices(config, loader, device, layout, local_ranks)
    on_vllm = config.samples and config.rollout.engine == "vllm"
    servers = find_servers(config, pretrained, device, local_ranks) if on_vllm else None
    datasets = open_datasets(config, pretrained)
    start_image_workers([rows.builder for rows in datasets.values()], device, cleanup)
    dataset, *held_out = datasets.values()
    run_identity = {"data.train": dataset.vet(), "sizes": dataset.sizes, **identity(config, pretrained)}
    for rows in held_out:
        rows.vet()
    threads = data_threads(device, ranks)
    teacher_views = open_teacher_views(config, teacher, threads)
    scorer.wait_until_loaded()
    if environments is not None:
        environments.tool_schemas()
    for rows in datasets.values() if config.samples else ():
        for row in rows.first_rows() if not rows.sets[0].reader.replies else ():
            scorer.vet(row.task, bool(row.media))
    folder, checkpoint, sizes = _open_folder(config, dataset, run_identity, cleanup)

    signals = Signals()
    learner: Learner
    if layout is None:
        learner = _local_learner(config, loader, teacher)
        engine = engine_beside(config, learner.backend) if config.samples and not on_vllm else None
    else:
        learner, engine = start_ranks(layout, loader, teacher, signals)
    if servers is not None:
        sampled = [rows for table, rows in datasets.items() if not table.endswith(WITH_REPLIES)]
        engine = vllm_engine(servers, learner, sampled, cleanup)

    cursor = Cursor()
    if checkpoint is not None:
        learner.restore(checkpoint)
        cursor = Cursor(**checkpoint.state["cursor"])
        log.info("Resuming %s after step %d", folder.path, learner.version)
    step = learner.version
    prompts = cleanup.enter_context(
        closing(PromptLoader(dataset, config.seed if config.data.shuffle else None, threads, cursor))
    )
    prompts.take_appended_rows(sizes)
    cursor = prompts.cursor
    source: BatchSource = ReplySource(prompts, config.sft.rows)
    evaluations: list[Evaluation] = []
    if "data.eval" + WITH_REPLIES in datasets:
        evaluations.append(LossEvaluator(learner, held_out[0], config, threads))
    if engine is not None:
        engine.refresh(step)
        collector = open_collector(engine, scorer, environments, dataset.builder)
        if config.method == "grpo":
            source = cleanup.enter_context(closing(RolloutSource(collector, prompts, config, teacher_views)))
        else:
            cleanup.callback(collector.cancel)
        if held_out:
            evaluations.append(Evaluator(collector, held_out[-1], config, threads))
    metrics = StepMetrics(pretrained.spec, config, device, ranks * peak_flops(device, loader.dtype))
    monitors = Monitors(config, step, folder.run_id(resumed=checkpoint is not None), cleanup)
    recorder = Recorder(
        folder,
        config,
        pretrained,
        monitors,
        run_identity,
        WHOLE if layout is None else IN_PIECES,
        step,
        held_out_digest(config, held_out),
    )
    if checkpoint is None:
        recorder.begin()
    return Trainer(config, learner, engine, source, evaluations, metrics, recorder, signals, cursor, callbacks)
