"""Counting FLOPs."""

import pytest
import torch
from support import assemble, mixed_rows, sample, score_batch
from torch.utils.flop_counter import FlopCounterMode

from tapetum.model.flops import decoder_flops, mixing_flops, spared_flops, tower_flops
from tapetum.model.native.trees import Tree
from tapetum.trainer.metrics import StepMetrics
from tapetum.types import Segment
from tools.make_checkpoint import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_flops_equal_what_pytorch_counts(checkpoint, family):
    parts = assemble(checkpoint(family), mixed_rows(family))
    model = parts.model()
    learner, engine = parts.learner_and_engine(model)
    (batch,) = learner.micro_batches(sample(parts, engine))
    with FlopCounterMode(display=False) as counter:
        score_batch(model, batch, 1.0)
    products = sum(counter.get_flop_counts()["Global"].get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert products == decoder_flops(model.spec, batch.trees, 1, 0) - spared_flops(model.spec, batch.trees)
    if model.tower:
        item = max((item for tree in batch.trees for item in tree.prompt.media), key=lambda item: item.tokens)
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            model.tower([item])
        assert counter.get_total_flops() == pytest.approx(tower_flops(model.spec, [item, item]), rel=1e-3)


def test_attention_flops_count_a_shared_prompt_once(checkpoint):
    tree = Tree(Segment.text([0] * 3), [Segment.text([0] * 2), Segment.text([0])])
    pairs = (1 + 2 + 3) + (4 + 5) + 4
    assert mixing_flops(assemble(checkpoint()).spec, [tree]) == 4 * (4 * pairs * 4 * 32)
    delta = 6 * 4 * 64 * 64 + 2 * 4 * 512
    assert mixing_flops(assemble(checkpoint("qwen3_5")).spec, [tree]) == 4 * pairs * 4 * 64 + 3 * 6 * delta


def test_sampling_is_not_credited_with_work_that_it_spares(checkpoint):
    """As in the demo: images that come again, and short answers that mostly agree."""
    parts = assemble(checkpoint(), mixed_rows()[1:3], **{"rollout.temperature": 0.05})
    engine = parts.engine(parts.model())
    metrics = StepMetrics(parts)
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            groups = sample(parts, engine, limits=(3,) * 16)
        assert 0.7 < metrics._flops_outside_the_update(groups) / counter.get_total_flops() < 1.1
