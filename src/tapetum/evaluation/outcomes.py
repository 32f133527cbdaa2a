"""The figures of scored episodes, for a training step or an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tapetum.errors import UserError
from tapetum.types import Group, Verdict


class Outcome(NamedTuple):
    """All that the metrics need of an episode, which itself may hold many images."""

    verdict: Verdict
    figures: dict[str, float]


def outcomes(groups: Iterable[Group]) -> list[Outcome]:
    found = []
    for group in groups:
        for episode, verdict in zip(group.episodes, group.verdicts, strict=True):
            figures: dict[str, float] = {"length": episode.length, "truncated": episode.truncated}
            if (transcript := episode.transcript) is not None:
                figures["turns"] = sum(turn["role"] == "assistant" for turn in transcript.turns)
                figures |= {"tool_calls": transcript.calls, "tool_errors": transcript.call_errors}
                figures["environment_seconds"] = transcript.waited
            found.append(Outcome(verdict, figures))
    return found


def reward_metrics(results: Sequence[Outcome], lowest: float | None = None) -> dict[str, Any]:
    """An evaluation counts every failure as `lowest`. In each term, a failure counts as the term's lowest, or 0."""
    verdicts = [result.verdict for result in results]
    terms = defaultdict(list)
    for verdict in verdicts:
        for name, value in verdict.extras.items():
            terms[f"reward/{name}"].append(value)
    counted = [verdict for verdict in verdicts if verdict.score is not None or lowest is not None]
    rewards = [lowest or 0.0 if verdict.score is None else verdict.score for verdict in counted]
    unscored = sum(verdict.error is not None or verdict.cut_off for verdict in counted)
    cut_off = sum(verdict.cut_off for verdict in verdicts)
    return {
        "reward": fmean(rewards) if rewards else None,
        **{name: fmean(values + unscored * [min(0, *values)]) for name, values in terms.items()},
        "failed": sum(verdict.error is not None for verdict in verdicts),
        **({"cut_off": cut_off} if cut_off else {}),
        "retried": sum(verdict.retried for verdict in verdicts),
        **{name: fmean(result.figures[name] for result in results) for name in results[0].figures},
    }


def require_a_reward(results: Sequence[Outcome]) -> None:
    errors = Counter(result.verdict.error for result in results)
    if None not in errors:
        cause = str(errors.most_common(1)[0][0])
        key = cause.partition(": ")[0] if cause.startswith(("environment: ", "agent: ")) else "reward"
        raise UserError(f"{key}: every completion failed. {cause.removeprefix(f'{key}: ')}")


def named(name: str | None, figures: dict[str, Any]) -> dict[str, Any]:
    """A set's figures, under its name if it has one."""
    return {} if name is None else {f"{name}/{key}": value for key, value in figures.items()}
