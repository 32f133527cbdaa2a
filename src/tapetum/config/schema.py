"""Every setting, typed and validated. `docs/configuration.md` describes them."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tapetum.config.base import Function, Section, Text, comma_separated, describe, listed, refuse
from tapetum.config.data import CompletionForm, Convention, DataConfig, Reward, RewardTerm


def _server_address(url: str) -> str:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.hostname.isdigit() or parts.port == 0:
        raise ValueError(f"rollout.url: {url!r} is not an address such as http://127.0.0.1:8000")
    return parts.geturl().rstrip("/").removesuffix("/v1")


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _with_switches(values: dict[str, Any]) -> dict[str, Any]:
    """YAML 1.2 reads `no` as text, which a template or a processor would take for true."""
    words = {"yes": True, "on": True, "no": False, "off": False}
    return {
        name: words.get(str(value).lower(), value) if name.startswith(("enable_", "do_", "add_", "crop_")) else value
        for name, value in values.items()
    }


ModelOptions = Annotated[dict[str, Any], AfterValidator(_with_switches)]
Address = Annotated[str, AfterValidator(_server_address)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
ADVANTAGES = ("grpo", "dr_grpo", "rloo")
LOSSES = ("clip", "gspo", "cispo", "sapo")


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    alpha: PositiveFloat | None = None
    targets: Annotated[list[str], Field(min_length=1), BeforeValidator(comma_separated)] | None = None
    path: Text | None = None

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.path)

    @model_validator(mode="after")
    def _targets_apply(self) -> Self:
        refuse(
            {
                "model.lora.targets cannot change those of the adapter at model.lora.path": self.targets and self.path,
                "model.lora.targets needs model.lora.rank": self.targets and not self.rank,
            }
        )
        return self


class ModelConfig(Section):
    path: Text | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    implementation: Literal["auto", "native", "transformers"] = "auto"
    packed: bool | None = None
    trust_remote_code: bool = False
    quantize: Literal["int4"] | None = None
    train_vision: bool = False
    text_only: bool = False
    processor: ModelOptions = {}
    template_kwargs: ModelOptions = {}
    lora: LoraConfig = LoraConfig()
    routing_replay: bool = True

    @model_validator(mode="after")
    def _tower_is_there(self) -> Self:
        if self.train_vision and self.text_only:
            raise ValueError("model.train_vision needs the tower that model.text_only leaves out")
        return self


class TeacherConfig(Section):
    path: Text | None = None
    weight: PositiveFloat = 1.0
    processor: ModelOptions = {}


class SftConfig(Section):
    rows: PositiveInt = 32


class DpoConfig(Section):
    beta: PositiveFloat = 0.1
    rows: PositiveInt = 32


class Tool(Section):
    function: Annotated[Any, PlainSerializer(describe)]
    kwargs: dict[str, Any] = {}


class McpTools(Section):
    mcp: Annotated[str, Field(pattern=r"\S")] | Annotated[list[str], Field(min_length=1)]
    env: dict[str, str] = {}
    headers: dict[str, str] = {}

    @property
    def address(self) -> str | list[str]:
        """A URL, or a command's words."""
        is_line = isinstance(self.mcp, str) and not self.mcp.startswith(("http://", "https://"))
        return shlex.split(str(self.mcp)) if is_line else self.mcp

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        is_url = isinstance(self.address, str)
        refuse(
            {
                "tools: env is for a command": self.env and is_url,
                "tools: headers is for a URL": self.headers and not is_url,
            }
        )
        return self


def _kind_of_tool(value: Any) -> str:
    return "mcp" if isinstance(value, McpTools) or (isinstance(value, dict) and "mcp" in value) else "function"


AnyTool = Annotated[Annotated[Tool, Tag("function")] | Annotated[McpTools, Tag("mcp")], Discriminator(_kind_of_tool)]


class ServeConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000


class ScoringConfig(Section):
    timeout: PositiveFloat = 30.0
    workers: PositiveInt | None = None
    convention: Convention = "auto"
    completions: CompletionForm = "auto"
    retry: bool = True


class VllmConfig(Section):
    command: Text = "vllm"
    args: list[str] = []
    gpus: Annotated[list[NonNegativeInt], Field(min_length=1), BeforeValidator(comma_separated)] | None = None
    servers: PositiveInt | None = None
    tensor: PositiveInt = 1
    sleep: bool | None = None
    transport: Literal["disk", "ipc", "nccl"] | None = None
    lora: Literal["merged", "adapter"] = "merged"
    folder: Text | None = None
    bucket_mib: PositiveFloat = 512.0
    max_gap: PositiveFloat | None = None
    timeout: PositiveFloat = 1800.0
    patience: PositiveFloat = 120.0
    retries: NonNegativeInt = 3


