"""Training against a real vLLM server that shares the GPU. Its `vllm` command must be on the PATH."""

import shutil

import pytest
import torch
from support import ROOT, mixed_rows, quick_train

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available() or not shutil.which("vllm"), reason="needs a GPU and vLLM"),
]
SMALL = ["--kv-cache-memory-bytes", "500000000", "--gpu-memory-utilization", "0.03"]  # so that several fit
GAME = {"environment": f"{ROOT}/tests/helpers/games.py:Game", "rollout.max_turns": 3}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_vl", {"rollout.vllm.transport": "disk", "model.train_vision": True}),
        ("qwen3_vl", {**GAME, "rollout.vllm.bucket_mib": 0.1}),
        ("qwen3_vl", {"model.lora.rank": 8, "rollout.max_staleness": 1}),
        ("qwen3_vl", {"model.lora.rank": 8, "rollout.vllm.lora": "adapter"}),
        ("qwen3_5", {}),
        ("qwen3_vl_moe", GAME),
        ("qwen3_5_moe", {}),
    ],
    ids=str,
)
def test_ten_updates_at_a_rate_that_would_expose_stale_weights(checkpoint, tmp_path, family, keys):
    """With these flags, the server sleeps during each update, unless there is staleness."""
    keys = {"steps": 10, "model.dtype": "bfloat16", "rollout.prompts": 4, "optim.lr": 3e-3, **keys}
    replays = family.endswith("moe")
    flags = ["--enforce-eager", "--skip-mm-profiling", "--gdn-prefill-backend", "triton", *SMALL]
    keys |= {"rollout.engine": "vllm", "rollout.vllm.args": flags}
    run = quick_train(checkpoint(family, exaggerate=False), mixed_rows(video=False), tmp_path, **keys)
    print(family, keys, max(line["logprob_gap"] for line in run.metrics), run.metrics[-1].get("rerouted"))
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 0.03 for line in run.metrics)
    assert not replays or all(line["rerouted"] < 0.05 for line in run.metrics)
    log = (tmp_path / "vllm-0.log").read_text()
    through_files = keys.get("rollout.vllm.transport") == "disk" or "rollout.vllm.lora" in keys
    assert ("backend='ipc'" in log) != through_files and "Failed to load weights" not in log
