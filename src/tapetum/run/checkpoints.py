"""Checkpoints: safetensors and JSON, so that loading one runs no code."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.export import write_shards
from tapetum.run.folder import FORMAT, check_format, staged


class Checkpoint(Mapping[str, Tensor]):
    """The tensors by name, read on demand, and `state`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state: dict[str, Any] = json.loads((folder / "state.json").read_bytes())
            check_format(self.state.get("format"), folder)
            self._files: dict[str, Path] = {}
            for name in self.state["files"]:
                with safe_open(folder / name, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), folder / name)
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(
                f"The checkpoint {folder} is damaged: {error}. Move it away to use the one before."
            ) from error

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def require_same(self, identity: Mapping[str, Any]) -> None:
        saved = self.state["identity"]
        changes = [
            f"  {key}: was {saved[key]!r}, now {now!r}" for key, now in identity.items() if saved.get(key, now) != now
        ]
        if changes:
            run = self.folder.parent.parent
            raise UserError(
                "\n".join([f"The run in {run} had another model or data. Undo this, or set another output:", *changes])
            )


def _saved(run: Path) -> list[Path]:
    folders = (run / "checkpoints").glob("step-*")
    return sorted(
        (f for f in folders if f.name.removeprefix("step-").isdigit()), key=lambda f: int(f.name.removeprefix("step-"))
    )


def newest_checkpoint(run: Path) -> Checkpoint | None:
    return Checkpoint(saved[-1]) if (saved := _saved(run)) else None


def save_checkpoint(run: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], keep: int) -> None:
    """Older checkpoints go only once the new one is whole."""
    for leftover in (run / "checkpoints").glob(".step-*"):
        shutil.rmtree(leftover)
    with staged(run / "checkpoints" / f"step-{state['step']:06}") as folder:
        files = [path.name for path, _ in write_shards(tensors, folder, "tensors")]
        (folder / "state.json").write_text(json.dumps({"format": FORMAT, **state, "files": files}, indent=1))
    for old in _saved(run)[:-keep]:
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))  # never half there under its own name
