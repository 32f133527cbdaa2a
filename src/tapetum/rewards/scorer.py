"""Score groups in the background, by a weighted sum of reward functions."""

import os
import queue
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from tapetum.config.data import RewardTerm
from tapetum.config.load import require, suggestion
from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.rewards.builtin import BUILT_IN
from tapetum.rewards.conventions import Answer, Signature, Verdict, build_calls
from tapetum.rewards.images import with_image_files
from tapetum.rewards.judge import Judge
from tapetum.rewards.process import RewardProcess
from tapetum.types import Task
from tapetum.utils.event_loop import EventLoopThread
from tapetum.utils.log import WarnOnce

_KEYS = ("data.train", "data.eval")
_BOXES_UNSET = (
    "box_iou has to know the coordinates of the rows' boxes. If they are in the original image's pixels, set "
    "data.boxes=pixels; if they are in the model's own coordinates, data.boxes=model."
)
# What Python says when code that expects messages gets text, and the other way round.
_WANTS_MESSAGES = re.compile(r"string indices must be|'str' object has no attribute 'get'|string index out of range")
_WANTS_TEXT = re.compile(r"\bMessages\b|unhashable type")


def _with_advice(verdict: Verdict, as_messages: bool) -> Verdict:
    if verdict.error and (_WANTS_TEXT if as_messages else _WANTS_MESSAGES).search(verdict.error):
        form = "text" if as_messages else "messages"
        return Verdict(error=f"{verdict.error}. If it expects completions as {form}, set scoring.completions={form}")
    return verdict


def _last_turn(answer: Answer) -> Answer:
    turns = answer.transcript.turns if answer.transcript else []
    return answer._replace(text=turns[-1]["text"]) if turns else answer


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


def _require_rewards(config: Config) -> None:
    if config.environment is not None or config.method == "sft":
        return
    unscored = {key: [name for name, terms in config.rewards(key).items() if not terms] for key in _KEYS}
    if config.teacher.path and unscored["data.eval"]:
        raise UserError("eval.reward is not set, and data.eval has no other reward to be scored with")
    if not config.teacher.path and (any(unscored.values()) or not any(map(config.rewards, _KEYS))):
        require(config, "reward")


def _without_culprits(call: Callable[[Sequence[Answer]], list[Verdict]], answers: Sequence[Answer]) -> list[Verdict]:
    """After a group's call has failed. The function may compare a group, so no score of a lone completion is used."""
    verdicts = [call([answer])[0] for answer in answers]
    candidates = [[number for number, verdict in enumerate(verdicts) if not verdict.error]]
    if not candidates[0] and not any("scoring.timeout" in str(verdict.error) for verdict in verdicts):
        # It cannot score one alone, so each is left out in turn.
        candidates = [[other for other in range(len(answers)) if other != number] for number in range(len(answers))]
    for innocent in filter(None, candidates):
        together = call([answers[number] for number in innocent])
        if len(candidates) == 1 or not all(verdict.error for verdict in together):
            for number, verdict in zip(innocent, together, strict=True):
                verdicts[number] = verdict
            break
    return verdicts


