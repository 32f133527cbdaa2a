"""`final/` and `adapter/`, each in place only once it is whole."""

import json
from pathlib import Path

from torch import Tensor

from tapetum.model.base import TrainableModel
from tapetum.model.export import export_adapter, export_model
from tapetum.model.files.adapter import PROCESSOR_SETTINGS
from tapetum.model.files.pretrained import Pretrained
from tapetum.model.files.vocabulary import save_processor
from tapetum.model.names import Value
from tapetum.run.folder import staged


def write_model(model: TrainableModel, base: Pretrained, folder: Path, value: Value = Tensor.detach) -> None:
    with staged(folder) as partial:
        base.source.require_unchanged()
        export_model(model, base.source, base.processor, partial, value)
        base.source.require_unchanged()


def write_adapter(model: TrainableModel, base: Pretrained, folder: Path, value: Value = Tensor.detach) -> None:
    with staged(folder) as partial:
        export_adapter(model, base, partial, value)
        save_processor(base.processor, base.folder, partial)
        (partial / PROCESSOR_SETTINGS).write_text(json.dumps(base.settings.processor, indent=2))
