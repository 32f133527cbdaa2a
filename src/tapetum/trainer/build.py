"""Build a trainer from a config. Whatever can be refused is refused before the weights are read."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tapetum.algorithm.objectives import PolicyGradient, ratio_note
from tapetum.config.load import flatten
from tapetum.config.schema import Config
from tapetum.data.digest import digest_version
from tapetum.data.loader import Cursor, PromptLoader
from tapetum.errors import UserError
from tapetum.learn.backends.base import Backend
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.learn.learner import Learner, LocalLearner
from tapetum.model.flops import peak_flops
from tapetum.model.load import ModelLoader
from tapetum.model.source import Source
from tapetum.parallel.layout import Layout, choose_layout
from tapetum.parallel.world import World
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine
from tapetum.run.checkpoints import IN_PIECES, WHOLE, Checkpoint, newest_checkpoint
from tapetum.run.folder import RunFolder
from tapetum.run.monitors import Monitors, import_trackers
from tapetum.run.settings import changed_settings, describe_changes
from tapetum.run.signals import Signals
from tapetum.trainer.collector import open_collector
from tapetum.trainer.engines import engine_beside, find_servers, vllm_engine
from tapetum.trainer.evaluation import Evaluator
from tapetum.trainer.loop import Trainer
from tapetum.trainer.metrics import StepMetrics
from tapetum.trainer.preflight import require_devices
from tapetum.trainer.recorder import Recorder
from tapetum.trainer.setup import data_threads, open_dataset, open_environments, open_model, require_a_task
from tapetum.trainer.source import RolloutSource
from tapetum.utils.device import pick_device

log = logging.getLogger("tapetum")
# Gives a learner that spans the ranks, and their native engines as one, unless vLLM samples.
StartRanks = Callable[[Layout, ModelLoader, Signals], tuple[Learner, Engine | None]]
_FIXED_FOR_A_RUN = (
    "seed", "model.dtype", "model.train_vision", "model.text_only", "model.lora", "model.processor",
    "model.template_kwargs", "data.shuffle", "optim.name",
)  # fmt: skip


def identity(config: Config, source: Source) -> dict[str, Any]:
    """What a checkpoint depends on, apart from the data."""
    values = flatten(config.model_dump(mode="json", fallback=repr))
    fixed = {}
    for key in _FIXED_FOR_A_RUN:
        section = {name: value for name, value in values.items() if name.startswith(f"{key}.")}
        fixed[key] = section or values.get(key)
    return {"model.path": f"weights with digest {source.fingerprint}", **fixed}


def build_learner(config: Config, backend: Backend) -> LocalLearner:
    return LocalLearner(
        backend,
        PolicyGradient(config.algorithm, config.rollout.temperature, config.longest_episode),
        config.algorithm.updates,
    )


def _announce(config: Config, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Refuse to start over on a finished model, and say what is about to differ from what the user may expect."""
    if checkpoint is None and (folder.path / "final").exists():
        raise UserError(
            f"output: {folder.path} holds a finished model and no checkpoint, so training would start over and replace "
            f"it. Set another output; to train that model further, also set model.path={folder.path / 'final'}."
        )
    if checkpoint is not None and checkpoint.state["step"] >= config.steps:
        log.info("The run is already at step %d. Raise steps to train it further.", checkpoint.state["step"])
    elif checkpoint is not None and (changes := changed_settings(folder.path, config)):
        log.warning("\n  ".join(["Settings that differ from before:", *describe_changes(changes)]))
    if note := ratio_note(config.algorithm, config.rollout):
        log.warning(note)


def build_trainer(config: Config, cleanup: ExitStack, world: World | None, start_ranks: StartRanks) -> Trainer:
    """`config` is resolved. `world` is a launcher's. `cleanup` closes what this opens."""
    require_a_task(config)
    import_trackers(config)
    scorer = cleanup.enter_context(closing(Scorer(config)))
    device = pick_device(config.device)
    loader = open_model(config)
    pretrained = loader.pretrained
    environments = open_environments(config, pretrained, cleanup)
    layout = choose_layout(config, pretrained.spec, world.size if world else None)
    ranks = layout.ranks if layout else 1
    local_ranks = world.local_size if world else ranks
    if layout is not None:
        require_devices(config, loader, device, layout, local_ranks)
    servers = find_servers(config, pretrained, device, local_ranks) if config.rollout.engine == "vllm" else None
    dataset = open_dataset(config, pretrained, "data.train")
    held_out = None if config.data.eval is None else open_dataset(config, pretrained, "data.eval")
    run_identity = {"data.train": dataset.vet(), **identity(config, pretrained.source)}
    if held_out is not None:
        held_out.vet()
    scorer.wait_until_loaded()
    if environments is not None:
        environments.tool_schemas()
    folder = cleanup.enter_context(closing(RunFolder(Path(config.output))))
    folder.claim()
    checkpoint = newest_checkpoint(folder.path)
    if checkpoint is not None:
        version = digest_version(str(checkpoint.state["identity"].get("data.train")))
        checkpoint.require_same({**run_identity, "data.train": dataset.digest(version)})
    _announce(config, folder, checkpoint)

    signals = Signals()
    if layout is None:
        backend = SingleDeviceBackend(loader.load(device), loader, config)
        learner: Learner = build_learner(config, backend)
        engine = engine_beside(config, backend) if servers is None else None
    else:
        learner, engine = start_ranks(layout, loader, signals)
    if engine is None:
        assert servers is not None
        engine = vllm_engine(servers, learner, [dataset] if held_out is None else [dataset, held_out], cleanup)

    cursor = Cursor()
    if checkpoint is not None:
        learner.restore(checkpoint)
        cursor = Cursor(**checkpoint.state["cursor"])
        log.info("Resuming %s after step %d", folder.path, learner.version)
    step = learner.version
    engine.refresh(step)
    threads = data_threads(device, ranks)
    prompts = cleanup.enter_context(
        closing(PromptLoader(dataset, config.seed if config.data.shuffle else None, threads, cursor))
    )
    collector = open_collector(engine, scorer, environments, dataset.builder)
    source = cleanup.enter_context(closing(RolloutSource(collector, prompts, config)))
    evaluator = None if held_out is None else Evaluator(collector, held_out, config, threads)
    metrics = StepMetrics(pretrained.spec, config, device, ranks * peak_flops(device, loader.dtype))
    monitors = Monitors(config, step, cleanup)
    recorder = Recorder(
        folder, config, pretrained, monitors, run_identity, WHOLE if layout is None else IN_PIECES, step
    )
    if checkpoint is None:
        recorder.begin()
    return Trainer(config, learner, engine, source, evaluator, metrics, recorder, signals, cursor)
