"""The estimate for small cards, which the README's table restates."""

import pytest
from support import assemble

from tapetum.commands.check import describe_memory, expected_memory
from tapetum.utils.device import GIB, Room
from tools.make_checkpoint import make_without_weights

LORA = {"model.lora.rank": 16}
BATCH = {"model.dtype": "bfloat16", "rollout.prompts": 16, "rollout.group": 8, "rollout.max_new_tokens": 512}


@pytest.mark.parametrize(
    ("size", "keys", "too_small", "enough"),
    [
        ("2b", LORA, 6, 8),
        ("2b", {"optim.offload": True}, 16, 24),
        ("8b", LORA, 16, 24),
        ("8b", {**LORA, "model.quantize": "int4"}, 8, 12),
    ],
    ids=str,
)
def test_cache_and_activations_take_turns_on_a_small_card(tmp_path, size, keys, too_small, enough):
    def described(gigabytes):
        return describe_memory(parts, [200, 600, 1500], Room.of_gpu(int((gigabytes - 0.5) * GIB)))

    parts = assemble(make_without_weights("qwen3_vl", tmp_path, size), device="cpu", **BATCH, **keys)
    assert "does not fit" in described(too_small) and "does not fit" not in described(enough)
    assert "sampling cache, then activations" in described(enough) and "then" not in described(80)


def test_staleness_costs_one_copy_of_the_trained_weights(checkpoint):
    parts = assemble(checkpoint(), **{"rollout.max_staleness": 2})
    learner, engine = parts.learner_and_engine(parts.model())
    held = {weight.data_ptr(): weight.nbytes for weight in engine.model.trained_weights().values()}
    trained = sum(weight.nbytes for weight in learner.model.trained_weights().values())
    assert not held.keys() & {weight.data_ptr() for weight in learner.model.parameters()}
    assert sum(held.values()) == trained == parts.memory.resident["sampler's weights"]


def test_prompts_of_varied_length_fill_a_micro_batch(tmp_path):
    """Two groups of the mean length fit into one, but so do three of the shorter."""
    keys = {**BATCH, **LORA, "rollout.max_new_tokens": 256}
    parts = assemble(make_without_weights("qwen2_5_vl", tmp_path, "7b"), device="cpu", **keys)
    varied, even, longest = (
        expected_memory(parts, Room.of_gpu(79 * GIB), lengths)["activations"]
        for lengths in ([363, 600, 800, 1000, 1433], [840], [1433])
    )
    assert varied > max(even, longest)
