"""The two ways to run a model, and the classes that each has behind every seam."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tapetum.config.load import lookup
from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.learn.packed_stage import stage_for
from tapetum.learn.stage import BaseStage, Stage
from tapetum.model.architecture.spec import Spec
from tapetum.model.base import TrainableModel
from tapetum.model.hf.load import HfLoader
from tapetum.model.loader import ModelLoader
from tapetum.model.native.load import NativeLoader
from tapetum.model.native.paged import PagedModel
from tapetum.rollout.hf_engine import HfEngine
from tapetum.rollout.local import LocalEngine
from tapetum.rollout.native.engine import NativeEngine


class Implementation(NamedTuple):
    name: str  # as `model.implementation` has it
    loader: type[ModelLoader]
    stage: Callable[[Any], BaseStage]
    engine: Callable[..., LocalEngine]
    sharded_backend: str  # FSDP2 takes seconds to import, so it is named
    refused: tuple[str, ...] = ()  # keys that must keep their defaults

    def vet(self, config: Config, spec: Spec) -> None:
        for key in self.refused:
            if (value := lookup(config, key)) != lookup(Config(), key) and (
                spec.family.tower or key != "model.text_only"
            ):
                setting = f"{key}={value}" if key == "parallel.backend" else key
                advice = " parallel.processes shards it." if key.startswith("parallel") else ""
                kind = spec.config.model_type
                raise UserError(f"{setting} needs the native path, and transformers runs this {kind}.{advice}")


def _engine_for(model: TrainableModel, *arguments: Any) -> LocalEngine:
    return (NativeEngine if isinstance(model, PagedModel) else HfEngine)(model, *arguments)


_NATIVE = Implementation("native", NativeLoader, Stage, NativeEngine, "tapetum.learn.backends.fsdp:FsdpBackend")
_HF = Implementation(
    "transformers",
    HfLoader,
    stage_for,
    _engine_for,
    "tapetum.learn.backends.hf_fsdp:HfFsdpBackend",
    refused=(
        *("model.text_only", "model.quantize", "rollout.precision"),
        *("parallel.tensor", "parallel.context", "parallel.expert", "parallel.pipeline", "parallel.backend"),
    ),
)


def implementation_of(spec: Spec) -> Implementation:
    return _HF if spec.family.hf else _NATIVE
