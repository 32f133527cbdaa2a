"""The learner of one process."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tapetum.config import Config
from tapetum.device import spare_memory, upload
from tapetum.learn.budget import choose_budget
from tapetum.learn.grpo import Finish, GrpoLearner, Scored, rerouted
from tapetum.learn.optimizer import Optimizer
from tapetum.learn.packing import Bough, MicroBatch, pack
from tapetum.model.decoder import Model
from tapetum.model.export import write_shards
from tapetum.model.trees import TreeRow
from tapetum.run.checkpoints import Checkpoint


def score_batch(
    model: Model, batch: MicroBatch, temperature: float, replay: bool = True, recompute: bool = False
) -> Scored:
    row, device = TreeRow(batch.trees, model.rotary, model.device), model.device
    sampled = None if (routes := batch.routes) is None else upload(routes, device)
    hidden, preferred = model(row, sampled if replay else None, recompute)
    targets = upload(np.concatenate([branch.completion.ids for branch in batch.branches]), device)
    logprobs, entropy = model.head(hidden.index_select(0, upload(row.forest.paths, device)), targets, temperature)
    return Scored(logprobs, entropy, None if sampled is None else rerouted(preferred, sampled))


class TorchLearner(GrpoLearner):
    """`reference` gives the KL term. With LoRA it shares the model's layers, and runs without their adapters."""

    def __init__(self, model: Model, config: Config, reference: Model | None) -> None:
        super().__init__(model, config, model.device)
        self.reference, self.optimizer = reference, Optimizer(model.trained_weights(), config.optim)

    def deal(self, boughs: list[Bough]) -> list[MicroBatch]:
        budget = choose_budget(self.model.spec, self.config, self.device, spare_memory(self.device))
        batches = pack(boughs, budget.target, budget.limit)
        for batch in batches:
            batch.recompute = len(batch) > budget.kept
        return batches

    def run(self, plan: list[MicroBatch], finish: Finish, reference: bool = False) -> None:
        model, training = self.reference if reference else self.model, torch.is_grad_enabled()
        assert model is not None
        settings = self.config.rollout.temperature, self.config.model.routing_replay
        with model.without_lora() if reference else nullcontext():
            for batch in plan:
                loss = finish(batch, score_batch(model, batch, *settings, training and batch.recompute))
                if loss is not None:
                    loss.backward()

    def step(self, lr: float) -> float:
        norm = self.optimizer.step(lr)
        if self.model.features is not None:
            self.model.features.weights_changed()
        return norm

    def value(self, parameter: Tensor) -> Tensor:
        return parameter.detach()

    def copy_weight(self, name: str, target: Tensor) -> None:
        target.copy_(self.model.get_parameter(name).detach())

    def state(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((f"weights/{name}", weight) for name, weight in self.model.trained_weights().items())
        yield from ((f"optimizer/{name}", tensor) for name, tensor in self.optimizer.state())

    def save(self, folder: Path) -> list[str]:
        return [path.name for path, _ in write_shards(self.state(), folder, "tensors")]

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.fill(self.state())
        self.version = checkpoint.state["step"]
