"""Complete a config, once, with what depends on the method, the machine and the files."""

import math
from pathlib import Path
from typing import Any

from tapetum.config.load import completed, require
from tapetum.config.schema import Config
from tapetum.data.tables import open_table
from tapetum.errors import UserError
from tapetum.methods.base import Method
from tapetum.methods.dpo import Dpo
from tapetum.methods.grpo import Grpo
from tapetum.methods.sft import Sft
from tapetum.model.files.source import find_model
from tapetum.model.files.vocabulary import PROCESSOR_SETTINGS
from tapetum.run.settings import saved_settings
from tapetum.utils.device import default_dtype, pick_device
from tapetum.utils.files import read_json

_METHODS: dict[str, type[Method]] = {"grpo": Grpo, "sft": Sft, "dpo": Dpo}


def method_of(config: Config) -> Method:
    return _METHODS[config.method](config)


def resolve(config: Config) -> Config:
    """Fill in what depends on this machine and on an adapter's files. That is enough to use a model.

    Only training samples in FP8, and only training has several ranks.
    """
    return completed(config, {**_model_values(config), "rollout.precision": None, "parallel": {}})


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
    rates = (config.optim.lr, recorded, method_of(config).learning_rates[config.model.lora.enabled])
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
    steps = math.ceil(round(config.epochs * rows / method_of(config).rows_per_step, 6))
    if "steps" in config.model_fields_set and config.steps != steps:
        raise UserError(
            f"Give steps or epochs, not both: epochs={config.epochs:g} is {steps} steps, not {config.steps}"
        )
    return steps
