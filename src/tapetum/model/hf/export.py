"""The tensors of a model that transformers runs, under the names and in the layout that it read them from."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tapetum.model.files.source import Source
from tapetum.model.names import Entry, Value


def _block(name: str) -> str:
    """Its numbered layer, or else its module. Tensors that are stored fused lie in the same one."""
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def buffers_of(inner: Any) -> dict[str, Tensor]:
    weights = dict(inner.named_parameters(remove_duplicate=False))
    return {name: buffer for name, buffer in inner.state_dict().items() if name not in weights}


def in_stored_layout(
    inner: Any, table: dict[str, Entry], source: Source, value: Value, only_trained: bool = False, carried: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """A block at a time, LoRA merged. `carried` are those that transformers passes over, such as a draft head."""
    buffers = buffers_of(inner)
    shapes = {name: tensor.shape for name, tensor in source.as_stored()}
    written = set()
    for _, block in groupby(sorted([*table, *buffers]), _block):
        names = list(block)
        if only_trained and not any(name in table and table[name].trained for name in names):
            continue
        tensors = {name: table[name].published(value) if name in table else buffers[name] for name in names}
        for name, tensor in revert_weight_conversion(inner, tensors).items():
            written.add(name)
            swapped = tensor.dim() == 3 and shapes.get(name) == tensor.mT.shape != tensor.shape  # as some experts are
            yield name, tensor.mT if swapped else tensor
    ignored = inner._keys_to_ignore_on_load_unexpected or ()
    for name, tensor in source.as_stored() if carried else ():
        if name not in written and any(re.search(pattern, name) for pattern in ignored):
            yield name, tensor
