"""A user's own advantage or loss, called with the arguments that it names."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from tapetum.errors import UserError
from tapetum.utils.user_code import describe_error, load_function


class CustomFunction:
    """`key` is its config key, and `offered` what it may ask for."""

    def __init__(self, function: str | Callable[..., Any], key: str, offered: Collection[str]) -> None:
        self.key = key
        self.function = load_function(function, key)
        parameters = inspect.signature(self.function).parameters.values()
        self.named = {parameter.name for parameter in parameters}
        self._takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        for parameter in parameters:
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not variadic and parameter.name not in offered:
                raise UserError(f"{key}: it asks for {parameter.name}, and can have {', '.join(offered)}")

    def __call__(self, arguments: dict[str, Any]) -> Any:
        try:
            return self.function(**{name: x for name, x in arguments.items() if self._takes_any or name in self.named})
        except Exception as error:
            raise UserError(f"{self.key}: {describe_error(error)}") from error
