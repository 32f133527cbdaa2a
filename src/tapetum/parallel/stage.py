"""One rank's part of a forward pass: its layers, on its share of a micro-batch's tokens."""

import copy
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from tapetum.assembly import Assembly
from tapetum.device import upload
from tapetum.learn.grpo import Scored, rerouted
from tapetum.learn.packing import MicroBatch
from tapetum.model.decoder import Model, Visual
from tapetum.model.features import FeatureCache
from tapetum.model.layers import Rotary
from tapetum.model.load import feature_cache
from tapetum.model.trees import TreeRow, filler
from tapetum.model.vision import Tower
from tapetum.parallel.exchange import ContextCore, sum_over
from tapetum.parallel.plan import Plan


class Groups(NamedTuple):
    """Each is None where it would hold one rank."""

    tokens: ProcessGroup | None  # the ranks that share a micro-batch
    context: ProcessGroup | None


class Work:
    """A micro-batch as a module's argument. FSDP2 would search a dataclass for tensors."""

    def __init__(self, batch: MicroBatch) -> None:
        self.batch = batch


class Stage(nn.Module):
    """`model` is a pruned copy of the plan's, whose layers a back end has yet to give memory."""

    def __init__(self, plan: Plan, rank: int, groups: Groups, parts: Assembly, features: FeatureCache | None) -> None:
        """With `features`, the frozen tower of a sampler on the same device serves here too."""
        super().__init__()
        layout, whole, device = plan.layout, plan.model, parts.device
        self.spec, self.groups, self.settings, self.device = whole.spec, groups, parts.config, device
        self.ways, self.share, stage = layout.ways, rank % layout.ways, layout.place(rank).stage
        self.first, self.last = stage == 0, stage == layout.pipeline - 1
        self.numbers = layout.layers(stage, self.spec.layers)
        self.model: Model = copy.deepcopy(whole, {id(whole.spec): whole.spec})
        model = self.model
        model.layers = nn.ModuleDict({str(index): model.layers[str(index)] for index in self.numbers})
        model.tower, model.features = None, features if self.first else None
        with device:
            model.rotary, model.head.banned = Rotary(self.spec), torch.zeros(self.spec.vocab, dtype=torch.bool)
            if whole.tower is not None and self.first and features is None:
                model.tower = Tower(self.spec, whole.dtype).requires_grad_(next(whole.tower.parameters()).requires_grad)
                model.features = feature_cache(model.tower, device)
        model.head.banned[parts.banned] = True
        self.allowed = min(set(range(len(parts.banned) + 1)) - set(parts.banned))
        self.names = [name for name in plan.names(stage) if model.tower is not None or not name.startswith("tower.")]
        if not self.last:
            del model.head
        if "embedding.weight" not in self.names:
            del model.embedding

    def allocate(self, plan: Plan, names: list[str], masters: bool) -> None:
        """Memory for the rank's cut of these parameters. With `masters`, large trained ones are float32."""
        for name in names:
            whole, (path, _, leaf) = plan.parameters[name], name.rpartition(".")
            wide = masters and whole.requires_grad and plan.units[name] != "small"
            data = torch.empty(plan.cut_shape(name), dtype=torch.float32 if wide else whole.dtype, device=self.device)
            setattr(self.model.get_submodule(path), leaf, nn.Parameter(data, whole.requires_grad))
            if name == "embedding.weight" and plan.model.tied and self.last:
                self.model.head.weight = self.model.embedding.weight

    def tokens(self, batch: MicroBatch) -> int:
        """On each of the ranks that share it."""
        return max(1, -(-len(batch) // self.ways))

    def channels(self, layer: int) -> int:
        """What reaches the stage that begins with `layer`: the hidden state, and DeepStack's levels yet to come."""
        vision = None if self.settings.model.text_only else getattr(self.spec.config, "vision_config", None)
        return 1 + max(0, len(getattr(vision, "deepstack_visual_indexes", None) or ()) - layer)

    def forward(self, work: Work, incoming: Tensor | None = None) -> Tensor | Scored:
        """Between stages travels float32 [tokens, channels, hidden]. Rows past the rank's tokens are ignored."""
        batch, size = work.batch, self.tokens(work.batch)
        own, padding = slice(self.share * size, (self.share + 1) * size), size * self.ways - len(batch)
        row = TreeRow([*batch.trees, *[filler(padding)] * bool(padding)], self.model.rotary, self.device)
        recompute, sampled = batch.recompute and torch.is_grad_enabled(), None
        if batch.boughs and (routes := batch.routes) is not None:  # the filler is the last of the prompts
            routes = np.insert(routes, [row.forest.prompt_tokens - padding] * padding, -1, 0)
            sampled = upload(routes[own], self.device)
        x, visual = self._embed(row, own, recompute) if incoming is None else self._unpack(incoming[:size])
        core = row if self.groups.context is None else ContextCore(row, self.groups.context)
        replay = sampled if self.settings.model.routing_replay else None
        hidden, preferred = self.model.run_layers(x, core, visual, replay, recompute)
        if not self.last:
            return self._pack(hidden, visual)
        changed = None
        if sampled is not None and preferred is not None:
            sampled = sampled[:, -preferred.shape[1] :]
            changed = rerouted(preferred, sampled) & (sampled[..., 0] >= 0)
        return Scored(*self._score(hidden, batch, row, own), changed)

    def _embed(self, row: TreeRow, own: slice, recompute: bool) -> tuple[Tensor, Visual | None]:
        """The tower sees only the media that have tokens on this rank."""
        x, features = self.model.embedding(upload(row.ids[own], self.device)), self.model.features
        places = np.flatnonzero(np.isin(row.ids, self.spec.placeholders))
        first, end = np.searchsorted(places, [own.start, own.stop])
        if first == end:
            if features is not None and features.trained and torch.is_grad_enabled():
                # Ranks reduce the gradients that exist, so the tower needs them here too.
                x = x + 0 * sum(weight.flatten()[0] for weight in features.tower.parameters())
            return x, None
        assert features is not None, "a prompt has media, and the model has no tower"
        starts = np.cumsum([0, *(item.tokens for item in row.media)])
        low, high = np.searchsorted(starts, [first, end - 1], "right") - 1
        levels = features(row.media[low : high + 1], recompute)[first - starts[low] : end - starts[low]]
        visual = Visual(upload(places[first:end] - own.start, self.device), levels.unbind(1))
        return x.index_copy(0, visual.places, visual.levels[0]), visual

    def _unpack(self, incoming: Tensor) -> tuple[Tensor, Visual | None]:
        x, *levels = incoming.unbind(1)
        added = [x] * (self.numbers.start + 1)  # never read; they keep the levels at their numbers
        everywhere = torch.arange(len(x), device=self.device)
        return x.contiguous(), Visual(everywhere, (*added, *levels)) if levels else None

    def _pack(self, hidden: Tensor, visual: Visual | None) -> Tensor:
        channels, stop = self.channels(self.numbers.stop), self.numbers.stop
        if visual is None or channels == 1:
            return F.pad(hidden[:, None], (0, 0, 0, channels - 1))
        levels = [torch.zeros_like(hidden).index_copy(0, visual.places, x.float()) for x in visual.levels[stop + 1 :]]
        return torch.stack([hidden, *levels], 1)

    def _score(self, hidden: Tensor, batch: MicroBatch, row: TreeRow, own: slice) -> tuple[Tensor, Tensor]:
        """Each rank scores what its own tokens predict, and one token more, so that the head always runs."""
        paths = row.forest.paths
        mine = np.flatnonzero((paths >= own.start) & (paths < own.stop))
        ids = np.concatenate([mine[:0], *(branch.completion.ids for branch in batch.branches)])[mine]
        rows, targets, places = (
            upload(x, self.device) for x in (np.append(paths[mine] - own.start, 0), np.append(ids, self.allowed), mine)
        )
        scores = torch.stack(self.model.head(hidden.index_select(0, rows), targets, self.settings.rollout.temperature))
        scores = sum_over(scores.new_zeros(2, len(paths)).index_copy(1, places, scores[:, :-1]), self.groups.tokens)
        return scores[0].clone(), scores[1].detach()  # FSDP2 warns of an output that is a view
