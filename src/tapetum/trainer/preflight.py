"""Whether this machine can run a layout."""

import importlib.util

import torch

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.model.load import ModelLoader
from tapetum.parallel.layout import Layout
from tapetum.trainer.memory import estimate
from tapetum.utils.device import GIB, capacity


def _require_megatron() -> None:
    if importlib.util.find_spec("megatron") is None:
        raise UserError("parallel.backend=megatron needs Python 3.12 or later, and the extra named megatron")
    try:
        torch.cuda.current_device()
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"parallel.backend=megatron needs a CUDA GPU: {error}") from error


def require_devices(
    config: Config, loader: ModelLoader, device: torch.device, layout: Layout, local_ranks: int
) -> None:
    if device.type == "mps":
        raise UserError("device: several ranks need CUDA GPUs or CPUs")
    if config.parallel.backend == "megatron":
        _require_megatron()
    if device.type != "cuda":
        return
    if local_ranks > torch.cuda.device_count():
        raise UserError(
            f"parallel.processes: {local_ranks} ranks need a GPU each, and there are {torch.cuda.device_count()}"
        )
    sizes = estimate(config, loader, device, layout, [])
    room = capacity(device)
    if (total := sum(sizes.values())) > room * 0.95 and (replica := sizes.get("sampler's weights")):
        raise UserError(
            f"The native engine needs a whole copy of the model on every GPU: {replica / GIB:.0f} GiB, beside "
            f"{(total - replica) / GIB:.0f} for training, of {room / GIB:.0f}. Set rollout.engine=vllm."
        )
