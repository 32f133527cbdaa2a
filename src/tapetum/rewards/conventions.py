"""How TRL, verl and EasyR1 call a reward function, and what they accept back."""

import inspect
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from tapetum.types import Task


class Answer(NamedTuple):
    text: str
    ids: list[int]


@dataclass
class Verdict:
    score: float | None = None  # None without an error: the function does not apply to this row
    extras: dict[str, float] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True)
class Signature:
    names: frozenset[str]
    takes_any: bool
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        names = frozenset(p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return cls(names, any(p.kind == p.VAR_KEYWORD for p in parameters), is_async)

    @property
    def one_at_a_time(self) -> bool:
        return bool(self.names & {"solution_str", "reward_input"})

    @property
    def is_trl(self) -> bool:
        return not self.one_at_a_time and "reward_inputs" not in self.names

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_any or name in self.names}


def build_calls(
    signature: Signature, task: Task, answers: Sequence[Answer], step: int, steps: int
) -> list[dict[str, Any]]:
    """Keyword arguments: a call for each answer, or one call for them all."""
    lowered = {str(name).strip().lower(): value for name, value in task.columns.items()}
    if "solution_str" in signature.names:
        row = {
            "data_source": lowered.get("data_source"),
            "ground_truth": task.answer,
            "extra_info": lowered.get("extra_info") or {},
        }
        return [signature.accepted({**row, "solution_str": answer.text}) for answer in answers]
    if not signature.is_trl:
        inputs = [{"response": a.text, "response_length": len(a.ids), "ground_truth": task.answer} for a in answers]
        return [{"reward_input": one} for one in inputs] if signature.one_at_a_time else [{"reward_inputs": inputs}]
    columns = {str(name): value for name, value in task.columns.items() if name != "prompt"}
    columns |= {name: lowered[name.lower()] for name in signature.names - columns.keys() if name.lower() in lowered}
    if task.answer is not None:
        columns["answer"] = task.answer
    chat = isinstance(task.prompt, list)
    offered = {
        **{name: [value] * len(answers) for name, value in {**columns, "prompts": task.prompt}.items()},
        "completions": [[{"role": "assistant", "content": a.text}] if chat else a.text for a in answers],
        "completion_ids": [answer.ids for answer in answers],
        "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
    }
    return [signature.accepted(offered)]


def open_images(value: Any) -> Any:
    """TRL's functions get PIL images where a dataset stores their bytes."""
    if isinstance(value, list):
        return [open_images(item) for item in value]
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):
        from PIL import Image

        return Image.open(io.BytesIO(value["bytes"]))
    return value


def _finite(value: Any) -> float | None:
    try:
        return number if not isinstance(value, str | bytes) and math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def read_verdict(value: Any) -> Verdict:
    extras = {}
    if isinstance(value, Mapping):
        key = next((key for key in ("score", "overall") if key in value), None)
        if key is None:
            return Verdict(error=f"it returned the keys {list(value)}, without score or overall")
        extras = {str(name): number for name in value if name != key and (number := _finite(value[name])) is not None}
        value = value[key]
    if value is not None and _finite(value) is None:
        return Verdict(error=f"it returned {value!r:.80}, which is not a finite number")
    return Verdict(_finite(value), extras)


def read_verdicts(values: Any, count: int) -> list[Verdict]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        return [
            Verdict(error=f"it must return a list with a value for each of {count} completions, not {values!r:.80}")
        ] * count
    return [read_verdict(value) for value in values]
