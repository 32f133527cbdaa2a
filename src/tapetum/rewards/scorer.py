"""Score groups in the background, by a weighted sum of reward functions."""

import os
import queue
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle

from tapetum.config.load import require, suggestion
from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.rewards.builtin import BUILT_IN
from tapetum.rewards.conventions import Answer, Signature, Verdict, build_calls
from tapetum.rewards.process import RewardProcess
from tapetum.types import Task
from tapetum.utils.log import WarnOnce

_RETRY_NOTE = (
    "Its completions were scored again one by one, and are counted in `retried`. If this reward compares the "
    "completions of a group, set scoring.retry=false."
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
    if function not in BUILT_IN and not file.endswith(".py"):
        raise UserError(
            f"reward: {function} is neither file.py:function nor built in ({', '.join(BUILT_IN)})."
            + suggestion(function, list(BUILT_IN), 0.5)
        )
    if file and not Path(file).is_file():
        raise UserError(f"reward: there is no file {file}")
    return name


class Scorer:
    def __init__(self, config: Config) -> None:
        if config.environment is None:
            require(config, "reward")
        self.config = config
        self._warn = WarnOnce()
        names = [_name(term.function) for term in config.reward]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        try:
            terms = cloudpickle.dumps(
                [(term.function, term.kwargs, term.convention or config.scoring.convention) for term in config.reward]
            )
        except Exception as error:
            raise UserError(f"reward: it cannot be sent to another process ({error}). Put it in a file.") from error
        workers = config.scoring.workers or min(8, os.cpu_count() or 1)
        self._processes = [RewardProcess(terms, config.scoring.timeout) for _ in range(workers if names else 0)]
        self._idle: queue.SimpleQueue[RewardProcess] = queue.SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(workers, "tapetum-reward")

    def wait_until_loaded(self) -> None:
        """Raises what went wrong in loading. Call it before the first `submit`."""
        self._signatures()

    def _signatures(self) -> list[Signature]:
        return self._processes[0].signatures() if self._processes else []

    def wants_environments(self) -> bool:
        """As TRL's rewards get them."""
        return any(
            one.convention == "trl" and (one.takes_any or "environments" in one.names) for one in self._signatures()
        )

    def submit(self, task: Task, answers: Sequence[Answer], step: int = 0) -> Future[list[Verdict]]:
        return self._threads.submit(self._score, task, answers, step)

    def _score(self, task: Task, answers: Sequence[Answer], step: int) -> list[Verdict]:
        if not self.names or not answers:
            return [self._combine([], answer) for answer in answers]
        process = self._idle.get()
        try:
            by_term = [self._score_term(process, term, task, answers, step) for term in range(len(self.names))]
        finally:
            self._idle.put(process)
        return [self._combine(verdicts, answer) for answer, *verdicts in zip(answers, *by_term, strict=True)]

    def _score_term(
        self, process: RewardProcess, term: int, task: Task, answers: Sequence[Answer], step: int
    ) -> list[Verdict]:
        signature = process.signatures()[term]
        form = self.config.reward[term].completions or self.config.scoring.completions
        as_messages = isinstance(task.prompt, list) and not signature.is_swift if form == "auto" else form == "messages"
        state = SimpleNamespace(global_step=step, max_steps=self.config.steps)

        def call(some: Sequence[Answer]) -> list[Verdict]:
            verdicts = process.call(term, build_calls(signature, task, some, as_messages, state), len(some))
            if signature.convention == "trl":
                verdicts = [_with_advice(verdict, as_messages) for verdict in verdicts]
            return verdicts

        name = self.names[term]
        if self.config.reward[term].function == "exact_match":  # several turns together are never the answer
            answers = [_last_turn(answer) for answer in answers]
        if len(answers) == 1 or (signature.one_at_a_time and not signature.is_async):
            verdicts = [call([answer])[0] for answer in answers]
        else:
            verdicts = call(answers)
            error = verdicts[0].error
            if error and self.config.scoring.retry and all(verdict.error for verdict in verdicts):
                # So that a completion that hangs or crashes the function does not fail its whole group.
                verdicts = [replace(call([answer])[0], retried=True) for answer in answers]
                if not all(verdict.error for verdict in verdicts):
                    self._warn.about_error(f"reward {name} failed on a group: {error}\n{_RETRY_NOTE}")
        for verdict in verdicts:
            if verdict.error:
                self._warn.about_error(f"reward {name} failed: {verdict.error}")
        return verdicts

    def _combine(self, verdicts: Sequence[Verdict], answer: Answer) -> Verdict:
        """As in TRL, a function that gives None does not apply and adds nothing."""
        retried = any(verdict.retried for verdict in verdicts)
        total = Verdict(retried=retried)
        own = None if answer.transcript is None else answer.transcript.reward
        several = len(verdicts) > 1 or (bool(verdicts) and own is not None)
        if own is not None or not verdicts:
            total.score = own or 0.0
            total.extras = {"environment": total.score} if several else {}
        for name, term, verdict in zip(self.names, self.config.reward, verdicts, strict=True):
            if verdict.error:
                return Verdict(error=f"{name}: {verdict.error}", retried=retried)
            total.extras |= {f"{name}/{key}" if several else key: value for key, value in verdict.extras.items()}
            if verdict.score is not None:
                total.score = (total.score or 0.0) + term.weight * verdict.score
                if several:
                    total.extras[name] = verdict.score
        return total if total.score is not None else Verdict(error=f"{', '.join(self.names)}: it returned None")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()
