"""`tapetum score`: rewards for responses that are already written."""

import json
from collections.abc import Callable
from contextlib import closing

from tapetum.config.schema import Config
from tapetum.data.cells import cell_named
from tapetum.data.rows import read_task
from tapetum.data.tables import open_table
from tapetum.errors import RowError, UserError, brief
from tapetum.rewards.conventions import Answer
from tapetum.rewards.scorer import Scorer
from tapetum.utils.threads import in_order


def score(path: str, config: Config, show: Callable[[str], None]) -> None:
    """No tokenizer is loaded, so a function sees the row's own `completion_ids`, or else the response's bytes."""
    table = open_table(path, "responses")
    tasks = []
    for index in range(len(table)):
        try:
            row, _ = table.read(index)
            column = config.data.columns.response or "response"
            response = cell_named(row, column)
            if response is None and column.lower() in {str(name).strip().lower() for name in row}:
                response = ""
            if not isinstance(response, str):
                raise RowError(f"no text under {column}; the columns are {brief(list(row))}")
            task = read_task(row, config.data)
        except RowError as error:
            raise UserError(f"{table.where(index)}: {error}") from None
        tasks.append((task, Answer(response, row.get("completion_ids") or list(response.encode(errors="replace")))))
    with closing(Scorer(config)) as scorer:
        scorer.wait_until_loaded()
        errors = []
        results = in_order((scorer.submit(task, [answer]) for task, answer in tasks), 64)
        for index, ((task, _), (verdict,)) in enumerate(zip(tasks, results, strict=True)):
            extras = {f"reward/{name}": value for name, value in verdict.extras.items()}
            failure = {"error": verdict.error} if verdict.error else {}
            if failure:
                errors.append(f"{table.where(index)}: {verdict.error}")
            show(json.dumps({**task.columns, "reward": verdict.score, **extras, **failure}, default=str))
    if len(errors) == len(tasks):
        raise UserError(f"reward: every row failed. {errors[0]}")
