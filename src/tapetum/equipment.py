"""Choose a run's learner and engine."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tapetum.assembly import Assembly
from tapetum.data.feed import VETTED_ROWS, Problems
from tapetum.device import spare_memory
from tapetum.errors import RowError, UserError
from tapetum.learn import Learner
from tapetum.learn.learner import TorchLearner
from tapetum.parallel.devices import require_devices
from tapetum.parallel.layout import choose_layout
from tapetum.parallel.world import Hold, World
from tapetum.rollout import Engine
from tapetum.rollout.vllm.engine import VllmEngine
from tapetum.rollout.vllm.fleet import Fleet
from tapetum.rollout.vllm.policy import LearnedPolicy, Policy
from tapetum.types import Problem


class Crew:
    """Making one refuses a layout or a server that cannot work. `equip` then starts ranks and reads weights."""

    def __init__(self, parts: Assembly, world: World | None, hold: Hold, cleanup: ExitStack) -> None:
        self.parts, self.world, self.hold, self.cleanup = parts, world, hold, cleanup
        self.layout = choose_layout(parts.config, parts.spec, world.size if world else None)
        self.ranks = self.layout.ranks if self.layout else 1
        if self.layout is not None:
            require_devices(parts, self.layout, world)
        gpus = (world.local_size if world else self.ranks) * (parts.device.type == "cuda")
        self.fleet = find_servers(parts, gpus) if parts.config.rollout.engine == "vllm" else None

    def equip(self, tables: list[Problems]) -> tuple[Learner, Engine]:
        """`tables` are the training rows, and the held-out ones if there are any."""
        parts = self.parts
        learner: Learner | None = None
        if self.layout is not None:
            from tapetum.parallel.team import lead

            learner, engine = lead(parts, self.layout, self.world, self.hold, self.cleanup)
            if engine is not None:
                return learner, engine
        if self.fleet is None:
            return parts.learner_and_engine(parts.model())
        if learner is None:
            model = parts.model()
            learner = TorchLearner(model, parts.config, parts.reference(model))
        return learner, _vllm_engine(self.fleet, learner, tables, Path(parts.config.output), self.cleanup)


def evaluating_engine(parts: Assembly, problems: Problems, cleanup: ExitStack) -> Engine:
    if parts.config.rollout.engine == "native":
        return parts.engine(parts.model(parts.sampling_device), spare_memory(parts.sampling_device) * 3 // 4)
    fleet = find_servers(parts, 0)
    _start(fleet, [problems], Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)
    return cleanup.enter_context(closing(VllmEngine(Policy(fleet))))


def find_servers(parts: Assembly, learner_gpus: int) -> Fleet:
    """Servers that already run are checked here, before any weight is read."""
    fleet = Fleet(parts, learner_gpus)
    for server in fleet.servers:
        fleet.connect(server)
    return fleet


def _start(fleet: Fleet, tables: list[Problems], logs: Path, cleanup: ExitStack) -> None:
    if not fleet.servers:
        cleanup.callback(fleet.close)
        fleet.start(tables, logs)
        for server in fleet.servers:
            fleet.connect(server)


def _vllm_engine(fleet: Fleet, learner: Learner, tables: list[Problems], output: Path, cleanup: ExitStack) -> Engine:
    example = _example(tables[0])
    learner.free_memory()
    _start(fleet, tables, output, cleanup)
    folder = output / ".sync"
    if chosen := fleet.config.rollout.vllm.folder:  # which other runs may use too
        (parent := Path(chosen).expanduser()).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tapetum-", dir=parent))
    return cleanup.enter_context(closing(VllmEngine(LearnedPolicy(fleet, learner, example, folder.absolute()))))


def _example(problems: Problems) -> Problem:
    """The first usable row that has media, or else the first usable one."""

    def has_media(index: int) -> bool:
        try:
            return bool(problems.row(index).media)
        except RowError:
            return False

    first = sorted(range(min(len(problems), VETTED_ROWS)), key=has_media, reverse=True)
    for index in [*first, *range(VETTED_ROWS, len(problems))]:
        if isinstance(built := problems.build(index), Problem):
            return built
    raise UserError(f"{problems.key} has no usable row. {built}")
