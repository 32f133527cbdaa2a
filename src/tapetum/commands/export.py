"""`tapetum export`: a checkpoint as a Hugging Face folder."""

from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from tapetum.config.load import load_config
from tapetum.model.loader import ModelLoader
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.export import write_model
from tapetum.run.kept import chosen_checkpoint
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve


def export_run(run: Path, folder: Path, step: int | str | None) -> None:
    config = load_config(run / "config.yaml", {"device": "cpu"})
    checkpoint = chosen_checkpoint(run, step, config.checkpoint.best)
    parts = Parts(resolve(config), ExitStack())
    checkpoint.require_same(parts.identity)
    export_weights(parts.loader, checkpoint, folder)


def export_weights(loader: ModelLoader, checkpoint: Checkpoint | None, folder: Path) -> None:
    """Without a checkpoint, the model as it is before training."""
    model, untrained = loader.for_export()
    saved = untrained if checkpoint is None else checkpoint.weights_of(model)

    def value(weight: Tensor) -> Tensor:
        return saved(weight) if weight.requires_grad else untrained(weight)

    write_model(model, loader.pretrained, folder, value)
