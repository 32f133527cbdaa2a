"""The learner and the engine of two ranks, through the calls that the first rank makes."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from episodes import assert_turns_match_transformers
from support import QUICK, VARIED, OnGroups, assemble, mixed_rows

from tapetum.config.load import load_config
from tapetum.launch.run import open_trainer


@pytest.mark.slow
def test_episodes_are_sampled_and_trained_on_two_ranks(checkpoint, tmp_path):
    """The second rank has no row for an observation's image, and needs it both to sample and to learn."""
    model, rows = checkpoint("qwen3_5_moe"), mixed_rows()
    keys = {**QUICK, "model.path": model, "data.train": rows, "reward": VARIED, "output": tmp_path, "device": "cpu"}
    parts = assemble(model, rows, device="cpu")
    with ExitStack() as cleanup:
        trainer = open_trainer(load_config(None, {**keys, "parallel.processes": 2}), cleanup)
        groups = assert_turns_match_transformers(parts, engine := trainer.player.sampler.engine)
        assert 0 < engine.local.scheduler.slots < sum(len(group.episodes) for group in groups)
        metrics = OnGroups(trainer.learner, parts).update(groups, 0.0)
    expected = parts.learner_and_engine(parts.model())[0].update(groups, 0.0)
    assert metrics["logprob_gap"] < 1e-5 and np.isfinite(metrics["grad_norm"])
    torch.testing.assert_close(metrics, expected, rtol=1e-4, atol=2e-5)
