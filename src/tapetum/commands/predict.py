"""`tapetum predict`: a model's greedy answers to rows, or to a folder of images or PDFs."""

import base64
import io
import json
import logging
import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from PIL import Image

from tapetum.commands.trained import trained_engine
from tapetum.config.data import ColumnsConfig, DataSource
from tapetum.config.load import require
from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.folders import media_files
from tapetum.errors import RowError, UserError, valid_text
from tapetum.interop.rows import Reading
from tapetum.rollout.player import EVALUATION_STREAM, Player, greedy, sampling_params
from tapetum.run.checkpoints import Checkpoint
from tapetum.trainer.devices import explained_memory_errors
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve
from tapetum.types import Label, Problem
from tapetum.utils.progress import progress

Line = dict[str, Any]
_AT_ONCE = {"cuda": 256, "other": 16}


def predictions(config: Config, checkpoint: Checkpoint | None) -> Generator[Line]:
    """In the rows' order. A row that cannot be answered has an `error`."""
    require(config, "data.eval")
    with ExitStack() as cleanup, explained_memory_errors():
        parts = Parts(resolve(config), cleanup)
        given = parts.config.data.sources("data.eval")
        sources = [_with_files_as_rows(source, parts.config) for source in given]
        dataset = PromptDataset(sources, "data.eval", parts.preprocess, Reading(needs_prompt=not config.sets_problems))
        parts.start_user_code()
        parts.wait_for_user_code()
        player = parts.player(trained_engine(parts, checkpoint, dataset, keeps_features=config.multi_turn), None)
        files = [source is not own for source, own in zip(given, sources, strict=True)]
        at_once = _AT_ONCE["cuda" if parts.sampling_device.type == "cuda" else "other"]
        started: deque[Future[Line]] = deque()
        errors = 0
        with progress("Answered", len(dataset)) as advance:
            for index in range(len(dataset)):
                for later in range(index + len(started), min(index + at_once, len(dataset))):
                    started.append(parts.thread.start(_line(player, dataset, later, files)))
                line = started.popleft().result()
                errors += line["response"] is None
                yield line
                advance(1)
    if errors == len(dataset):
        raise UserError(f"data.eval: no row could be answered. {line['error']}")
    if errors:
        logging.getLogger("tapetum").warning("%d of %d rows have an error and no response.", errors, len(dataset))


def _with_files_as_rows(source: DataSource, config: Config) -> DataSource:
    if (files := media_files(source.path, "data.eval")) is None:
        return source
    if config.data.reading(source).template is None and not config.sets_problems:
        raise UserError(f"data.template is not set. It is the question that is asked about each file in {source.path}")
    rows = [{"file": valid_text(name), "prompt": "", "images": [str(path.absolute())]} for name, path in files.items()]
    return source.model_copy(update={"path": rows, "columns": ColumnsConfig()})


async def _line(player: Player, dataset: PromptDataset, index: int, files: list[bool]) -> Line:
    rows, inside = dataset.find(index)
    is_file = files[dataset.sets.index(rows)]
    line: Line = {}
    try:
        columns, _ = rows.table.read(inside)
        line = {"file": columns["file"]} if is_file else columns
        if line.get("response") is not None:  # as a supervised set has
            line["own_response"] = line.pop("response")
        if isinstance(problem := await dataset.build(index), RowError):
            raise problem
        return line | await _answer(player, problem)
    except RowError as error:
        said = str(error).removeprefix(f"{dataset.where(index)}: ")
        return line | {"response": None, "error": said if is_file else f"{dataset.where(index)}: {said}"}


async def _answer(player: Player, problem: Problem) -> Line:
    config = player.config
    group = await player.play(
        problem, (config.seed, EVALUATION_STREAM, problem.row), greedy(sampling_params(config, 1))
    )
    (episode,) = group.episodes
    answer: Line = {"response": episode.text}
    if (transcript := episode.transcript) is not None:
        if transcript.failure:
            raise RowError(transcript.failure.error)
        turns = [{"role": turn["role"], "text": turn["text"]} for turn in transcript.turns]
        answer = {"response": turns[-1]["text"], "turns": turns}
    flags = {"truncated": episode.truncated, "in_thought": group.problem.in_thought}
    return answer | {name: True for name, value in flags.items() if value}


def as_json(line: Line) -> str:
    """Bytes and PIL images become base64, in which form rows may hold images too. JSON has no NaN."""
    return json.dumps(_plain(line), default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Label):
        return value.name
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
