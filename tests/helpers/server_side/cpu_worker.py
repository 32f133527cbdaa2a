"""Imported by the vLLM servers of the tests, as their worker extension. It makes up for what a CPU lacks."""

import socket
import struct
import time
from types import SimpleNamespace

import torch
from tapetum_vllm import WorkerExtension
from vllm.distributed.weight_transfer import ipc_engine, nccl_engine
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

set_up_kernel = UnquantizedFusedMoEMethod._setup_kernel


def repack_reloaded_experts(self, *arguments, **options):
    """The CPU kernel keeps its own packed copy of the experts, and vLLM makes that copy only once."""
    self.moe_kernel = None
    set_up_kernel(self, *arguments, **options)


class SocketCommunicator:
    """Stands in for NCCL alone: the unique id holds a port. vLLM's own transfer engine does all the rest."""

    def __init__(self, init_info, parallel_config):
        assert (init_info.rank_offset, init_info.world_size) == (1, 1 + parallel_config.world_size)
        (port,) = struct.unpack_from("i", init_info.nccl_unique_id_bytes)
        self.connection = socket.create_connection(("127.0.0.1", port))

    def broadcast(self, tensor, src, stream):
        buffer = tensor.view(-1).view(torch.uint8).numpy()
        assert src == 0 and self.connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL) == len(buffer)

    def destroy(self):
        self.connection.close()


class Extension(WorkerExtension):
    """Lets a test act while completions are under way, however fast the machine is."""

    def slow_down(self):
        self.passes = 0

        def dawdle(*_):
            self.passes += 1
            time.sleep(0.2)

        self.dawdling = self.get_model().register_forward_pre_hook(dawdle)

    def count_passes(self):
        return self.passes

    def speed_up(self):
        self.dawdling.remove()


UnquantizedFusedMoEMethod._setup_kernel = repack_reloaded_experts
nccl_engine.worker_init_process_group = SocketCommunicator
# In place of a handle on a GPU's memory, an array.
ipc_engine.rebuild_cuda_tensor = lambda values, *_: torch.from_numpy(values)
torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="this CPU")
torch.cuda.current_stream = torch.accelerator.synchronize = lambda *_: None
