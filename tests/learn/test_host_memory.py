"""Memory as the kernel counts it, each time in a new process."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from ranks import learner_on_ranks, on_ranks
from support import assemble, mixed_rows, sample

from tapetum.model.export import write_shards
from tapetum.rollout.vllm.transport import DiskTransport
from tapetum.utils.heap import trim_heap
from tools import make_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
MIB = 2**20


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def held():
    """Without mapped files, and without what the allocator merely keeps."""
    trim_heap()
    return resident("RssAnon")


def peak_added(action):
    start = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark anew
    action()
    return resident("VmHWM") - start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint.make("qwen3_vl", tmp_path_factory.mktemp("200m"), "200m")


def weights_and_optimizer(model, groups, folder):
    before = held()
    learner = learner_on_ranks(model, {"rollout.engine": "vllm"})  # so that no sampler's copy is counted
    assert learner.update(groups, 1e-6)["grad_norm"] > 0
    (folder / f"rank{learner.backend.rank}").write_text(str(held() - before))


@pytest.mark.xdist_group("200m")
@pytest.mark.exhaustive
def test_four_ranks_each_hold_a_quarter(checkpoint, model, tmp_path):
    tiny = assemble(checkpoint("qwen3"), mixed_rows("qwen3"))
    groups, largest = sample(tiny, tiny.engine(tiny.model()), (3, 2)), {}
    for ranks in (1, 4):
        (folder := tmp_path / str(ranks)).mkdir()
        on_ranks(ranks, weights_and_optimizer, model, groups, folder)
        largest[ranks] = max(int(file.read_text()) for file in folder.iterdir())
    parameters = sum(weight.numel() for weight in assemble(model).skeleton().parameters())
    print(f"{parameters / 1e6:.0f}M parameters: {largest[1] / MIB:.0f} MiB on one rank, {largest[4] / MIB:.0f} on four")
    assert parameters > 200e6 and largest[1] > 15 * parameters and largest[1] / largest[4] > 3.6


class Reader:
    def call(self, route, body):
        self.files = [path.stat().st_size for path in Path(body["kwargs"]["weights_path"]).iterdir()]


def sync_to_disk(folder, rank, scratch):
    parts = assemble(folder, **{"model.dtype": "bfloat16", "model.lora.rank": rank})
    tensors = partial(parts.model().trained_tensors, parts.pretrained.source, torch.Tensor.detach)
    largest = max(tensor.nbytes for _, tensor in tensors())
    before, server = held(), Reader()
    transport = DiskTransport(scratch / "weights", 32 * MIB)
    added = peak_added(lambda: transport.send(tensors(), [server]))
    print(f"LoRA {rank}: {len(server.files)} buckets, largest tensor {largest / MIB:.1f} MiB, added {added / MIB:.1f}")
    assert len(server.files) >= 10 and added <= 32 * MIB + largest and held() - before < 8 * MIB


@pytest.mark.xdist_group("200m")
@pytest.mark.parametrize("rank", [0, 8])
def test_a_sync_holds_one_bucket_and_one_tensor(model, tmp_path, rank):
    on_ranks(1, sync_to_disk, model, rank, tmp_path)


def shards_from_a_fragmented_heap(folder):
    torch.empty(30 * MIB, dtype=torch.uint8)  # once this is freed, glibc takes smaller blocks from its heap
    sizes = range(2 * MIB, 5 * MIB, 2**16)
    blocks = [torch.empty(size + 4096, dtype=torch.uint8) for size in sizes for _ in range(2)]
    del blocks[::2]  # a hole for each tensor, and too small for the next
    held()
    tensors = ((str(size), torch.ones(size, dtype=torch.uint8)) for size in sizes)
    added = peak_added(lambda: write_shards(tensors, folder, "model", 32 * MIB))
    print(f"added {added / MIB:.1f} MiB")
    assert len(list(folder.iterdir())) >= 5 and added < 48 * MIB  # a shard and a tensor take 37, and all shards 171


def test_written_shards_do_not_stay_in_a_fragmented_heap(tmp_path):
    on_ranks(1, shards_from_a_fragmented_heap, tmp_path)
