"""The parts of a run, each opened when it is first asked for. Every command builds on these."""

import os
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from tapetum.config.data import DataConfig, DataSource, RewardTerm
from tapetum.config.load import flatten, require
from tapetum.config.schema import Config, ModelConfig
from tapetum.data.dataset import PromptDataset
from tapetum.data.preprocessor import Preprocessor
from tapetum.data.prompts import PromptBuilder
from tapetum.endpoint.agents import AgentPlayer, Agents
from tapetum.envs.pool import Environments
from tapetum.errors import UserError
from tapetum.interop.rows import Reading
from tapetum.kernels.delta_rule import use_tuned_scan
from tapetum.learn.backends.base import Backend
from tapetum.learn.backends.single import SingleDeviceBackend
from tapetum.learn.learner import LocalLearner, Teacher
from tapetum.memory.plan import MemoryPlan, plan_memory, plan_sampling
from tapetum.methods.distillation import require_same_tokens
from tapetum.model.base import TrainableModel
from tapetum.model.files.pretrained import Pretrained
from tapetum.model.loader import ModelLoader
from tapetum.parallel.layout import Layout, choose_layout
from tapetum.parallel.world import World
from tapetum.rewards.scorer import Scorer
from tapetum.rollout.engine import Engine
from tapetum.rollout.local import LocalEngine, Replica, replicate
from tapetum.rollout.player import EnvironmentPlayer, Player
from tapetum.rollout.sampler import Sampler
from tapetum.trainer.implementations import Implementation, implementation_of
from tapetum.trainer.resolve import method_of
from tapetum.utils.device import Room, pick_device
from tapetum.utils.event_loop import EventLoopThread
from tapetum.workers.pool import HERE, Machines

_FIXED_FOR_A_RUN = (
    "method", "seed", "model.dtype", "model.train_vision", "model.text_only", "model.lora", "model.processor",
    "model.template_kwargs", "data.shuffle", "optim.name",
)  # fmt: skip


