"""`tapetum export`: a checkpoint as a Hugging Face folder, without building the model."""

from pathlib import Path

from torch import Tensor

from tapetum.config.load import load_config
from tapetum.errors import UserError
from tapetum.model.load import frozen_values
from tapetum.run.checkpoints import newest_checkpoint
from tapetum.run.export import write_model
from tapetum.trainer.build import identity
from tapetum.trainer.setup import open_model, resolve


def export_run(run: Path, folder: Path) -> None:
    checkpoint = newest_checkpoint(run)
    if checkpoint is None:
        raise UserError(f"{run} has no checkpoint yet")
    config = resolve(load_config(run / "config.yaml", {"device": "cpu", "rollout.device": None}))
    loader = open_model(config)
    checkpoint.require_same(identity(config, loader.pretrained.source))
    model = loader.skeleton()
    saved = checkpoint.weights_of(model)
    published = frozen_values(model, loader.pretrained.source)

    def value(weight: Tensor) -> Tensor:
        return saved(weight) if weight.requires_grad else published(weight)

    write_model(model, loader.pretrained, folder, value)
