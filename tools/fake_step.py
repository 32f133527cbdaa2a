"""One rank's update of a large model, on fake tensors and a fake process group. Prints the memory that it took.

    python -m tools.fake_step SIZE RECIPE [key=value ...]        SIZE is 30b or 235b

Every prompt and completion is as long as the recipe allows, and every rank gets a micro-batch's worth of groups, or
else one. Fake tensors have no values, so routing is taken to be even and the frozen tower's output is made up. The
kernels are the eager ones, which keep more for the backward pass than a GPU's do.

Fake tensors are slow and every layer is alike, so two shallow models are run with the whole model's micro-batches,
and the peak is extrapolated to its depth.
"""

import sys
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tapetum.commands.check import describe_memory
from tapetum.config.load import load_config, parse_overrides
from tapetum.learn.backends.fsdp import FsdpBackend
from tapetum.learn.learner import LocalLearner
from tapetum.model.native import head
from tapetum.model.vision.features import FeatureCache
from tapetum.model.vision.towers import build_tower
from tapetum.parallel.fsdp import Meshes
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve_training
from tapetum.types import Media, Minibatch, Sample, Segment, Window, text_positions
from tapetum.utils.device import ASSUMED_GPU, Room
from tools.make_checkpoint import make_without_weights

CPU = torch.device("cpu")
DEPTHS = 3, 4
IMAGE_TOKENS = 784


class Memory(TorchDispatchMode):
    """The bytes in living fake storages. FSDP2 frees and refills its own by resizing them."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def note(self, key, size):
        self.now += size - self.sizes.pop(key, 0)
        self.peak = max(self.peak, self.now)
        if size:
            self.sizes[key] = size

    def see(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.note, id(storage), 0)
        self.note(id(storage), storage.nbytes())

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self.see(tensor.untyped_storage())
        return result


def even_routing(ends, group):
    rows, ranks = sys._getframe(1).f_locals["rows"], group.size()
    shares = [len(part) for part in np.array_split(range(len(rows)), ranks)]
    return ends.view(ranks, -1), shares, shares


def stand_ins(memory, loader, spare):
    def resize(storage, size, real=torch.UntypedStorage.resize_):
        real(storage, size)
        memory.see(storage)

    def tower(_, media, recompute=False):
        return torch.empty(sum(item.tokens for item in media), 4, loader.pretrained.spec.hidden, dtype=loader.dtype)

    def frozen_tower(*_):
        return FeatureCache(build_tower(loader.pretrained.spec, loader.dtype).requires_grad_(False), 0)

    backend = "tapetum.learn.backends.distributed.DistributedBackend"
    return {
        "torch.UntypedStorage.resize_": resize,
        "tapetum.parallel.partition.copy": mock.Mock(**{"deepcopy.return_value": loader.skeleton(from_config=True)}),
        "tapetum.model.native.load.NativeLoader.skeleton": mock.Mock(return_value=loader.skeleton(from_config=True)),
        "tapetum.model.native.load.NativeLoader.load_frozen_tower": frozen_tower,
        "tapetum.model.vision.towers.GridTower.forward": tower,
        "tapetum.model.native.head.CHUNK_LOGITS": {"other": head.CHUNK_LOGITS["cuda"]},
        "tapetum.model.native.experts.grouped_linear": lambda x, w, groups: torch.nn.functional.grouped_mm(
            x.flatten(0, 1), w.mT, offs=groups.ends
        ).unflatten(0, x.shape[:2]),
        "tapetum.parallel.collectives.row_counts": even_routing,
        f"{backend}.load": lambda *_: None,
        f"{backend}.all_reduce": lambda _, figures: figures,
        f"{backend}.free_bytes": lambda _: spare,
        "torch._subclasses.fake_tensor.FakeTensor.item": lambda _: 1.0,
        "torch._subclasses.fake_tensor.FakeTensor.__int__": lambda _: 1,
        "torch._subclasses.fake_tensor.FakeTensor.__float__": lambda _: 1.0,
        "tapetum.learn.learner._Means.total": lambda *_: [0.0, 0.0],
    }


def longest_group(config, spec, number):
    ids = np.ones(config.data.max_prompt_tokens, np.int64)
    ids[1 : 1 + IMAGE_TOKENS] = spec.config.image_token_id
    prompt = Segment(ids, text_positions(len(ids)), (Media(torch.ones(1), (1, 56, 56), IMAGE_TOKENS, str(number)),))
    length = config.rollout.max_new_tokens
    turns = [Segment.sampled([1 + place] * length, [0] * length, 0) for place in range(config.rollout.group)]
    return [Sample.of(Window(prompt, (turn,)), 1.0) for turn in turns]


def peak_at_depth(parts, plan):
    """`plan` is the whole model's."""
    config, loader, layout, memory = parts.config, parts.loader, parts.layout, Memory()
    meshes = Meshes(layout, CPU)  # their tensors must be real
    with ExitStack() as cleanup:
        for name, value in stand_ins(memory, loader, plan.spare).items():
            cleanup.enter_context(mock.patch(name, value))
        cleanup.enter_context(mock.patch("tapetum.learn.backends.fsdp.Meshes", lambda *_: meshes))
        cleanup.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        cleanup.enter_context(memory)
        courier = mock.Mock(scatter=lambda shares: shares[0].batches)
        backend = FsdpBackend(layout, loader, config, plan, CPU, courier, None)
        learner = LocalLearner(backend, parts.method.objective())
        memory.peak = memory.now
        tree = config.data.max_prompt_tokens + config.rollout.group * config.rollout.max_new_tokens
        count = layout.data * max(1, plan.activations.limits(plan.spare).target // tree)
        samples = [sample for number in range(count) for sample in longest_group(config, loader.spec, number)]
        assert learner.update([Minibatch(samples, 1)], 1e-6)["trained_tokens"]
    moments = [tensor for name, tensor in learner.backend.optimizer.state() if "exp_avg" in name]
    slabs = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in moments)}
    on_the_host = sum(storage.nbytes() for storage in slabs.values()) if config.optim.offload else 0
    print(f"{loader.pretrained.spec.layers} layers: {(memory.peak - on_the_host) / 2**30:.3f} GiB", file=sys.stderr)
    return memory.peak - on_the_host


def fake_step(size, recipe, keys):
    """Gives the peak in bytes, and `tapetum check`'s estimate as text."""
    with ExitStack() as cleanup:

        def parts_at(depth):
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            make_without_weights("qwen3_vl_moe", folder, size, depth)
            fixed = {"model.path": folder, "model.dtype": "bfloat16", "device": "cpu", "algorithm.updates": 1}
            return Parts(resolve_training(load_config(recipe, keys | fixed)), cleanup)

        parts = parts_at(None)
        layout = parts.layout
        plan = parts.plan_memory(Room.of_gpu(ASSUMED_GPU))
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.ranks)
        cleanup.callback(dist.destroy_process_group)
        depths = [depth * layout.pipeline for depth in DEPTHS]
        low, high = (peak_at_depth(parts_at(depth), plan) for depth in depths)
        peak = high + (high - low) / (depths[1] - depths[0]) * (parts.loader.spec.layers - depths[1])
        return peak, describe_memory(parts, [parts.config.data.max_prompt_tokens])


if __name__ == "__main__":
    peak, text = fake_step(sys.argv[1], sys.argv[2], parse_overrides(sys.argv[3:]))
    print(f"On fake tensors: {peak / 2**30:.1f} GiB\nEstimated for {text.splitlines()[0]}")
