"""What other GPUs and smaller ones would run, forced on the one that is here."""

import gc
import weakref
from itertools import groupby

import pytest
import torch
from support import assemble, mixed_rows, quick_train

from tapetum import kernels
from tapetum.learn.backends import single
from tapetum.learn.learner import LocalLearner
from tapetum.memory import plan
from tapetum.model.offload import offload, offloaded_bytes
from tapetum.rollout.native.cache import Cache
from tapetum.types import Media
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
def test_ampere_trains_without_skinny_or_overlapped_kernels(report_capability, tmp_path, family, size):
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
    held, update = [], LocalLearner.update
    caches = weakref.WeakSet()
    resize = Cache.resize
    monkeypatch.setattr(plan, "_SMALL_SPARE", 2**60)
    monkeypatch.setattr(
        Cache, "resize", lambda self, *size: caches.add(self) or held.append("made") or resize(self, *size)
    )
    monkeypatch.setattr(LocalLearner, "update", lambda *given: held.append(len(caches)) or update(*given))
    assert_trains(checkpoint(family, exaggerate=False), tmp_path, **keys)
    assert [event for event, _ in groupby(held)] == ["made", 0] * 3


def tower_of(folder):
    return assemble(folder, **{"model.dtype": "bfloat16"}).model().tower


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm", "internvl", "llava_onevision"])
def test_on_a_small_card_the_tower_waits_on_the_host(checkpoint, tmp_path, monkeypatch, family):
    models = []
    monkeypatch.setattr(plan, "_SMALL_SPARE", 2**60)
    monkeypatch.setattr(single, "offload", lambda model: models.append(model) or offload(model))
    model = checkpoint(family, exaggerate=False)
    assert_trains(model, tmp_path)
    (trained,) = models
    assert sum(weight.nbytes for weight in trained.parameters() if weight.is_cpu) == offloaded_bytes(trained) > 0
    torch.testing.assert_close(tower_of(tmp_path / "final").state_dict(), tower_of(model).state_dict(), rtol=0, atol=0)


def test_frozen_parts_on_the_host_give_the_same_values_from_less_memory(checkpoint):
    model = assemble(checkpoint("qwen3_vl_moe"), **{"model.dtype": "bfloat16", "model.lora.rank": 8}).model()
    media = [Media(torch.randn(16, model.tower.encoder.patch_embed.proj.weight[0].numel()), (1, 4, 4), 4, "")]
    ids = torch.arange(0, 320, 7, device="cuda")
    expected = model.tower(media), model.embedding(ids)
    before = torch.cuda.memory_allocated()
    offload(model)
    gc.collect()
    torch.full_like(model.embedding.weight, torch.nan, device="cpu", pin_memory=True)  # it would take a freed table
    assert torch.equal(model.tower(media), expected[0]) and torch.equal(model.embedding(ids), expected[1])
    assert before - torch.cuda.memory_allocated() >= offloaded_bytes(model) > model.embedding.weight.nbytes
