"""Direct preference optimisation, on the chosen and rejected replies that the rows hold."""

import numpy as np
import torch

from tapetum.algorithm.objectives import Preference, pair_figures
from tapetum.evaluation.held_out import Sums
from tapetum.learn.learner import Learner
from tapetum.learn.objective import Objective
from tapetum.methods.sft import Sft
from tapetum.types import Minibatch, Problem, Sample


class Dpo(Sft):
    learning_rates = 5e-7, 5e-6
    replies = 2

    @property
    def rows_per_step(self) -> int:
        return self.config.dpo.rows

    def objective(self) -> Objective:
        return Preference(self.config.dpo.beta)

    def minibatch(self, problems: list[Problem]) -> Minibatch:
        samples = [
            Sample.of(reply.windows[0], sign, pair=number)
            for number, problem in enumerate(problems)
            for reply, sign in zip(problem.replies, (1.0, -1.0), strict=True)
        ]
        return Minibatch(samples, len(problems))

    def held_out_sums(self, learner: Learner, problems: list[Problem]) -> Sums:
        samples, pairs = self.minibatch(problems)
        both = zip(learner.logprobs(samples), learner.logprobs(samples, "reference"), strict=True)
        gains = torch.tensor([(now - before).sum(dtype=np.float64) for now, before in both])
        figures = pair_figures(gains[0::2], gains[1::2], self.config.dpo.beta)
        return {name: (values.sum().item(), pairs) for name, values in figures.items()}
