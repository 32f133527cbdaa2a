"""Each Triton kernel against its eager version: on a GPU, or on a CPU in Triton's interpreter."""

import importlib.util
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import relative_error

from tapetum.kernels import (
    adamw,
    attention,
    convolution,
    delta_rule,
    experts,
    fp8,
    matmul,
    norm,
    paged,
    rotary,
    softmax,
    swiglu,
)
from tapetum.kernels.forest import Forest, Runs
from tapetum.kernels.types import KeysValues, Projection, Rule
from tapetum.model.int4 import Packed
from tapetum.model.native.layers import Lora

GPU = torch.cuda.is_available()
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if GPU else "cpu")
fused = pytest.mark.skipif(not GPU and not INTERPRETED, reason="run by test_in_the_interpreter")
fused_fp8 = pytest.mark.skipif(torch.cuda.get_device_capability() < (8, 9), reason="needs FP8") if GPU else fused
gpu_only = pytest.mark.skipif(not GPU, reason="needs a GPU")
hopper_only = pytest.mark.skipif(not GPU or torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16] if GPU else [torch.float32], ids=str)


@pytest.mark.skipif(
    GPU or INTERPRETED or not importlib.util.find_spec("triton"), reason="the kernels run directly, or cannot"
)
@pytest.mark.slow
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-qrs", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    reasons = re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", result.stdout, re.M)
    assert reasons and all(re.search("GPU|Hopper|run directly", reason) for reason in reasons), reasons


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_agree(fast, eager, inputs, bf16_bound=1e-2):
    """Outputs and gradients. The eager version runs in float32 on the same values."""
    bound = bf16_bound if inputs[0].dtype == torch.bfloat16 else 2e-5
    results = []
    for function, leaves in ((fast, inputs), (eager, [x.float() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in leaves]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        loss = sum((out.float() * randn(*out.shape)).sum() for out in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, leaves)])
    errors = [relative_error(ours, theirs) for ours, theirs in zip(*results, strict=True)]
    assert all(error < bound for error in errors), errors


def forest(scale=1):
    """Empty branches, a tree with no tokens in its branches, and a prompt shorter than the convolution."""
    return Forest([70 * scale, 2, 5, 9], [[3 * scale, 0, 66, 1], [4, 2], [0], [1]], DEVICE)


@fused
@dtypes
@pytest.mark.parametrize(("width", "offset"), [(96, 1.0), (2048, 0.0)])
def test_add_rms_norm(dtype, width, offset):
    x, stream, weight = randn(37, width, dtype=dtype), randn(37, width), randn(width, dtype=dtype)
    versions = norm.add_rms_norm, norm.eager_add_rms_norm
    assert_agree(
        *(lambda x, s, w, f=f: f(x, s, norm.Scale(w, 1e-6, offset), x.dtype) for f in versions), [x, stream, weight]
    )
    assert_agree(*(lambda x, w, f=f: f(x, None, norm.Scale(w, 1e-6, offset), x.dtype) for f in versions), [x, weight])


@fused
@dtypes
@pytest.mark.parametrize(("rows", "width"), [(37, 96), (600, 1152)])
def test_layer_norm(dtype, rows, width):
    inputs = [randn(rows, width, dtype=dtype) + 3, randn(width, dtype=dtype), randn(width, dtype=dtype)]
    assert_agree(
        lambda x, w, b: norm.layer_norm(x, w, b, 1e-6),
        lambda x, w, b: torch.nn.functional.layer_norm(x, [width], w, b, 1e-6),
        inputs,
    )


