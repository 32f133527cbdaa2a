"""Every setting, typed and validated. `docs/configuration.md` describes them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Convention = Literal["auto", "trl", "verl", "verl_batch", "pair", "pair_batch"]
CompletionForm = Literal["auto", "text", "messages"]
Fraction = Annotated[float, Field(ge=0, lt=1)]


def _path_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | Path):
        return [str(item) if isinstance(item, Path) else item for item in value]
    return str(value) if isinstance(value, Path) else value


def is_list_of_paths(value: Any) -> bool:
    """As against a list of rows."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _describe(value: Any) -> Any:
    """A Python object cannot go into `config.yaml`, so its name does."""
    if value is None or isinstance(value, str) or is_list_of_paths(value):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _server_address(url: str) -> str:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.hostname.isdigit() or parts.port == 0:
        raise ValueError(f"rollout.url: {url!r} is not an address such as http://127.0.0.1:8000")
    return parts.geturl().rstrip("/").removesuffix("/v1")


Address = Annotated[str, AfterValidator(_server_address)]
Text = Annotated[str, BeforeValidator(_path_as_text)]
Rows = Annotated[Any, BeforeValidator(_path_as_text), PlainSerializer(_describe)]


def _refuse(faults: dict[str, Any]) -> None:
    if fault := next((text for text, present in faults.items() if present), None):
        raise ValueError(fault)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values under these dotted keys. They are not validated again."""
        changes: dict[str, Any] = {}
        for key, value in values.items():
            name, _, inner = key.partition(".")
            changes[name] = changes.get(name, getattr(self, name)).with_values({inner: value}) if inner else value
        return self.model_copy(update=changes)


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    alpha: PositiveFloat | None = None


class ModelConfig(Section):
    path: Text | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    train_vision: bool = False
    text_only: bool = False
    processor: dict[str, Any] = {}
    template_kwargs: dict[str, Any] = {}
    lora: LoraConfig = LoraConfig()
    routing_replay: bool = True

    @model_validator(mode="after")
    def _tower_is_there(self) -> Self:
        if self.train_vision and self.text_only:
            raise ValueError("model.train_vision needs the tower that model.text_only leaves out")
        return self


class ColumnsConfig(Section):
    prompt: str | None = None
    images: str | None = None
    videos: str | None = None
    answer: str | None = None


class VideoConfig(Section):
    fps: PositiveFloat = 2.0
    max_frames: Annotated[int, Field(ge=2)] = 64
    max_pixels: PositiveInt | None = None
    max_seconds: PositiveFloat = 3600.0


class DataConfig(Section):
    train: Rows = None
    eval: Rows = None
    media_root: Text | None = None
    columns: ColumnsConfig = ColumnsConfig()
    system_prompt: str | None = None
    template: Text | None = None
    shuffle: bool = True
    max_prompt_tokens: PositiveInt = 16384
    max_image_pixels: PositiveInt = 64_000_000
    max_bad_rows: NonNegativeInt = 100
    video: VideoConfig = VideoConfig()


class RewardTerm(Section):
    function: Annotated[str | Callable[..., Any], PlainSerializer(_describe)]
    weight: float = 1.0
    kwargs: dict[str, Any] = {}
    convention: Convention | None = None  # these two default to `scoring`'s
    completions: CompletionForm | None = None


class Tool(Section):
    function: Annotated[Any, PlainSerializer(_describe)]
    kwargs: dict[str, Any] = {}


class ScoringConfig(Section):
    timeout: PositiveFloat = 30.0
    workers: PositiveInt | None = None
    convention: Convention = "auto"
    completions: CompletionForm = "auto"
    retry: bool = True


class VllmConfig(Section):
    command: Text = "vllm"
    args: list[str] = []
    gpus: Annotated[list[NonNegativeInt], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    servers: PositiveInt | None = None
    tensor: PositiveInt = 1
    sleep: bool | None = None
    transport: Literal["disk", "nccl"] = "disk"
    lora: Literal["merged", "adapter"] = "merged"
    folder: Text | None = None
    bucket_mib: PositiveFloat = 512.0
    max_gap: PositiveFloat | None = None
    timeout: PositiveFloat = 1800.0
    patience: PositiveFloat = 120.0
    retries: NonNegativeInt = 3


class RolloutConfig(Section):
    prompts: PositiveInt = 16
    group: Annotated[int, Field(ge=2)] = 8
    max_new_tokens: PositiveInt = 512
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []
    max_turns: PositiveInt = 10
    max_episode_tokens: PositiveInt | None = None
    keep_images: PositiveInt | None = None
    env_timeout: PositiveFloat = 60.0
    env_workers: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: PositiveInt | None = None
    engine: Literal["native", "vllm"] = "native"
    url: Annotated[list[Address], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] | None = None
    max_staleness: NonNegativeInt = 0
    cache_gib: PositiveFloat | None = None
    max_batch: PositiveInt = 1024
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
        _refuse(
            {
                "rollout.url needs rollout.engine=vllm": native and self.url,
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
                    vllm.lora == "adapter" and vllm.transport != "disk"
                ),
            }
        )
        return self


class AlgorithmConfig(Section):
    advantage: Literal["grpo", "dr_grpo", "rloo"] = "grpo"
    loss: Literal["clip", "gspo", "cispo", "sapo"] = "clip"
    average: Literal["token", "sequence", "constant"] | None = None
    clip_low: NonNegativeFloat | None = None
    clip_high: NonNegativeFloat | None = None
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    sapo_tau_positive: PositiveFloat = 1.0
    sapo_tau_negative: PositiveFloat = 1.05
    kl: NonNegativeFloat = 0.0
    updates: PositiveInt = 1
    ratio: Literal["trainer", "sampler"] = "trainer"
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    max_refills: NonNegativeInt = 0
    overlong_buffer: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    mask_truncated: bool = False

    @property
    def clip_range(self) -> tuple[float, float]:
        low, high = {"gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}.get(self.loss, (0.2, 0.2))
        return low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high

    @property
    def averaging(self) -> str:
        """As in the paper that the loss or the advantage comes from, unless `average` is set."""
        usual = "constant" if self.advantage == "dr_grpo" else "token"
        return self.average or ("sequence" if self.loss in ("gspo", "sapo") else usual)

    @model_validator(mode="after")
    def _dual_clip_applies(self) -> Self:
        if self.dual_clip and self.loss not in ("clip", "gspo"):
            raise ValueError(f"algorithm.dual_clip has no meaning for algorithm.loss={self.loss}")
        return self


class OptimConfig(Section):
    name: Literal["adamw", "adafactor"] = "adamw"
    lr: NonNegativeFloat = 1e-6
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


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    keep: PositiveInt = 2


class EvalConfig(Section):
    every: NonNegativeInt = 0
    rows: PositiveInt | None = None
    samples: NonNegativeInt = 0
    pass_reward: float = 0.5


class LogConfig(Section):
    groups: NonNegativeInt = 32
    tensorboard: bool = False
    wandb: str | None = None


class Config(Section):
    output: Text = "runs/tapetum"
    steps: PositiveInt = 100
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    reward: list[RewardTerm] = []
    environment: Annotated[str | Callable[..., Any] | None, PlainSerializer(_describe)] = None
    environment_kwargs: dict[str, Any] = {}
    tools: list[Tool] = []
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optim: OptimConfig = OptimConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @field_validator("reward", mode="before")
    @classmethod
    def _reward_terms(cls, value: Any) -> list[Any]:
        """One function, a mapping of functions to weights, or a list of either or of whole terms."""
        if value is None:
            return []
        terms: list[Any] = []
        for item in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(item, dict):
                terms.append(item if isinstance(item, RewardTerm) else {"function": item})
            elif item.keys() & RewardTerm.model_fields.keys():
                terms.append(item)
            else:
                terms += [{"function": function, "weight": weight} for function, weight in item.items()]
        return terms

    @field_validator("tools", mode="before")
    @classmethod
    def _tools(cls, value: Any) -> list[Any]:
        items = _as_list(value) if isinstance(value, str) else _listed(value)
        return [item if isinstance(item, dict | Tool) else {"function": item} for item in items]

    @property
    def multi_turn(self) -> bool:
        return self.environment is not None or bool(self.tools)

    @property
    def longest_episode(self) -> int:
        """The most tokens that one episode may sample."""
        most = self.rollout.max_new_tokens * (self.rollout.max_turns if self.multi_turn else 1)
        return min(most, self.rollout.max_episode_tokens or most)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.environment_kwargs and self.environment is None:
            raise ValueError("environment_kwargs needs an environment")
        if self.algorithm.updates > self.rollout.prompts:
            raise ValueError("algorithm.updates is more than rollout.prompts, and an update needs a whole group")
        if self.algorithm.overlong_buffer > self.longest_episode:
            raise ValueError("algorithm.overlong_buffer is longer than rollout.max_new_tokens")
        if self.rollout.vllm.lora == "adapter" and (self.model.train_vision or not self.model.lora.rank):
            raise ValueError("rollout.vllm.lora=adapter needs model.lora.rank, and cannot carry model.train_vision")
        return self

    @model_validator(mode="after")
    def _backend_can(self) -> Self:
        if self.parallel.ray == "local":
            raise ValueError("parallel.ray joins a running cluster. On one machine, parallel.processes is enough")
        if self.parallel.ray and self.rollout.vllm.gpus:
            raise ValueError("rollout.vllm.gpus has no meaning with parallel.ray, which picks GPUs for the servers")
        if self.parallel.backend == "megatron":
            lacks = {
                "model.lora.rank: megatron-core's linear layers have no adapters": self.model.lora.rank,
                "optim.name: its distributed optimizer is used with AdamW only": self.optim.name != "adamw",
                "optim.offload: its offloading optimizer needs Transformer Engine": self.optim.offload,
            }
            _refuse(
                {
                    f"parallel.backend=megatron cannot do {why}. Use parallel.backend=torch": on
                    for why, on in lacks.items()
                }
            )
        return self
