"""How ranks divide a model and its tokens, and which layouts cannot work."""

from dataclasses import dataclass
from typing import NamedTuple

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.model.architecture.spec import Spec


class Place(NamedTuple):
    stage: int
    data: int
    context: int
    tensor: int


@dataclass(frozen=True)
class Layout:
    """Neighbouring ranks differ in tensor, then in context, data and stage. Experts divide a whole stage anew."""

    ranks: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1
    pipeline: int = 1

    @property
    def degree(self) -> int:
        """The ranks that share the tokens of one micro-batch."""
        return self.tensor * self.context

    @property
    def stage_ranks(self) -> int:
        return self.ranks // self.pipeline

    @property
    def data(self) -> int:
        return self.stage_ranks // self.degree

    def place(self, rank: int) -> Place:
        stage, within = divmod(rank, self.stage_ranks)
        return Place(stage, within // self.degree, within % self.degree // self.tensor, within % self.tensor)

    def layers(self, stage: int, total: int) -> range:
        """Spare layers go to the second stage and on, since the ends also run the tower and the head."""
        each, spare = divmod(total, self.pipeline)
        start = stage * each + min(max(stage - 1, 0), spare)
        return range(start, start + each + (0 < stage <= spare))

    def __str__(self) -> str:
        degrees = ("data", "tensor", "context", "expert", "pipeline")
        used = [f"{name} {getattr(self, name)}" for name in degrees if getattr(self, name) > 1]
        return ", ".join([f"{self.ranks} ranks" if self.ranks > 1 else "1 rank", *used])


def choose_layout(config: Config, spec: Spec, launched: int | None) -> Layout | None:
    """`launched` is the number of ranks that torchrun or Ray has started. None stands for a single process."""
    asked = config.parallel
    layout = Layout(launched or asked.processes, asked.tensor, asked.context, asked.expert, asked.pipeline)
    if layout == Layout() and not launched and asked.backend == "torch":
        return None
    faults = _rank_faults(layout, config) | _model_faults(layout, spec)
    if asked.backend == "megatron":
        faults |= _megatron_faults(layout, spec)
    if fault := next((text for text, present in faults.items() if present), None):
        raise UserError(fault)
    return layout


def _rank_faults(layout: Layout, config: Config) -> dict[str, object]:
    more = f"and there are {layout.ranks}. Set parallel.processes, or start more with torchrun."
    group = layout.degree * layout.pipeline
    return {
        f"parallel.tensor x parallel.context x parallel.pipeline needs a multiple of {group} ranks, {more}": (
            layout.ranks % group
        ),
        f"parallel.expert x parallel.pipeline needs a multiple of {layout.expert * layout.pipeline} ranks, {more}": (
            layout.stage_ranks % layout.expert
        ),
        "optim.name=adafactor averages over whole rows and columns, which ranks split. Use optim.offload=true.": (
            config.optim.name == "adafactor"
        ),
        "model.quantize is for one process. Several ranks shard the base in its place.": config.model.quantize,
        "rollout.device is for one process. With several ranks, each samples on its own device.": config.rollout.device,
    }


def _model_faults(layout: Layout, spec: Spec) -> dict[str, object]:
    degree = layout.degree
    tensor = layout.tensor
    delta = spec.delta
    experts = spec.experts
    both = f"parallel.tensor x parallel.context = {degree}"
    faults: dict[str, object] = {
        f"parallel.pipeline={layout.pipeline} is more than the model's {spec.layers} layers": (
            layout.pipeline > spec.layers
        ),
        "parallel.expert needs a mixture of experts, and this model is dense": layout.expert > 1 and not experts,
        "parallel.tensor cannot split projections that add a bias to their sum, as this model's do": (
            tensor > 1 and (spec.attention_bias or spec.mlp_bias)
        ),
    }
    split = {"attention heads": spec.heads, "delta-net value heads": delta.value_heads if delta else 0}
    faults |= {f"{both} does not divide the {count} {what}": count % degree for what, count in split.items()}
    for what, count in {
        "key-value heads": spec.kv_heads,
        "delta-net key heads": delta.key_heads if delta else 0,
    }.items():
        uneven = any(count % degree and degree % count for degree in (tensor, degree))
        faults[f"{both} and parallel.tensor must each divide the {count} {what}, or be a multiple of them"] = uneven
    widths = [spec.mlp_width] if len(spec.expert_layers) < spec.layers else []
    if experts:
        widths.append(experts.shared_width)
    faults |= {f"parallel.tensor={tensor} does not divide the feed-forward width {w}": w % tensor for w in widths}
    if experts:
        faults[f"parallel.expert={layout.expert} does not divide the {experts.count} experts"] = (
            experts.count % layout.expert
        )
    return faults


def _megatron_faults(layout: Layout, spec: Spec) -> dict[str, object]:
    heads = min(spec.kv_heads, spec.delta.key_heads if spec.delta else spec.kv_heads)
    return {
        f"parallel.backend=megatron cannot replicate heads, so parallel.tensor is at most this model's {heads} key "
        "heads. Use parallel.context for the rest, or parallel.backend=torch.": layout.tensor > heads,
    }
