"""vLLM's CUDA IPC weight transfer, as the sender. The server reads the tensors where they are, on its own GPU."""

import base64
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from tapetum.errors import UserError
from tapetum.rollout.vllm.server import Fault, Server
from tapetum.rollout.vllm.transport import Tensors, abandon_update, buckets, described, on_each, weight_update


def handles(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[dict[str, Any]]:
    """For each tensor, a handle on each GPU, by the GPU's UUID.

    torch keeps a shared tensor's memory until the server lets go of it, which may be after a later bucket.
    """
    shared: list[dict[str, Any]] = [{} for _ in tensors]
    for device in devices:
        if device.type != "cuda":
            raise UserError("rollout.vllm.transport=ipc needs the learner on a CUDA GPU. Use transport=disk.")
        name = str(torch.cuda.get_device_properties(device).uuid)
        for found, tensor in zip(shared, tensors, strict=True):
            found[name] = reduce_tensor(tensor.to(device))[1]
        torch.cuda.current_stream(device).synchronize()
    return shared


class IpcTransport:
    def __init__(self, device: torch.device, bucket: int) -> None:
        self.device = device
        self.bucket = bucket

    def send(self, tensors: Tensors, servers: Sequence[Server]) -> None:
        try:
            for server in servers:
                server.call("/init_weight_transfer_engine", {"init_info": {"packed": False}})
            with weight_update(servers):
                for bucket in buckets(tensors, self.bucket, self.device):
                    self._send_bucket(bucket, servers)
        except Fault:
            for server in servers:
                abandon_update(server)
            raise
        finally:
            self.close()

    def _send_bucket(self, bucket: dict[str, Tensor], servers: Sequence[Server]) -> None:
        updates = {}
        for server in servers:
            devices = [torch.device("cuda", gpu) for gpu in server.gpus] or [self.device]
            pickled = base64.b64encode(pickle.dumps(handles(list(bucket.values()), devices))).decode()
            updates[server] = {"update_info": described(bucket) | {"ipc_handles_pickled": pickled}}
        on_each(servers, lambda server: server.call("/update_weights", updates[server]))
        self.close()

    def close(self) -> None:
        """Frees what the servers have let go of."""
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()
