"""The checkpoints that a run keeps: the newest few, and the best."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tapetum.errors import UserError, brief
from tapetum.run.checkpoints import CHECKSUMS, Checkpoint, Damaged, checksums
from tapetum.run.folder import read_lines, staged

log = logging.getLogger("tapetum")


def _saved(run: Path) -> dict[int, Path]:
    """By step, the oldest first."""
    folders = ((folder.name.removeprefix("step-"), folder) for folder in (run / "checkpoints").glob("step-*"))
    return dict(sorted((int(step), folder) for step, folder in folders if step.isdigit()))


def newest_checkpoint(run: Path) -> Checkpoint | None:
    """The newest that is whole. If all are damaged, that is an error."""
    faults: list[Damaged] = []
    for folder in reversed(_saved(run).values()):
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.verify()
        except Damaged as fault:
            faults.append(fault)
            continue
        for skipped in faults:
            log.warning("%s Falling back to %s.", skipped, folder.name)
        return checkpoint
    if faults:
        raise UserError("\n".join([*map(str, faults), "No earlier one is left. Restore one, or set another output."]))
    return None


def set_aside_later(run: Path, step: int) -> None:
    """Checkpoints after the one that a run resumes from are damaged, and must not count among those kept."""
    for saved_step, folder in _saved(run).items():
        if saved_step > step:
            shutil.rmtree(aside := folder.with_name(f"damaged-{folder.name}"), ignore_errors=True)
            folder.rename(aside)


def best_step(run: Path, metric: str, also: int | None = None) -> int | None:
    """Among the saved steps, and `also`. A loss is best when lowest. Of equals, the earliest stays."""
    sign = 1 if metric.rpartition("/")[2] == "loss" else -1
    steps = {*_saved(run), also}
    lines = [line for line in read_lines(run / "eval.jsonl") if line["step"] in steps and line.get(metric) is not None]
    return min(lines, key=lambda line: sign * line[metric])["step"] if lines else None


def chosen_checkpoint(run: Path, step: int | str | None, metric: str | None) -> Checkpoint:
    """`step` is a number, `best`, or None for the newest."""
    saved = _saved(run)
    if not saved:
        raise UserError(f"{run} has no checkpoint yet")
    if step is None:
        newest = newest_checkpoint(run)
        assert newest is not None
        return newest
    if step == "best":
        if metric is None:
            raise UserError(f"step=best: {run} was trained without checkpoint.best. Its steps are {list(saved)}.")
        step = best_step(run, metric)
    folder = saved.get(int(str(step))) if str(step).isdecimal() else None
    if folder is None:
        raise UserError(f"step: {run} has kept the steps {list(saved)}, and not {brief(step or 'an evaluated one')}")
    checkpoint = Checkpoint(folder)
    checkpoint.verify()
    return checkpoint


def save_checkpoint(run: Path, state: dict[str, Any], write: Callable[[Path], dict[str, str]], kind: int) -> None:
    """`write` fills a folder with tensor files, and gives their checksums."""
    for leftover in (run / "checkpoints").glob(".step-*"):
        shutil.rmtree(leftover)
    with staged(run / "checkpoints" / f"step-{state['step']:06}") as folder:
        files = write(folder)
        (folder / "state.json").write_text(json.dumps({"format": kind, **state, "files": list(files)}, indent=1))
        (folder / CHECKSUMS).write_text(json.dumps(files | checksums(folder, ["state.json"]), indent=1))


def remove_old(run: Path, keep: int, metric: str | None) -> None:
    best = None if metric is None else best_step(run, metric)
    for step, old in list(_saved(run).items())[:-keep]:
        if step != best:
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))  # never half there under its own name
