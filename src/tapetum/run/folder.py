"""The run folder: one writer at a time, and logs that agree with the checkpoint that a run resumes from."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pydantic_core import to_json

from tapetum.config.schema import Config
from tapetum.errors import UserError
from tapetum.types import Group

FORMAT = 1
_OURS = ("config.yaml", "metrics.jsonl", "eval.jsonl", "rollouts", "checkpoints", "final", "adapter", "report.html")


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
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def check_format(found: Any, path: Path, newest: int = FORMAT) -> None:
    if found not in range(1, newest + 1):
        raise UserError(f"{path} has format {found}, and this release reads up to format {newest}. Upgrade tapetum.")


def open_run(path: str | Path) -> Path:
    marker = Path(path) / "run.json"
    if not marker.is_file():
        raise UserError(f"{path} is not a run folder: it has no run.json")
    check_format(json.loads(marker.read_bytes()).get("format"), marker)
    return Path(path)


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

    def rewind(self, step: int, config: Config) -> None:
        """Drop what was logged after `step`, the checkpoint's, since those steps will run again."""
        for name in ("metrics.jsonl", "eval.jsonl"):
            kept = [line for line in read_lines(self.path / name) if step and line["step"] <= step]
            write_atomically(self.path / name, b"".join(json.dumps(line).encode() + b"\n" for line in kept))
        (self.path / "rollouts" / "images").mkdir(parents=True, exist_ok=True)
        for file in (self.path / "rollouts").glob("step-*.jsonl"):
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()
        resolved = yaml.safe_dump(config.model_dump(mode="json", fallback=repr), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", resolved.encode())

    def append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(to_json(line, inf_nan_mode="null").decode() + "\n")

    def flush(self) -> None:
        for name in ("metrics.jsonl", "eval.jsonl"):
            sync(self.path / name)

    def write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        if groups:
            lines = b"".join(to_json(self._record(group), inf_nan_mode="null") + b"\n" for group in groups)
            (self.path / "rollouts" / f"step-{step:06}.jsonl").write_bytes(lines)

    def _record(self, group: Group) -> dict[str, Any]:
        problem = group.problem
        images = []
        for thumbnail in problem.thumbnails:
            images.append(f"images/{hashlib.sha256(thumbnail).hexdigest()[:20]}.jpg")
            (self.path / "rollouts" / images[-1]).write_bytes(thumbnail)
        completions = [
            {
                "ids": completion.ids.tolist(),
                "logprobs": completion.logprobs.tolist(),
                **{
                    key: getattr(completion, key)
                    for key in ("text", "reward", "advantage", "truncated", "version", "error")
                },
            }
            for completion in group.episodes
        ]
        answer = None if problem.task.answer is None else str(problem.task.answer).encode(errors="replace").decode()
        record = {"row": problem.row, "prompt": problem.text, "answer": answer, "images": images}
        return {**record, "prompt_ids": problem.prompt.ids.tolist(), "completions": completions}

    def close(self) -> None:
        self._lock.release()
