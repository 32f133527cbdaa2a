"""Megatron's transformer layer, linear layers and MoE layer, with our norms, mixers and router in their specs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import get_backend
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from tapetum.kernels.norm import add_to_stream
from tapetum.kernels.swiglu import swiglu
from tapetum.model.native.decoder import Layer
from tapetum.model.native.experts import Experts, route, run_padded
from tapetum.model.native.layers import Linear
from tapetum.model.native.mixers import AttentionBackend


class ParallelLinear(nn.Module):
    """Stands where one of our `Linear`s stood. Its `sizes` are this rank's."""

    def __init__(self, linear: Linear, by_outputs: bool, sizes: list[int], config: Any) -> None:
        super().__init__()
        provider = get_backend("transformer_engine" if HAVE_TE else "local")
        outputs, inputs = linear.weight.shape
        build = (
            partial(provider.column_parallel_linear(), gather_output=False)
            if by_outputs
            else partial(provider.row_parallel_linear(), input_is_parallel=True)
        )
        options = {"init_method": config.init_method, "skip_bias_add": False, "is_expert": False}
        self.inner = build(inputs, outputs, config=config, bias=linear.bias is not None, **options)
        self.sizes = sizes

    def forward(self, x: Tensor, into_stream: bool = False) -> Tensor:
        return self.inner(x.unsqueeze(1))[0].squeeze(1)

    def gated(self, x: Tensor) -> Tensor:
        return swiglu(self(x))


class _Slot(nn.Module):
    """One of our modules in a slot of Megatron's, where tensors are [tokens, 1, hidden]."""

    def __init__(self, ours: nn.Module, call: Callable[..., Any], **_: Any) -> None:
        super().__init__()
        self.ours = ours
        self.call = call

    def forward(self, x: Tensor, **options: Any) -> Any:
        return self.call(self.ours, x.squeeze(1), options)


def _slot(module: nn.Module, call: Callable[..., Any]) -> Callable[..., _Slot]:
    return lambda *_, **__: _Slot(module, call)


def _normalise(norm: nn.Module, x: Tensor, _: Any) -> Tensor:
    return norm(x)[0].unsqueeze(1)


def _mix(mixer: nn.Module, x: Tensor, options: Any) -> tuple[Tensor, None]:
    return mixer(x, options["attention_mask"]).unsqueeze(1), None  # the row of trees is the mask


def _feed_forward(mlp: nn.Module, x: Tensor, _: Any) -> tuple[Tensor, None]:
    return mlp(x).unsqueeze(1), None


def _share(experts: Experts, x: Tensor, _: Any) -> Tensor:
    assert experts.shared is not None and experts.shared_gate is not None
    return (experts.shared(x) * (x @ experts.shared_gate.T).sigmoid()).unsqueeze(1)


def _add_to_stream(*_: Any) -> Callable[..., Tensor]:
    return lambda out, stream, dropout: stream + out[0]


class _Router(nn.Module):
    """Ours, for its float32 logits and for replaying the sampler's choices."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts
        self.replay: Tensor | None = None
        self.preferred: Tensor | None = None

    def set_layer_number(self, _: int) -> None:
        return

    def forward(self, x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        x = x.squeeze(1)
        shape = self.experts.shape
        weights, chosen, self.preferred = route(x, self.experts.router, shape.active, self.replay)
        empty = x.new_zeros(len(x), shape.count)
        return empty.scatter(1, chosen, weights), empty.bool().scatter_(1, chosen, True)


class _GroupedExperts(nn.Module):
    """Two grouped products. Without Transformer Engine, Megatron's own would run the experts one by one."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        return run_padded(self.experts.run_experts, rows, weights, counts.to(rows.device))[:-1], None


def _mlp_builder(mlp: nn.Module) -> Callable[..., nn.Module]:
    if not isinstance(mlp, Experts):
        return _slot(mlp, _feed_forward)
    parts = MoESubmodules(lambda *_, **__: _GroupedExperts(mlp), _slot(mlp, _share), lambda **_: _Router(mlp))
    return partial(MoELayer, submodules=parts)


class MegatronLayer(nn.Module):
    """Is called as our `Layer` is, whose modules it takes over."""

    def __init__(self, layer: Layer, index: int, config: Any) -> None:
        super().__init__()
        spec = TransformerLayerSubmodules(
            input_layernorm=_slot(layer.mixer_norm, _normalise),
            self_attention=ModuleSpec(_Slot, {"ours": layer.mixer, "call": _mix}),
            self_attn_bda=_add_to_stream,
            pre_mlp_layernorm=_slot(layer.mlp_norm, _normalise),
            mlp=_mlp_builder(layer.mlp),
            mlp_bda=_add_to_stream,
        )
        self.layer = TransformerLayer(config, spec, index + 1, add_layer_offset=False)

    def forward(
        self,
        x: Tensor,
        stream: Tensor | None,
        attention: AttentionBackend,
        replay: Tensor | None,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, None, Tensor | None]:
        if router := getattr(self.layer.mlp, "router", None):
            router.replay = replay
        out, _ = self.layer(add_to_stream(x, stream).float().unsqueeze(1), attention_mask=attention)
        out = out.squeeze(1)
        return out if rows is None else out.index_select(0, rows), None, router.preferred if router else None
