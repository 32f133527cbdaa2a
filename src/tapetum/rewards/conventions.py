"""How TRL, verl, EasyR1, ms-swift and R1-V call a reward function, and what they accept back."""

import inspect
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from tapetum.errors import brief
from tapetum.rewards.images import image_facts
from tapetum.types import RowImage, Task, Transcript, Verdict

# What a function may call the response and the row's answer. With an s, each is a list for a whole group.
_RESPONSE = {
    "solution_str",
    "predict_str",
    "predict",
    "prediction",
    "pred",
    "model_output",
    "response",
    "completion",
    "output",
}
_TRUTH = {"ground_truth", "answer", "solution", "label", "target", "reference", "gt", "gold"}
_TRL = {"completions", "completion_ids", "prompts"}
_IN_ORDER = {
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
    "pair": ("solution_str", "ground_truth"),
}


class Answer(NamedTuple):
    text: str
    ids: list[int] | None  # None where `tapetum score` has no tokenizer
    transcript: Transcript | None = None  # of an episode of several turns, whose `text` is all that was sampled

    def prompt(self, task: Task) -> str | list[dict[str, Any]]:
        """The row's prompt, with the text that its environment's `reset` added."""
        added = self.transcript.opening if self.transcript else ""
        if isinstance(task.prompt, str) or not added:
            return "\n".join(filter(None, [task.prompt, added])) if isinstance(task.prompt, str) else task.prompt
        *earlier, last = task.prompt
        if last["role"] != "user":
            return [*task.prompt, {"role": "user", "content": added}]
        more = added if isinstance(last["content"], str) else [{"type": "text", "text": added}]
        return [*earlier, {**last, "content": last["content"] + more}]

    @property
    def opening_images(self) -> tuple[RowImage, ...]:
        return self.transcript.opening_images if self.transcript else ()


class Messages(list[dict[str, Any]]):
    """A completion as TRL's messages. `in` and `==` with a string read its text, where a list would just say no."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(
            answer.transcript.messages if answer.transcript else [{"role": "assistant", "content": answer.text}]
        )
        self.text = answer.text

    def __contains__(self, item: object) -> bool:
        return item in self.text if isinstance(item, str) else super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        return self.text == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _plural(names: set[str]) -> set[str]:
    return {f"{name}s" for name in names}


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]  # without those that the config's `kwargs` give
    required: frozenset[str]
    takes_any: bool
    wants_environments: bool
    is_async: bool
    is_swift: bool  # ms-swift's completions are text, whatever the row's prompt is
    convention: str

    @classmethod
    def of(cls, function: Callable[..., Any], given: Mapping[str, Any], convention: str) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in given]
        names = tuple(parameter.name for parameter in named)
        required = frozenset(parameter.name for parameter in named if parameter.default is parameter.empty)
        return cls(
            names,
            required,
            takes_any=any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters),
            wants_environments="environments" in names or _mentions(function, "environments"),
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            is_swift=any(base.__name__ in ("ORM", "AsyncORM") for base in type(function).__mro__),
            convention=_guess_convention(set(names), required) if convention == "auto" else convention,
        )

    @property
    def one_at_a_time(self) -> bool:
        return self.convention in ("verl", "pair", "easyr1")

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_any or name in self.names}


def _mentions(function: Any, key: str) -> bool:
    """Whether its code, or a function's that it uses, could take that key from its `**kwargs`."""
    unseen = [function]
    seen = set()
    while unseen:
        item = unseen.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, CodeType):
            if key in item.co_consts or key in item.co_varnames:
                return True
            unseen += [constant for constant in item.co_consts if isinstance(constant, CodeType)]
        elif inspect.isfunction(item):
            used = inspect.getclosurevars(item)
            near = [one for one in used.globals.values() if getattr(one, "__module__", None) == item.__module__]
            unseen += [item.__code__, *filter(callable, [*near, *used.nonlocals.values()])]
        else:
            members = [method for owner in type(item).__mro__ for method in vars(owner).values()]
            wrapped = [getattr(item, name) for name in ("func", "__func__", "__wrapped__") if hasattr(item, name)]
            unseen += [*wrapped, *filter(inspect.isfunction, members)]
    return False


def _guess_convention(names: set[str], required: frozenset[str]) -> str:
    for convention, signs in (
        ("verl", names & {"solution_str"}),
        ("easyr1", names & {"reward_input"}),
        ("easyr1_batch", names & {"reward_inputs"}),
        ("trl", names & _TRL),
        ("verl_batch", names & {"solution_strs"}),
        ("pair", required & _RESPONSE),
        ("pair_batch", required & _plural(_RESPONSE)),
    ):
        if signs:
            return convention
    return "trl"


