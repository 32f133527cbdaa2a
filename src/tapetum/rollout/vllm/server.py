"""One server's routes, and what its settings must be."""

import logging
import os
import re
import secrets
from typing import Any

import msgspec
import urllib3

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.utils.device import pick_device

log = logging.getLogger("tapetum")
OLDEST = (0, 33)
NEWEST = (0, 35)
UNTOUCHED = "default"  # the weight version of a server that was never given weights
KEY_VARIABLE = "VLLM_API_KEY"
_BRIEF = 30.0  # seconds for a route that the front end answers; the engine may be busy loading weights


class Fault(Exception):
    """The server is down, hung, restarted or failing. Unlike a refusal, this may pass."""


class Refused(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def server_key() -> str:
    """For servers of our own."""
    return os.environ.get(KEY_VARIABLE) or secrets.token_urlsafe()


def transport_of(config: Config) -> str:
    """Unless one is given, weights stay on the GPUs where the servers are ours and on the learner's machine."""
    rollout = config.rollout
    beside = not (rollout.url or config.parallel.ray) and pick_device(config.device).type == "cuda"
    return rollout.vllm.transport or ("ipc" if beside and rollout.vllm.lora == "merged" else "disk")


class Server:
    def __init__(self, url: str, timeout: float, key: str | None = None) -> None:
        self.url = url
        self.timeout = timeout
        self.key = key or os.environ.get(KEY_VARIABLE)
        self.gpus: list[int] = []  # this machine's numbers for them, where it is one of our own
        self.name = ""  # of the model that it serves
        self.settings: dict[str, Any] = {}

    def call(self, route: str, body: Any = None, method: str = "POST", timeout: float | None = None) -> Any:
        """Bytes in the `body` go as base64."""
        headers = {"Connection": "close"}  # an idle connection that the server drops would pass for a fault
        if body is not None:
            headers["Content-Type"] = "application/json"
            body = msgspec.json.encode(body)  # `json` holds the interpreter five times as long for an image
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        try:
            with urllib3.PoolManager(retries=False, timeout=timeout or self.timeout) as http:
                reply = http.request(method, self.url + route, body=body, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise Fault(f"{route}: {error}") from error
        if reply.status >= 300:
            text = f"{route} gave {reply.status}: {reply.data[:500].decode(errors='replace')}"
            if reply.status >= 500:
                raise Fault(text)
            raise Refused(f"The vLLM server at {self.url} refused: {text}", reply.status)
        return msgspec.json.decode(reply.data) if "json" in reply.headers.get("Content-Type", "") else None

    def get(self, route: str) -> Any:
        return self.call(route, method="GET", timeout=min(_BRIEF, self.timeout))

    @property
    def label(self) -> str:
        """The weight version that it was last told it holds."""
        return self.call("/weight_info", method="GET")["weight_version"]

    def setting(self, path: str) -> Any:
        value: Any = self.settings
        for key in path.split("."):
            value = (value or {}).get(key)
        return value

    def flush(self) -> None:
        """Loading weights leaves what was computed with the old ones in the caches."""
        if not self.call("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise Fault("it could not flush its prefix cache")
        self.call("/reset_encoder_cache")

    def connect(self, config: Config, sleeps: bool) -> None:
        """Refuse a server that would give wrong numbers or no weights, with every flag that it lacks."""
        try:
            version = self.get("/version")["version"]
        except (Refused, KeyError, TypeError) as error:
            raise UserError(f"rollout.url: {self.url} does not answer as vLLM does. {error}") from error
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if release > NEWEST and not self.settings:
            log.warning("vLLM %s is newer than %d.%d, whose private formats tapetum follows.", version, *NEWEST)
        if release < OLDEST:
            raise UserError(f"rollout.url: {self.url} runs vLLM {version}, and {OLDEST[0]}.{OLDEST[1]} is the oldest")
        self.name = next(model["id"] for model in self.get("/v1/models")["data"] if not model.get("parent"))
        info = self.call("/server_info?config_format=json", method="GET") if self._has("/get_world_size") else {}
        self.settings = info.get("vllm_config", {})
        lacking = self._lacking(config, sleeps, info["vllm_env"]) if info else ["VLLM_SERVER_DEV_MODE=1"]
        if not self._has("/inference/v1/generate"):
            lacking.append("--enable-scale-out")
        if lacking:
            raise UserError(f"rollout.url: start the vLLM server at {self.url} with {' '.join(lacking)}")

    def _has(self, route: str) -> bool:
        try:
            self.get(route)
        except Refused as refusal:
            return refusal.status != 404
        return True

    def _lacking(self, config: Config, sleeps: bool, environment: dict[str, Any]) -> list[str]:
        vllm = config.rollout.vllm
        group = config.rollout.group
        rank = config.model.lora.rank
        adapter = vllm.lora == "adapter"
        transport = transport_of(config)
        present = {
            "--logprobs-mode processed_logprobs": self.setting("model_config.logprobs_mode") == "processed_logprobs",
            f"--max-num-seqs {group}": self.setting("scheduler_config.max_num_seqs") >= group,
            "--enable-sleep-mode": not sleeps or self.setting("model_config.enable_sleep_mode") or not self.on_gpu,
            f"""--weight-transfer-config '{{"backend":"{transport}"}}'""": (
                transport in ("disk", self.setting("weight_transfer_config.backend"))
            ),
            "VLLM_ALLOW_INSECURE_SERIALIZATION=1": (
                transport != "ipc" or environment.get("VLLM_ALLOW_INSECURE_SERIALIZATION")
            ),
            f"--enable-lora --max-lora-rank {lora_capacity(rank)}": (
                not adapter or (self.setting("lora_config.max_lora_rank") or 0) >= rank
            ),
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": not adapter or environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
            "VLLM_RELOAD_MODE=layerwise": adapter or environment.get("VLLM_RELOAD_MODE", "layerwise") == "layerwise",
            "weights that are not quantized": not self.setting("model_config.quantization"),
        }
        return [flags for flags, there in present.items() if not there]

    @property
    def on_gpu(self) -> bool:
        return self.setting("device_config.device") != "cpu"


def lora_capacity(rank: int) -> int:
    """vLLM takes only some values for --max-lora-rank."""
    return max(8, 1 << (rank - 1).bit_length())
