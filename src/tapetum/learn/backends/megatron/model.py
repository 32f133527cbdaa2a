"""A stage of the model as Megatron's schedules, gradient buffers and optimizer expect one."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from tapetum.learn.backends.base import Finish
from tapetum.learn.backends.megatron.layers import MegatronLayer, ParallelLinear
from tapetum.learn.stage import Scored, Stage, StageInput
from tapetum.model.native.layers import Linear
from tapetum.parallel.partition import allocate
from tapetum.parallel.sharding import ShardingPlan


def transformer_config(plan: ShardingPlan, device: torch.device) -> Any:
    """Only what Megatron's own modules read. Attention's shape stays with our mixers."""
    spec = plan.model.spec
    layout = plan.layout
    dtype = plan.model.dtype
    experts: dict[str, Any] = {}
    if shape := spec.experts:
        experts = {
            "num_moe_experts": shape.count,
            "moe_router_topk": shape.active,
            "moe_ffn_hidden_size": shape.width,
            "moe_shared_expert_intermediate_size": shape.shared_width or None,
            "moe_router_load_balancing_type": "none",
            "expert_model_parallel_size": layout.expert,
            "expert_tensor_parallel_size": 1,
        }
    return TransformerConfig(
        # Our layout says which layers a stage has. Megatron only asks that its count divides evenly.
        num_layers=-(-spec.layers // layout.pipeline) * layout.pipeline,
        hidden_size=spec.hidden,
        num_attention_heads=spec.heads,
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.tensor > 1,
        pipeline_model_parallel_size=layout.pipeline,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        pipeline_dtype=torch.float32,
        batch_p2p_sync=False,  # a wait for the whole device, which would spoil a graph that the sampler is capturing
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        calculate_per_token_loss=True,  # so that it sums, since our loss is already normalised over the step
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
        **experts,
    )


class Chunk(nn.Module):
    """`weights` are the rank's parameters under the names of the whole model."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, stage: Stage, names: list[str], plan: ShardingPlan, config: Any) -> None:
        super().__init__()
        self.stage = stage
        self.config = config
        self.incoming = None
        self.pre_process = stage.first
        self.post_process = stage.last
        self.share_embeddings_and_output_weights = plan.model.tied
        model = stage.model
        linears = {
            path: module for path, module in model.layers.named_modules(prefix="layers") if isinstance(module, Linear)
        }
        theirs = {name for name in names if name.rpartition(".")[0] in linears}
        allocate(model, plan, [name for name in names if name not in theirs], masters=False)
        for path, linear in linears.items():
            by_outputs = plan.cuts[f"{path}.weight"].axis == 0
            model.set_submodule(path, ParallelLinear(linear, by_outputs, plan.part_sizes(path, linear), config))
        self.weights = {
            name: model.get_parameter(".inner.".join(name.rsplit(".", 1)) if name in theirs else name) for name in names
        }
        for name, weight in self.weights.items():
            self._describe(weight, name, plan)
        for index, layer in model.layers.items():
            model.layers[index] = MegatronLayer(layer, int(index), config)  # type: ignore[arg-type]

    def _describe(self, weight: Any, name: str, plan: ShardingPlan) -> None:
        """These attributes tell Megatron over which ranks a gradient is summed, and where it counts in the norm."""
        weight.requires_grad_(plan.parameters[name].requires_grad)
        weight.allreduce = plan.units[name] != "experts"
        weight.tensor_model_parallel = name in plan.cuts
        weight.sequence_parallel = name not in plan.cuts
        if name == "embedding.weight" and plan.model.tied and plan.layout.pipeline > 1:
            weight.shared_embedding = True
            weight.shared = self.stage.last

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        return self.weights.get("embedding.weight")

    def set_input_tensor(self, tensors: list[Any]) -> None:
        (self.incoming,) = tensors

    def forward(self, inputs: Iterator[StageInput], finish: Finish) -> Tensor:
        one = next(inputs)
        out = self.stage(one, self.incoming)
        self.incoming = None
        if not isinstance(out, Scored):
            return out
        loss = finish(one.batch, out)
        return out.entropy.new_zeros(()) if loss is None else loss
