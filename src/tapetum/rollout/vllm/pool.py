"""The servers of a run: found or started, checked, and waited for when they fail."""

import logging
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import torch

from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.errors import UserError
from tapetum.model.files.pretrained import Pretrained
from tapetum.rollout.vllm.generation import MAX_BANNED
from tapetum.rollout.vllm.process import Process, find_command, serve_arguments
from tapetum.rollout.vllm.server import Fault, Server, server_key
from tapetum.utils.device import Room
from tapetum.utils.network import LOOPBACK

log = logging.getLogger("tapetum")
# Of what the learner leaves of a GPU.
_SLEEPING_SHARE = 0.85
_AWAKE_SHARE = 0.5


class ServerLost(UserError):
    """A server stayed down."""


def require_supported(config: Config, pretrained: Pretrained) -> None:
    if len(pretrained.banned) > MAX_BANNED:
        raise UserError(
            f"rollout.engine: this model has {len(pretrained.banned)} ids to ban, and vLLM takes {MAX_BANNED}"
        )
    if config.rollout.vllm.lora == "adapter" and pretrained.spec.delta:
        raise UserError("rollout.vllm.lora: a model with delta-net layers needs merged weights")
    if pretrained.spec.family.tiled:
        _require_published_tiles(pretrained)


def _require_published_tiles(pretrained: Pretrained) -> None:
    model = pretrained.spec.config
    side = model.vision_config.image_size
    given = pretrained.processor.image_processor.max_image_size["longest_edge"]
    if given != side:
        tokens = (side // model.vision_config.patch_size // model.scale_factor) ** 2
        raise UserError(
            f"rollout.engine: vLLM takes this model's tiles only at {side} pixels, and these have {given}. Set "
            f"model.processor.max_image_size.longest_edge={side} and model.processor.image_seq_len={tokens}."
        )


class ServerPool:
    """A run's servers. Making one refuses what cannot work, and starts nothing.

    `learner_gpus` are the first GPUs of this machine.
    """

    def __init__(self, config: Config, pretrained: Pretrained, device: torch.device, learner_gpus: int) -> None:
        self.config = config
        self.pretrained = pretrained
        self.device = device
        self.closed = threading.Event()
        rollout = config.rollout
        vllm = config.rollout.vllm
        self.servers = [Server(url, vllm.timeout) for url in rollout.url or []]
        self._processes: dict[Server, Process] = {}
        self._reviving = threading.Lock()
        self._gpus = vllm.gpus or list(range(vllm.tensor * (vllm.servers or max(1, learner_gpus // vllm.tensor))))
        self._shared = not rollout.url and min(self._gpus) < learner_gpus
        self.sleeps = self._shared and not rollout.max_staleness if vllm.sleep is None else vllm.sleep
        require_supported(config, pretrained)
        if vllm.transport == "nccl" and self._shared:
            raise UserError("rollout.vllm.transport: NCCL cannot send within one GPU. Set rollout.vllm.gpus to others.")
        if vllm.transport == "ipc" and config.parallel.ray:
            raise UserError("rollout.vllm.transport=ipc cannot reach the GPUs that Ray gives the servers. Use another.")
        if device.type == "cuda" and not rollout.url and max(self._gpus) >= torch.cuda.device_count():
            raise UserError(f"rollout.vllm.gpus: the servers need GPU {max(self._gpus)}, which this machine lacks")
        if not rollout.url:
            find_command(self.config)

    def stay_awake_within(self, needed: int) -> None:
        """Before `start`. Sleeping takes a third of a second or more, and gains nothing if their share holds that."""
        vllm = self.config.rollout.vllm
        # With flags of the user's own, there is no telling what memory the servers take.
        if self._shared and vllm.sleep is None and not vllm.args and needed <= Room.of(self.device).free * _AWAKE_SHARE:
            self.sleeps = False

    def start(self, datasets: list[PromptDataset], logs: Path, host: str = LOOPBACK, numbered_from: int = 0) -> None:
        """Our own servers. They start once the learner has its memory, and share what is left."""
        vllm = self.config.rollout.vllm
        device = self.device
        arguments = serve_arguments(self.config, self.pretrained, datasets, self.sleeps and device.type == "cuda")
        if self._shared:
            share = (room := Room.of(device)).free / room.capacity * (_SLEEPING_SHARE if self.sleeps else _AWAKE_SHARE)
            arguments += ["--gpu-memory-utilization", f"{share:.3f}"]
        for number, first in enumerate(range(0, len(self._gpus), vllm.tensor), numbered_from):
            gpus = self._gpus[first : first + vllm.tensor] if device.type == "cuda" else None
            seeded = [*arguments, "--seed", str((self.config.seed + number) % 2**31)]
            process = Process(self.config, seeded, logs / f"vllm-{number}.log", gpus, host, key := server_key())
            self.servers.append(Server(process.url, vllm.timeout, key))
            self.servers[-1].gpus = gpus or []
            self._processes[self.servers[-1]] = process
            process.start()
            log.info("Starting vLLM at %s; its log is %s", process.url, process.log)

    def connect(self, server: Server) -> None:
        """Wait until it answers, restarting it if it is ours, and check its settings."""
        vllm = self.config.rollout.vllm
        process = self._processes.get(server)
        if process is not None:
            process.start()
        # Our own server shows that it is alive by running, so it gets as long as a start may take.
        key, seconds = ("patience", vllm.patience) if process is None else ("timeout", vllm.timeout)
        deadline = time.monotonic() + seconds
        told = process is not None
        while not self.closed.is_set():
            try:
                if server.settings:
                    server.get("/health")  # fails while the front end outlives its engine
                return server.connect(self.config, self.sleeps)
            except Fault as fault:
                if process is not None and not process.running and not self.closed.is_set():
                    raise ServerLost(f"The vLLM server did not start. {process.last_words()}") from fault
                if time.monotonic() > deadline:
                    raise ServerLost(
                        f"The vLLM server at {server.url} was silent for rollout.vllm.{key}={seconds:g} s: {fault}"
                    ) from fault
            if not told:
                log.warning("Waiting up to %g s for the vLLM server at %s", seconds, server.url)
            told = True
            self.closed.wait(0.25)
        raise CancelledError

    def revive(self, server: Server) -> None:
        """After a fault. If one of ours is not healthy, it is replaced: once, however many threads saw the fault."""
        if server not in self._processes:
            return self.connect(server)
        with self._reviving:
            try:
                server.get("/health")
            except Fault:
                self._processes[server].stop()
            return self.connect(server)

    def put_to_sleep(self, server: Server) -> None:
        """One that fails at it may have freed its weights, and still pass for healthy and awake.

        That happens when another program takes GPU memory meanwhile. One of ours is stopped, for the sync to restart.
        """
        try:
            server.call("/sleep?level=1")
        except Fault:
            if server in self._processes:
                self._processes[server].stop()

    def last_words(self, server: Server) -> str:
        """A server's reply does not say why it failed, but the log of one of ours does."""
        return f"\n{self._processes[server].last_words()}" if server in self._processes else ""

    def close(self) -> None:
        self.closed.set()
        for server in self.servers:
            if server in self._processes:
                self._processes[server].stop(for_good=True)
