"""Apply a sharding plan with PyTorch's own parts: device meshes and FSDP2."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from tapetum.model.hf.model import HfModel
from tapetum.model.native.decoder import Model
from tapetum.model.native.experts import Experts
from tapetum.model.native.layers import Linear, Mlp
from tapetum.model.native.mixers import Attention, DeltaNet
from tapetum.parallel.collectives import TokenSplit, exchange_experts, parallelize_tensor
from tapetum.parallel.layout import Layout
from tapetum.parallel.partition import allocate
from tapetum.parallel.sharding import ShardingPlan, shard_axis
from tapetum.parallel.world import TIMEOUT

_set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout  # its name in torch 2.11


class Meshes:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        def last_two(inner: int, middle: int) -> tuple[DeviceMesh, DeviceMesh]:
            shape = layout.ranks // middle // inner, middle, inner
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("outer", "middle", "inner"))
            for group in mesh.get_all_groups():  # which would get NCCL's ten minutes, too few to tune kernels in turn
                _set_timeout(TIMEOUT, group)
            return mesh["middle"], mesh["inner"]

        self.layer, self.tensor = last_two(layout.tensor, layout.data * layout.context)
        self.experts, self.expert = last_two(layout.expert, layout.stage_ranks // layout.expert)
        self.pipeline, self.root = last_two(layout.stage_ranks, layout.pipeline)
        self.split = TokenSplit(
            last_two(layout.degree, 1)[1].get_group() if layout.degree > 1 else None,
            last_two(layout.tensor, layout.context)[0].get_group() if layout.context > 1 else None,
        )


def _wrapper(
    root: nn.Module, model: nn.Module, plan: ShardingPlan, keep_gathered: bool
) -> Callable[[nn.Module, DeviceMesh, list[str]], None]:
    """Gives a function that makes one unit of a module, whose parameters have those names."""
    policy = MixedPrecisionPolicy(plan.model.dtype, torch.float32, cast_forward_inputs=False)

    def wrap(module: nn.Module, mesh: DeviceMesh, held: list[str]) -> None:
        small = {model.get_parameter(name) for name in held if plan.units[name] == "small"}
        unit = fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=not keep_gathered and module is not root,
            shard_placement_fn=lambda weight: Shard(shard_axis(tuple(weight.shape), mesh.size())),
            mp_policy=policy,
            ignored_params=small,
        )
        if mesh.size() > 1:  # the loss is already normalised over the whole step
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    return wrap


def shard_hf(root: nn.Module, model: HfModel, plan: ShardingPlan, mesh: DeviceMesh, keep_gathered: bool) -> None:
    """`model` is whole, on the host. A layer at a time goes to the device, with float32 masters."""
    wrap = _wrapper(root, model, plan, keep_gathered)
    device = torch.device(mesh.device_type)

    def place(names: list[str]) -> None:
        for name in names:
            weight = model.get_parameter(name)
            wide = weight.requires_grad and plan.units[name] != "small"
            weight.data = weight.data.to(device, torch.float32 if wide else weight.dtype)

    for index, layer in enumerate(model.layers):
        place(held := [name for name in plan.parameters if name.startswith(f"{plan.layer_prefix}{index}.")])
        wrap(layer, mesh, held)
    place([name for name in plan.parameters if not name.startswith(plan.layer_prefix)])
    wrap(root, mesh, list(plan.parameters))  # which moves the buffers too


def shard(
    root: nn.Module, model: Model, names: list[str], plan: ShardingPlan, meshes: Meshes, keep_gathered: bool
) -> None:
    """`root` is the module that runs `model`. A layer at a time, so that no more than one exists unsharded."""
    wrap = _wrapper(root, model, plan, keep_gathered)
    for index, layer in model.layers.items():
        held = [name for name in names if name.startswith(f"layers.{index}.")]
        allocate(model, plan, held, masters=True)
        for path, module in layer.named_modules(prefix=f"layers.{index}"):
            if isinstance(module, Linear):
                module.sizes = plan.part_sizes(path, module)
                if module.lora is not None:
                    module.lora.set_sizes(module.sizes)
            elif isinstance(module, Attention | DeltaNet | Mlp) and plan.layout.tensor > 1:
                parallelize_tensor(module, meshes.tensor.get_group())
        if isinstance(experts := layer.mlp, Experts):
            if plan.layout.expert > 1:
                experts.exchange = partial(exchange_experts, meshes.expert.get_group())
            if experts.shared is not None:
                wrap(experts.shared, meshes.layer, held)
            wrap(experts, meshes.experts, held)
        wrap(layer, meshes.layer, held)
    rest = [name for name in names if not name.startswith("layers.")]
    allocate(model, plan, rest, masters=True)
    wrap(root, meshes.root, names)


def units(root: nn.Module) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def local(parameter: Tensor) -> Tensor:
    """The rank's own storage of a parameter."""
    with torch.no_grad():
        return parameter.to_local().detach() if hasattr(parameter, "to_local") else parameter
