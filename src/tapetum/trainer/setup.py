"""The first steps of every command: finish the config, and open the model's and the data's files."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from tapetum.config.load import lookup, require
from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.prompts import PromptBuilder
from tapetum.envs.pool import EnvironmentPool
from tapetum.errors import UserError
from tapetum.kernels.delta_rule import use_tuned_scan
from tapetum.model.load import ModelLoader
from tapetum.model.pretrained import Pretrained
from tapetum.utils.device import default_dtype, pick_device


def resolve(config: Config) -> Config:
    """Fill in what depends on the machine that will run it."""
    require(config, "model.path")
    device = pick_device(config.device)
    sampling_device(config)
    return config.with_values({"model.dtype": config.model.dtype or default_dtype(device)})


def sampling_device(config: Config) -> torch.device:
    return pick_device(config.rollout.device, "rollout.device") if config.rollout.device else pick_device(config.device)


def open_model(config: Config) -> ModelLoader:
    """Reads the model's small files only."""
    pretrained = Pretrained(str(config.model.path), config.model.processor)
    if delta := pretrained.spec.delta:
        use_tuned_scan(pick_device(config.device), delta.key_size, delta.value_size)
    return ModelLoader(pretrained, config.model, config.seed)


def open_dataset(config: Config, pretrained: Pretrained, key: str) -> PromptDataset:
    rows = lookup(config, key)
    if rows is None and key == "data.train" and config.environment is not None:
        rows = [{}]  # the environment sets each problem from its seed
    else:
        require(config, key)
    builder = PromptBuilder(pretrained, config, pin=pick_device(config.device).type == "cuda")
    return PromptDataset(rows, key, builder)


def open_environments(config: Config, pretrained: Pretrained, cleanup: ExitStack) -> EnvironmentPool | None:
    """Their code loads in the background."""
    if not config.multi_turn:
        return None
    return cleanup.enter_context(closing(EnvironmentPool(config, pretrained.spec.family.boxes_in_pixels)))


def require_a_task(config: Config) -> None:
    require(config, "model.path")
    if config.environment is None:
        require(config, "data.train", "reward")


def data_threads(device: torch.device, ranks: int = 1) -> int:
    """On a CPU, preparing rows ahead would only take cores from the model."""
    return 0 if device.type == "cpu" else 4 * min(4, ranks)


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
