"""Start, restart and stop vLLM servers of our own."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.tables import VETTED_ROWS
from tapetum.errors import RowError, UserError
from tapetum.memory.plan import longest_served
from tapetum.model.files.pretrained import Pretrained
from tapetum.rollout.vllm.server import KEY_VARIABLE, lora_capacity, transport_of
from tapetum.utils.device import pick_device
from tapetum.utils.network import LOOPBACK, free_port, local_only
from tapetum.workers.child import start_child

_MOST_SEQUENCES = 256
_INSIDE = str(Path(__file__).with_name("inside"))


def find_command(config: Config) -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if found := shutil.which(os.path.expanduser(config.rollout.vllm.command), path=path):
        return found
    raise UserError(
        f"rollout.vllm.command: there is no program {config.rollout.vllm.command}. Install vLLM, in any environment, "
        "and give the path of its vllm command; or give a running server as rollout.url."
    )


def _media_flags(config: Config, pretrained: Pretrained, datasets: list[PromptDataset]) -> list[str]:
    """vLLM sets memory aside for as much media as a prompt may hold."""
    if not pretrained.spec.family.tower:
        return []
    most = Counter[str]()
    unread = any(len(dataset) > VETTED_ROWS for dataset in datasets)
    for dataset in datasets:
        for index in range(min(len(dataset), VETTED_ROWS)):
            try:
                most |= Counter(item.kind for item in dataset.row(index).media)
            except RowError:
                continue
    if config.multi_turn:  # observations may bring images of their own
        most["image"] += config.rollout.keep_images or 4 * config.rollout.max_turns
    if config.model.text_only or not (most or unread or config.model.train_vision):
        return ["--language-model-only"]
    if pretrained.spec.family.video_time == "timestamps":  # its frames are sent as images
        most["image"] += most.pop("video", 0) * config.data.video.max_frames // 2
    return ["--limit-mm-per-prompt", json.dumps({"image": max(1, most["image"]), "video": most["video"]})]


def serve_arguments(
    config: Config, pretrained: Pretrained, datasets: list[PromptDataset], sleep_mode: bool
) -> list[str]:
    rollout = config.rollout
    vllm = rollout.vllm
    group = max(rollout.group, config.eval.samples)
    flags = {
        "--dtype": config.model.dtype,
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        # Where a checkpoint also has Mistral's own files, vLLM would take those, with other tokens and weight names.
        **dict.fromkeys(("--config-format", "--tokenizer-mode", "--load-format"), "hf"),
        "--middleware": "tapetum_vllm.RequireKey",
        "--worker-extension-cls": "tapetum_vllm.WorkerExtension",
        "--max-model-len": longest_served(config, pretrained.spec),
        # Its default is 1,024 on large GPUs, and a delta-net model then wants as many states.
        "--max-num-seqs": max(group, min(_MOST_SEQUENCES, rollout.prompts * group * (1 + rollout.max_staleness))),
        "--tensor-parallel-size": vllm.tensor,
    }
    if config.model.processor and not pretrained.spec.family.gridded:
        flags["--mm-processor-kwargs"] = json.dumps(config.model.processor)
    if (transport := transport_of(config)) != "disk":
        flags["--weight-transfer-config"] = json.dumps({"backend": transport})
    if vllm.lora == "adapter":
        flags |= {"--max-lora-rank": lora_capacity(config.model.lora.rank), "--max-loras": 2}
    switches = ["--enable-scale-out"]
    if config.model.trust_remote_code:
        switches.append("--trust-remote-code")
    if vllm.lora == "adapter":
        switches.append("--enable-lora")
    if pretrained.spec.experts and pick_device(config.device).type == "cuda":  # so that the learner can replay them
        switches.append("--enable-return-routed-experts")
    if sleep_mode:
        switches.append("--enable-sleep-mode")
    words = [str(word) for pair in flags.items() for word in pair]
    return [
        "serve",
        str(pretrained.source.folder.absolute()),
        *words,
        *switches,
        *_media_flags(config, pretrained, datasets),
    ]


def _environment(config: Config, program: str, gpus: list[int] | None, host: str, key: str | None) -> dict[str, str]:
    vllm = config.rollout.vllm

    def extended(name: str, folder: str) -> str:
        return os.pathsep.join(filter(None, [folder, os.environ.get(name)]))

    local = local_only()  # its own processes share a machine, and their sockets have no key
    if vllm.transport == "nccl" and (host != LOOPBACK or "NCCL_SOCKET_IFNAME" in os.environ):  # it joins the learner
        del local["NCCL_SOCKET_IFNAME"]
    environment = {
        **os.environ,
        **local,
        "VLLM_HOST_IP": LOOPBACK,
        "PATH": extended("PATH", str(Path(program).parent)),  # it runs helpers, such as ninja, from its own environment
        "PYTHONPATH": extended("PYTHONPATH", _INSIDE),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_RELOAD_MODE": "layerwise",  # from 0.35 on, its default wants the frozen tensors too
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(vllm.lora == "adapter")),
        **({"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} if transport_of(config) == "ipc" else {}),
        **({KEY_VARIABLE: key} if key else {}),
    }
    for name in list(environment):  # it would take the learners' process group for its own
        if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("MASTER_", "TORCHELASTIC_")):
            del environment[name]
    if gpus is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    return environment


class Process:
    def __init__(
        self,
        config: Config,
        arguments: list[str],
        log: Path,
        gpus: list[int] | None = None,
        host: str = LOOPBACK,
        key: str | None = None,
    ) -> None:
        port = free_port(host)
        self.log = log
        self._lock = threading.Lock()
        self.url = f"http://{host}:{port}"
        self._command = [find_command(config), *arguments, "--host", host, "--port", str(port)]
        self._command += config.rollout.vllm.args  # last, so that they win
        self._environment = _environment(config, self._command[0], gpus, host, key)
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def start(self) -> None:
        """Unless it is running."""
        with self._lock:
            if self.running or self._closed:
                return
            self._stop()
            self.log.parent.mkdir(parents=True, exist_ok=True)
            with self.log.open("ab") as log:
                self._child = start_child(self._command, self._environment, log, grace=10)

    def last_words(self) -> str:
        lines = self.log.read_bytes()[-20_000:].decode(errors="replace").splitlines()
        return "\n".join([f"From {self.log}:", *([line for line in lines if "Error:" in line] or lines)[-4:]])

    def _stop(self) -> None:
        if self._child is not None:
            self._child.communicate()
            self._child = None

    def stop(self, for_good: bool = False) -> None:
        with self._lock:
            self._closed |= for_good
            self._stop()