def build_calls(
    signature: Signature, task: Task, answers: Sequence[Answer], as_messages: bool, state: SimpleNamespace
) -> list[dict[str, Any]]:
    """Keyword arguments: a call for each answer, or one call for them all."""
    if signature.convention == "trl":
        return [_trl_call(signature, task, answers, as_messages, state)]
    if signature.convention.startswith("easyr1"):
        inputs = [{"response": answer.text, "ground_truth": task.answer} for answer in answers]
        for one, answer in zip(inputs, answers, strict=True):
            one |= {} if answer.ids is None else {"response_length": len(answer.ids)}
        inputs = [one | image_facts(task) for one in inputs] if task.images else inputs
        return [{"reward_input": one} for one in inputs] if signature.one_at_a_time else [{"reward_inputs": inputs}]
    calls = [_verl_call(signature, task, answer) for answer in answers]
    if signature.one_at_a_time:
        return calls
    return [{name: [call[name] for call in calls] for name in calls[0]}]


def _lowered(task: Task) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in task.columns.items()}


def _conversation(task: Task, answer: Answer) -> list[dict[str, Any]]:
    prompt = answer.prompt(task)
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return [*asked, *Messages(answer)]


def _verl_call(signature: Signature, task: Task, answer: Answer) -> dict[str, Any]:
    """A parameter is filled by its name, or else, if it is required, from a column or by its place."""
    kind, _, batch = signature.convention.partition("_")
    columns = _lowered(task)
    values = {
        "data_source": columns.get("data_source"),
        "solution_str": answer.text,
        "ground_truth": task.answer,
        "extra_info": columns.get("extra_info") or {},
    }
    facts = image_facts(task)
    call = {}
    used = set()
    unknown = []
    for place, name in enumerate(signature.names):
        meaning = name.removesuffix("s") if batch else name
        if name in signature.required and meaning in _RESPONSE | _TRUTH:
            meaning = "solution_str" if meaning in _RESPONSE else "ground_truth"
        if meaning in values:
            call[name] = values[meaning]
            used.add(meaning)
        elif meaning == "conversation" and meaning not in columns:
            call[name] = _conversation(task, answer)
        elif name in facts and name not in columns:
            call[name] = facts[name]
        elif name in signature.required:
            unknown.append((place, name))
    for place, name in unknown:
        if name.lower() in columns and "solution_str" in used:
            call[name] = columns[name.lower()]
        elif place < len(_IN_ORDER[kind]) and _IN_ORDER[kind][place] not in used:
            call[name] = values[_IN_ORDER[kind][place]]
    if signature.takes_any and kind == "verl":
        call |= {f"{name}s" if batch else name: value for name, value in values.items() if name not in used}
    return call


def _trl_call(
    signature: Signature, task: Task, answers: Sequence[Answer], as_messages: bool, state: SimpleNamespace
) -> dict[str, Any]:
    lowered = _lowered(task)
    columns = {str(name): value for name, value in task.columns.items() if name != "prompt"}
    columns |= {
        name: lowered[name.lower()] for name in signature.names if name not in columns and name.lower() in lowered
    }
    # A verl row may have an `answer` column beside its ground truth, and a function that asks for it gets it.
    if task.answer is not None and (lowered.get("answer") is None or "reward_model" not in lowered):
        columns["answer"] = task.answer
    if task.answer is not None:
        columns |= dict.fromkeys(signature.required & (_TRUTH | _plural(_TRUTH)) - columns.keys(), task.answer)
    facts = {name: value for name, value in image_facts(task).items() if task.images or name in signature.names}
    offered = {
        **{name: [value] * len(answers) for name, value in {**facts, **columns}.items()},
        "prompts": [answer.prompt(task) for answer in answers],
        "completions": [Messages(answer) if as_messages else answer.text for answer in answers],
        "trainer_state": state,
    }
    if answers[0].ids is not None:
        offered["completion_ids"] = [answer.ids for answer in answers]
    if "conversation" in signature.names and "conversation" not in columns:
        offered["conversation"] = [_conversation(task, answer) for answer in answers]
    if all(snapshots := [answer.transcript and answer.transcript.snapshot for answer in answers]):
        offered["environments"] = snapshots
    if signature.is_swift:
        offered["messages"] = [_conversation(task, answer) for answer in answers]
        offered |= {"response_token_ids": offered["completion_ids"]} if "completion_ids" in offered else {}
    return signature.accepted(offered)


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
    if isinstance(value, tuple) and value:  # as verl reads a score that comes with details
        value = value[0]
    if isinstance(value, Mapping):
        key = next((key for key in ("score", "overall") if key in value), None)
        if key is None:
            return Verdict(error=f"it returned the keys {brief(list(value))}, without score or overall")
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
