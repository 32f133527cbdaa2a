"""One rank's update of a large model, on fake tensors and a fake process group. Prints the memory that it took.

    python -m tools.fake_step SIZE RECIPE [key=value ...]        SIZE is 30b or 235b

Every prompt and completion is as long as the recipe allows, and every rank gets a micro-batch's worth of groups, or
else one. Fake tensors have no values, so routing is taken to be even and the frozen tower's output is made up. The
kernels are the plain ones, which keep more for the backward pass than a GPU's do.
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

from tapetum.assembly import Assembly
from tapetum.data.positions import text_positions
from tapetum.learn.budget import choose_budget
from tapetum.model import head
from tapetum.parallel.layout import choose_layout
from tapetum.parallel.learner import ShardedLearner
from tapetum.parallel.memory import ASSUMED_GPU, describe_memory, keeps_gathered, passing_bytes
from tapetum.settings import load_config, parse_overrides
from tapetum.types import Completion, Group, Media, Problem, Prompt
from tools.make_checkpoint import make_without_weights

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


def stand_ins(memory, parts):
    def resize(storage, size, real=torch.UntypedStorage.resize_):
        real(storage, size)
        memory.see(storage)

    def tower(_, media, recompute=False):
        return torch.empty(sum(item.tokens for item in media), 4, parts.spec.hidden, dtype=parts.dtype)

    def spare(learner):
        return ASSUMED_GPU * 19 // 20 - memory.now - passing_bytes(learner.sharding, 0, learner._gathered)

    def gpu_budget(spec, config, device, spare, ways):
        return choose_budget(spec, config, torch.device("cuda"), spare, ways)

    return {
        "torch.UntypedStorage.resize_": resize,
        "tapetum.parallel.stage.copy": mock.Mock(**{"deepcopy.return_value": parts.skeleton(tied=False)}),
        "tapetum.model.vision.Tower.forward": tower,
        "tapetum.model.head.CHUNK_LOGITS": {"other": head.CHUNK_LOGITS["cuda"]},
        "tapetum.model.experts.grouped_linear": lambda x, w, ends: torch.nn.functional.grouped_mm(x, w.mT, offs=ends),
        "tapetum.parallel.exchange.row_counts": even_routing,
        "tapetum.parallel.learner.keeps_gathered": lambda plan, _: keeps_gathered(plan, ASSUMED_GPU),
        "tapetum.parallel.ranked.choose_budget": gpu_budget,
        "tapetum.parallel.ranked.RankedLearner.load": lambda *_: None,
        "tapetum.parallel.ranked.RankedLearner.summed": lambda _, figures: figures,
        "tapetum.parallel.ranked.RankedLearner.spare_memory": spare,
        "torch._subclasses.fake_tensor.FakeTensor.item": lambda _: 1.0,
        "torch._subclasses.fake_tensor.FakeTensor.__int__": lambda _: 1,
        "torch._subclasses.fake_tensor.FakeTensor.__float__": lambda _: 1.0,
        "tapetum.learn.grpo._Means.sums": lambda *_: [0.0, 0.0],
    }


def longest_group(config, spec, number):
    ids = np.ones(config.data.max_prompt_tokens, np.int64)
    ids[1 : 1 + IMAGE_TOKENS] = spec.config.image_token_id
    prompt = Prompt(ids, text_positions(len(ids)), (Media(torch.ones(1), (1, 56, 56), IMAGE_TOKENS, str(number)),))
    length = config.rollout.max_new_tokens
    completions = [
        Completion(np.full(length, 1 + place), np.zeros(length, np.float32), True, 0, reward=0.0, advantage=1.0)
        for place in range(config.rollout.group)
    ]
    return Group(Problem(number, prompt, None), completions)


def fake_step(size, recipe, keys):
    """Gives the peak in bytes, and `tapetum check`'s estimate as text."""
    with ExitStack() as cleanup:
        folder = make_without_weights("qwen3_vl_moe", Path(cleanup.enter_context(tempfile.TemporaryDirectory())), size)
        keys = {**keys, "model.path": folder, "model.dtype": "bfloat16", "device": "cpu", "algorithm.updates": 1}
        parts, memory = Assembly(config := load_config(recipe, keys)), Memory()
        layout, skeleton = choose_layout(config, parts.spec, None), parts.skeleton(tied=False)
        estimated = describe_memory(parts, layout, [config.data.max_prompt_tokens])
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.ranks)
        cleanup.callback(dist.destroy_process_group)
        for name, value in stand_ins(memory, parts).items():
            cleanup.enter_context(mock.patch(name, value))
        parts.skeleton = lambda: skeleton
        meshes = sys.modules[ShardedLearner.__module__].Meshes(layout, parts.device)  # their tensors must be real
        cleanup.enter_context(mock.patch("tapetum.parallel.learner.Meshes", lambda *_: meshes))
        with FakeTensorMode(allow_non_fake_inputs=True), memory:
            learner = ShardedLearner(parts, layout, lambda problems: problems, None)
            memory.peak = memory.now
            budget = choose_budget(parts.spec, config, torch.device("cuda"), learner.spare_memory(), layout.ways)
            tree = config.data.max_prompt_tokens + config.rollout.group * config.rollout.max_new_tokens
            groups = [longest_group(config, parts.spec, n) for n in range(layout.data * max(1, budget.target // tree))]
            assert learner.update(groups, 1e-6)["trained_tokens"]
        return memory.peak, estimated


if __name__ == "__main__":
    peak, text = fake_step(sys.argv[1], sys.argv[2], parse_overrides(sys.argv[3:]))
    print(f"On fake tensors: {peak / 2**30:.1f} GiB\nEstimated for {text.splitlines()[0]}")
