"""Checkpoints: safetensors and JSON, so that loading one runs no code.

In format 1, which one process writes, a tensor is whole (`weights/NAME`) or in numbered blocks of rows
(`optimizer/NAME/BLOCK/KIND`). In format 2, each rank writes its own pieces as `KEY@START`, with the start on each axis.
Either is read by region, so any layout resumes from any other.
"""

import json
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.decoder import Model
from tapetum.run.folder import check_format, staged
from tapetum.utils.regions import Box

WHOLE = 1
IN_PIECES = 2
_BLOCK = re.compile(r"(optimizer/.+)/(\d+)(/\w+)")


def piece_name(key: str, box: Box) -> str:
    return f"{key}@{','.join(map(str, box.start))}"


def _locate(shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[str, Box]]:
    """For each stored name, the tensor that it is a part of, and which part."""
    places = {}
    rows = Counter[str]()
    for name in sorted(shapes, key=lambda name: int(block[2]) if (block := _BLOCK.fullmatch(name)) else 0):
        key, _, start = name.partition("@")
        shape = shapes[name]
        if block := _BLOCK.fullmatch(name):
            key = block[1] + block[3]
        places[name] = key, Box(tuple(map(int, start.split(","))), tuple(shape)) if start else Box.of(shape, rows[key])
        rows[key] += shape[0] if shape else 0
    return places


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parts: dict[str, list[tuple[Path, str, Box]]] = defaultdict(list)
        try:
            self.state: dict[str, Any] = json.loads((folder / "state.json").read_bytes())
            check_format(self.state.get("format"), folder, IN_PIECES)
            files = {}
            shapes = {}
            for name in self.state["files"]:
                with safe_open(folder / name, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118 - not a dict
                        files[stored] = folder / name
                        shapes[stored] = file.get_slice(stored).get_shape()
        except (OSError, ValueError, SafetensorError) as error:
            raise self._damaged(str(error)) from error
        for stored, (key, box) in _locate(shapes).items():
            self._parts[key].append((files[stored], stored, box))

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"The checkpoint {self.folder} is damaged: {cause}. Move it away to use the one before.")

    def fill(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The tensors are named as they would be saved."""
        targets = dict(tensors)
        for name, (key, box) in _locate({name: tensor.shape for name, tensor in targets.items()}).items():
            self.read_into(targets[name].detach(), key, box)

    def weights_of(self, model: Model) -> Callable[[Tensor], Tensor]:
        """Gives the saved value of a trained parameter of `model`, which may be a skeleton."""
        names = {weight: name for name, weight in model.trained_weights().items()}

        def value(parameter: Tensor) -> Tensor:
            saved = parameter.new_empty(parameter.shape, device="cpu")
            self.read_into(saved, f"weights/{names[parameter]}", Box.of(parameter.shape))
            return saved

        return value

    def read_into(self, target: Tensor, key: str, box: Box) -> None:
        """Files are mapped, so only the bytes inside `box` are read."""
        filled = 0
        for path, stored, part in self._parts[key]:
            if shared := box.overlap(part):
                with safe_open(path, "pt") as file:
                    target[shared.within(box)] = file.get_tensor(stored)[shared.within(part)]
                filled += math.prod(shared.shape)
        if filled != target.numel():
            raise self._damaged(f"it does not hold all of {key}")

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


def save_checkpoint(run: Path, state: dict[str, Any], write: Callable[[Path], list[str]], kind: int, keep: int) -> None:
    """`write` fills a folder with tensor files and names them. Older checkpoints go only once the new one is whole."""
    for leftover in (run / "checkpoints").glob(".step-*"):
        shutil.rmtree(leftover)
    with staged(run / "checkpoints" / f"step-{state['step']:06}") as folder:
        files = write(folder)
        (folder / "state.json").write_text(json.dumps({"format": kind, **state, "files": files}, indent=1))
    for old in _saved(run)[:-keep]:
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))  # never half there under its own name
