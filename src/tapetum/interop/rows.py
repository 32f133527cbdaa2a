"""A row in any tool's layout into one `Example`."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tapetum.chat.messages import Message, text_of
from tapetum.config.data import DataConfig
from tapetum.errors import RowError, as_text, brief
from tapetum.interop import gemini, hub, llama_factory, logs, pairs, swift
from tapetum.interop.cells import Columns, from_json, present, without
from tapetum.interop.messages import chat_messages, read_turns, spells_turns, tool_schemas
from tapetum.types import ListText, Task

_CONVERSATIONS = ["messages", "conversations", "conversation"]
USUAL_NAMES = {
    "prompt": ["prompt", "problem", "question", *_CONVERSATIONS, "query", "instruction", "contents", "texts", "input"],
    "images": ["images", "decoded_image", "image", "pdf"],
    "videos": ["videos", "video"],
    "answer": ["reward_model.ground_truth", "answer", "solution", "ground_truth"],
    "response": ["response", "completion", "output"],
    "chosen": ["chosen", "chosen_response", "preferred_output"],
    "rejected": [
        "rejected",
        "rejected_response",
        "rejected_messages",
        "rejected_conversations",
        "non_preferred_output",
    ],
}
_QUESTIONS = ("prompt", "problem", "question")  # beside which a column may well be about the subject


class Reading(NamedTuple):
    """What is wanted of a row."""

    replies: int = 0  # none, one to learn, or a chosen and a rejected one
    teacher: bool = False  # `teacher_prompt` and `teacher_images` stand in for the student's
    needs_prompt: bool = True  # an environment may give it
    answer_form: hub.AnswerForm | None = None  # the set's, for rows that leave theirs open


_AS_PROMPT = Reading()


@dataclass(frozen=True)
class Example:
    task: Task
    turns: list[Message]  # the whole conversation, in OpenAI's form. Replies that end it are left out unless asked for
    images: Any  # a cell, or cells by their numbers
    videos: Any
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # of the chat template
    objects: dict[str, Any] | None
    roles: dict[str, list[str]]  # the columns that filled each
    rejected: "Example | None" = None  # of a preference pair, whose chosen conversation is in `turns`


def names_for(role: str, config: DataConfig) -> list[str]:
    chosen = getattr(config.columns, role)
    return USUAL_NAMES[role] if chosen is None else [chosen]


def usual_answer_form(rows: Iterable[dict[str, Any]], config: DataConfig) -> hub.AnswerForm | None:
    forms: Counter[hub.AnswerForm] = Counter()
    for values in rows:
        row = Columns(values, config.ignore)
        answer = row.take("answer", *names_for("answer", config))
        if form := hub.only_form(hub.answer(row) if answer is None else answer, row):
            forms[form] += 1
    return forms.most_common(1)[0][0] if forms else None


def read_example(
    values: dict[str, Any], config: DataConfig, reading: Reading = _AS_PROMPT, in_template: Collection[str] = ()
) -> Example:
    """Columns that are `in_template` are not added to the prompt a second time."""
    row = _columns(values, config)
    extras = Columns(row.values, [*config.ignore, *in_template])
    extras.roles = row.roles
    replies = reading.replies
    column = _prompt_column(row, config, replies)
    paired = _paired(row, config) if replies == 2 or column is None else {}
    turns = pairs.own_prompt(row.get(column or ""), paired, row) or read_turns(row.take("prompt", column) or "")
    if column == "instruction" and isinstance(turns, str):
        turns = llama_factory.with_input(turns, extras)
    prompt, last = _without_last_reply(turns)
    if reading.teacher:
        prompt = _teacher_prompt(prompt, row)
    answer = row.take("answer", *names_for("answer", config))
    answer = answer.items if isinstance(answer, ListText) else answer
    if answer is None and last:
        answer = text_of(chat_messages(last, config.ignore)[0]) or None
    elif answer is None and config.columns.answer is None and not replies:
        answer = hub.answer(row)
    earlier = []
    if isinstance(prompt, str):
        prompt, answer = hub.with_options(prompt, answer, extras, reading.answer_form)
        earlier = llama_factory.history(extras, required=column in ("query", "instruction"))
    conversation = [*earlier, *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)]
    system = _system(extras, column) if conversation and conversation[0]["role"] != "system" else []
    if replies and "chosen" not in paired:
        last = last or _response(row.take("response", *names_for("response", config)))
    _refuse_what_would_be_lost(row, replies)
    images = row.take("images", *["teacher_images"] * reading.teacher, *names_for("images", config))
    if images is None and config.columns.images is None:
        images = Numbered(hub.numbered_images(row))
    videos = row.take("videos", *names_for("videos", config))
    if isinstance(images, Numbered) and not images and videos is None and isinstance(prompt, str):
        has_an_empty_one = any(str(name).strip().lower() in USUAL_NAMES["images"] for name in row.values)
        images = images if has_an_empty_one else hub.image_by_path(row)
    name = row.first(["tools", "functions"])
    if tools := tool_schemas(row.get(name)) if name else []:
        row.take("tools", name)
    task = Task(prompt, answer, values)
    turns = swift.with_tagged_images([*system, *conversation, *(last if replies else ())])
    example = Example(task, turns, images, videos, tools, _variables(row), swift.declared_objects(row), row.roles)
    if replies < 2:
        return example
    both = pairs.conversations(conversation, last, paired, row)
    chosen, rejected = (swift.with_tagged_images([*system, *one]) for one in both)
    other = replace(example, turns=rejected, images=row.take("images", "rejected_images") or images)
    return replace(example, turns=chosen, rejected=other)


def _columns(values: dict[str, Any], config: DataConfig) -> Columns:
    """Those of a logged request count as the row's, unless that has a prompt of its own."""
    row = Columns(pairs.unpacked(values), config.ignore)
    name = logs.request_column(values)
    if name is not None and row.first(names_for("prompt", config)) in (None, name) and row.get(name) is not None:
        row.values = present(row.take("request", name)) | present(without(row.values, name))
    return row


