"""A Hugging Face checkpoint on disk, read a tensor at a time under its published names."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.architecture.spec import Spec
from tapetum.utils.files import read_json

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_PER_EXPERT = re.compile(r"(?!mtp\.)(.+\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")


def find_model(path: str, weights: bool = True, key: str = "model.path", code: bool = False) -> Path:
    """The folder itself, or the local copy of a hub model."""
    if Path(path).is_dir():
        return Path(path)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) or Path(path).exists():
        raise UserError(f"{key}: {path} is not a folder")
    try:
        patterns = [*_SMALL_FILES, "model*.safetensors", "adapter_model.safetensors"] if weights else _SMALL_FILES
        return Path(
            snapshot_download(path, allow_patterns=[*patterns, "*.py"] if code else patterns, ignore_patterns=["*/*"])
        )
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise UserError(f"{key}: {path} is not a folder, and the hub did not give it: {error}") from error


class Source:
    def __init__(self, folder: Path, spec: Spec) -> None:
        self.folder = folder
        self.spec = spec
        self._places: dict[str, tuple[Path, str]] = {}
        self._shapes: dict[str, list[int]] = {}
        index = folder / "model.safetensors.index.json"
        try:
            shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"model.path: {index} is not a shard index: {error}") from error
        for path in sorted({folder / shard for shard in shards}):
            try:
                with safe_open(path, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118 - not a dict
                        name = spec.family.published_name(stored)
                        self._places[name] = (path, stored)
                        self._shapes[name] = file.get_slice(stored).get_shape()
            except (OSError, SafetensorError) as error:
                raise UserError(f"model.path: cannot read the weights in {path}: {error}") from error

    @property
    def names(self) -> set[str]:
        """Experts that are stored one by one appear under their two fused names."""
        names = set()
        for name in self._places:
            match = _PER_EXPERT.fullmatch(name)
            names |= {f"{match[1]}.gate_up_proj", f"{match[1]}.down_proj"} if match else {name}
        return names

    @property
    def tied(self) -> bool:
        """The stored tensors decide, since the outer and the text config can disagree."""
        head = self.spec.family.head
        if head not in self._places:
            stated = read_json(self.folder / "config.json")
            claims = [part.get("tie_word_embeddings") for part in (stated, stated.get("text_config") or {})]
            if not any(claims) and (False in claims or not getattr(self.spec.config, "tie_word_embeddings", False)):
                raise UserError(
                    f"model.path: {self.folder} lacks tensor {head}, and its config.json does not tie the output "
                    "head to the embeddings"
                )
            return True
        claimed = any(getattr(config, "tie_word_embeddings", False) for config in (self.spec.config, self.spec.text))
        return claimed and torch.equal(self.read(head), self.read(f"{self.spec.family.text_prefix}embed_tokens.weight"))

    def shape(self, name: str) -> tuple[int, ...]:
        """What `read` would give. Only for experts does that take more than the files' headers."""
        if self.spec.experts is None or ".experts." not in name:
            return tuple(self._shapes[name])
        if name in self._places:
            return tuple(self.read(name).shape)
        return self.spec.experts.count, *self.read(name, slice(1)).shape[1:]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """In the stored dtype, mapped from its file. The decoder's experts come as [experts, outputs, inputs]."""
        stem, _, last = name.rpartition(".")
        if self.spec.experts is None or not stem.endswith(".experts") or name.startswith("mtp."):
            return self._stored(name)[rows]
        if name not in self._places:
            parts = ("gate", "up") if last == "gate_up_proj" else ("down",)
            experts = range(self.spec.experts.count)[rows]
            return torch.stack(
                [torch.cat([self._stored(f"{stem}.{e}.{p}_proj.weight") for p in parts]) for e in experts]
            )
        # A square matrix does not show its axis order. One of the pair may be square, but never both.
        hidden = self.spec.hidden
        width = self.spec.experts.width
        shapes = [self._shapes.get(f"{stem}.{part}_proj", [])[1:] for part in ("gate_up", "down")]
        swapped = shapes == [[hidden, 2 * width], [width, hidden]]
        return (self._stored(name).mT if swapped else self._stored(name))[rows]

    def as_stored(self) -> Iterator[tuple[str, Tensor]]:
        return ((stored, self._stored(name)) for name, (_, stored) in self._places.items())

    def _stored(self, name: str) -> Tensor:
        if name not in self._places:
            raise UserError(f"model.path: {self.folder} lacks the tensor {name}")
        path, stored = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart without reading them whole: the config, every shape, and samples of every shard."""
        return self._sample_files()

    def require_unchanged(self) -> None:
        """Frozen tensors are copied from the files, which must still be those that were loaded."""
        try:
            same = self.fingerprint == self._sample_files()
        except OSError:
            same = False
        if not same:
            raise UserError(
                f"model.path: the files in {self.folder} have changed since the run started, so the export would mix "
                "two models. The checkpoint is saved. Put the files back, and give the same command again."
            )

    def _sample_files(self) -> str:
        digest = hashlib.sha256(
            (self.folder / "config.json").read_bytes() + repr(sorted(self._shapes.items())).encode()
        )
        for path in sorted({path for path, _ in self._places.values()}):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, size // 256 + 1):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]
