"""What other GPUs and smaller ones would run, forced on the one that is here."""

import pytest
import torch
from support import mixed_rows, quick_train

from tapetum import kernels
from tapetum.rollout.native.cache import Cache
from tapetum.trainer import memory
from tools.make_checkpoint import make

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_trains(model, output, bound=0.03, **keys):
    keys = {"steps": 3, "model.dtype": "bfloat16", "rollout.max_new_tokens": 80, **keys}
    run = quick_train(model, mixed_rows(), output, **keys)
    assert all(line["logprob_gap"] < bound and line["grad_norm"] > 0 for line in run.metrics)


@pytest.fixture
def report_capability(monkeypatch):
    """To our code only. Triton has bound the real function by now, and goes on compiling for this GPU."""
    import triton

    from tapetum.kernels.fused import overlap

    def report(capability):
        if torch.cuda.get_device_capability() < capability:
            pytest.skip("this GPU is older")
        triton.runtime.driver.active.get_current_target()
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        overlap._supported.cache_clear()

    yield report
    overlap._supported.cache_clear()


@pytest.mark.parametrize(("family", "size"), [("qwen3_vl", "wide"), ("qwen3_vl_moe", "tiny")])
def test_ampere_trains_without_skinny_grouped_or_overlapped_kernels(report_capability, tmp_path, family, size):
    report_capability((8, 0))
    assert_trains(make(family, tmp_path / "model", size, exaggerate=False), tmp_path / "run")


def test_a_t4_trains_in_float32(report_capability, checkpoint, tmp_path):
    report_capability((7, 5))
    assert_trains(checkpoint(), tmp_path, bound=1e-4, **{"model.dtype": None})


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
def test_without_triton_as_on_amd(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(kernels, "HAS_TRITON", False)
    assert_trains(checkpoint(family, exaggerate=False), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize("keys", [{}, {"model.quantize": "int4", "model.lora.rank": 8}], ids=str)
def test_a_small_card_gives_up_its_cache_for_each_update(checkpoint, tmp_path, monkeypatch, family, keys):
    sizes, resize = [], Cache.resize
    monkeypatch.setattr(memory, "_ROOMY", 2**60)
    monkeypatch.setattr(Cache, "resize", lambda self, pages, slots: sizes.append(pages) or resize(self, pages, slots))
    assert_trains(checkpoint(family, exaggerate=False), tmp_path, **keys)
    assert [pages > 0 for pages in sizes][-6:] == [True, False] * 3
