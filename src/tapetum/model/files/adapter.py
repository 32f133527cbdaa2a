"""A PEFT adapter on disk, and a checkpoint as that adapter changes it."""

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tapetum.errors import UserError
from tapetum.model.architecture.spec import Spec
from tapetum.model.files.source import Source, find_model
from tapetum.model.rounding import round_unbiased
from tapetum.utils.files import read_json

_KEY = "model.lora.path"
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
# Each of these changes what the adapter computes, in a way that a pair of factors cannot hold.
_REFUSED_FIELDS = (
    "use_dora", "lora_bias", "layer_replication", "target_parameters", "trainable_token_indices", "fan_in_fan_out",
    "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora",
)  # fmt: skip
_ADDITIVE_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others take the adapter's start out of the base


@dataclass(frozen=True)
class Pair:
    """It adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float

    def added_to(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        return weight.float() + self.scale * (self.up[rows].float() @ self.down.float()).view(weight.shape)


class Adapter:
    """`pairs` and `replaced` go by the published names of the weights that they change."""

    def __init__(self, name: str, spec: Spec) -> None:
        self.folder = find_model(name, key=_KEY)
        self.config = read_json(self.folder / "adapter_config.json")
        self._refuse_other_kinds()
        path = self.folder / "adapter_model.safetensors"
        try:
            tensors = load_file(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{_KEY}: cannot read {path}: {error}") from error
        self.replaced: dict[str, Tensor] = {}
        factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
        for stored, tensor in tensors.items():
            stored = stored.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(stored):
                factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
            else:
                bare = re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", stored)
                self.replaced[spec.family.published_name(bare)] = tensor
        self.pairs = {
            spec.family.published_name(f"{module}.weight"): self._pair(module, halves, is_embedding)
            for (module, is_embedding), halves in factors.items()
        }
        self.trained = {name for name in self.pairs if name.startswith(spec.family.layer_prefix)}
        if not self.trained:
            raise UserError(f"{_KEY}: {self.folder} adapts no layer of the language model")
        self.rank = max(len(pair.down) for pair in self.pairs.values())
        self.scale = self.pairs[min(self.trained)].scale

    def _refuse_other_kinds(self) -> None:
        config = self.config
        found = [f"{field}: {config[field]}" for field in _REFUSED_FIELDS if config.get(field)]
        if config.get("peft_type") != "LORA":
            found.append(f"peft_type: {config.get('peft_type')}")
        if config.get("init_lora_weights", True) not in _ADDITIVE_STARTS:
            found.append(f"init_lora_weights: {config['init_lora_weights']}")
        if found:
            raise UserError(
                f"{_KEY}: the adapter in {self.folder} has {', '.join(found)}, which tapetum cannot go on from. "
                "Merge it with PEFT's merge_and_unload, and give the result as model.path."
            )

    def _pair(self, module: str, halves: dict[str, Tensor], is_embedding: bool) -> Pair:
        if len(halves) < 2:
            raise UserError(f"{_KEY}: {self.folder} has only lora_{next(iter(halves))} of {module}")
        down = halves["A"].flatten(1)  # a convolution's has its kernel's axes
        up = halves["B"].flatten(1)
        alpha = _setting_for(module, self.config.get("alpha_pattern") or {}, self.config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(len(down)) if self.config.get("use_rslora") else len(down))
        return Pair(up.T, down.T, scale) if is_embedding else Pair(down, up, scale)

    def uniform(self, name: str) -> tuple[Tensor, Tensor]:
        """A pair at the adapter's one rank and scale. The zeros that it is padded with get no gradient."""
        pair = self.pairs[name]
        spare = self.rank - len(pair.down)
        up = pair.up.float() * (pair.scale / self.scale)
        return torch.nn.functional.pad(pair.down.float(), (0, 0, 0, spare)), torch.nn.functional.pad(up, (0, spare))

    @property
    def fixed(self) -> set[str]:
        """Weights that it changes otherwise than by a pair that training goes on with."""
        return (self.pairs.keys() - self.trained) | self.replaced.keys()

    @cached_property
    def fingerprint(self) -> str:
        with (self.folder / "adapter_model.safetensors").open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr(sorted((name, pair.scale) for name, pair in self.pairs.items())).encode())
        return digest.hexdigest()[:16]


def _setting_for(module: str, patterns: dict[str, Any], default: Any) -> Any:
    """As PEFT matches them: the first that ends the module's name."""
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


class AdaptedSource(Source):
    """The base with the adapter's fixed changes: those to the tower, the embeddings, the head and the norms."""

    def __init__(self, folder: Path, spec: Spec, adapter: Adapter, dtype: torch.dtype) -> None:
        super().__init__(folder, spec)
        self.dtype = dtype
        self.adapter = adapter
        self._embedding = f"{spec.family.text_prefix}embed_tokens.weight"
        self._head = spec.family.head
        self._untied = bool(adapter.fixed & {self._head, self._embedding})
        names = self.names
        for name in sorted(adapter.pairs.keys() | adapter.replaced.keys()):
            if name not in names:
                raise UserError(f"{_KEY}: it changes {name}, which {folder} lacks. Was it trained on another model?")
            wanted = self.shape(name)
            shapes = [tuple(adapter.replaced[name].shape)] if name in adapter.replaced else []
            if pair := adapter.pairs.get(name):
                fits = (len(pair.up), pair.down.shape[1]) == (wanted[0], math.prod(wanted[1:]))
                shapes.append(wanted if fits else (len(pair.up), pair.down.shape[1]))
            if other := next((shape for shape in shapes if shape != wanted), None):
                raise UserError(f"{_KEY}: its {name} is {list(other)}, and that of {folder} is {list(wanted)}")

    def _stored_as(self, name: str) -> str:
        return self._embedding if name == self._head and self._head not in self._places else name

    @property
    def names(self) -> set[str]:
        return super().names | {self._head} if self._untied else super().names

    @property
    def tied(self) -> bool:
        """PEFT changes one end of a tied pair alone, unless the adapter holds both."""
        return not self._untied and super().tied

    def shape(self, name: str) -> tuple[int, ...]:
        return super().shape(self._stored_as(name))

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        replaced = self.adapter.replaced.get(name)
        tensor = super().read(self._stored_as(name), rows) if replaced is None else replaced[rows]
        if name in self.adapter.trained or (pair := self.adapter.pairs.get(name)) is None:
            return tensor
        return round_unbiased(pair.added_to(tensor, rows), self.dtype, name, rows.start or 0)
