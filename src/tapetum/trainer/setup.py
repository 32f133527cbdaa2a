"""The first steps of every command: finish the config, and open the model's and the data's files."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from tapetum.config.data import DataSource
from tapetum.config.load import completed, require
from tapetum.config.schema import Config
from tapetum.data.dataset import WITH_REPLIES, PromptDataset
from tapetum.data.image_workers import ImageWorkers
from tapetum.data.prompts import PromptBuilder
from tapetum.data.tables import open_table
from tapetum.envs.pool import EnvironmentPool
from tapetum.errors import UserError
from tapetum.kernels.delta_rule import use_tuned_scan
from tapetum.model.adapter import PROCESSOR_SETTINGS
from tapetum.model.load import ModelLoader
from tapetum.model.pretrained import Pretrained
from tapetum.model.source import find_model
from tapetum.run.settings import saved_settings
from tapetum.trainer.machine import require_fp8, vet_device
from tapetum.utils.device import default_dtype, pick_device
from tapetum.utils.files import read_json

# For all weights, and for LoRA. docs/configuration.md names the recipes that they come from.
_USUAL_RATES = {"grpo": (1e-6, 1e-5), "sft": (2e-5, 2e-4)}


def resolve(config: Config) -> Config:
    """Fill in what depends on this machine and on an adapter's files. That is enough to use a model."""
    return completed(config, _model_values(config))


def resolve_training(config: Config) -> Config:
    """Also fill in the number of steps and the learning rate."""
    return completed(config, {**_model_values(config), "steps": _steps(config), "optim.lr": _learning_rate(config)})


def _model_values(config: Config) -> dict[str, Any]:
    require(config, "model.path")
    return {"model.dtype": config.model.dtype or default_dtype(pick_device(config.device)), **_adapter_settings(config)}


def _learning_rate(config: Config) -> float:
    """A resumed run keeps the rate that it recorded."""
    run = Path(config.output)
    recorded = saved_settings(run).get("optim.lr") if any(run.glob("checkpoints/step-*")) else None
    rates = (config.optim.lr, recorded, _USUAL_RATES[config.method][config.model.lora.enabled])
    return next(rate for rate in rates if rate is not None)


def _adapter_settings(config: Config) -> dict[str, Any]:
    lora = config.model.lora
    if lora.path is None:
        return {}
    folder = find_model(lora.path, weights=False, key="model.lora.path")
    if Path(str(config.model.path)) == folder.with_name("final"):
        raise UserError(
            "model.path already has the adapter at model.lora.path merged in. Give its base, or no adapter."
        )
    stored = read_json(folder / "adapter_config.json")
    rank = max([stored.get("r", 8), *(stored.get("rank_pattern") or {}).values()])
    for key, given, own in (("rank", lora.rank, rank), ("alpha", lora.alpha, stored.get("lora_alpha", 8))):
        if given and given != own:
            raise UserError(f"model.lora.{key} is {given:g}, and that of the adapter at model.lora.path is {own:g}")
    trained_with = read_json(folder / PROCESSOR_SETTINGS) if (folder / PROCESSOR_SETTINGS).exists() else {}
    return {"model.lora.rank": rank, "model.processor": trained_with | config.model.processor}


def _steps(config: Config) -> int:
    """`epochs` as a number of steps. An epoch is as many rows as all the training sets have together."""
    if config.epochs is None:
        return config.steps
    require(config, "data.train")
    rows = sum(len(open_table(source.path, "data.train")) for source in config.data.sources("data.train"))
    steps = math.ceil(round(config.epochs * rows / config.rows_per_step, 6))
    if "steps" in config.model_fields_set and config.steps != steps:
        raise UserError(
            f"Give steps or epochs, not both: epochs={config.epochs:g} is {steps} steps, not {config.steps}"
        )
    return steps


def vet_machine(config: Config) -> None:
    sampler = sampling_device(config)
    if config.rollout.precision:
        require_fp8(sampler)
    vet_device(config, pick_device(config.device))


def sampling_device(config: Config) -> torch.device:
    return pick_device(config.rollout.device, "rollout.device") if config.rollout.device else pick_device(config.device)


