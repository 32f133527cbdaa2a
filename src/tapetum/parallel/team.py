"""Ranks behind the learner and engine seams, so that the loop is the same for one process and for many."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from tapetum.assembly import Assembly
from tapetum.learn import Learner
from tapetum.parallel.channel import explained
from tapetum.parallel.layout import Layout
from tapetum.parallel.member import Member, without_pixels
from tapetum.parallel.processes import local_ranks
from tapetum.parallel.world import Hold, World
from tapetum.rollout import Engine, Meanwhile, Request, Sampling, nothing
from tapetum.run.checkpoints import Checkpoint
from tapetum.types import Group


def _joined(results: list[Any]) -> list[Any]:
    """A rank sends an error that it can go on from in place of its result."""
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [item for result in results for item in result]


class TeamLearner(Learner):
    def __init__(self, member: Member, hold: Hold) -> None:
        self.member, self.hold, self.model, self.version = member, hold, member.learner.model, 0
        self._names: dict[Tensor, str] = {weight: name for name, weight in self.model.named_parameters()}
        # The parts of a stacked projection are asked for in turn, each with the same two LoRA factors.
        self._gathered = lru_cache(3)(lambda name: self._call("gather", name))

    def _call(self, method: str, *arguments: Any, sent: tuple[Any, ...] | None = None) -> Any:
        return self.member.learning.call(self.hold, method, *arguments, sent=sent)

    def _with_groups(self, method: str, groups: Sequence[Group], *more: Any) -> Any:
        self._gathered.cache_clear()
        light = [replace(group, problem=without_pixels(group.problem)) for group in groups]
        return self._call(method, groups, *more, sent=(light, *more))

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float | None]:
        learned = self._with_groups("update", groups, lr)
        self.version += 1
        return learned

    def gap(self, groups: Sequence[Group]) -> float:
        return self._with_groups("gap", groups)

    def value(self, parameter: Tensor) -> Tensor:
        return self._gathered(self._names[parameter])

    def free_memory(self) -> None:
        self._call("free_memory")

    def save(self, folder: Path) -> list[str]:
        return _joined(self._call("save", folder.absolute()))

    def restore(self, checkpoint: Checkpoint) -> None:
        self._call("restore", checkpoint.folder.absolute())
        self.version = checkpoint.state["step"]


class TeamEngine(Engine):
    """Every rank samples a share of the groups, on a whole copy of the model."""

    def __init__(self, member: Member, hold: Hold) -> None:
        self.member, self.hold = member, hold

    def refresh(self, version: int) -> None:
        self.member.learning.call(self.hold, "refresh", version)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, meanwhile: Meanwhile = nothing
    ) -> Iterator[tuple[int, Group]]:
        light = [replace(request, problem=without_pixels(request.problem)) for request in requests]
        shares = self.member.sampling.call(self.hold, "generate", requests, sampling, meanwhile, sent=(light, sampling))
        for index, completions, routes in _joined(shares):
            yield index, Group(requests[index].problem, completions, routes)


def lead(
    parts: Assembly, layout: Layout, world: World | None, hold: Hold, cleanup: ExitStack
) -> tuple[Learner, Engine | None]:
    """As the first rank. Starts the others, unless a launcher has. There is no engine where vLLM samples."""
    parts.source  # noqa: B018 - downloaded once, before the other ranks ask for it
    world = world or cleanup.enter_context(local_ranks(parts.config, layout.ranks))
    try:
        cleanup.enter_context(world.joined(parts.device))
        member = Member(parts, layout)
    except RuntimeError as error:
        raise explained(error) from error.__cause__
    for channel in (member.learning, member.sampling):
        cleanup.enter_context(closing(channel))
    return TeamLearner(member, hold), TeamEngine(member, hold) if member.engine else None
