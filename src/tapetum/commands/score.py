"""`tapetum score`: rewards for responses that are already written."""

import json
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from tapetum.config.schema import Config
from tapetum.data.cells import cell_named, find
from tapetum.data.rows import RowReader, read_task
from tapetum.data.tables import open_table
from tapetum.errors import RowError, UserError, brief
from tapetum.rewards.conventions import Answer
from tapetum.rewards.scorer import Scorer
from tapetum.utils.event_loop import EventLoopThread, in_order

if TYPE_CHECKING:  # it imports torch, which takes seconds
    from tapetum.data.prompts import PromptBuilder


def _builder(config: Config) -> "PromptBuilder | None":
    if config.model.path is None:
        if config.data.boxes == "pixels" and any(term.function == "box_iou" for term in config.reward):
            raise UserError("data.boxes=pixels needs model.path, whose coordinates the responses are in")
        return None
    from tapetum.data.prompts import PromptBuilder
    from tapetum.model.files.pretrained import Pretrained
    from tapetum.trainer.resolve import resolve

    config = resolve(config)
    return PromptBuilder(Pretrained(config.model), config.data.reading())


def score(path: str, config: Config, show: Callable[[str], None]) -> None:
    """With `model.path`, its tokenizer gives the ids, and its processor the images' sizes."""
    builder = _builder(config)
    table = open_table(path, "responses")
    tasks = []
    for index in range(len(table)):
        try:
            row, folder = table.read(index)
            column = config.data.columns.response or "response"
            response = cell_named(row, column)
            if response is None and column.lower() in {str(name).strip().lower() for name in row}:
                response = ""
            if not isinstance(response, str):
                raise RowError(f"no text under {column}; the columns are {brief(list(row))}")
            task = read_task(row, config.data)
            if builder is not None and find(row, "images", config.data) is not None:
                task = builder.problem(index, RowReader(config.data, needs_prompt=False)(row, folder)).task
        except RowError as error:
            raise UserError(f"{table.where(index)}: {error}") from None
        ids = row.get("completion_ids")
        if ids is None and builder is not None:
            ids = builder.tokenizer(response, add_special_tokens=False)["input_ids"]
        tasks.append((task, Answer(response, ids)))
    scorer = Scorer(config)
    errors = []

    async def score_all() -> None:
        await scorer.load()
        index = 0
        async for (verdict,) in in_order((scorer.score(task, [answer]) for task, answer in tasks), 64):
            extras = {f"reward/{name}": value for name, value in verdict.extras.items()}
            failure = {"error": verdict.error} if verdict.error else {}
            if failure:
                errors.append(f"{table.where(index)}: {verdict.error}")
            show(json.dumps({**tasks[index][0].columns, "reward": verdict.score, **extras, **failure}, default=str))
            index += 1

    with closing(scorer.pool), closing(EventLoopThread()) as thread:
        thread.run(score_all())
    if len(errors) == len(tasks):
        raise UserError(f"reward: every row failed. {errors[0]}")