def _paired(row: Columns, config: DataConfig) -> pairs.Paired:
    found = {role: row.first(names_for(role, config)) for role in ("chosen", "rejected")}
    return {
        role: (name, pairs.transcript(row.get(name)) or _response(row.get(name)))
        for role, name in found.items()
        if name
    }


def _teacher_prompt(prompt: str | list[Message], row: Columns) -> str | list[Message]:
    """As in ms-swift, text takes the place of the last user message's."""
    if row.get("teacher_prompt") in (None, ""):
        return prompt
    given = read_turns(row.take("prompt", "teacher_prompt"))
    if isinstance(prompt, str) or not isinstance(given, str):
        return _without_last_reply(given)[0]
    place = max((place for place, turn in enumerate(prompt) if turn["role"] == "user"), default=len(prompt) - 1)
    return [*prompt[:place], swift.with_text(prompt[place], given), *prompt[place + 1 :]]


class Numbered(dict[int, Any]):
    """Images from columns such as `image_1`."""


def _prompt_column(row: Columns, config: DataConfig, replies: int) -> str | None:
    """Supervised sets often repeat a conversation's first question in a column of its own."""
    names = names_for("prompt", config)
    if replies and config.columns.prompt is None and row.first(names_for("response", config)) is None:
        names = [*_CONVERSATIONS, *names]
    return row.first(names)


def _without_last_reply(turns: str | list[Message]) -> tuple[str | list[Message], list[Message]]:
    end = len(turns)
    while isinstance(turns, list) and end and turns[end - 1]["role"] == "assistant":
        end -= 1
    return (turns, []) if isinstance(turns, str) else (turns[:end], turns[end:])


def _system(row: Columns, column: str | None) -> list[Message]:
    names = ["system", "system_prompt", "systemInstruction", "system_instruction"] + ["instructions"] * (
        column == "input"
    )
    name = row.first(name for name in names if row.get(name) != "")
    cell = row.get(name) if name else None
    is_a_word = not isinstance(cell, str | list | dict) or (
        isinstance(cell, str) and cell.isascii() and " " not in cell
    )
    if cell is None or (column in _QUESTIONS and is_a_word):  # as in "system": "nervous"
        return []
    row.take("system", name)
    turn = gemini.turns(cell)[0] if isinstance(cell, dict) and "parts" in cell else {"content": cell}
    return [{**turn, "role": "system"}]


def _response(cell: Any) -> list[Message]:
    cell = logs.unwrapped_reply(cell)
    if isinstance(cell, dict) and cell.keys() & {"role", "from"} and cell.keys() & {"content", "value"}:
        cell = [cell]
    turns = [] if cell is None else read_turns(cell) if spells_turns(cell) else as_text(cell)
    return [{"role": "assistant", "content": turns}] if isinstance(turns, str) else turns


def _variables(row: Columns) -> dict[str, Any]:
    """TRL and ms-swift give the template's variables as an object, and verl has a column for one of them."""
    variables = from_json(row.take("template variables", "chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise RowError(f"chat_template_kwargs must be a JSON object, and is {brief(variables)}")
    if (thinking := row.take("template variables", "enable_thinking")) is not None:
        variables["enable_thinking"] = str(thinking).lower() in ("true", "1")
    return variables


def _refuse_what_would_be_lost(row: Columns, replies: int) -> None:
    """These change a row's sample in the tool that it was written for."""
    faults = {name: "holds sound, which is not supported" for name in ("audios", "audio") if row.get(name)}
    if row.get("mm_processor_kwargs"):
        faults["mm_processor_kwargs"] = "is not read. Use model.processor, or options beside an image"
    for name in ("label", "kto_tag") if replies else ():
        if row.get(name) is False:
            faults[name] = "is false, which marks a reply as one to avoid"
    for name, fault in faults.items():
        raise RowError(f"the column {name} {fault}. To train without it, set data.ignore={name}")
