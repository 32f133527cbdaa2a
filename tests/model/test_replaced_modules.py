"""Our norms, projections and delta-net scan, inside transformers' layers."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from tapetum.model.architecture.delta_kernels import scan_rows
from tapetum.model.hf.modules import Linear, RmsNorm, replace_modules


class GroupedRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.unflatten(-1, (2, -1)), [8], eps=1e-6).flatten(-2)


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class EpsilonOutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize(
    ("own", "kind"),
    [
        (LlamaRMSNorm(16), RmsNorm),
        (Gemma3RMSNorm(16), RmsNorm),
        (nn.Linear(16, 8), Linear),
        *((kind(16), kind) for kind in (GroupedRMSNorm, GatedRMSNorm, EpsilonOutsideRMSNorm)),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_only_what_computes_the_same_is_replaced(own, kind):
    torch.manual_seed(0)
    nn.init.normal_(own.weight)
    layers = nn.Sequential(copy.deepcopy(own))
    replace_modules(layers)
    assert type(layers[0]) is kind and layers[0].state_dict().keys() == own.state_dict().keys()
    x = torch.randn(2, 3, 16, requires_grad=True)
    results = [
        (out := module(x), *torch.autograd.grad(out.sin().sum(), [x, module.weight])) for module in (layers[0], own)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_scan_over_rows_equals_transformers_own(goes_on):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 70, 4, 16, requires_grad=True)
    gates = {"g": -torch.rand(2, 70, 4) / 10, "beta": torch.rand(2, 70, 4)}
    state = torch.randn(2, 4, 16, 16) if goes_on else None
    results = []
    for scan in (scan_rows, torch_chunk_gated_delta_rule):
        out, last = scan(q, k, v, **gates, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
        results.append((out, last, *torch.autograd.grad(out.sin().sum() + last.sum(), [q, k, v])))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
