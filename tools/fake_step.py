"""One rank's update of a large model, on fake tensors and a fake process group. Prints the memory that it took.

    python -m tools.fake_step SIZE RECIPE [key=value ...]        SIZE is 30b or 235b

Every prompt and completion is as long as the recipe allows, and every rank gets a micro-batch's worth of groups, or
else one. Fake tensors have no values, so routing is taken to be even and the frozen tower's output is made up. The
kernels are the plain ones, which keep more for the backward pass than a GPU's do.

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

from tapetum.config.load import load_config, parse_overrides
from tapetum.learn.backends.fsdp import FsdpBackend
from tapetum.learn.budget import choose_budget
from tapetum.model import head
from tapetum.model.features import FeatureCache
from tapetum.model.vision import build_tower
from tapetum.parallel.fsdp import Meshes
from tapetum.parallel.layout import choose_layout
from tapetum.parallel.memory import keeps_gathered
from tapetum.parallel.sharding import ShardingPlan
from tapetum.trainer.build import build_learner
from tapetum.trainer.memory import describe_memory, estimate
from tapetum.trainer.setup import open_model
from tapetum.types import Episode, Group, Media, Problem, Segment, text_positions
from tapetum.utils.device import ASSUMED_GPU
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


def stand_ins(memory, loader, budget, gathered):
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
        "tapetum.parallel.partition.copy": mock.Mock(**{"deepcopy.return_value": loader.skeleton(tied=False)}),
        "tapetum.model.load.ModelLoader.skeleton": mock.Mock(return_value=loader.skeleton(tied=False)),
        "tapetum.model.load.ModelLoader.load_frozen_tower": frozen_tower,
        "tapetum.model.vision.GridTower.forward": tower,
        "tapetum.model.head.CHUNK_LOGITS": {"other": head.CHUNK_LOGITS["cuda"]},
        "tapetum.model.experts.grouped_linear": lambda x, w, ends: torch.nn.functional.grouped_mm(x, w.mT, offs=ends),
        "tapetum.parallel.collectives.row_counts": even_routing,
        "tapetum.learn.backends.fsdp.keeps_gathered": lambda *_: gathered,
        "tapetum.learn.backends.distributed.choose_budget": lambda *_: budget,
        f"{backend}.load": lambda *_: None,
        f"{backend}.all_reduce": lambda _, figures: figures,
        f"{backend}.spare_memory": lambda _: 0,
        "torch._subclasses.fake_tensor.FakeTensor.item": lambda _: 1.0,
        "torch._subclasses.fake_tensor.FakeTensor.__int__": lambda _: 1,
        "torch._subclasses.fake_tensor.FakeTensor.__float__": lambda _: 1.0,
        "tapetum.learn.learner._Means.sums": lambda *_: [0.0, 0.0],
    }


def longest_group(config, spec, number):
    ids = np.ones(config.data.max_prompt_tokens, np.int64)
    ids[1 : 1 + IMAGE_TOKENS] = spec.config.image_token_id
    prompt = Segment(ids, text_positions(len(ids)), (Media(torch.ones(1), (1, 56, 56), IMAGE_TOKENS, str(number)),))
    length = config.rollout.max_new_tokens
    completions = [
        Episode([Segment.sampled([1 + place] * length, [0] * length, 0)], truncated=True, reward=0.0, advantage=1.0)
        for place in range(config.rollout.group)
    ]
    return Group(Problem(number, prompt, None), completions)


def peak_at_depth(config, layout, budget, gathered):
    loader, memory = open_model(config), Memory()
    meshes = Meshes(layout, CPU)  # their tensors must be real
    with ExitStack() as cleanup:
        for name, value in stand_ins(memory, loader, budget, gathered).items():
            cleanup.enter_context(mock.patch(name, value))
        cleanup.enter_context(mock.patch("tapetum.learn.backends.fsdp.Meshes", lambda *_: meshes))
        cleanup.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        cleanup.enter_context(memory)
        learner = build_learner(config, FsdpBackend(layout, loader, config, CPU, lambda *_: None, None))
        memory.peak = memory.now
        tree = config.data.max_prompt_tokens + config.rollout.group * config.rollout.max_new_tokens
        count = layout.data * max(1, budget.target // tree)
        groups = [longest_group(config, loader.pretrained.spec, number) for number in range(count)]
        assert learner.update(groups, 1e-6)["trained_tokens"]
    moments = [tensor for name, tensor in learner.backend.optimizer.state() if "exp_avg" in name]
    on_the_host = sum(tensor.nbytes for tensor in moments) if config.optim.offload else 0
    print(f"{loader.pretrained.spec.layers} layers: {(memory.peak - on_the_host) / 2**30:.3f} GiB", file=sys.stderr)
    return memory.peak - on_the_host


def fake_step(size, recipe, keys):
    """Gives the peak in bytes, and `tapetum check`'s estimate as text."""
    with ExitStack() as cleanup:

        def config_at(depth):
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            make_without_weights("qwen3_vl_moe", folder, size, depth)
            fixed = {"model.path": folder, "model.dtype": "bfloat16", "device": "cpu", "algorithm.updates": 1}
            return load_config(recipe, keys | fixed)

        config = config_at(None)
        loader = open_model(config)
        spec = loader.pretrained.spec
        layout = choose_layout(config, spec, None)
        spare = ASSUMED_GPU * 19 // 20 - sum(estimate(config, loader, CPU, layout, []).values())
        budget = choose_budget(spec, config, torch.device("cuda"), spare, layout.ways)
        gathered = keeps_gathered(ShardingPlan(loader.skeleton(tied=False), layout, sharded=True), ASSUMED_GPU)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.ranks)
        cleanup.callback(dist.destroy_process_group)
        depths = [depth * layout.pipeline for depth in DEPTHS]
        low, high = (peak_at_depth(config_at(depth), layout, budget, gathered) for depth in depths)
        peak = high + (high - low) / (depths[1] - depths[0]) * (spec.layers - depths[1])
        return peak, describe_memory(config, loader, CPU, layout, [config.data.max_prompt_tokens])


if __name__ == "__main__":
    peak, text = fake_step(sys.argv[1], sys.argv[2], parse_overrides(sys.argv[3:]))
    print(f"On fake tensors: {peak / 2**30:.1f} GiB\nEstimated for {text.splitlines()[0]}")
