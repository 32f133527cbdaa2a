"""Optimizers and schedules, against the libraries' own."""

import pytest
import torch
from support import mixed_rows, quick_train, relative_error
from transformers.optimization import Adafactor

from tapetum.config.schema import OptimConfig
from tapetum.kernels.adamw import join
from tapetum.learn.optimizer import Moments, Optimizer, learning_rate


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_bf16_weights_take_updates_far_below_their_precision(name):
    torch.manual_seed(0)
    weight = torch.nn.Parameter((torch.randn(40, 30) * 0.05).bfloat16())
    start, wide = weight.detach().clone(), torch.nn.Parameter(weight.detach().float())
    ours = Optimizer({"w": weight}, OptimConfig(name=name, max_grad_norm=None))
    theirs = torch.optim.AdamW([wide], 1e-6, weight_decay=0)
    if name == "adafactor":
        theirs = Adafactor([wide], 1e-6, scale_parameter=False, relative_step=False)
    for _ in range(300):
        wide.grad = torch.randn(40, 30) + 2
        weight.grad += wide.grad
        ours.step(1e-6)
        theirs.step()
    assert relative_error(join(weight.detach(), dict(ours.state())["w/0/remainder"]) - start, wide - start) < 1e-4
    assert (weight != start).float().mean() > 0.8


def test_bf16_trains_on_a_cpu_too(checkpoint, tmp_path):
    run = quick_train(
        checkpoint("qwen3_5_moe", exaggerate=False), mixed_rows(), tmp_path, **{"model.dtype": "bfloat16"}
    )
    assert all(0 < line["grad_norm"] < 100 and line["logprob_gap"] < 0.03 for line in run.metrics)


def test_schedules():
    def rates(**settings):
        return [learning_rate(step, 6, OptimConfig(lr=4, **settings)) for step in range(1, 7)]

    assert rates() == [4] * 6
    assert rates(schedule="linear", warmup_steps=2) == [2, 4, 4, 3, 2, 1]
    assert rates(schedule="cosine", warmup_steps=2) == pytest.approx([2, 4, 4, 2 + 2**0.5, 2, 2 - 2**0.5])


@pytest.mark.parametrize("shape", [(50,), (40, 30), (5, 8, 6), (20, 1, 4)], ids=str)
def test_adafactor_in_small_blocks_equals_the_librarys(monkeypatch, shape):
    monkeypatch.setattr("tapetum.learn.optimizer._BLOCK", 16)
    torch.manual_seed(0)
    start = torch.randn(shape)
    weight, other = (torch.nn.Parameter(start.clone()) for _ in range(2))
    ours = Optimizer({"w": weight}, OptimConfig(name="adafactor", max_grad_norm=None, weight_decay=0.1))
    theirs = Adafactor([other], 1e-2, weight_decay=0.1, scale_parameter=False, relative_step=False)
    assert len(ours.blocks["w"]) > 2
    for step in range(5):
        other.grad = torch.randn(shape) * torch.rand(shape) ** 4 * (1 + step)
        weight.grad += other.grad
        ours.step(1e-2)
        theirs.step()
    assert relative_error(weight - start, other - start) < 1e-4


def test_offloaded_moments_take_little_more_than_their_size_in_powers_of_two():
    moments, shapes = Moments(torch.device("cpu"), offload=True), [(96, 32), (192, 32), (32, 96), (32,)] * 56
    made = [moments.zeros(shape).add_(number) for number, shape in enumerate(shapes)]
    assert all(moment.eq(number).all() for number, moment in enumerate(made))
    slabs = {moment.untyped_storage().data_ptr(): moment.untyped_storage().nbytes() for moment in made}.values()
    assert all(size.bit_count() == 1 for size in slabs) and sum(slabs) < 1.15 * sum(one.nbytes for one in made)