class Parts:
    """`config` is resolved. `cleanup` closes what is opened. `world` is a launcher's, if one started this process."""

    def __init__(
        self, config: Config, cleanup: ExitStack, world: World | None = None, machines: Machines = HERE
    ) -> None:
        self.config = config
        self.cleanup = cleanup
        self.world = world
        self.machines = machines
        self.method = method_of(config)
        self.device = pick_device(config.device)
        self._datasets = cache(self._open_dataset)
        self._loading: list[Future[None]] = []

    @cached_property
    def sampling_device(self) -> torch.device:
        return pick_device(self.config.rollout.device, "rollout.device") if self.config.rollout.device else self.device

    @cached_property
    def thread(self) -> EventLoopThread:
        """The sampler's. Episodes, rewards and the building of rows are coroutines on it."""
        thread = self.cleanup.enter_context(closing(EventLoopThread()))
        if self.sampling_device.type == "cuda":  # Triton and CUDA graphs use a thread's current GPU
            thread.call(lambda: torch.cuda.set_device(self.sampling_device))
        return thread

    def _closed_at_the_end(self, pool: Any) -> None:
        """Its calls are given up first, or they would take the end of their workers for a failure."""
        self.cleanup.callback(pool.close)
        self.cleanup.callback(self.thread.cancel_all)

    def _open_model(self, settings: ModelConfig, frozen: bool) -> ModelLoader:
        pretrained = Pretrained(settings)
        if delta := pretrained.spec.delta:
            use_tuned_scan(self.device, delta.key_size, delta.value_size)
        return implementation_of(pretrained.spec).loader(pretrained, self.config.seed, frozen)

    @cached_property
    def loader(self) -> ModelLoader:
        """It has read the model's small files only."""
        loader = self._open_model(self.config.model, frozen=False)
        implementation_of(loader.spec).vet(self.config, loader.spec)
        adapter = loader.pretrained.adapter
        if adapter and adapter.fixed and self.config.rollout.vllm.lora == "adapter":
            name = min(adapter.fixed)
            raise UserError(
                f"rollout.vllm.lora=adapter cannot carry {name}, which model.lora.path changes. Use merged."
            )
        return loader

    @property
    def pretrained(self) -> Pretrained:
        return self.loader.pretrained

    @property
    def implementation(self) -> Implementation:
        return implementation_of(self.loader.spec)

    @cached_property
    def teaches_itself(self) -> bool:
        """The teacher is the model without its LoRA, so no second copy is loaded."""
        model, path = self.config.model, self.config.teacher.path
        if not path or not model.lora.enabled or (self.pretrained.adapter and self.pretrained.adapter.fixed):
            return False
        return path == model.path or Path(path).expanduser().resolve() == self.pretrained.folder.resolve()

    @cached_property
    def teacher(self) -> ModelLoader | None:
        if not self.config.teacher.path:
            return None
        settings = self.config.teacher_model
        if self.teaches_itself:  # its images must come in the form that the student's tower takes
            settings = settings.model_copy(update={"implementation": self.config.model.implementation})
        try:
            teacher = self._open_model(settings, frozen=True)
        except UserError as error:
            raise UserError(str(error).replace("model.p", "teacher.p")) from error
        require_same_tokens(self.pretrained, teacher.pretrained)
        return teacher

    @cached_property
    def layout(self) -> Layout | None:
        return choose_layout(self.config, self.loader.spec, self.world.size if self.world else None)

    def plan_memory(self, room: Room) -> MemoryPlan:
        model = self.loader.skeleton(from_config=True)
        teacher = None if self.teacher is None or self.teaches_itself else self.teacher.skeleton(from_config=True)
        return plan_memory(self.config, model, teacher, room, self.layout, self.method.samples, self.method.on_policy)

    @cached_property
    def memory(self) -> MemoryPlan:
        """It is asked for before any weight is on the device."""
        return self.plan_memory(Room.of(self.device))

    @property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint depends on, apart from the data."""
        values = flatten(self.config.model_dump(mode="json", fallback=repr))
        if (adapter := self.pretrained.adapter) is not None:
            values["model.lora.path"] = f"an adapter with digest {adapter.fingerprint}"
            values["model.lora.alpha"] = None
        for key in ("model.lora.path", "model.lora.targets"):  # which the first release's checkpoints lack
            if values[key] is None:
                del values[key]
        fixed: dict[str, Any] = {"model.path": f"weights with digest {self.pretrained.source.fingerprint}"}
        for key in _FIXED_FOR_A_RUN:
            fixed[key] = {name: x for name, x in values.items() if name.startswith(f"{key}.")} or values.get(key)
        return {**fixed, "model.implementation": self.implementation.name, "model.quantize": self.config.model.quantize}

    def _open_preprocessor(self, builder: PromptBuilder) -> Preprocessor:
        """A quarter of the cores is left to the trainer. Ranks after the first build only their own rows."""
        has_images = builder.spec.family.tower and not self.config.model.text_only
        on_gpu = self.device.type == "cuda"
        workers = 0
        if has_images and (on_gpu or self.machines.nodes > 1):
            most = 3 if self.world and self.world.rank else 12
            workers = min(most, len(os.sched_getaffinity(0)) * 3 // 4) * self.machines.nodes
        preprocessor = Preprocessor(builder, workers, on_gpu, self.machines)
        self._closed_at_the_end(preprocessor)
        return preprocessor

    @cached_property
    def preprocess(self) -> Preprocessor:
        rollout = self.config.rollout
        server_processes = self.method.samples and rollout.engine == "vllm" and not self.loader.spec.family.gridded
        builder = PromptBuilder(self.pretrained, self.config.data.reading(), rollout.keep_images, server_processes)
        return self._open_preprocessor(builder)

    @cached_property
    def teacher_preprocess(self) -> Preprocessor:
        """A prompt that the student could take is never too long, but for the teacher's own context."""
        assert self.teacher is not None
        reading = DataConfig(**{**dict(self.config.data.reading()), "max_prompt_tokens": 2**31})
        return self._open_preprocessor(PromptBuilder(self.teacher.pretrained, reading))

    def dataset(self, key: str, replies: int = 0, teacher: bool = False) -> PromptDataset:
        return self._datasets(key, replies, teacher)

    def _open_dataset(self, key: str, replies: int, teacher: bool) -> PromptDataset:
        config = self.config
        if config.data.train is None and key == "data.train" and config.sets_problems:
            sources = [DataSource(path=[{}])]  # the environment sets each problem from its seed
        else:
            require(config, key)
            sources = config.data.sources(key)
        preprocess = self.teacher_preprocess if teacher else self.preprocess
        return PromptDataset(
            sources, key, preprocess, Reading(replies, teacher, bool(replies) or not config.sets_problems)
        )

    def datasets(self) -> list[PromptDataset]:
        """Those of a training run. The training rows come first."""
        replies = self.method.replies
        forms = [("data.train", replies)]
        if self.config.data.eval is not None:
            forms += dict.fromkeys([("data.eval", replies), *[("data.eval", 0)] * self.method.samples])
        return [self.dataset(*form) for form in forms]

    def teacher_rows(self) -> PromptDataset | None:
        if self.teacher is None:
            return None
        try:
            (rows := self.dataset("data.train", 0, True)).vet()
        except UserError as error:
            raise UserError(f"teacher.path: it cannot be shown {error}") from None
        return rows

    def open_scorer(self, held_out_reward: list[RewardTerm] | None = None) -> Scorer:
        """Its functions load in the background."""
        config = self.config
        if self.method.on_policy and not config.sets_problems and not all(config.rewards("data.eval").values()):
            if config.teacher.path:
                raise UserError("eval.reward is not set, and data.eval has no other reward to be scored with")
            require(config, "reward")
        scorer = Scorer(config, held_out_reward, self.machines)
        self._closed_at_the_end(scorer.pool)
        self._loading.append(self.thread.start(scorer.load()))
        return scorer

    @cached_property
    def environments(self) -> Environments | None:
        """Their code loads in the background."""
        if self.config.environment is None and not self.config.tools:
            return None
        environments = Environments(self.config, self.pretrained.format, self.machines)
        self._closed_at_the_end(environments.pool)
        self._loading.append(self.thread.start(environments.load()))
        return environments

    @cached_property
    def agents(self) -> Agents | None:
        if self.config.agent is None:
            return None
        agents = Agents(self.config)
        self._closed_at_the_end(agents.pool)
        thread = self.thread
        self.cleanup.callback(lambda: thread.run(agents.endpoint.close()))
        self._loading.append(thread.start(agents.load()))
        return agents

    def start_user_code(self) -> None:
        """The environment with its tools, or the agent, loads in the background."""
        _ = self.environments, self.agents

    def wait_for_user_code(self) -> None:
        """Raises what went wrong in loading those, and the rewards."""
        for loading in self._loading:
            loading.result()

    def load(self, device: torch.device | None = None) -> TrainableModel:
        return self.loader.load(device or self.device, self.memory.features)

    def local_learner(self, model: TrainableModel) -> LocalLearner:
        backend = SingleDeviceBackend(model, self.loader, self.config, self.memory, self.implementation.stage)
        frozen = Teacher(backend, backend.frozen_model("off")) if self.teaches_itself else None
        if frozen is None and (teacher := self.teacher) is not None:
            whole = teacher.load(self.device, self.memory.features)
            stage = implementation_of(teacher.spec).stage
            own = SingleDeviceBackend(whole, teacher, self.config, self.memory.for_teacher(teacher.spec), stage)
            frozen = Teacher(own, own.policy)
        return LocalLearner(backend, self.method.objective(), frozen)

    def local_engine(
        self, model: TrainableModel, replica: Replica | None = None, memory: MemoryPlan | None = None
    ) -> LocalEngine:
        return self.implementation.engine(model, self.pretrained, self.config.rollout, memory or self.memory, replica)

    def engine_beside(self, backend: Backend, replica: TrainableModel | None = None) -> LocalEngine:
        """The engine for a back end. Without a `replica`, it reads the same tensors where that can be."""
        rollout = self.config.rollout
        if self.sampling_device != backend.device:
            replica = self.load(self.sampling_device)
            memory = plan_sampling(self.config, replica, Room.of(self.sampling_device))
            return self.local_engine(replica, Replica(backend.copy_weight), memory)
        if replica is None and not rollout.max_staleness:
            return self.local_engine(backend.model)
        replica = replica or replicate(backend.model)
        if replica.features is not None and replica.features is backend.policy.features:
            replica.features.lag = rollout.max_staleness
        # An episode that waited for an update would leave its environment idle too.
        overlaps = rollout.max_staleness and not self.config.multi_turn
        batch = rollout.prompts // (self.layout or Layout()).ranks * rollout.group if overlaps else 0
        return self.local_engine(replica, Replica(backend.copy_weight, batch))

    def sampler(self, engine: Engine) -> Sampler:
        self._closed_at_the_end(engine)
        return Sampler(engine, self.thread, on_gpu=self.sampling_device.type == "cuda")

    def player(self, engine: Engine, scorer: Scorer | None) -> Player:
        sampler = self.sampler(engine)
        if self.agents is not None:
            return AgentPlayer(self.config, sampler, self.preprocess, scorer, self.agents)
        if self.environments is None:
            return Player(self.config, sampler, self.preprocess, scorer)
        return EnvironmentPlayer(self.config, sampler, self.preprocess, scorer, self.environments)