class Scorer:
    """Each set of rows has its own terms."""

    def __init__(self, config: Config, held_out_reward: list[RewardTerm] | None = None) -> None:
        """A `held_out_reward` takes the place of every held-out set's own."""
        _require_rewards(config)
        self.config = config
        self._warn = WarnOnce()
        self._functions: list[tuple[Any, dict[str, Any], str]] = []
        self._judges: list[tuple[dict[str, Any], Judge]] = []
        self._usual = self._load(config.reward)
        self._terms = {
            (key, name): self._load(held_out_reward if held_out_reward and key == "data.eval" else own)
            for key in _KEYS
            for name, own in config.rewards(key).items()
        }
        self._loop = EventLoopThread()
        try:
            terms = cloudpickle.dumps(self._functions)
        except Exception as error:
            raise UserError(f"reward: it cannot be sent to another process ({error}). Put it in a file.") from error
        workers = config.scoring.workers or min(8, os.cpu_count() or 1)
        self._processes = [
            RewardProcess(terms, config.scoring.timeout) for _ in range(workers if self._functions else 0)
        ]
        self._idle: queue.SimpleQueue[RewardProcess] = queue.SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        groups = max([workers, *(judge.settings.max_in_flight for _, judge in self._judges)])
        self._threads = ThreadPoolExecutor(groups, "tapetum-reward")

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

    def wait_until_loaded(self) -> None:
        """Raises what went wrong in loading. Call it before the first `submit`."""
        self._signatures()

    def _signatures(self) -> list[Signature]:
        return self._processes[0].signatures() if self._processes else []

    def wants_environments(self) -> bool:
        """As TRL's rewards get them."""
        return any(one.convention == "trl" and one.wants_environments for one in self._signatures())

    def vet(self, task: Task, has_images: bool) -> None:
        """Refuse a row whose reward could only be a guess."""
        for term in self._terms.get((task.key, task.set_name), self._usual):
            in_doubt = term.settings.function == "box_iou" and "boxes" not in term.settings.kwargs
            if in_doubt and has_images and self.config.data.boxes is None:
                raise UserError(_BOXES_UNSET)

    def submit(self, task: Task, answers: Sequence[Answer], step: int = 0) -> Future[list[Verdict]]:
        return self._threads.submit(self._score, task, answers, step)

    def _score(self, task: Task, answers: Sequence[Answer], step: int) -> list[Verdict]:
        self.vet(task, bool(task.images))
        terms = self._terms.get((task.key, task.set_name), self._usual)
        by_term = [self._score_term(term, task, answers, step) for term in terms] if answers else []
        return [self._combine(terms, verdicts, answer) for answer, *verdicts in zip(answers, *by_term, strict=True)]

    def _score_term(self, term: _Term, task: Task, answers: Sequence[Answer], step: int) -> list[Verdict]:
        if isinstance(term.scorer, Judge):
            verdicts = self._loop.run(term.scorer(task, answers))
        else:
            process = self._idle.get()
            try:
                signature = process.signatures()[term.scorer]
                reads_any = signature.takes_any or signature.convention.startswith("easyr1")
                with with_image_files(task, reads_any or "image_paths" in signature.names) as with_files:
                    verdicts = self._call(process, term, term.scorer, with_files, answers, step)
            finally:
                self._idle.put(process)
        for verdict in verdicts:
            if verdict.error:
                self._warn.about_error(f"reward {term.name} failed: {verdict.error}")
        return verdicts

    def _call(
        self, process: RewardProcess, term: _Term, number: int, task: Task, answers: Sequence[Answer], step: int
    ) -> list[Verdict]:
        signature = process.signatures()[number]
        form = term.settings.completions or self.config.scoring.completions
        as_messages = isinstance(task.prompt, list) and not signature.is_swift if form == "auto" else form == "messages"
        state = SimpleNamespace(global_step=step, max_steps=self.config.steps)

        def call(some: Sequence[Answer]) -> list[Verdict]:
            verdicts = process.call(number, build_calls(signature, task, some, as_messages, state), len(some))
            if signature.convention == "trl":
                verdicts = [_with_advice(verdict, as_messages) for verdict in verdicts]
            return verdicts

        if term.settings.function == "exact_match":  # several turns together are never the answer
            answers = [_last_turn(answer) for answer in answers]
        if len(answers) == 1 or (signature.one_at_a_time and not signature.is_async):
            verdicts = [call([answer])[0] for answer in answers]
        else:
            verdicts = call(answers)
            if self.config.scoring.retry and all(verdict.error for verdict in verdicts):
                verdicts = [replace(verdict, retried=True) for verdict in _without_culprits(call, answers)]
        return verdicts

    def _combine(self, terms: list[_Term], verdicts: Sequence[Verdict], answer: Answer) -> Verdict:
        """As in TRL, a function that gives None does not apply and adds nothing."""
        retried = any(verdict.retried for verdict in verdicts)
        total = Verdict(retried=retried)
        own = None if answer.transcript is None else answer.transcript.reward
        several = len(verdicts) > 1 or (bool(verdicts) and own is not None)
        if own is not None or not verdicts:
            total.score = own or 0.0
            total.extras = {"environment": total.score} if several else {}
        if failures := [(term.name, one) for term, one in zip(terms, verdicts, strict=True) if one.error]:
            name, worst = min(failures, key=lambda failure: failure[1].excused)
            return Verdict(error=f"{name}: {worst.error}", retried=retried, excused=worst.excused)
        for (name, term, _), verdict in zip(terms, verdicts, strict=True):
            total.extras |= {f"{name}/{key}" if several else key: value for key, value in verdict.extras.items()}
            if verdict.score is not None:
                total.score = (total.score or 0.0) + term.weight * verdict.score
                if several:
                    total.extras[name] = verdict.score
        if total.score is None:
            return Verdict(error=f"{', '.join(term.name for term in terms)}: it returned None", excused=True)
        return total

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()
        for _, judge in self._judges:
            self._loop.run(judge.close())
        self._loop.close()
