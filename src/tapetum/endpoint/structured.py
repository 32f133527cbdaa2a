"""A reply that has to be JSON. The model is told so and samples freely, and its reply is then checked."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from pydantic_core import from_json

from tapetum.chat.thoughts import unfenced_answer
from tapetum.errors import brief

if TYPE_CHECKING:
    from jsonschema_rs import Validator

MAX_SCHEMA = 2**16  # characters


class NamedSchema(BaseModel):
    description: str | None = None
    body: dict[str, Any] = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field of that name go together")
        if len(self.instruction) > MAX_SCHEMA:
            raise ValueError(f"a schema may have {MAX_SCHEMA} characters")
        if self.wants_json:
            self._validator  # noqa: B018 (a schema that is none is refused before a turn is spent on it)
        return self

    @property
    def wants_json(self) -> bool:
        return self.type != "text"

    @cached_property
    def instruction(self) -> str:
        if (named := self.json_schema) is None:
            return "Give your final answer as one JSON object, and nothing else." if self.wants_json else ""
        lines = ["Give your final answer as JSON that fits this schema, and nothing else.", named.description]
        return "\n".join(filter(None, [*lines, json.dumps(named.body, ensure_ascii=False)]))

    @cached_property
    def _validator(self) -> "Validator":
        """As with OpenAI, only a strict schema binds the reply."""
        from jsonschema_rs import validator_for

        if self.json_schema is None:
            return validator_for({"type": "object"})
        return validator_for(self.json_schema.body if self.json_schema.strict else {}, offline=True)

    def read(self, reply: str) -> str:
        """Its JSON, without any thought or code fence. A ValueError says why there is none."""
        text = unfenced_answer(reply)
        try:
            value = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise ValueError(f"is not JSON ({error})") from None
        if fault := next(self._validator.iter_errors(value), None):
            raise ValueError(f"does not fit the schema ({brief(fault.message, 200)})")
        return text
