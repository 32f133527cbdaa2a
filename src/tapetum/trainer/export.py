"""`tapetum export`: a checkpoint as a Hugging Face folder."""

from pathlib import Path

import torch
from torch import Tensor

from tapetum.config.load import load_config
from tapetum.model.load import ModelLoader, frozen_values
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.export import write_model
from tapetum.run.kept import chosen_checkpoint
from tapetum.trainer.build import identity
from tapetum.trainer.setup import open_model, resolve


def export_run(run: Path, folder: Path, step: int | str | None) -> None:
    config = load_config(run / "config.yaml", {"device": "cpu", "rollout.device": None})
    checkpoint = chosen_checkpoint(run, step, config.checkpoint.best)
    config = resolve(config)
    loader = open_model(config)
    checkpoint.require_same(identity(config, loader.pretrained))
    export_weights(loader, checkpoint, folder)


def export_weights(loader: ModelLoader, checkpoint: Checkpoint | None, folder: Path) -> None:
    """Without a checkpoint, the model as it is before training."""
    if loader.plain or loader.settings.quantize:  # its frozen tensors cannot be copied from the files
        whole = loader.load(torch.device("cpu"))
        if checkpoint is not None:
            checkpoint.fill((f"weights/{name}", weight) for name, weight in whole.trained_weights().items())
        return write_model(whole, loader.pretrained, folder)
    model = loader.native_skeleton()
    saved = None if checkpoint is None else checkpoint.weights_of(model)
    published = frozen_values(model, loader.pretrained.source)

    def value(weight: Tensor) -> Tensor:
        if saved is not None and weight.requires_grad:
            return saved(weight)
        return published(weight) if weight.is_meta else weight.detach()  # a skeleton holds its LoRA

    write_model(model, loader.pretrained, folder, value)
