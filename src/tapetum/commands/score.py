"""`tapetum score`: rewards for responses that are already written."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from tapetum.config.schema import Config
from tapetum.data.rows import RowReader
from tapetum.data.tables import Table, open_table
from tapetum.errors import RowError, UserError, as_text, brief
from tapetum.interop.cells import cell_named
from tapetum.interop.rows import Reading, read_example, usual_answer_form
from tapetum.rewards.scorer import Scorer
from tapetum.types import Answer, RowImage, Task
from tapetum.utils.event_loop import EventLoopThread, in_order

if TYPE_CHECKING:  # it imports torch, which takes seconds
    from tapetum.data.prompts import PromptBuilder


class _Written(NamedTuple):
    where: str
    task: Task  # whose columns are printed again
    answer: Answer


def _builder(config: Config) -> "PromptBuilder | None":
    if config.model.path is None:
        return None
    from tapetum.data.prompts import PromptBuilder
    from tapetum.model.files.pretrained import Pretrained
    from tapetum.trainer.resolve import resolve

    config = resolve(config)
    return PromptBuilder(Pretrained(config.model), config.data.reading())


def _from_record(record: dict[str, Any]) -> Iterator[tuple[Task, Answer]]:
    """A line of a run's `rollouts/` or `evaluations/`, or of `tapetum eval`. Each completion becomes a row."""
    answer = json.loads(record["answer"]) if record.get("answer_is_json") else record.get("answer")
    sizes = zip(record.get("image_sizes", ()), record.get("box_extents", ()), strict=True)
    images = tuple(RowImage(None, _not_kept, size, size, extent) for size, extent in sizes)
    for completion in record["completions"]:
        row: dict[str, Any] = {key: record[key] for key in ("row", "set") if key in record}
        task = Task(record["prompt"], answer, {**row, "answer": answer, "response": completion["text"]}, images)
        yield task, Answer(completion["text"], completion.get("ids"), opened=bool(record.get("in_thought")))


def _not_kept() -> None:
    raise UserError("reward: it reads the images, of which a run keeps only thumbnails. Use tapetum eval.")


def _from_row(
    table: Table, index: int, config: Config, reading: Reading, builder: "PromptBuilder | None"
) -> Iterator[tuple[Task, Answer]]:
    row, folder = table.read(index)
    column = config.data.columns.response or "response"
    response = cell_named(row, column)
    if response is None and column.lower() not in {str(name).strip().lower() for name in row}:
        if row.keys() >= {"row", "prompt", "completions"}:
            yield from _from_record(row)
            return
        raise RowError(f"no text under {column}; the columns are {brief(list(row))}")
    example = read_example(row, config.data, reading)
    task = example.task
    if builder is not None and example.images:
        task = builder.problem(index, RowReader(config.data, reading)(row, folder)).task
    elif config.data.boxes == "pixels" and builder is None and any(one.function == "box_iou" for one in config.reward):
        raise UserError("data.boxes=pixels needs model.path, whose coordinates the responses are in")
    yield (
        task,
        Answer(
            "" if response is None else as_text(response),
            row.get("completion_ids"),
            opened=row.get("in_thought") is True,
        ),
    )


def score(path: str, config: Config, show: Callable[[str], None]) -> None:
    """With `model.path`, its tokenizer gives the ids, and its processor the images' sizes."""
    builder = _builder(config)
    table = open_table(path, "responses")
    reading = Reading(needs_prompt=False, answer_form=usual_answer_form(table.head(), config.data))
    written = []
    for index in range(len(table)):
        try:
            for task, answer in _from_row(table, index, config, reading, builder):
                if answer.ids is None and builder is not None:
                    answer = answer._replace(ids=builder.tokenizer(answer.text, add_special_tokens=False)["input_ids"])
                written.append(_Written(table.where(index), task, answer))
        except RowError as error:
            raise UserError(f"{table.where(index)}: {error}") from None
    scorer = Scorer(config)
    errors = []

    async def score_all() -> None:
        await scorer.load()
        rows = iter(written)
        async for (verdict,) in in_order((scorer.score(one.task, [one.answer]) for one in written), 64):
            where, task, _ = next(rows)
            line = {
                **task.columns,
                "reward": verdict.score,
                **{f"reward/{name}": value for name, value in verdict.extras.items()},
            }
            if verdict.error:
                errors.append(f"{where}: {verdict.error}")
                line["error"] = verdict.error
            show(json.dumps(line, default=str))

    with closing(scorer.pool), closing(EventLoopThread()) as thread:
        thread.run(score_all())
    if len(errors) == len(written):
        raise UserError(f"reward: every row failed. {errors[0]}")
