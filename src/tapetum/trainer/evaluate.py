"""`tapetum eval`: a model, or a run's checkpoint, on held-out rows."""

import logging
import tempfile
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

from tapetum.config.data import RewardTerm
from tapetum.config.schema import Config, LoraConfig
from tapetum.data.dataset import WITH_REPLIES, PromptDataset
from tapetum.errors import UserError
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.model.base import TrainableModel
from tapetum.model.load import ModelLoader
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.folder import json_line, write_atomically
from tapetum.run.records import evaluation_record
from tapetum.trainer.build import build_learner, identity
from tapetum.trainer.collector import open_collector
from tapetum.trainer.engines import native_engine, served_engine
from tapetum.trainer.evaluation import Evaluator, LossEvaluator
from tapetum.trainer.export import export_weights
from tapetum.trainer.machine import vet_device
from tapetum.trainer.setup import (
    data_threads,
    explained_memory_errors,
    open_dataset,
    open_environments,
    open_model,
    resolve,
    sampling_device,
)
from tapetum.utils.device import pick_device, spare_memory

log = logging.getLogger("tapetum")


def evaluate_model(
    config: Config, checkpoint: Checkpoint | None, output: Path | None, reward: list[RewardTerm] | None
) -> dict[str, Any]:
    """With `output`, the completions are kept in that folder. A `reward` scores every set."""
    line: dict[str, Any] = {}
    records: list[dict[str, Any]] = []
    with closing(Scorer(config, reward)) as scorer, ExitStack() as cleanup, explained_memory_errors():
        config = resolve(config)
        vet_device(config, pick_device(config.device))
        loader = open_model(config)
        if checkpoint is not None:
            weights_only = ("model.path", "model.implementation", "model.lora", "model.train_vision")
            checkpoint.require_same({key: identity(config, loader.pretrained)[key] for key in weights_only})
        threads = data_threads(pick_device(config.device))
        if config.method == "sft":
            dataset = open_dataset(config, loader.pretrained, "data.eval" + WITH_REPLIES)
            dataset.vet()
            backend = SingleDeviceBackend(_load(config, loader, checkpoint).requires_grad_(False), loader, config)
            line |= LossEvaluator(build_learner(config, backend), dataset, config, threads).evaluate(0, lambda _: None)
            del backend
        if config.samples:
            environments = open_environments(config, loader.pretrained, cleanup)
            dataset = open_dataset(config, loader.pretrained, "data.eval")
            dataset.vet()
            scorer.wait_until_loaded()
            engine = _engine(config, loader, checkpoint, dataset, cleanup)
            evaluator = Evaluator(
                open_collector(engine, scorer, environments, dataset.builder), dataset, config, threads
            )
            line |= evaluator.evaluate(0, lambda group: records.append(evaluation_record(group, None)))
    if output is not None and records:
        output.mkdir(parents=True, exist_ok=True)
        path = next(path for number in count(1) if not (path := output / f"completions-{number}.jsonl").exists())
        write_atomically(path, b"".join(map(json_line, records)))
        log.info("Completions: %s", path)
    return line


def _load(config: Config, loader: ModelLoader, checkpoint: Checkpoint | None) -> TrainableModel:
    model = loader.load(sampling_device(config))
    if checkpoint is not None:
        checkpoint.fill((f"weights/{name}", weight) for name, weight in model.trained_weights().items())
    return model


def _engine(
    config: Config, loader: ModelLoader, checkpoint: Checkpoint | None, dataset: PromptDataset, cleanup: ExitStack
) -> Engine:
    if config.rollout.engine == "native":
        model = _load(config, loader, checkpoint)
        return native_engine(config.rollout, loader.pretrained, model, spare_memory(model.device) * 3 // 4)
    if checkpoint is not None or config.model.lora.path:  # a server starts from a folder
        if config.rollout.url:
            raise UserError("rollout.url: running servers do not hold this checkpoint or adapter. Export and serve it.")
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "model"
        export_weights(loader, checkpoint, folder)
        config = config.with_values(
            {"model.path": str(folder), "model.lora": LoraConfig(), "rollout.vllm.lora": "merged"}
        )
        loader = open_model(config)
    return served_engine(config, loader.pretrained, dataset, cleanup)
