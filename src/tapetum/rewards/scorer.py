"""Score groups by a weighted sum of reward functions."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tapetum.config.data import RewardTerm
from tapetum.config.load import suggestion
from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.interop.rewards import build_calls, explained
from tapetum.interop.signatures import Signature
from tapetum.rewards.builtin import BUILT_IN, WHOLE_ANSWERS
from tapetum.rewards.graders.answers import graded
from tapetum.rewards.images import with_image_files
from tapetum.rewards.judge import Judge
from tapetum.rewards.worker import RewardFunctions
from tapetum.types import Answer, Task, Verdict
from tapetum.utils.event_loop import gather
from tapetum.utils.log import WarnOnce
from tapetum.workers.pool import HERE, CallFailed, CallTimedOut, Machines, WorkerLost

_KEYS = ("data.train", "data.eval")
_BOXES_UNSET = (
    "box_iou has to know the coordinates of the rows' boxes. If they are in the original image's pixels, set "
    "data.boxes=pixels; if they are in the model's own coordinates, data.boxes=model."
)


def _name(function: Any) -> str:
    if not isinstance(function, str):
        return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
    file, _, name = function.rpartition(":")
    known = [*BUILT_IN, "judge"]
    if function not in known and not file.endswith(".py"):
        raise UserError(
            f"reward: {function} is neither file.py:function nor built in ({', '.join(known)})."
            + suggestion(function, known, 0.5)
        )
    if file and not Path(file).is_file():
        raise UserError(f"reward: there is no file {file}")
    return name


class _Term(NamedTuple):
    name: str  # in the metrics
    settings: RewardTerm
    scorer: int | Judge  # its number in the reward processes, unless it is the judge


async def _without_culprits(call: Callable[..., Awaitable[list[Verdict]]], answers: Sequence[Answer]) -> list[Verdict]:
    """After a group's call has failed. The function may compare a group, so no score of a lone completion is used."""
    verdicts = [(await call([answer]))[0] for answer in answers]
    candidates = [[number for number, verdict in enumerate(verdicts) if not verdict.error]]
    if not candidates[0] and not any("scoring.timeout" in str(verdict.error) for verdict in verdicts):
        # It cannot score one alone, so each is left out in turn.
        candidates = [[other for other in range(len(answers)) if other != number] for number in range(len(answers))]
    for innocent in filter(None, candidates):
        together = await call([answers[number] for number in innocent], timeouts=len(innocent))
        if len(candidates) == 1 or not all(verdict.error for verdict in together):
            for number, verdict in zip(innocent, together, strict=True):
                verdicts[number] = verdict
            break
    return verdicts