def angles(tokens, size):
    turned = randn(tokens, size // 2).repeat(1, 2)
    return turned.cos(), turned.sin()


@fused
@dtypes
@pytest.mark.parametrize(("size", "rotated"), [(72, 72), (256, 64)])
def test_norm_rotate(dtype, size, rotated):
    x, weight, turns = randn(9, 3, 2, size, dtype=dtype), randn(size, dtype=dtype), angles(9, rotated)
    versions = rotary.norm_rotate, rotary.eager_norm_rotate
    assert_agree(*(lambda x, w, f=f: f(x[:, :, 0], norm.Scale(w, 1e-6, 1.0), *turns) for f in versions), [x, weight])
    assert_agree(*(lambda x, f=f: f(x[:, :, 1], None, *turns) for f in versions), [x])


@fused
@dtypes
def test_rotate_packed(dtype):
    turns = angles(9, 72)
    assert_agree(
        lambda x: rotary.rotate_packed(x, *turns),
        lambda x: (*(rotary.eager_norm_rotate(x[:, part], None, *turns) for part in (0, 1)), x[:, 2]),
        [randn(9, 3, 5, 72, dtype=dtype)],
    )


@fused
@dtypes
@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(dtype, normed):
    q, k, v = randn(4, 12, 64, dtype=dtype).split([6, 3, 3], 1)
    scales = tuple(norm.Scale(randn(64), 1e-6, 0.0) for _ in "qk") if normed else None
    cache, slots, turns = randn(2, 3, 128, 64, dtype=dtype), torch.tensor([5, 127, 0, 64], device=DEVICE), angles(4, 32)
    expected = cache.clone()
    rotary.store(KeysValues(expected), slots, rotary.eager_norm_rotate(k, scales and scales[1], *turns), v)
    out = rotary.rotate_and_store(q, k, v, scales, *turns, KeysValues(cache), slots)
    torch.testing.assert_close(out, rotary.eager_norm_rotate(q, scales and scales[0], *turns))
    torch.testing.assert_close(cache, expected)


@fused
@dtypes
@pytest.mark.parametrize("in_fp8", [False, pytest.param(True, marks=fused_fp8)])
def test_load(dtype, in_fp8):
    data, slots = randn(2, 3, 128, 48, dtype=dtype), torch.randperm(128, device=DEVICE)[:37]
    cache = KeysValues(*fp8.eager_quantize(data)) if in_fp8 else KeysValues(data)
    assert torch.equal(rotary.load(cache, slots, dtype), rotary.eager_load(cache, slots, dtype))


@pytest.fixture
def rounded_as_on_a_gpu(monkeypatch):
    """The interpreter loses the carry when it rounds up to a power of two, so PyTorch rounds for it."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, mode, theirs=interpreter._convert_float):
        if target != tl.float8e4nv:
            return theirs(values, source, target, mode)
        return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def assert_rounded(codes, scales, x):
    """To half a step: of three bits, or of the least subnormal."""
    torch.testing.assert_close(scales, fp8.eager_quantize(x)[1], rtol=1e-4, atol=0)
    assert ((fp8.dequantize(codes, scales) - x).abs() <= x.abs() / 16 + scales / 1024).all()


@fused_fp8
@dtypes
@pytest.mark.parametrize("shape", [(5, 3, 48), (3, 5000)])
def test_quantize(dtype, shape, rounded_as_on_a_gpu):
    x = randn(*shape, dtype=dtype)
    x[0], x[1], x[2, ..., 7] = 0, x[1] * 1e-6, 3e4
    assert_rounded(*fp8.quantize(x), x.float())


@fused_fp8
@dtypes
def test_rotate_and_store_in_fp8(dtype, rounded_as_on_a_gpu):
    q, k, v = randn(4, 12, 48, dtype=dtype).split([6, 3, 3], 1)
    scales, turns = tuple(norm.Scale(randn(48), 1e-6, 0.0) for _ in "qk"), angles(4, 32)
    cache = KeysValues(*fp8.eager_quantize(torch.zeros(2, 3, 128, 48, device=DEVICE)))
    slots, expected = torch.tensor([5, 127, 0, 64], device=DEVICE), torch.zeros(2, 3, 128, 48, device=DEVICE)
    rotary.store(KeysValues(expected), slots, rotary.eager_norm_rotate(k.float(), scales[1], *turns), v.float())
    rotary.rotate_and_store(q, k, v, scales, *turns, cache, slots)
    assert_rounded(*cache, expected)


@gpu_only
@fused_fp8
@pytest.mark.parametrize("rows", [1, 16, 200])
def test_fp8_products(rows):
    x, weight = randn(rows, 512, dtype=torch.bfloat16), fp8.quantize(randn(208, 512, dtype=torch.bfloat16))
    assert relative_error(fp8.linear(x, *weight), fp8.eager_linear(x.float(), *weight)) < 1e-2


@fused
@dtypes
def test_swiglu(dtype):
    both, other = randn(5, 2400, dtype=dtype), randn(5, 100, dtype=dtype)
    assert_agree(swiglu.swiglu, swiglu.eager_swiglu, [both])
    assert_agree(*(lambda a, b, f=f: f(a[:, 8:108], b) for f in (swiglu.swiglu, swiglu.eager_swiglu)), [both, other])
    weighted = (lambda a, b, f=f: f(a, factors=b) for f in (swiglu.swiglu, swiglu.eager_swiglu))
    assert_agree(*weighted, [both, randn(5, dtype=dtype)])


def logits_and_bans(rows):
    banned = torch.rand(13000, device=DEVICE) < 0.1
    banned[:4096] = banned[-5:] = True
    return randn(rows, 13000) * 4 + banned * 50, banned


@fused
def test_score():
    logits, banned = logits_and_bans(5)
    targets = (~banned).nonzero()[[0, 7, 99, 5000, -1], 0]
    slopes = torch.empty((2, *logits.shape), device=DEVICE)
    ours = softmax.score(logits, banned, targets, 0.6, slopes[0])
    theirs = softmax.eager_score(logits, banned, targets, 0.6, slopes[1])
    torch.testing.assert_close((ours, slopes[0]), (theirs, slopes[1]), atol=2e-5, rtol=1e-4)


@fused
@pytest.mark.parametrize(
    ("vocab", "top_k", "top_p"), [(5000, 20, 0.95), (1024, 2, 1.0), (300, 1000, 0.5), (640, 3, 1.0)]
)
def test_draw_among_the_likeliest(vocab, top_k, top_p):
    logits, banned, uniforms = 3 * randn(16, vocab), randn(vocab) > 1, torch.rand(16, device=DEVICE)
    logits[0, 128:140] += 20  # all in one block
    ours, theirs = (draw(logits, banned, uniforms, 1.3, top_k, top_p) for draw in (softmax.draw, softmax.eager_draw))
    torch.testing.assert_close(ours, theirs)


@fused
@pytest.mark.parametrize(
    ("spread", "top_p", "vocab"),
    [(0.01, 0.5, 13000), (1, 0.95, 13000), (1, 1e-6, 13000), (5, 0.999, 13000), (1, 0.8, 320)],
)
def test_draw_from_the_nucleus(spread, top_p, vocab):
    logits, banned = logits_and_bans(6)
    logits, banned = logits[:, -vocab:].contiguous(), banned[-vocab:]
    logits, uniforms = spread * logits, torch.tensor([0, 0.2, 0.4, 0.6, 0.8, 1 - 2**-24], device=DEVICE)
    tokens, logprobs = softmax.draw(logits, banned, uniforms, 1.3, None, top_p)
    exact = (logits.double() / 1.3).masked_fill(banned, -torch.inf).log_softmax(-1)
    own = exact[range(6), tokens]
    torch.testing.assert_close(logprobs.double(), own, atol=2e-5, rtol=1e-5)
    assert ((exact.exp() * (exact > own[:, None] + 1e-5)).sum(1) < top_p + 1e-5).all()
    falling, order = exact.exp().sort(descending=True)
    kept = torch.empty_like(exact).scatter_(1, order, falling * (falling.cumsum(1) - falling < top_p))
    upper = (kept.cumsum(1) / kept.sum(1, keepdim=True))[range(6), tokens]
    slack = 5e-4  # a few tokens at the edge may tie with it
    assert ((upper - own.exp() / kept.sum(1) - slack < uniforms) & (uniforms < upper + slack)).all()


@fused
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("narrowing", [(None, 1.0), (None, 0.9), (3, 0.9)], ids=str)
def test_a_diverged_model_draws_a_token_that_exists_and_shows_its_nan(narrowing):
    logits, banned = torch.full((2, 5000), torch.nan, device=DEVICE), torch.arange(5000, device=DEVICE) > 4990
    tokens, logprobs = softmax.draw(logits, banned, torch.tensor([0.1, 0.99], device=DEVICE), 1.0, *narrowing)
    assert tokens.max() < 5000 and not logprobs.isfinite().any()


@fused
def test_draw():
    logits, banned = logits_and_bans(24)
    uniforms = torch.rand(24, device=DEVICE)
    exact = (logits.double() / 1.3).masked_fill(banned, -torch.inf).log_softmax(-1)
    for draw in (softmax.draw, softmax.eager_draw):  # on a boundary they may differ, so each is held to the definition
        tokens, logprobs = draw(logits, banned, uniforms, 1.3)
        own, upper = exact[range(24), tokens], exact.exp().cumsum(-1)[range(24), tokens]
        torch.testing.assert_close(logprobs.double(), own, atol=2e-5, rtol=1e-5)
        assert ((upper - own.exp() - 1e-5 < uniforms) & (uniforms < upper + 1e-5)).all()
    for edge in (0.0, 1 - 2**-24):
        for draw in (softmax.draw, softmax.eager_draw):
            assert not banned[draw(logits[:4], banned, torch.full((4,), edge, device=DEVICE), 1.3)[0]].any()


@fused
@dtypes
@pytest.mark.parametrize("rows", [5, 128][: 1 + GPU])
def test_draw_without_logits(dtype, rows):
    from tapetum.kernels.fused import head_draw

    x, weight = randn(rows, 1024, dtype=dtype), randn(1000, 1024, dtype=dtype) / 16
    banned = torch.rand(1000, device=DEVICE) < 0.2
    banned[:200] = banned[-3:] = True
    uniforms = torch.rand(rows, device=DEVICE)
    uniforms[:2] = torch.tensor([0.0, 1 - 2**-24])
    exact = (x.double() @ weight.double().T / 1.3).masked_fill(banned, -torch.inf).log_softmax(-1)
    tokens, logprobs = head_draw.draw(x, weight, banned, uniforms, 1.3)
    own, upper = exact[range(rows), tokens], exact.exp().cumsum(-1)[range(rows), tokens]
    torch.testing.assert_close(logprobs.double(), own, atol=2e-5, rtol=1e-5)
    assert ((upper - own.exp() - 1e-5 < uniforms) & (uniforms < upper + 1e-5)).all()


@fused
def test_advance():
    tables, frequencies = 1 + torch.randperm(30, device=DEVICE).view(10, 3).int(), torch.rand(48, device=DEVICE)
    is_stop, results = torch.tensor([False, True], device=DEVICE), []
    for advance in (paged.advance, paged.eager_advance):
        lengths = torch.tensor([0, 63, 128, 70, 70, 9, 9, 9, 9, 9], dtype=torch.int32, device=DEVICE)
        rows = [[0, 0, 0, 1, 0], [0, 700, 200_000, 5, 5], [1, 2, 3, 4, 5], [1, 9, 9, 9, 0]]  # the last two have ended
        rows = torch.tensor(rows, device=DEVICE)
        results.append(
            advance(paged.Reads(tables, lengths, None, None, 1, None), paged.Rows(*rows), is_stop, frequencies, 1.1)
        )
        assert rows[1:].tolist() == [[1, 701, 200_001, 6, 6], [1, 2, 3, 0, 0], [0, 8, 8, 0, 0]]
        assert lengths.tolist() == [1, 64, 129, 1, 1, 9, 9, 9, 9, 9] and results[-1][0][3:].tolist() == [0, 0]
    torch.testing.assert_close(*results)


@fused
@dtypes
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(6, 2, 48), (16, 8, 128), (8, 2, 256)][: 3 if GPU else 1])
@pytest.mark.parametrize("in_fp8", [False, pytest.param(True, marks=fused_fp8)])
@pytest.mark.parametrize("rule", [Rule(), Rule(100, cap=2.0)], ids=["causal", "window and cap"])
def test_paged_attention(dtype, heads, kv_heads, size, in_fp8, rule):
    own, prompts, members = np.array([1, 64, 65, 130, 7, 2, 1]), np.array([300, 3]), np.array([6, 1])
    rows, rng = 8, np.random.default_rng(0)
    lengths = np.zeros(2 * rows, np.int32)
    lengths[:7], lengths[rows : rows + 2], lengths[7] = own, prompts, 1
    starts = torch.tensor([*prompts.repeat(members), *[0] * 9], dtype=torch.int32, device=DEVICE)
    tables = rng.permutation(2 * rows * 5).reshape(2 * rows, 5).astype(np.int32)
    plan = paged.split_kv(own + 70, [paged.Shared(prompts, members)], rows, 4, kv_heads)
    reads = paged.Reads(*(torch.from_numpy(x).to(DEVICE) for x in (tables, lengths, *plan)), 4, starts)
    q, cache = randn(rows, heads, size, dtype=dtype), randn(2, kv_heads, 80 * paged.PAGE, size, dtype=dtype)
    cache[:, :, tables[0, 0] * paged.PAGE + 1 : (tables[0, 0] + 1) * paged.PAGE] = torch.nan  # never written
    cache = KeysValues(*fp8.eager_quantize(cache)) if in_fp8 else KeysValues(cache)
    ours, theirs = paged.paged_attention(reads)(q, cache, rule), paged.EagerAttention(reads)(q.float(), cache, rule)
    assert relative_error(ours[:7], theirs[:7]) < (1e-5 if dtype == torch.float32 else 1e-2)
    assert ours.isfinite().all()


@fused
@dtypes
def test_convolution(dtype):
    trees = forest()
    x, weight = randn(trees.tokens, 200, dtype=dtype), randn(160, 1, 4, dtype=dtype)
    versions = convolution.tree_convolution, convolution.eager_tree_convolution
    assert_agree(*(lambda x, w, f=f: f(x[:, :160], w, trees.parents) for f in versions), [x, weight])
    states, slots = randn(5, 3, 160, dtype=dtype), torch.tensor([4, 1], device=DEVICE)
    expected = states.clone()
    out = convolution.convolution_step(x[:2, :160], weight, states, slots)
    torch.testing.assert_close(out, convolution.eager_convolution_step(x[:2, :160], weight, expected, slots))
    assert torch.equal(states, expected)


def delta_inputs(qkv, gates, log_rate, a_bias):
    return delta_rule.DeltaInputs(*qkv.split([2, 2, 4], 1), *gates.chunk(2, 1), log_rate, a_bias)


def delta_tensors(tokens, dtype):
    return [randn(tokens, 8, 64, dtype=dtype), randn(tokens, 8, dtype=dtype), randn(4) - 2, randn(4)]


@fused
@dtypes
@pytest.mark.parametrize(("key", "value"), [(24, 40), (128, 128)][: 2 if GPU else 1])
def test_delta_steps_whose_writes_wait(dtype, key, value):
    """The second row only pads the batch, and the third ends with writes pending."""
    states, loaded = randn(5, 4, key, value), torch.tensor([4, 0, 2], device=DEVICE)
    pending = states.new_zeros(5, *delta_rule.pending_shape(4, key, value))
    expected, slots, rates = states.clone(), loaded.clone(), (randn(4) - 2, randn(4))
    steps = delta_rule.SETTLE_EVERY + 3
    for step in range(steps):
        if step == 5:
            slots[2] = 0
        qk, v = randn(3, 4 * key + 4 * value, dtype=dtype).split([4 * key, 4 * value], 1)
        q, k = qk.unflatten(1, (4, key)).chunk(2, 1)  # two value heads share each key head
        gates = randn(3, 8, dtype=dtype).chunk(2, 1)
        inputs = delta_rule.DeltaInputs(q, k, v.unflatten(1, (4, value)), *gates, *rates)
        out = delta_rule.delta_step(inputs, states, pending, slots, slots.new_tensor([step]))
        torch.testing.assert_close(out[slots > 0], delta_rule.eager_delta_step(inputs, expected, slots)[slots > 0])
        assert out.isfinite().all()
        if step + 1 in (delta_rule.SETTLE_EVERY, steps):
            delta_rule.settle(states, pending, loaded)
            torch.testing.assert_close(states[1:], expected[1:])
            assert not pending.any()


def test_a_master_weight_survives_splitting():
    values = torch.cat(
        [randn(5000) * 10.0 ** randn(5000), torch.tensor([0.0, -0.0, 1.00390625, -1e-40], device=DEVICE)]
    )
    weight, remainder = torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values, dtype=torch.int16)
    adamw.split(values, weight, remainder)
    assert torch.equal(adamw.join(weight, remainder).view(torch.int32), values.view(torch.int32))
    assert torch.equal((weight.float() - values).abs(), (values.bfloat16().float() - values).abs())


@fused
def test_adamw_step():
    start, grads, moved = randn(50, 70, dtype=torch.bfloat16) / 32, randn(3, 50, 70), []
    for update in (adamw.adamw_step, adamw.eager_adamw_step):
        weight, remainder, moments = (
            start.clone(),
            torch.zeros_like(start, dtype=torch.int16),
            torch.zeros_like(grads[:2]),
        )
        for number, grad in enumerate(grads.clone(), 1):
            update(weight, remainder, grad, *moments, adamw.Step(number, 1e-3, (0.9, 0.99), 1e-3, 0.1, 0.5))
            assert not grad.any()
        moved.append(adamw.join(weight, remainder) - start)
    assert relative_error(*moved) < 1e-5


def stored_as(storage, weight):
    """A projection, and the float32 weight that it stands for."""
    if storage == "fp8":
        codes, scales = fp8.quantize(weight)
        return Projection(codes, scales=scales), fp8.dequantize(codes, scales)
    if storage == "nf4":
        packed = Packed(weight)
        return packed.projection(), packed.unpack().float()
    return Projection(weight), weight.float()


@hopper_only
@torch.no_grad()
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank"),
    [(3, 512, 208, 0), (100, 4608, 256, 8), (30, 1024, 96, 40), (60, 512, 160, 0), (9, 2560, 2112, 16)],
)
@pytest.mark.parametrize("storage", ["bf16", "fp8", "nf4"])
def test_products_of_few_rows(rows, inputs, outputs, rank, storage):
    bf16 = torch.bfloat16
    x = randn(rows, inputs, dtype=bf16) / inputs**0.5
    projection, weight = stored_as(storage, randn(outputs, inputs, dtype=bf16))
    expected = (fp8.dequantize(*fp8.quantize(x)) if storage == "fp8" else x.float()) @ weight.T
    if rank:
        sizes = [outputs - 48, 16, 32]
        lora = Lora(weight.to(bf16), sizes, [True] * 3, rank, 2.0, torch.Generator().manual_seed(0))
        lora.up.normal_(0, (inputs / rank) ** 0.5)
        projection = projection._replace(bias=randn(outputs, dtype=bf16), lora=lora.low_rank())
        added = torch.cat([x.float() @ down.float().T @ up.float().T for down, up in lora.pairs()], 1)
        expected += projection.bias + 2 * added
    assert relative_error(matmul.skinny_product(x, projection, "whole"), expected) < 4e-3
    assert relative_error(matmul.skinny_product(x, projection, "gated"), swiglu.eager_swiglu(expected)) < 6e-3
    stream, scale = randn(rows, outputs, dtype=bf16), norm.Scale(randn(outputs), 1e-6, 0.0)
    _, total = norm.add_rms_norm(matmul.skinny_product(x, projection, "parts"), stream, scale, bf16)
    assert relative_error(total, expected + stream) < 4e-3


@hopper_only
@torch.no_grad()
def test_four_bits_are_unpacked_to_the_bit_as_the_trainer_does():
    projection, weight = stored_as("nf4", randn(64, 512, dtype=torch.bfloat16))
    picks = torch.eye(512, device=DEVICE, dtype=torch.bfloat16).split(128)
    assert torch.equal(torch.cat([matmul.skinny_product(x, projection, "whole") for x in picks]).float(), weight.T)


@pytest.mark.skipif(not INTERPRETED, reason="a GPU reaches it through the two tests below")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("least_piece", [64, 1024])
def test_hoppers_attention(causal, least_piece, monkeypatch):
    from tapetum.kernels.fused.hopper_attention import RunAttention

    monkeypatch.setattr("tapetum.kernels.forest._LEAST_PIECE", least_piece)
    trees = Forest([70, 2, 3], [[140, 0, 1], [0], [2]], DEVICE)
    runs = trees.runs if causal else Runs.apart(trees.segments.bounds, DEVICE)
    eager = attention.eager_tree_attention if causal else attention.eager_block_attention
    assert_agree(
        lambda x: RunAttention.apply(*x.split([4, 2, 2], 1), runs),
        lambda x: eager(*x.split([4, 2, 2], 1), trees if causal else runs),
        [randn(trees.tokens, 8, 64)],
    )


@gpu_only
@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize("shape", ["mixed", "single tokens", "no branches", "long branches"])
def test_tree_attention(size, shape):
    branches = {"single tokens": [[1], [1]], "no branches": [[0], []], "long branches": [[70], [900, 1500, 3]]}
    trees = forest(7) if shape == "mixed" else Forest([9, 300], branches[shape], DEVICE)
    versions = attention.tree_attention, attention.eager_tree_attention
    qkv = randn(trees.tokens, 12, size, dtype=torch.bfloat16)
    assert_agree(*(lambda x, f=f: f(*x.split([8, 2, 2], 1), trees) for f in versions), [qkv])


@fused
@pytest.mark.parametrize("size", [32, 128] if GPU else [64])
def test_attention_over_cached_tokens(size):
    from tapetum.kernels.fused import hopper_attention

    runs = Runs.extending([200, 2, 70, 131], [70, 1, 70, 3], DEVICE)
    dtype = torch.bfloat16 if GPU else torch.float32
    q, (k, v) = randn(144, 4, size, dtype=dtype), randn(2, 403, 2, size, dtype=dtype)
    ours = attention.cached_attention(q, k, v, runs) if GPU else hopper_attention.forward(q, k, v, runs)[0]
    expected = attention.eager_cached_attention(q.float(), k.float(), v.float(), runs)
    assert relative_error(ours, expected) < (1e-2 if GPU else 2e-5)


@gpu_only
@pytest.mark.parametrize("size", [64, 72])
def test_block_attention(size):
    runs = Runs.apart(torch.tensor([0, 16, 300, 304]), DEVICE)
    versions = attention.block_attention, attention.eager_block_attention
    assert_agree(
        *(lambda x, f=f: f(*x.chunk(3, 1), runs) for f in versions), [randn(304, 12, size, dtype=torch.bfloat16)]
    )


@fused
@dtypes
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(47, 128, 256), (300, 96, 40)])
def test_grouped_linear(dtype, tokens, inputs, outputs):
    chosen = torch.tensor([1, 3, 4], device=DEVICE)[randn(tokens, 3).topk(2).indices]
    chosen[5, 0] = 2
    groups = experts.eager_group_by_expert(chosen, 6)
    x, weights = randn(tokens, 2, inputs, dtype=dtype), randn(6, outputs, inputs, dtype=dtype)
    torch.full((2**22,), torch.nan, device=DEVICE).split(2**10)  # so that an unwritten gradient shows

    def expected(x, weights, _):
        return torch.einsum("tci,tcoi->tco", x, weights[chosen])

    for ours in (experts.grouped_linear, experts.eager_grouped_linear):
        assert_agree(*(lambda x, w, f=f: f(x, w, groups) for f in (ours, expected)), [x, weights])
        shared = (lambda x, w, f=f: f(x[:, 1:].expand_as(x), w, groups).sum(1) for f in (ours, expected))
        assert_agree(*shared, [x, weights])
        assert_agree(*(lambda x, f=f: f(x, weights.to(x.dtype), groups) for f in (ours, expected)), [x])


@fused
@dtypes
def test_experts_gradients_are_summed_into_the_learners_buffer(dtype):
    groups = experts.group_by_expert(2 * (torch.arange(90, device=DEVICE)[:, None] < 70), 3)
    x, weights = randn(90, 1, 64, dtype=dtype), randn(3, 48, 64, dtype=dtype).requires_grad_()
    weights.grad_dtype = torch.float32
    weights.grad = torch.ones_like(weights, dtype=torch.float32)
    experts.grouped_linear(x, weights, groups).sum().backward()
    sums = torch.stack([rows.float().sum(0) for rows in x.split([70, 0, 20])]).flip(0)
    assert relative_error(weights.grad, 1 + sums.expand(3, 48, 64)) < 1e-5


@fused
@pytest.mark.parametrize(("count", "active"), [(128, 8), (60, 6)])
@pytest.mark.parametrize("replays", [False, True])
def test_choose_experts(count, active, replays):
    logits = 3 * randn(37, count)
    replay = randn(37, 2, count).topk(active).indices.short()[:, 1] if replays else None
    if replays:
        replay[::3] = -1
    versions = experts.choose_experts, experts.eager_choose_experts
    ours, theirs = (f(logits, active, replay, logits.dtype) for f in versions)
    assert torch.equal(ours[1], theirs[1]) and torch.equal(ours[2], theirs[2])
    assert_agree(*(lambda x, f=f: f(x, active, replay, x.dtype)[0] for f in versions), [logits])


@fused
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_diverged_router_still_names_experts_that_exist():
    weights, chosen, _ = experts.choose_experts(torch.full((3, 60), torch.nan, device=DEVICE), 6, None, torch.float32)
    assert weights.isnan().all() and chosen.min() >= 0 and chosen.max() < 60


@fused
@pytest.mark.parametrize("tokens", [1, 200])
def test_group_by_expert(tokens):
    chosen = randn(tokens, 12).topk(6).indices + 2
    assert all(map(torch.equal, experts.group_by_expert(chosen, 16), experts.eager_group_by_expert(chosen, 16)))


@gpu_only
def test_a_product_takes_the_gelu():
    inputs = [randn(*shape, dtype=torch.bfloat16) for shape in ((300, 128), (264, 128), (264,))]
    inputs[0] /= 8
    assert relative_error(matmul.linear_gelu(*inputs), matmul.linear_gelu(*(x.float() for x in inputs))) < 4e-3


@gpu_only
def test_products_sum_in_float32():
    a, b, total = randn(70, 64, dtype=torch.bfloat16), randn(70, 96, dtype=torch.bfloat16), randn(64, 96) * 1000
    expected = total + a.float().T @ b.float()
    matmul.add_product(total, a.T, b)
    assert relative_error(total, expected) < 1e-6
    assert relative_error(matmul.matmul_float32(a.T, b), a.float().T @ b.float()) < 1e-6


@gpu_only
@pytest.mark.xdist_group("fla")
def test_delta_rule_through_forked_states():
    trees = forest(3)

    def run(*tensors):  # float32 takes the eager version
        return delta_rule.tree_delta_rule(delta_inputs(*tensors), trees)[0]

    assert_agree(run, run, delta_tensors(trees.tokens, torch.bfloat16), bf16_bound=2e-2)
