"""A model, or a run's checkpoint, for the commands that only use it."""

import tempfile
from pathlib import Path

from tapetum.commands.export import export_weights
from tapetum.config.load import completed
from tapetum.data.dataset import PromptDataset
from tapetum.errors import UserError
from tapetum.memory.plan import plan_sampling
from tapetum.model.base import TrainableModel
from tapetum.rollout.engine import Engine
from tapetum.run.checkpoints import Checkpoint
from tapetum.trainer.devices import vet_device
from tapetum.trainer.parts import Parts
from tapetum.trainer.servers import served_engine
from tapetum.utils.device import Room

_WEIGHT_KEYS = ("model.path", "model.implementation", "model.lora", "model.train_vision")


def load_trained(parts: Parts, checkpoint: Checkpoint | None, keeps_features: bool = True) -> TrainableModel:
    """An image's features are worth keeping only if it comes again."""
    vet_device(parts.config, parts.sampling_device)
    _require_its_base(parts, checkpoint)
    model = parts.loader.load(parts.sampling_device, parts.memory.features if keeps_features else 0)
    if checkpoint is not None:
        if parts.config.needs_reference and parts.pretrained.adapter is not None:
            model.keep_lora_start()
        checkpoint.fill((f"weights/{name}", weight) for name, weight in model.trained_weights().items())
    return model.requires_grad_(False)


def _require_its_base(parts: Parts, checkpoint: Checkpoint | None) -> None:
    if checkpoint is not None:
        checkpoint.require_same({key: value for key, value in parts.identity.items() if key in _WEIGHT_KEYS})


def trained_engine(
    parts: Parts, checkpoint: Checkpoint | None, dataset: PromptDataset, keeps_features: bool = True
) -> Engine:
    config = parts.config
    if config.rollout.engine == "native":
        model = load_trained(parts, checkpoint, keeps_features)
        return parts.local_engine(model, memory=plan_sampling(config, model, Room.of(model.device)))
    if checkpoint is not None or config.model.lora.path:  # a server starts from a folder
        if config.rollout.url:
            raise UserError("rollout.url: running servers do not hold this checkpoint or adapter. Export and serve it.")
        _require_its_base(parts, checkpoint)
        folder = Path(parts.cleanup.enter_context(tempfile.TemporaryDirectory())) / "model"
        export_weights(parts.loader, checkpoint, folder)
        exported = {"model.path": str(folder), "model.lora": {}, "rollout.vllm.lora": "merged"}
        parts = Parts(completed(config, exported), parts.cleanup)
    return served_engine(parts, dataset)
