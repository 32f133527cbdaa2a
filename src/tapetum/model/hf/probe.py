"""Find out whether a model can run with our attention. Its own masks say what each layer sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import eager_mask

from tapetum.kernels.masked import visible
from tapetum.kernels.types import ImageSight, KvShape, Rule
from tapetum.model.hf.model import HfModel
from tapetum.model.hf.packed import ATTENTION, LayerAttention, PackedModel
from tapetum.model.native.trees import Tree, TreeRow
from tapetum.types import Segment

_WATCHING = "tapetum-probe"
_WINDOW = 4  # in place of the model's, so that a few tokens outrun it
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}  # the last shares another's


class NotPackable(Exception):
    """Says what the model has that our attention lacks."""


def _watch(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
    if "seen" not in options:
        raise NotPackable("layers that pass no arguments on to their attention")
    # Sinks and biases are refused by name, since in bf16 a comparison could take their absence for rounding.
    if extra := [name for name, value in options.items() if isinstance(value, Tensor) and value.is_floating_point()]:
        raise NotPackable(f"attention that takes {extra[0]}")
    if k.shape != v.shape:
        raise NotPackable("keys and values of different sizes")
    options["seen"].append((module.layer_idx, q, k, v, mask, options.get("softcap") or 0.0))
    return torch.zeros_like(q).transpose(1, 2), None


AttentionInterface.register(_WATCHING, _watch)
AttentionMaskInterface.register(_WATCHING, eager_mask)


@contextmanager
def _set(config: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(config, name, None)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, before)


def packed(model: HfModel) -> PackedModel:
    """Raises `NotPackable`, and then leaves the model as it was."""
    config = model.decoder.config
    rotaries = getattr(config, "rope_parameters", None) or {}
    kinds = {one.get("rope_type") for one in (rotaries, *rotaries.values()) if isinstance(one, dict)}
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES):
        raise NotPackable(f"{others[0].replace('_', ' ')} layers")
    if kinds & {"dynamic", "longrope"}:
        raise NotPackable("rotary frequencies that change with the length")
    if {type(layer).__name__ for layer in DynamicCache(config=model.inner.config).layers} - _CACHE_LAYERS:
        raise NotPackable("layers that keep other state than keys and values")
    model.check_head()
    text = np.flatnonzero(~model.banned.cpu().numpy())[np.arange(16) * 7 % 101]
    image = np.repeat(model.spec.placeholders[:1], 2 * _WINDOW).astype(np.int64)
    prompt = np.concatenate([text[:3], image, text[3:6]])
    try:
        with torch.no_grad():
            result = PackedModel(model, _read_attention(model, prompt))
            _compare(result, prompt, text[6:9], text[9:])
    except (NotPackable, torch.OutOfMemoryError):
        raise
    except Exception as error:  # it ran the model's own code
        raise NotPackable(f"layers that fail with our attention ({error!r})") from error
    config._attn_implementation = ATTENTION
    return result


def _own_forward(model: HfModel, ids: Any, **more: Any) -> Tensor:
    positions = torch.arange(len(ids), device=model.device)[None]
    if model.has_mrope:
        positions = positions.expand(3, 1, -1)
    return model.run(ids[None], (), None, 0, position_ids=positions, use_cache=False, **more)[0][0]


def _read_attention(model: HfModel, ids: Any) -> dict[int, LayerAttention]:
    config = model.decoder.config
    window = getattr(config, "sliding_window", None) or 0
    seen: list[Any] = []
    with _set(config, "_attn_implementation", _WATCHING), _set(config, "sliding_window", _WINDOW if window else None):
        _own_forward(model, ids, seen=seen)
    if [number for number, *_ in seen] != list(range(len(model.layers))):
        raise NotPackable("layers that do not attend once each")
    in_image = np.isin(ids, model.spec.placeholders)
    tokens = torch.tensor(np.stack([np.arange(len(ids)), in_image, np.zeros_like(ids)]))
    rules = [Rule(*choice) for choice in product((0, _WINDOW), get_args(ImageSight))]
    layers = {}
    stored: list[tuple[Tensor, Tensor]] = []
    for number, q, k, v, mask, cap in seen:
        rule = next((one for one in rules if torch.equal(visible(tokens, tokens, one), mask[0, 0].cpu() == 0)), None)
        if rule is None:
            raise NotPackable("a kind of attention that ours lacks")
        cache = next((place for place, pair in enumerate(stored) if pair[0] is k and pair[1] is v), len(stored))
        rule = rule._replace(window=rule.window and window, cap=float(cap))
        layers[number] = LayerAttention(KvShape(q.shape[1], k.shape[1], k.shape[3]), rule, cache, cache == len(stored))
        stored += [(k, v)] * (cache == len(stored))
    return layers


def _compare(model: PackedModel, prompt: Any, *branches: Any) -> None:
    """A tree against each of its paths, and the language model alone against the whole."""
    last = branches[-1]
    expected = [_own_forward(model, np.concatenate([prompt, branch]))[len(prompt) :] for branch in branches]
    expected.append(_own_forward(model, last))
    tree = TreeRow([Tree(Segment.text(prompt), list(map(Segment.text, branches)))], model)
    text = TreeRow([Tree(Segment.text(last), [])], model)
    tokens = torch.tensor(last, device=model.device)
    with _set(model.decoder.config, "_attn_implementation", ATTENTION):
        found = [model.hidden_states(tree.ids, (), tree, None)[len(prompt) :], model.run_text(tokens, text)]
        model.graphable = tokens.is_cuda and not _waits_for_the_device(model, tokens, text)
    ours, theirs = torch.cat(found).float(), torch.cat(expected).float()
    # The median, since rounding may send a token to other experts.
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    bound = 1e-3 if model.dtype == torch.float32 else 0.1
    if not all(part.median() < bound for part in errors.split(list(map(len, expected)))):
        raise NotPackable("layers that give other results with our attention")


def _waits_for_the_device(model: PackedModel, tokens: Tensor, row: TreeRow) -> bool:
    """A CUDA graph could not hold such a step."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.run_text(tokens, row)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