class RolloutConfig(Section):
    prompts: PositiveInt = 16
    group: PositiveInt = 8
    max_new_tokens: PositiveInt = 512
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed)] = []
    max_turns: PositiveInt = 10
    max_episode_tokens: PositiveInt | None = None
    keep_images: PositiveInt | None = None
    env_timeout: PositiveFloat = 60.0
    env_workers: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: PositiveInt | None = None
    engine: Literal["native", "vllm"] = "native"
    url: Annotated[list[Address], Field(min_length=1), BeforeValidator(comma_separated)] | None = None
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] | None = None
    precision: Literal["fp8"] | None = None
    max_staleness: NonNegativeInt = 0
    cache_gib: PositiveFloat | None = None
    max_batch: PositiveInt = 1024
    speculate: bool = True
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="before")
    @classmethod
    def _url_implies_vllm(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("url"):
            return {"engine": "vllm", **values}
        return values

    @model_validator(mode="after")
    def _engine_can(self) -> Self:
        native = self.engine == "native"
        vllm = self.vllm
        refuse(
            {
                "rollout.url needs rollout.engine=vllm": native and self.url,
                "rollout.precision needs the native engine": self.precision and not native,
                "rollout.url names a server twice": self.url and len(set(self.url)) < len(self.url),
                "rollout.device is for the native engine. Place vLLM with rollout.vllm.gpus": self.device
                and not native,
                "rollout.top_p and rollout.top_k need the native engine: vLLM reports log-probabilities after "
                "narrowing, which the trainer could not match": not native and (self.top_k or self.top_p < 1),
                "rollout.vllm.sleep stops sampling during updates, which defeats rollout.max_staleness": (
                    vllm.sleep and self.max_staleness
                ),
                "rollout.vllm.gpus must hold rollout.vllm.tensor GPUs for each of rollout.vllm.servers": vllm.gpus
                and len(vllm.gpus) != vllm.tensor * (vllm.servers or len(vllm.gpus) // vllm.tensor),
                "rollout.vllm.lora=adapter goes through files, so it needs rollout.vllm.transport=disk": (
                    vllm.lora == "adapter" and vllm.transport in ("ipc", "nccl")
                ),
            }
        )
        return self


class AlgorithmConfig(Section):
    advantage: Function = "grpo"
    discount: Annotated[float, Field(ge=0, le=1)] | None = None
    loss: Function = "clip"
    average: Literal["token", "sequence", "constant"] | None = None
    clip_low: NonNegativeFloat | None = None
    clip_high: NonNegativeFloat | None = None
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    sapo_tau_positive: PositiveFloat = 1.0
    sapo_tau_negative: PositiveFloat = 1.05
    kl: NonNegativeFloat = 0.0
    entropy: float = 0.0
    updates: PositiveInt = 1
    ratio: Literal["auto", "trainer", "sampler"] = "auto"
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    max_refills: NonNegativeInt = 0
    overlong_buffer: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    mask_truncated: bool = False

    @field_validator("advantage", "loss")
    @classmethod
    def _built_in_or_code(cls, value: Any, info: ValidationInfo) -> Any:
        known = ADVANTAGES if info.field_name == "advantage" else LOSSES
        if isinstance(value, str) and value not in known and ".py:" not in value and not value.startswith("<"):
            raise ValueError(
                f"algorithm.{info.field_name} must be {', '.join(known)} or file.py:function, got {value!r}"
            )
        return value

    @property
    def clip_range(self) -> tuple[float, float]:
        low, high = {"gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}.get(describe(self.loss), (0.2, 0.2))
        return low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high

    @property
    def averaging(self) -> str:
        """As in the paper that the loss or the advantage comes from, unless `average` is set."""
        usual = "constant" if self.advantage == "dr_grpo" else "token"
        return self.average or ("sequence" if self.loss in ("gspo", "sapo") else usual)

    @model_validator(mode="after")
    def _dual_clip_applies(self) -> Self:
        if self.dual_clip and self.loss not in ("clip", "gspo"):
            raise ValueError(f"algorithm.dual_clip has no meaning for algorithm.loss={describe(self.loss)}")
        return self


class OptimConfig(Section):
    name: Literal["adamw", "adafactor"] = "adamw"
    lr: NonNegativeFloat | None = None
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat | None = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    tokens_per_microbatch: PositiveInt | None = None
    activation_checkpointing: bool | None = None
    offload: bool = False


class ParallelConfig(Section):
    processes: PositiveInt = 1
    tensor: PositiveInt = 1
    expert: PositiveInt = 1
    context: PositiveInt = 1
    pipeline: PositiveInt = 1
    backend: Literal["torch", "megatron"] = "torch"
    ray: str | None = None
    restarts: NonNegativeInt = 3
    spread: bool = True


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    keep: PositiveInt = 2
    best: str | None = None


class EvalConfig(Section):
    every: NonNegativeInt = 0
    rows: PositiveInt | None = None
    samples: NonNegativeInt = 0
    pass_reward: float = 0.5
    reward: Reward = []


class LogConfig(Section):
    groups: NonNegativeInt = 32
    tensorboard: bool = False
    wandb: str | None = None


class Config(Section):
    output: Annotated[Text, AfterValidator(_absolute)] = Field(default="runs/tapetum", validate_default=True)
    method: Literal["grpo", "sft", "dpo"] = "grpo"
    steps: PositiveInt = 100
    epochs: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: Reward = []
    teacher: TeacherConfig = TeacherConfig()
    sft: SftConfig = SftConfig()
    dpo: DpoConfig = DpoConfig()
    callbacks: Annotated[list[Function], BeforeValidator(listed)] = []
    environment: Annotated[str | Callable[..., Any] | None, PlainSerializer(describe)] = None
    environment_kwargs: dict[str, Any] = {}
    tools: list[AnyTool] = []
    agent: Function | None = None
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optim: OptimConfig = OptimConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    serve: ServeConfig = ServeConfig()

    @field_validator("tools", mode="before")
    @classmethod
    def _tools(cls, value: Any) -> list[Any]:
        items = comma_separated(value) if isinstance(value, str) else listed(value)
        return [item if isinstance(item, dict | Tool | McpTools) else {"function": item} for item in items]

    @property
    def multi_turn(self) -> bool:
        return self.sets_problems or bool(self.tools)

    @property
    def sets_problems(self) -> bool:
        """An environment or an agent can do without rows and without a reward."""
        return self.environment is not None or self.agent is not None

    def rewards(self, key: str) -> dict[str | None, list[RewardTerm]]:
        """For each set under `data.train` or `data.eval`, by its name."""
        sources = self.data.sources(key)
        if key == "data.eval" and self.eval.reward:  # which goes before what a set inherits from training
            sources = self.data.sources(key, inherit=False)
            return {source.name: source.reward or self.eval.reward for source in sources}
        return {source.name: source.reward or self.reward for source in sources}

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the model with what it was at the start."""
        return self.method == "dpo" or (self.method == "grpo" and self.algorithm.kl > 0)

    @property
    def teacher_model(self) -> ModelConfig:
        """The teacher takes the student's dtype, and its way of showing a prompt."""
        shared = self.model.model_dump(include={"dtype", "packed", "trust_remote_code", "text_only", "template_kwargs"})
        return ModelConfig(path=self.teacher.path, processor=self.teacher.processor, **shared)

    @property
    def longest_episode(self) -> int:
        """The most tokens that one episode may sample."""
        most = self.rollout.max_new_tokens * (self.rollout.max_turns if self.multi_turn else 1)
        return min(most, self.rollout.max_episode_tokens or most)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.environment_kwargs and self.environment is None:
            raise ValueError("environment_kwargs needs an environment")
        if self.agent is not None and (self.environment is not None or self.tools):
            raise ValueError("agent runs its own loop and calls its own tools, so it takes no environment or tools")
        if self.agent is not None and self.teacher.path:
            raise ValueError("teacher.path cannot be shown the episodes of an agent. Write it as an environment")
        if self.rollout.group == 1 and not self.teacher.path and self.algorithm.advantage in ADVANTAGES:
            raise ValueError("rollout.group must be 2 or more, since advantages compare a group's completions")
        if self.checkpoint.best and self.data.eval is None:
            raise ValueError("checkpoint.best is a metric of an evaluation, so it needs data.eval")
        if self.teacher != TeacherConfig() and not self.teacher.path:
            raise ValueError("teacher.weight and teacher.processor need teacher.path")
        if self.algorithm.updates > self.rollout.prompts:
            raise ValueError("algorithm.updates is more than rollout.prompts, and an update needs a whole group")
        if self.algorithm.overlong_buffer > self.longest_episode:
            raise ValueError("algorithm.overlong_buffer is longer than rollout.max_new_tokens")
        if self.rollout.precision and self.model.quantize:
            raise ValueError("rollout.precision would add an eight-bit copy of the four-bit weights of model.quantize")
        if self.rollout.precision and not self.algorithm.importance_cap and self.algorithm.ratio != "sampler":
            raise ValueError(
                "rollout.precision needs a correction: algorithm.importance_cap or algorithm.ratio=sampler"
            )
        if self.rollout.vllm.lora == "adapter" and (self.model.train_vision or not self.model.lora.enabled):
            raise ValueError("rollout.vllm.lora=adapter needs model.lora.rank, and cannot carry model.train_vision")
        return self

    @model_validator(mode="after")
    def _backend_can(self) -> Self:
        if self.parallel.ray == "local":
            raise ValueError("parallel.ray joins a running cluster. On one machine, parallel.processes is enough")
        if self.parallel.ray and self.rollout.vllm.gpus:
            raise ValueError("rollout.vllm.gpus has no meaning with parallel.ray, which picks GPUs for the servers")
        if self.model.quantize and self.rollout.engine == "vllm":
            raise ValueError("model.quantize needs the native engine, which samples with the same four-bit weights")
        if self.parallel.backend == "megatron":
            lacks = {
                "model.lora.rank: megatron-core's linear layers have no adapters": self.model.lora.enabled,
                "optim.name: its distributed optimizer is used with AdamW only": self.optim.name != "adamw",
                "optim.offload: its offloading optimizer needs Transformer Engine": self.optim.offload,
            }
            refuse(
                {
                    f"parallel.backend=megatron cannot do {why}. Use parallel.backend=torch": on
                    for why, on in lacks.items()
                }
            )
        return self
