"""transformers' cache copies all its keys and values for every token. This one writes into room that it keeps."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 64


def _with_room(states: Tensor, tokens: int) -> Tensor:
    room = states.new_empty(*states.shape[:-2], tokens, states.shape[-1])
    room[..., : states.shape[-2], :] = states
    return room


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """For sampling: gradients cannot pass through it."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        super().__init__()
        self.__dict__.update(vars(filled))
        self._rooms = self.keys, self.values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        if end > self._rooms[0].shape[-2]:
            self._rooms = _with_room(self.keys, end + SPARE_TOKENS), _with_room(self.values, end + SPARE_TOKENS)
        self._show(end)
        self.keys[..., start:, :] = key_states
        self.values[..., start:, :] = value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._rooms = self._rooms[0].index_select(0, beam_idx), self._rooms[1].index_select(0, beam_idx)
        self._show(self.keys.shape[-2])

    def _show(self, tokens: int) -> None:
        self.keys, self.values = (room[..., :tokens, :] for room in self._rooms)


def grow_in_place(cache: Any) -> None:
    """Layers of other kinds, such as sliding windows, stay as they are."""
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = GrowingLayer(layer)
