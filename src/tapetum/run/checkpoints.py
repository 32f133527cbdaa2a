"""Checkpoints: safetensors and JSON, so that loading one runs no code.

In format 1, which one process writes, a tensor is whole (`weights/NAME`) or in numbered blocks of rows
(`optimizer/NAME/BLOCK/KIND`). In format 2, each rank writes its own pieces as `KEY@START`, with the start on each axis.
Either is read by region, so any layout resumes from any other.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.base import TrainableModel
from tapetum.run.folder import check_format
from tapetum.utils.files import checksum, read_json
from tapetum.utils.regions import Box

WHOLE = 1
IN_PIECES = 2
_BLOCK = re.compile(r"(optimizer/.+)/(\d+)(/\w+)")
_RELEASED_IDENTITY = {"method": "grpo", "model.implementation": "native", "model.quantize": None}  # which it left out
CHECKSUMS = "checksums.json"


class _Cursor(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    drawn: NonNegativeInt
    bad: list[int]
    overlong: int
    passed_over: list[NonNegativeInt] = []
    earlier: list[list[Any]] = []


class _State(BaseModel):
    model_config = ConfigDict(strict=True)
    step: NonNegativeInt
    cursor: _Cursor
    identity: dict[str, Any]


def checksums(folder: Path, names: Sequence[str]) -> dict[str, str]:
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names, pool.map(checksum, (folder / name for name in names)), strict=True))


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


class Damaged(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}.")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parts: dict[str, list[tuple[Path, str, Box]]] = defaultdict(list)
        self.state = self._read_json("state.json")
        if not isinstance(self.state.get("format"), int):
            raise Damaged(folder, "its state.json has no format")
        check_format(self.state["format"], folder, IN_PIECES)
        files = {}
        shapes = {}
        try:
            for name in self.state["files"]:
                with safe_open(folder / name, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118 - not a dict
                        files[stored] = folder / name
                        shapes[stored] = file.get_slice(stored).get_shape()
            for stored, (key, box) in _locate(shapes).items():
                self._parts[key].append((files[stored], stored, box))
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise Damaged(folder, f"{type(error).__name__}: {error}") from error

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return read_json(self.folder / name)
        except UserError as error:
            raise Damaged(self.folder, str(error)) from error

    def verify(self) -> None:
        """Reads every file. The first release wrote no checksums."""
        try:
            _State.model_validate(self.state)
        except ValidationError as error:
            raise Damaged(self.folder, f"its state.json lacks a valid {error.errors()[0]['loc'][0]}") from error
        if not (self.folder / CHECKSUMS).exists():
            return
        expected = self._read_json(CHECKSUMS)
        for name, found in checksums(self.folder, ["state.json", *self.state["files"]]).items():
            if found != expected.get(name):
                raise Damaged(self.folder, f"{name} does not match its checksum")

    def fill(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The tensors are named as they would be saved."""
        targets = dict(tensors)
        for name, (key, box) in _locate({name: tensor.shape for name, tensor in targets.items()}).items():
            if key.endswith("/exp_avg_sq_col") and len(box.shape) == 1 and len(self._parts[key]) > 1:
                targets[name].copy_(self._merged_columns(key))
            else:
                self.read_into(targets[name].detach(), key, box)

    def _merged_columns(self, key: str) -> Tensor:
        """The first release kept Adafactor's mean over rows for each block of them. Their weighted mean is exact."""
        row_parts = self._parts[key.removesuffix("col") + "row"]
        weighted = []
        for (path, stored, _), (_, _, rows) in zip(self._parts[key], row_parts, strict=True):
            with safe_open(path, "pt") as file:
                weighted.append(file.get_tensor(stored) * rows.shape[0])
        return torch.stack(weighted).sum(0) / sum(rows.shape[0] for _, _, rows in row_parts)

    def weights_of(self, model: TrainableModel) -> Callable[[Tensor], Tensor]:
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
            raise Damaged(self.folder, f"it does not hold all of {key}")

    def require_same(self, identity: Mapping[str, Any]) -> None:
        saved = {**_RELEASED_IDENTITY, **self.state["identity"]}
        changes = [
            f"  {key}: was {saved[key]!r}, now {now!r}" for key, now in identity.items() if saved.get(key, now) != now
        ]
        if changes:
            run = self.folder.parent.parent
            raise UserError(
                "\n".join([f"The run in {run} had another model or data. Undo this, or set another output:", *changes])
            )
