"""The run folder: one writer at a time, and logs that agree with the checkpoint that a run resumes from."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout
from pydantic_core import to_json

from tapetum.errors import UserError, valid_text
from tapetum.run.records import group_record
from tapetum.run.settings import saved_settings
from tapetum.types import Group
from tapetum.utils.files import read_json

FORMAT = 1
_OURS = (
    "config.yaml",
    "metrics.jsonl",
    "eval.jsonl",
    "rollouts",
    "evaluations",
    "checkpoints",
    "final",
    "adapter",
    "report.html",
)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    sync(partial)
    partial.replace(path)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `folder` only once it is whole and on disk."""
    partial, old = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "old"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in (*partial.iterdir(), partial):
            sync(path)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        sync(folder.parent)
    except Exception as error:
        if isinstance(error, OSError) or type(error).__name__ == "SafetensorError":
            raise UserError(f"Cannot write {folder}: {error}. What was saved before is intact.") from error
        raise
    finally:
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that a crash cut short is left out."""
    lines = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if line.strip():
                lines.append(dict(json.loads(line)))
        except (ValueError, TypeError) as error:
            raise UserError(f"Line {number} of {path} is damaged: {error}. Delete that line to go on.") from error
    return lines


def check_format(found: Any, path: Path, newest: int = FORMAT) -> None:
    if found not in range(1, newest + 1):
        raise UserError(f"{path} has format {found}, and this release reads up to format {newest}. Upgrade tapetum.")


def open_run(path: str | Path) -> Path:
    marker = Path(path) / "run.json"
    if not marker.is_file():
        raise UserError(f"{path} is not a run folder: it has no run.json")
    try:
        found = int(read_json(marker)["format"])
    except (UserError, KeyError, TypeError, ValueError):
        raise UserError(f'{marker} is damaged. To mend it, write {{"format": {FORMAT}}} into it.') from None
    check_format(found, marker)
    return Path(path)


def final_step(run: Path) -> int | None:
    """The step of the model in `final/`, if there is one. The first release did not record it."""
    if not (run / "final").exists():
        return None
    recorded = read_json(run / "run.json").get("final_step")
    if isinstance(recorded, int):
        return recorded
    logged = read_lines(run / "metrics.jsonl")
    steps = saved_settings(run).get("steps")
    return steps if logged and logged[-1]["step"] == steps else 0


def json_line(value: dict[str, Any]) -> bytes:
    return to_json(value, inf_nan_mode="null") + b"\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / ".lock", thread_local=False)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"output: another run is using {path}") from None
        except OSError as error:
            raise UserError(f"output: cannot write to {path}: {error}") from error

    def claim(self) -> None:
        """Never writes over files that no run made."""
        if not (self.path / "run.json").exists():
            if taken := [name for name in _OURS if (self.path / name).exists()]:
                raise UserError(f"output: {self.path} is not a run folder, and a run would overwrite its {taken[0]}")
            write_atomically(self.path / "run.json", to_json({"format": FORMAT}))
        open_run(self.path)

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, the checkpoint's, since those steps will run again."""
        for name in ("metrics.jsonl", "eval.jsonl"):
            kept = [line for line in read_lines(self.path / name) if step and line["step"] <= step]
            write_atomically(self.path / name, b"".join(json.dumps(line).encode() + b"\n" for line in kept))
        (self.path / "rollouts" / "images").mkdir(parents=True, exist_ok=True)
        for file in chain(*((self.path / name).glob("step-*.jsonl") for name in ("rollouts", "evaluations"))):
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()

    def mark_final(self, step: int) -> None:
        self._note(final_step=step)

    def run_id(self, resumed: bool) -> str:
        """The name by which a tracker knows the run. Earlier releases took it from the folder's path."""
        if not resumed:
            self._note(id=uuid4().hex[:12])
        return read_json(self.path / "run.json").get("id") or hashlib.sha256(bytes(self.path)).hexdigest()[:12]

    def _note(self, **values: Any) -> None:
        write_atomically(self.path / "run.json", to_json(read_json(self.path / "run.json") | values))

    def set_final_aside(self, step: int) -> None:
        for name in ("final", "adapter"):
            if (self.path / name).exists():
                aside = (
                    self.path / f"{name}-step-{step:06}{suffix}" for suffix in chain([""], map("-{}".format, count(2)))
                )
                (self.path / name).rename(next(path for path in aside if not path.exists()))

    def append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / name).open("ab") as file:
            file.write(json_line({valid_text(key): value for key, value in line.items()}))

    def flush(self) -> None:
        for name in ("metrics.jsonl", "eval.jsonl"):
            sync(self.path / name)

    def write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        if lines := b"".join(json_line(group_record(group, self.write_image)) for group in groups):
            (self.path / "rollouts" / f"step-{step:06}.jsonl").write_bytes(lines)

    def write_evaluation(self, step: int, records: Sequence[dict[str, Any]]) -> None:
        if records:
            (self.path / "evaluations").mkdir(exist_ok=True)
            write_atomically(self.path / "evaluations" / f"step-{step:06}.jsonl", b"".join(map(json_line, records)))

    def write_image(self, thumbnail: bytes) -> str:
        name = f"images/{hashlib.sha256(thumbnail).hexdigest()[:20]}.jpg"
        (self.path / "rollouts" / name).write_bytes(thumbnail)
        return name

    def close(self) -> None:
        self._lock.release()
