"""`tapetum check` and `tapetum score`, which need no weights."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tapetum.config import Config
from tapetum.data.rows import find
from tapetum.data.tables import open_table
from tapetum.errors import PromptTooLong, RowError, UserError
from tapetum.rewards.conventions import Answer
from tapetum.rewards.scorer import Scorer
from tapetum.types import Problem, Task

if TYPE_CHECKING:
    from tapetum.data.feed import Problems

Result = TypeVar("Result")


def _in_order(futures: Iterable[Future[Result]], ahead: int) -> Iterator[Result]:
    waiting: deque[Future[Result]] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def check(config: Config, show: Callable[[str], None]) -> None:
    import torch

    from tapetum.assembly import Assembly
    from tapetum.parallel.devices import require_devices
    from tapetum.parallel.layout import choose_layout
    from tapetum.parallel.memory import describe_memory
    from tapetum.rollout.vllm.fleet import Fleet, require_supported
    from tapetum.run.monitors import import_trackers

    import_trackers(config)
    with closing(Scorer(config)) as scorer:
        dtype, parts = config.model.dtype, Assembly(config)
        scorer.wait_until_loaded()
        show(f"model: {parts.name} ({parts.spec.config.model_type}), {config.model.dtype} on {parts.device}")
        layout = choose_layout(config, parts.spec, None)
        if config.rollout.engine == "vllm":
            require_supported(parts)
        lengths: list[int] = []
        keys = ["data.train"] if config.data.eval is None else ["data.train", "data.eval"][config.data.train is None :]
        bad = [error for key in keys for error in _check_rows(parts.problems(key), scorer, show, lengths)]
    if bad:
        raise UserError("\n".join([f"{len(bad)} row(s) cannot be used:", *bad]))
    try:
        if layout is not None:
            require_devices(parts, layout, None)
        if config.rollout.engine == "vllm":
            Fleet(parts, (layout.ranks if layout else 1) * (parts.device.type == "cuda"))
    except UserError as error:  # the config may be meant for another machine
        show(f"\nOn this machine alone it could not start. {error}")
    if parts.device.type != "cuda" and dtype is None:
        config.model.dtype, parts.dtype = "bfloat16", torch.bfloat16
    show(f"\n{describe_memory(parts, layout, lengths)}")
    show("No faults found.")


def _check_rows(problems: "Problems", scorer: Scorer, show: Callable[[str], None], all_lengths: list[int]) -> list[str]:
    lengths, bad, overlong, first = [], [], 0, None
    with ThreadPoolExecutor(4) as pool:
        for built in _in_order((pool.submit(problems.build, index) for index in range(len(problems))), 8):
            if isinstance(built, Problem):
                first = first or built
                lengths.append(len(built.prompt))
            elif isinstance(built, PromptTooLong):
                overlong += 1
                show(f"dropped: {built}")
            else:
                bad.append(str(built))
    show(f"\n{problems.key}: {len(problems)} rows, {len(lengths)} usable, {overlong} too long, {len(bad)} bad")
    all_lengths += lengths
    if first is None:
        return bad or [f"every row of {problems.key} is longer than data.max_prompt_tokens"]
    if not bad:
        problems.vet()
    figures = zip(("shortest", "median", "95%", "longest"), np.percentile(lengths, [0, 50, 95, 100]), strict=True)
    show("prompt tokens: " + ", ".join(f"{name} {value:.0f}" for name, value in figures))
    show(f"row {first.row} as the model sees it, before its placeholders are expanded:\n{first.text}")
    response = f"\\boxed{{{first.task.answer}}}"
    ids = problems.builder.tokenizer(response, add_special_tokens=False)["input_ids"]
    verdicts = scorer.submit(first.task, [Answer(response, ids)] * 2).result()
    if verdicts[0].error and not verdicts[0].error.endswith("returned None"):
        raise UserError(f"reward: it fails on {problems.table.where(first.row)}. {verdicts[0].error}")
    show(f"reward for the response {response}: {verdicts[0].score}")
    return bad


def score(path: str, config: Config, show: Callable[[str], None]) -> None:
    """No tokenizer is loaded, so a function sees the row's own `completion_ids`, or else the response's bytes."""
    table, tasks = open_table(path, "responses"), []
    for index in range(len(table)):
        try:
            row, _ = table.read(index)
            response = find(row, "response", config.data)
            if response is None and "response" in {str(name).strip().lower() for name in row}:
                response = ""
            if not isinstance(response, str):
                raise RowError(f"no text under response; the columns are {list(row)}")
        except RowError as error:
            raise UserError(f"{table.where(index)}: {error}") from None
        task = Task(find(row, "prompt", config.data) or "", find(row, "answer", config.data), row)
        tasks.append((task, Answer(response, row.get("completion_ids") or list(response.encode(errors="replace")))))
    with closing(Scorer(config)) as scorer:
        scorer.wait_until_loaded()
        errors = []
        results = _in_order((scorer.submit(task, [answer]) for task, answer in tasks), 64)
        for index, ((task, _), (verdict,)) in enumerate(zip(tasks, results, strict=True)):
            extras = {f"reward/{name}": value for name, value in verdict.extras.items()}
            failure = {"error": verdict.error} if verdict.error else {}
            errors += [f"{table.where(index)}: {verdict.error}"] * bool(failure)
            show(json.dumps({**task.columns, "reward": verdict.score, **extras, **failure}, default=str))
    if len(errors) == len(tasks):
        raise UserError(f"reward: every row failed. {errors[0]}")
