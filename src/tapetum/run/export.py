"""`final/` and `adapter/`, each in place only once it is whole."""

import json
from pathlib import Path

from torch import Tensor

from tapetum.model.base import TrainableModel
from tapetum.model.export import export_adapter, export_model
from tapetum.model.files.pretrained import Pretrained
from tapetum.model.files.vocabulary import PROCESSOR_SETTINGS, call_settings, save_processor
from tapetum.model.names import Value
from tapetum.run.folder import staged


def write_model(model: TrainableModel, base: Pretrained, folder: Path, value: Value = Tensor.detach) -> None:
    with staged(folder) as partial:
        base.source.require_unchanged()
        export_model(model, base.source, base.processor, partial, value)
        base.source.require_unchanged()
        if base.spec.family.opaque and call_settings(base.processor_settings):
            _write_processor_settings(base, partial)


def write_adapter(model: TrainableModel, base: Pretrained, folder: Path, value: Value = Tensor.detach) -> None:
    with staged(folder) as partial:
        export_adapter(model, base, partial, value)
        save_processor(base.processor, base.folder, partial)
        _write_processor_settings(base, partial)


def _write_processor_settings(base: Pretrained, folder: Path) -> None:
    (folder / PROCESSOR_SETTINGS).write_text(json.dumps(base.processor_settings, indent=2))
