"""GPUs that the tests do not have: kernels are compiled for them, and their faults are simulated."""

import importlib.util
import json
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from support import ROOT, exhaustive

import tapetum
from tapetum.config.load import load_config
from tapetum.trainer import devices

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for a block, from CUDA's programming guide


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("capability", [75, *map(exhaustive, (80, 86, 89, 90, 100, 120))])
def test_every_kernel_compiles_and_fits_the_cards_shared_memory(capability):
    command = [sys.executable, "-m", "tools.compile_kernels", str(capability)]
    shared = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    assert max(shared.values()) <= 1024 * SHARED_KIB[capability], shared
    files = (ROOT / "src/tapetum/kernels/fused").glob("*.py")
    launched = {
        f"{file.stem}.{name}" for file in files for name in re.findall(r"\b(_\w+)\[(?:\(|grid)", file.read_text())
    }
    used = {
        "skinny": capability == 90,
        "hopper_attention": capability == 90,
        "head_draw": capability == 90,
        "adamw": capability >= 80,
        "fp8": capability >= 89,
    }
    assert shared.keys() == {name for name in launched if used.get(name.partition(".")[0], True)}


COMPILED_AFTERWARDS = """
import torch, triton
from unittest import mock
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from tapetum.kernels.fused.drafts import draft
from tapetum.rollout.native.graphs import _compiled_afterwards

triton.runtime.driver.set_active(mock.Mock(**{
    "get_current_device.return_value": 0, "get_current_target.return_value": GPUTarget("cuda", 90, 32),
}))
CompiledKernel.run = launch = mock.Mock()
CompiledKernel.launch_metadata = torch.cuda.set_device = mock.Mock()
compiled = []
triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)

def step():
    for width in (2, 4, 2):
        draft(*(torch.zeros(shape, dtype=torch.int64) for shape in (64, (8, 6), (8, 8), (8, 6))), width, 255)

with _compiled_afterwards(0):
    step()
    print(len(compiled), launch.call_count)
print(len(compiled), launch.call_count)
step()
print(len(compiled), launch.call_count)
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_kernels_that_a_first_capture_skips_are_compiled_once_and_then_run():
    printed = subprocess.run([sys.executable, "-c", COMPILED_AFTERWARDS], check=True, stdout=subprocess.PIPE).stdout
    assert printed.splitlines() == [b"0 0", b"2 0", b"2 3"]


def test_a_gpu_that_would_fail_later_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(tapetum.UserError, match="the Tesla T4 has no bfloat16"):
        devices.vet_device(load_config(None, {"model.dtype": "bfloat16"}), torch.device("cuda"))
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(triton.runtime, "driver", Mock(**{"active.get_current_target.side_effect": RuntimeError}))
    with pytest.raises(tapetum.UserError, match="a C compiler"):
        devices.vet_device(load_config(None, {}), torch.device("cuda"))


def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, caplog):
    monkeypatch.setattr(devices.glob, "glob", lambda pattern: ["/dev/nvidia0"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices.vet_device(load_config(None, {"device": "cpu"}), torch.device("cpu"))
    assert not caplog.text
    devices.vet_device(load_config(None, {}), torch.device("cpu"))
    assert "Running on the CPU. This machine has an NVIDIA GPU" in caplog.text


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_towers_attention_calls_flash_attention_as_its_schema_asks():
    from tapetum.kernels.fused.attention import BlockAttention

    q, k, v = (torch.empty(10, 2, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3))
    BlockAttention.apply(q, k, v, torch.empty(3, dtype=torch.int32, device="meta"), 6).sum().backward()
    assert q.grad.shape == k.grad.shape == v.grad.shape == q.shape
