"""What the native engine needs of a model, whether our layers or transformers' run it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tapetum.kernels.types import Distribution, KvShape
from tapetum.model.base import TrainableModel
from tapetum.model.native.layers import Rotary
from tapetum.model.native.mixers import AttentionBackend
from tapetum.types import Array, Media, Segment


class Decoded(NamedTuple):
    hidden: Tensor
    routes: Tensor | None  # [tokens, expert layers, top k]: what the routers preferred


Drawn = tuple[Tensor, Tensor, Tensor | None]  # ids, their log-probabilities, and the routes


class PagedModel(TrainableModel):
    rotary: Rotary | None  # None where the layers rotate for themselves
    banned: Tensor
    graphable = True  # a step of decoding never waits for the device

    @property
    @abstractmethod
    def kv_shapes(self) -> list[KvShape]: ...

    def positioned(self, segment: Segment) -> Segment:
        """With the positions that the model gives its tokens."""
        return segment

    @abstractmethod
    def run_row(
        self, ids: Array, media: Sequence[Media], backend: AttentionBackend, replay: Tensor | None, rows: Tensor
    ) -> Decoded:
        """The hidden state is that of `rows` alone."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """In float32."""

    @abstractmethod
    def draw_next(
        self,
        tokens: Tensor,
        backend: AttentionBackend,
        uniforms: Tensor,
        distribution: Distribution,
        spread: Tensor | None = None,
    ) -> Drawn:
        """A step of decoding. With `spread`, each of `uniforms` draws after the token at that place."""
