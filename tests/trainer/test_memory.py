"""The estimate for small cards, which the README's table restates."""

import pytest
from support import assemble

from tapetum.trainer import memory
from tapetum.utils import device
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
def test_cache_and_activations_take_turns_on_a_small_card(tmp_path, monkeypatch, size, keys, too_small, enough):
    def estimate(gigabytes):
        monkeypatch.setattr(device, "ASSUMED_GPU", int((gigabytes - 0.5) * device.GIB))
        return memory.estimate(parts.config, parts.loader, parts.device, None, [200, 600, 1500])

    parts = assemble(make_without_weights("qwen3_vl", tmp_path, size), device="cpu", **BATCH, **keys)
    assert sum(estimate(too_small).values()) > device.ASSUMED_GPU
    sizes = estimate(enough)
    assert sum(sizes.values()) < device.ASSUMED_GPU and "sampling cache, then activations" in sizes
    assert {"sampling cache", "activations"} <= estimate(80).keys()


def test_staleness_costs_one_copy_of_the_trained_weights(checkpoint):
    parts = assemble(checkpoint(), **{"rollout.max_staleness": 2})
    learner, engine = parts.learner_and_engine(parts.model())
    held = {weight.data_ptr(): weight.nbytes for weight in [*engine._weights.values(), *engine._waiting.values()]}
    trained = sum(weight.nbytes for weight in learner.model.trained_weights().values())
    sizes = memory.estimate(parts.config, parts.loader, parts.device, None, [])
    assert sum(held.values()) == trained == sizes["sampler's weights"]


def test_prompts_of_varied_length_fill_a_micro_batch(tmp_path, monkeypatch):
    """Two groups of the mean length fit into one, but so do three of the shorter. An H100 peaked at 57.3 GiB."""
    monkeypatch.setattr(device, "ASSUMED_GPU", 79 * device.GIB)
    keys = {**BATCH, **LORA, "rollout.max_new_tokens": 256}
    parts = assemble(make_without_weights("qwen2_5_vl", tmp_path, "7b"), device="cpu", **keys)
    sizes = memory.estimate(parts.config, parts.loader, parts.device, None, [363, 600, 800, 1000, 1433])
    assert 57.3 <= sum(sizes.values()) / device.GIB <= 1.1 * 57.3
