"""Build a run's parts from its config."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tapetum.config import Config
from tapetum.data.feed import Problems
from tapetum.data.prompts import PromptBuilder
from tapetum.data.vocabulary import banned_ids, load_processor, stop_ids
from tapetum.device import GIB, pick_device, pick_dtype, spare_memory
from tapetum.errors import UserError
from tapetum.kernels.delta_rule import use_tuned_scan
from tapetum.learn.learner import TorchLearner
from tapetum.model.decoder import Model
from tapetum.model.export import export_adapter, export_model
from tapetum.model.features import FeatureCache
from tapetum.model.load import load_model, require_match
from tapetum.model.names import Value
from tapetum.model.source import Source, find_model
from tapetum.model.spec import read_spec
from tapetum.rollout import Engine
from tapetum.rollout.native.engine import NativeEngine
from tapetum.rollout.native.replica import ReplicaEngine, replicate
from tapetum.run.folder import staged
from tapetum.settings import flatten, lookup, require

_FIXED_FOR_A_RUN = (
    "seed", "model.dtype", "model.train_vision", "model.text_only", "model.lora", "model.processor",
    "model.template_kwargs", "data.shuffle", "optim.name",
)  # fmt: skip


class Assembly:
    """Making one reads the model's small files only. Weights are read when a model is asked for."""

    def __init__(self, config: Config) -> None:
        require(config, "model.path")
        self.config, self.name = config, str(config.model.path)
        self.device = pick_device(config.device)
        self.sampling_device = pick_device(config.rollout.device or str(self.device), "rollout.device")
        self.dtype = pick_dtype(config.model.dtype, self.device)
        config.model.dtype = "float32" if self.dtype == torch.float32 else "bfloat16"
        folder = find_model(self.name, weights=False)
        self.spec = read_spec(folder)
        if delta := self.spec.delta:
            use_tuned_scan(self.device, delta.key_size, delta.value_size)
        if config.model.train_vision and not self.spec.family.tower:
            raise UserError(f"model.train_vision: {self.name} has no vision tower")
        self.processor = load_processor(folder, self.spec, config.model.processor)
        self.builder = PromptBuilder(self.processor, self.spec, config, self.dtype, pin=self.device.type == "cuda")
        self.stops = stop_ids(folder, self.processor, self.spec)
        # On a CPU, preparing rows ahead would only take cores from the model.
        self.data_threads = 0 if self.device.type == "cpu" else 4

    @cached_property
    def source(self) -> Source:
        return Source(find_model(self.name), self.spec)

    def problems(self, key: str) -> Problems:
        require(self.config, key)
        return Problems(lookup(self.config, key), key, self.builder)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint depends on, apart from the data."""
        values = flatten(self.config.model_dump(mode="json", fallback=repr))
        fixed = {
            key: {k: v for k, v in values.items() if k.startswith(f"{key}.")} or values.get(key)
            for key in _FIXED_FOR_A_RUN
        }
        return {"model.path": f"weights with digest {self.source.fingerprint()}", **fixed}

    def model(self, device: torch.device | None = None) -> Model:
        settings = self.config.model
        return self._adapted(self._load(not settings.text_only, settings.train_vision, device))

    def skeleton(self, tied: bool | None = None) -> Model:
        """The model's names and shapes, without memory. If `tied` is given, the weight files are not needed."""
        with torch.device("meta"):
            model = Model(
                self.spec, self.dtype, self.source.tied if tied is None else tied, not self.config.model.text_only
            )
        if tied is None:
            require_match(model, self.source)
        if model.tower is not None:
            model.tower.requires_grad_(self.config.model.train_vision)
        return self._adapted(model)

    def _adapted(self, model: Model) -> Model:
        if (lora := self.config.model.lora).rank:
            model.add_lora(lora.rank, lora.alpha or 2 * lora.rank, self.config.seed)
        return model

    @cached_property
    def banned(self) -> list[int]:
        return banned_ids(self.builder.tokenizer, self.spec)

    def _load(self, vision: bool, train_vision: bool = False, device: torch.device | None = None) -> Model:
        return load_model(self.source, self.dtype, device or self.device, self.banned, vision, train_vision)

    def reference(self, model: Model) -> Model | None:
        """The model as it is before training. Only the parts that will change are copied."""
        if not self.config.algorithm.kl:
            return None
        reference = copy.copy(model) if self.config.model.lora.rank else self._load(vision=False).requires_grad_(False)
        reference.features = model.features
        if model.features is not None and model.features.trained:
            reference.features = FeatureCache(copy.deepcopy(model.features.tower).requires_grad_(False), 0)
        return reference

    def engine(self, model: Model, memory: int | None = None) -> NativeEngine:
        """By default its cache may take most of the spare memory. Micro-batches fit into the rest."""
        rollout = self.config.rollout
        budget = int(rollout.cache_gib * GIB) if rollout.cache_gib else memory or spare_memory(model.device) * 3 // 5
        return NativeEngine(model, self.stops, budget, rollout.max_batch)

    def learner_and_engine(self, model: Model) -> tuple[TorchLearner, Engine]:
        """For one process and the native engine."""
        learner, ahead = TorchLearner(model, self.config, self.reference(model)), self.config.rollout.max_staleness
        if self.sampling_device == self.device and not ahead:
            return learner, self.engine(model)
        replica = replicate(model) if self.sampling_device == self.device else self.model(self.sampling_device)
        return learner, ReplicaEngine(replica, learner.copy_weight, self.engine, buffered=bool(ahead))

    def export(self, model: Model, folder: Path, adapter: Path | None = None, value: Value = Tensor.detach) -> None:
        with staged(folder) as partial:
            export_model(model, self.source, self.processor, partial, value)
        if adapter is not None and self.config.model.lora.rank:
            with staged(adapter) as partial:
                export_adapter(model, self.name, partial, value)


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
            "model.lora.rank=16 or "
            f"optim.name=adafactor.\n{text[:300]}"
        ) from error
