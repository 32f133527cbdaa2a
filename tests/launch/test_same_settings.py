"""Ranks that the real launcher starts train as one process does, whatever the algorithm's keys."""

import random

import pytest
import torch
from support import exhaustive, final_weights, image_rows_file, mixed_rows, quick_train, relative_error

CHOICES = {
    "advantage": ["grpo", "dr_grpo", "rloo", lambda rewards: rewards - rewards.min()],
    "loss": ["clip", "gspo", "cispo", "sapo", lambda logprobs, advantages: -logprobs * advantages],
    "average": [None, None, "token", "sequence", "constant"],
    "clip_low": [None, 0.001],
    "clip_high": [None, 0.002],
    "dual_clip": [None, 1.001],
    "sapo_tau_negative": [1.05, 3],
    "kl": [0, 0.1],
    "entropy": [0, 0.05],
    "updates": [1, 2],
    "ratio": ["auto", "trainer", "sampler"],
    "importance_cap": [2, None],
    "max_refills": [0, 1],
    "overlong_buffer": [0, 3],
    "mask_truncated": [False, False, False, True],
}


def drawn_keys(seed):
    rng = random.Random(seed)
    algorithm = {key: rng.choice(values) for key, values in CHOICES.items()}
    if algorithm["loss"] not in ("clip", "gspo"):
        algorithm["dual_clip"] = None
    return {
        "algorithm": algorithm,
        "rollout.temperature": rng.choice([0.7, 1]),
        "rollout.stop": list("aeiou0123456789"),
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm.advantage": "dr_grpo"},
        *map(drawn_keys, range(8)),
    ],
)
@pytest.mark.slow
def test_two_ranks_match_one_process(checkpoint, tmp_path, keys):
    rows = image_rows_file(tmp_path)
    keys = {"rollout.prompts": 4, "optim.lr": 1e-4, **keys}
    one, two = (quick_train(checkpoint(), rows, tmp_path / str(n), **keys, **{"parallel.processes": n}) for n in (1, 2))
    for key in ("reward", "loss", "grad_norm"):
        assert [line[key] for line in two.metrics] == pytest.approx([line[key] for line in one.metrics], 1e-3, 1e-6)
    assert any(line["grad_norm"] for line in one.metrics)
    ours = final_weights(two.path)
    assert all(relative_error(ours[name], weight) < 1e-4 for name, weight in final_weights(one.path).items())


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [("tensor",), exhaustive(("context",)), exhaustive(("expert", "pipeline"))], ids=str)
def test_layouts_started_by_the_launcher_give_one_processs_run(checkpoint, tmp_path, kinds):
    keys = {"optim.eps": 1e-3, "rollout.prompts": 4, "device": "cpu"}
    layout = {"parallel.processes": 2 ** len(kinds), **{f"parallel.{kind}": 2 for kind in kinds}}
    one = quick_train(checkpoint("qwen3_vl_moe"), mixed_rows(), tmp_path / "one", **keys)
    several = quick_train(checkpoint("qwen3_vl_moe"), mixed_rows(), tmp_path / "several", **keys, **layout)
    assert [line["grad_norm"] for line in several.metrics] == pytest.approx(
        [line["grad_norm"] for line in one.metrics], rel=1e-3
    )
    torch.testing.assert_close(final_weights(several.path), final_weights(one.path), rtol=0, atol=1e-5)
