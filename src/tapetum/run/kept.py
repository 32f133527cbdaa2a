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


def _comparable_evaluations(run: Path) -> list[list[dict[str, Any]]]:
    """The lines of `eval.jsonl`, grouped by what they were measured on. The newest line's group comes last."""
    changed = [
        line["step"]
        for line in read_lines(run / "changes.jsonl")
        if any(key.startswith(("data.eval", "eval.r", "reward")) for key in line["changes"])
    ]
    groups: dict[object, list[dict[str, Any]]] = {}
    later: dict[str, Any] = {}
    for line in reversed(read_lines(run / "eval.jsonl")):
        if "held_out" not in line:  # earlier releases recorded only the changes of settings
            same = (
                later and later["rows"] == line["rows"] and not any(line["step"] <= s < later["step"] for s in changed)
            )
            line["held_out"] = later["held_out"] if same else line["step"]
        groups.setdefault(line["held_out"], []).insert(0, later := line)
    return list(reversed(groups.values()))


def _best(lines: list[dict[str, Any]], metric: str, steps: set[int | None]) -> int | None:
    """A loss is best when lowest. Of equals, the one with fewer failures stays, and then the earliest.

    A failure counts as the lowest reward that any of these evaluations has seen.
    """
    prefix, _, name = metric.rpartition("/")
    prefix += "/" if prefix else ""
    lowest = min((line.get("lowest_reward", 0) for line in lines), default=0)

    def rank(line: dict[str, Any]) -> tuple[float, int]:
        value = line[metric]
        if name == "reward" and (unscored := line.get(f"{prefix}failed", 0) + line.get(f"{prefix}cut_off", 0)):
            value += (lowest - line.get("lowest_reward", 0)) * unscored / line[f"{prefix}rows"]
        return value if name == "loss" else -value, line.get("failed", 0)

    kept = [line for line in lines if line["step"] in steps and line.get(metric) is not None]
    return min(kept, key=rank)["step"] if kept else None


def best_steps(run: Path, metric: str, also: int | None = None) -> list[int | None]:
    """For each held-out set that the run has had, its best among the saved steps and `also`. The newest comes last."""
    return [_best(lines, metric, {*_saved(run), also}) for lines in _comparable_evaluations(run)] or [None]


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
        step = best_steps(run, metric)[-1]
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
    best = [] if metric is None else best_steps(run, metric)
    for step, old in list(_saved(run).items())[:-keep]:
        if step not in best:
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))  # never half there under its own name
