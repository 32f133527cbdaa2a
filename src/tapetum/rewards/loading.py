"""A config's reward term into something to call."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tapetum.interop.swift import provide_swift
from tapetum.rewards.builtin import BUILT_IN
from tapetum.utils.secrets import expanded
from tapetum.utils.user_code import load_file


def load_reward(function: Any, kwargs: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """With the `kwargs` that are left for its calls. A class is made once, with those that its constructor names."""
    kwargs = expanded(kwargs)
    if isinstance(function, str):
        function = _find(function)
    if not inspect.isclass(function):
        return function, kwargs
    parameters = inspect.signature(function).parameters
    own = {name: value for name, value in kwargs.items() if name in parameters}
    left = {name: value for name, value in kwargs.items() if name not in parameters}
    if "args" in parameters and parameters["args"].kind != inspect.Parameter.VAR_POSITIONAL and "args" not in own:
        own["args"] = SimpleNamespace(**kwargs)  # where ms-swift's classes look for their settings
        left = {name: value for name, value in left.items() if name in inspect.signature(function.__call__).parameters}
    instance = function(**own)
    if not callable(instance):
        raise TypeError(f"the class {function.__name__} has no __call__ method")
    return instance, left


def _find(text: str) -> Callable[..., Any]:
    if text in BUILT_IN:
        if text == "math":
            BUILT_IN[text]("1", "1.0")  # loads its parser now, and not within the first timeout
        return BUILT_IN[text]
    provide_swift()
    file, _, name = text.rpartition(":")
    module = load_file(Path(file))
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        found = getattr(module, "orms", {}).get(name)  # as an ms-swift plugin registers it
    if not callable(found):
        raise LookupError(f"{file} has no function {name}")
    return found
