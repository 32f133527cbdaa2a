"""Whether this machine can run a layout."""

import importlib.util

import torch

from tapetum.assembly import Assembly
from tapetum.device import GIB
from tapetum.errors import UserError
from tapetum.parallel.layout import Layout
from tapetum.parallel.memory import capacity, estimate
from tapetum.parallel.world import World


def _require_megatron() -> None:
    if importlib.util.find_spec("megatron") is None:
        raise UserError("parallel.backend=megatron needs Python 3.12 or later, and the extra named megatron")
    try:
        torch.cuda.current_device()
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"parallel.backend=megatron needs a CUDA GPU: {error}") from error


def require_devices(parts: Assembly, layout: Layout, world: World | None) -> None:
    if parts.device.type == "mps":
        raise UserError("device: several ranks need CUDA GPUs or CPUs")
    if parts.config.parallel.backend == "megatron":
        _require_megatron()
    if parts.device.type != "cuda":
        return
    if (wanted := world.local_size if world else layout.ranks) > torch.cuda.device_count():
        raise UserError(
            f"parallel.processes: {wanted} ranks need a GPU each, and there are {torch.cuda.device_count()}"
        )
    sizes, room = estimate(parts, layout, []), capacity(parts.device)
    if (total := sum(sizes.values())) > room * 0.95 and (replica := sizes.get("sampler's weights")):
        raise UserError(
            f"The native engine needs a whole copy of the model on every GPU: {replica / GIB:.0f} GiB, beside "
            f"{(total - replica) / GIB:.0f} for training, of {room / GIB:.0f}. Set rollout.engine=vllm."
        )