def open_model(config: Config) -> ModelLoader:
    """Reads the model's small files only."""
    pretrained = Pretrained(config.model)
    if pretrained.adapter and pretrained.adapter.fixed and config.rollout.vllm.lora == "adapter":
        name = min(pretrained.adapter.fixed)
        raise UserError(f"rollout.vllm.lora=adapter cannot carry {name}, which model.lora.path changes. Use merged.")
    if config.rollout.precision and pretrained.spec.family.plain:
        raise UserError("rollout.precision needs the native path, and transformers runs this model")
    if delta := pretrained.spec.delta:
        use_tuned_scan(pick_device(config.device), delta.key_size, delta.value_size)
    return ModelLoader(pretrained, config.model, config.seed)


def plain_path_note(pretrained: Pretrained) -> str | None:
    if pretrained.spec.not_native is None:
        return None
    return f"transformers runs this model, which is slower: the native path does not have {pretrained.spec.not_native}."


def open_dataset(config: Config, pretrained: Pretrained, table: str) -> PromptDataset:
    """`table` is a config key, and may end with `WITH_REPLIES`."""
    key = table.removesuffix(WITH_REPLIES)
    if config.data.train is None and key == "data.train" and config.environment is not None:
        sources = [DataSource(path=[{}])]  # the environment sets each problem from its seed
    else:
        require(config, key)
        sources = config.data.sources(key)
    builder = PromptBuilder(pretrained, config, pin=pick_device(config.device).type == "cuda")
    return PromptDataset(sources, key, builder, replies=key != table)


def open_environments(config: Config, pretrained: Pretrained, cleanup: ExitStack) -> EnvironmentPool | None:
    """Their code loads in the background."""
    if not config.multi_turn:
        return None
    return cleanup.enter_context(closing(EnvironmentPool(config, pretrained.spec.family.boxes_in_pixels)))


def require_a_task(config: Config) -> None:
    require(config, "model.path")
    if config.model.quantize and not config.model.lora.enabled:
        raise UserError("model.quantize freezes the base, so it needs model.lora.rank or model.lora.path")
    if config.method == "sft":
        require(config, "data.train")
        unused = {"teacher.path": config.teacher.path, "environment": config.environment, "tools": config.tools}
        if key := next(
            (key for key, value in unused.items() if value and (key == "teacher.path" or not config.samples)), None
        ):
            raise UserError(f"{key} has no use in supervised training, which learns the replies in data.train")
    elif config.environment is None:
        require(config, "data.train")
        if not config.teacher.path and not all(config.rewards("data.train").values()):
            require(config, "reward")


def data_threads(device: torch.device, ranks: int = 1) -> int:
    """On a CPU, preparing rows ahead would only take cores from the model."""
    return 0 if device.type == "cpu" else 4 * min(4, ranks)


def image_processes(device: torch.device) -> int:
    """A quarter of the cores is left to the trainer."""
    return min(12, len(os.sched_getaffinity(0)) * 3 // 4) if device.type == "cuda" else 0


def start_image_workers(builders: list[PromptBuilder], device: torch.device, cleanup: ExitStack) -> None:
    """The builders have one model, and share them."""
    first = builders[0]
    if first.spec.family.tower and not first.config.model.text_only and (count := image_processes(device)):
        workers = ImageWorkers(first.process, first.pretrained.folder, first.config.model, count)
        cleanup.callback(workers.close)
        for builder in builders:
            builder.workers = workers


@contextmanager
def explained_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = f"{error} {error.__cause__ or ''}"  # a pipeline stage wraps its errors
        if isinstance(error, RuntimeError) and not any(sign in text for sign in ("out of memory", "allocate memory")):
            raise
        raise UserError(
            "Out of memory. Lower optim.tokens_per_microbatch, rollout.cache_gib, rollout.max_batch or "
            "model.processor.max_pixels; or set optim.activation_checkpointing=true, optim.offload=true, "
            f"model.lora.rank=16 or optim.name=adafactor.\n{text[:300]}"
        ) from error
