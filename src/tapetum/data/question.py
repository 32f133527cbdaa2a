"""`data.template`, which words a row's question."""

import os
import re
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tapetum.errors import RowError, UserError, brief

_FILE_NAME = re.compile(r"[\w./~-]*[./][\w-]+|.*\.(jinja2?|j2|txt)", re.ASCII)


class QuestionTemplate:
    """A Jinja file or text. Text without Jinja is the whole question, for rows that have none."""

    def __init__(self, given: str) -> None:
        is_jinja = "{{" in given or "{%" in given
        self.is_plain = not (is_jinja or os.path.isfile(given) or _FILE_NAME.fullmatch(given))
        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
        try:
            self.text = given if is_jinja or self.is_plain else Path(given).read_text("utf-8-sig")
            source = "" if self.is_plain else self.text
            self.jinja = jinja.from_string(source)
            variables = find_undeclared_variables(jinja.parse(source))
        except (OSError, ValueError, TemplateError) as error:
            raise UserError(f"data.template must be a Jinja file, or text with {{{{ content }}}}: {error}") from error
        self.columns = variables - {"content"}
        self.stands_alone = "content" not in variables

    def __call__(self, content: str, values: dict[str, Any]) -> str:
        for name in re.findall(r"(?<!\w)\{(\w+)\}", self.text) if self.is_plain else ():
            if name in values:
                raise RowError(f"data.template must be Jinja to show a column, as in {{{{ {name} }}}}")
        if self.is_plain and content.replace("<image>", "").strip():
            raise RowError("data.template has no {{ content }}, so the row's own question would be lost")
        try:
            return self.text if self.is_plain else self.jinja.render({**values, "content": content})
        except Exception as error:  # a template may do any arithmetic on the row
            raise RowError(f"data.template: {brief(str(error), 300)}") from None