class Scorer:
    """Each set of rows has its own terms. A `held_out_reward` takes the place of every held-out set's."""

    def __init__(
        self, config: Config, held_out_reward: list[RewardTerm] | None = None, machines: Machines = HERE
    ) -> None:
        self.config = config
        self._warn = WarnOnce()
        self._functions: list[tuple[Any, dict[str, Any], str]] = []
        self._signatures: list[Signature] = []
        self._judges: list[tuple[dict[str, Any], Judge]] = []
        self._usual = self._load(config.reward)
        self._terms = {
            (key, name): self._load(held_out_reward if held_out_reward and key == "data.eval" else own)
            for key in _KEYS
            for name, own in config.rewards(key).items()
        }
        workers = config.scoring.workers or min(8, os.cpu_count() or 1) * machines.nodes
        self.pool = machines.pool("reward", partial(RewardFunctions, self._functions), workers, preload=False)

    def _load(self, terms: list[RewardTerm]) -> list[_Term]:
        """Terms that differ only in weight share one function."""
        names = [_name(term.function) for term in terms]
        loaded = []
        for index, (name, term) in enumerate(zip(names, terms, strict=True)):
            scorer = self._judge(term.kwargs) if term.function == "judge" else self._function(term)
            loaded.append(_Term(name if names.count(name) == 1 else f"{name}_{index}", term, scorer))
        return loaded

    def _judge(self, kwargs: dict[str, Any]) -> Judge:
        found = next((judge for settings, judge in self._judges if settings == kwargs), None)
        if found is None:
            self._judges.append((kwargs, found := Judge(kwargs)))
        return found

    def _function(self, term: RewardTerm) -> int:
        kwargs = term.kwargs
        if term.function == "box_iou" and self.config.data.boxes:
            kwargs = {"boxes": self.config.data.boxes, **kwargs}
        convention = term.convention or self.config.scoring.convention
        for number, (function, known, known_convention) in enumerate(self._functions):
            same_kwargs = known.keys() == kwargs.keys() and all(known[name] is kwargs[name] for name in known)
            if function == term.function and same_kwargs and known_convention == convention:
                return number
        self._functions.append((term.function, kwargs, convention))
        return len(self._functions) - 1

    async def load(self) -> None:
        """Waits until every worker has loaded the functions, and raises what went wrong."""
        if self._functions:
            loading = (self.pool.call(None, RewardFunctions.signatures) for _ in range(self.pool.size))
            self._signatures = (await gather(loading))[0]

    @property
    def wants_environments(self) -> bool:
        return any(one.wants_environments for one in self._signatures)

    def scores(self, task: Task) -> bool:
        return bool(self._terms.get((task.key, task.set_name), self._usual))

    def vet(self, task: Task, has_images: bool) -> None:
        """Refuse a row whose reward could only be a guess."""
        for term in self._terms.get((task.key, task.set_name), self._usual):
            in_doubt = term.settings.function == "box_iou" and "boxes" not in term.settings.kwargs
            if in_doubt and has_images and self.config.data.boxes is None:
                raise UserError(_BOXES_UNSET)

    async def score(self, task: Task, answers: Sequence[Answer], step: int = 0) -> list[Verdict]:
        self.vet(task, bool(task.images))
        terms = self._terms.get((task.key, task.set_name), self._usual)
        by_term = [await self._score_term(term, task, answers, step) for term in terms] if answers else []
        return [self._combine(terms, verdicts, answer) for answer, *verdicts in zip(answers, *by_term, strict=True)]

    async def _score_term(self, term: _Term, task: Task, answers: Sequence[Answer], step: int) -> list[Verdict]:
        if isinstance(term.scorer, Judge):
            verdicts = await term.scorer(task, answers)
        else:
            shown = with_image_files(task) if self._signatures[term.scorer].wants_image_files else task
            verdicts = await self._call(term.settings, term.scorer, shown, answers, step)
        for verdict in verdicts:
            if verdict.error:
                self._warn.about_error(f"reward {term.name} failed: {verdict.error}")
        return verdicts

    async def _call(
        self, term: RewardTerm, number: int, task: Task, answers: Sequence[Answer], step: int
    ) -> list[Verdict]:
        signature = self._signatures[number]
        scoring = self.config.scoring
        form = term.completions or scoring.completions
        state = SimpleNamespace(global_step=step, max_steps=self.config.steps)

        async def call(some: Sequence[Answer], timeouts: int = 1) -> list[Verdict]:
            calls = build_calls(signature, task, some, form, state)
            try:
                return await self.pool.call(timeouts * scoring.timeout, RewardFunctions.score, number, calls, len(some))
            except WorkerLost as lost:
                return [Verdict(error=str(lost), excused=True)] * len(some)
            except CallTimedOut:
                error = f"no result within scoring.timeout={scoring.timeout:g} s"
            except CallFailed as failure:
                error = explained(str(failure), signature, task, form)
            return [Verdict(error=error)] * len(some)

        if isinstance(term.function, str) and term.function in BUILT_IN and term.function != "format":
            last = term.function in WHOLE_ANSWERS
            answers = [answer._replace(text=graded(answer, last)) for answer in answers]
        if len(answers) == 1 or (signature.one_at_a_time and not signature.is_async):
            return [(await call([answer]))[0] for answer in answers]
        verdicts = await call(answers)
        if scoring.retry and all(verdict.error for verdict in verdicts):
            return [replace(verdict, retried=True) for verdict in await _without_culprits(call, answers)]
        return verdicts

    def _combine(self, terms: list[_Term], verdicts: Sequence[Verdict], answer: Answer) -> Verdict:
        """As in TRL, a function that gives None does not apply and adds nothing."""
        retried = any(verdict.retried for verdict in verdicts)
        if failures := [(term.name, one) for term, one in zip(terms, verdicts, strict=True) if one.error]:
            name, worst = min(failures, key=lambda failure: failure[1].excused)
            return Verdict(error=f"{name}: {worst.error}", retried=retried, excused=worst.excused)
        own = None if answer.transcript is None else answer.transcript.reward
        several = len(verdicts) > 1 or (bool(verdicts) and own is not None)
        total = own if verdicts else own or 0.0
        extras = {"environment": own} if several and own is not None else {}
        for (name, term, _), verdict in zip(terms, verdicts, strict=True):
            extras |= {f"{name}/{key}" if several else key: value for key, value in verdict.extras.items()}
            if verdict.score is not None:
                total = (total or 0.0) + term.weight * verdict.score
                extras |= {name: verdict.score} if several else {}
        if total is None:
            return Verdict(error=f"{', '.join(term.name for term in terms)}: it returned None", excused=True)
        return Verdict(total, extras, retried=retried)
