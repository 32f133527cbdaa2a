"""`tapetum eval`: a model, or a run's checkpoint, on held-out rows."""

import logging
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from tapetum.commands.trained import load_trained, trained_engine
from tapetum.config.data import RewardTerm
from tapetum.config.schema import Config
from tapetum.evaluation.held_out import HeldOut
from tapetum.run.checkpoints import Checkpoint
from tapetum.run.folder import json_line, write_atomically
from tapetum.run.records import evaluation_record
from tapetum.trainer.devices import explained_memory_errors
from tapetum.trainer.parts import Parts
from tapetum.trainer.resolve import resolve
from tapetum.utils.progress import progress

log = logging.getLogger("tapetum")


def evaluate_model(
    config: Config, checkpoint: Checkpoint | None, output: Path | None, reward: list[RewardTerm] | None
) -> dict[str, Any]:
    """With `output`, the completions are kept in that folder. A `reward` scores every set."""
    line: dict[str, Any] = {}
    records: list[dict[str, Any]] = []
    with ExitStack() as cleanup, explained_memory_errors():
        parts = Parts(resolve(config), cleanup)
        scorer = parts.open_scorer(reward)
        _ = parts.loader
        if not parts.method.on_policy:
            (rows := parts.dataset("data.eval", parts.method.replies)).vet()
            measure = partial(parts.method.held_out_sums, parts.local_learner(load_trained(parts, checkpoint)))
            held_out = HeldOut(rows, parts.config, parts.thread)
            with progress("Measured", sum(held_out.sizes)) as advance:
                line |= held_out.losses(0, measure, advance)
            del measure
        if parts.method.samples:
            parts.start_user_code()
            (rows := parts.dataset("data.eval")).vet()
            parts.wait_for_user_code()
            player = parts.player(trained_engine(parts, checkpoint, rows), scorer)
            held_out = HeldOut(rows, parts.config, parts.thread)
            with progress("Scored", sum(held_out.sizes)) as advance:
                line |= held_out.rewards(
                    0, player, lambda group: records.append(evaluation_record(group, None)), advance=advance
                )
    if output is not None and records:
        output.mkdir(parents=True, exist_ok=True)
        path = next(path for number in count(1) if not (path := output / f"completions-{number}.jsonl").exists())
        write_atomically(path, b"".join(map(json_line, records)))
        log.info("Completions: %s", path)
    return line
