"""How many tokens a micro-batch may hold, from an estimate of the activations that a token keeps."""

from dataclasses import dataclass

from tapetum.config import OptimConfig
from tapetum.device import GIB
from tapetum.model.decoder import Model
from tapetum.model.flops import tower_shape

_RESERVE = 2 * GIB  # the output head's chunks and the optimizer's temporaries


@dataclass(frozen=True)
class Budget:
    target: int  # trees are packed up to this many tokens
    limit: int  # a larger group is split, which repeats its prompt
    kept: int  # a larger micro-batch recomputes its layers in the backward pass


def _layer_values(model: Model) -> list[int]:
    spec, values = model.spec, []
    for index in range(spec.layers):
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        mixer = (6 if spec.family.output_gate else 3) * queries + 3 * keys
        if spec.delta and index in spec.delta_layers:
            mixer = 3 * spec.delta.channels + 7 * spec.delta.value_heads * spec.delta.value_size
        mlp = 3 * spec.mlp_width
        if (experts := spec.experts) and index in spec.expert_layers:
            mlp = experts.active * (spec.hidden + 4 * experts.width) + 3 * experts.shared_width + spec.hidden
        values.append(4 * spec.hidden + mixer + mlp)
    return values


def bytes_per_token(model: Model, recompute: bool) -> int:
    layers = _layer_values(model)
    values = 3 * model.spec.hidden * len(layers) + 3 * max(layers) if recompute else sum(layers) + 2 * max(layers)
    if model.features is not None and model.features.trained:  # as if every token were an image's
        depth, hidden, mlp = tower_shape(model.spec)
        patches, block = getattr(model.spec.config, "scale_factor", 2) ** 2, 10 * hidden + mlp
        values += patches * (depth * hidden + 3 * block if recompute else depth * block)
    return values * model.dtype.itemsize


def choose_budget(model: Model, memory: int, config: OptimConfig) -> Budget:
    memory = max(memory * 4 // 5 - _RESERVE * (model.device.type == "cuda"), memory // 4)
    kept, recomputed = (max(1, memory // bytes_per_token(model, recompute)) for recompute in (False, True))
    # Past these sizes, matrix products run no faster. Each expert sees only a share of the tokens.
    # A delta net launches many short kernels, which must each have enough to do.
    enough = 32768 if model.spec.experts else 16384 if model.spec.delta else 8192
    enough = enough if model.device.type == "cuda" else 2048
    if config.activation_checkpointing is False:
        target, limit, kept = min(enough, kept), kept, 2**62
    elif config.activation_checkpointing or kept < enough // 4:
        target, limit, kept = min(enough, recomputed), recomputed, 0 if config.activation_checkpointing else kept
    else:
        target, limit = min(enough, kept), recomputed
    chosen = config.tokens_per_microbatch
    return Budget(chosen or target, chosen or limit, kept)
