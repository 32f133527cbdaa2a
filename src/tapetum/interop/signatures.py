"""What a reward function's parameters say about how it wants to be called."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tapetum.interop import swift

# What a function may call the response and the row's answer. With an s, each is a list for a whole group.
RESPONSE = {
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
TRUTH = {"ground_truth", "answer", "solution", "label", "target", "reference", "gt", "gold"}
_TRL = {"completions", "completion_ids", "prompts"}


def plural(names: set[str]) -> set[str]:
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
        convention = _guess_convention(set(names), required) if convention == "auto" else convention
        return cls(
            names,
            required,
            takes_any=any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters),
            wants_environments=convention == "trl" and ("environments" in names or _mentions(function, "environments")),
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            is_swift=swift.is_plugin(function),
            convention=convention,
        )

    @property
    def one_at_a_time(self) -> bool:
        return self.convention in ("verl", "pair", "easyr1")

    @property
    def wants_image_files(self) -> bool:
        return self.takes_any or self.convention.startswith("easyr1") or "image_paths" in self.names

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
        ("pair", required & RESPONSE),
        ("pair_batch", required & plural(RESPONSE)),
    ):
        if signs:
            return convention
    return "trl"
