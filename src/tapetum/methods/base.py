"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tapetum.config.schema import Config
from tapetum.data.dataset import PromptDataset
from tapetum.data.loader import PromptLoader
from tapetum.data.order import Cursor
from tapetum.evaluation.held_out import Sums
from tapetum.learn.learner import Learner
from tapetum.learn.objective import Objective
from tapetum.rollout.player import Player
from tapetum.types import Group, Minibatch, Problem, Sample
from tapetum.utils.event_loop import EventLoopThread


class Batch(NamedTuple):
    """What one step trains on, and what is logged of it."""

    minibatches: Sequence[Minibatch]
    trained: Sequence[Group]
    drawn: Sequence[Group]  # more, where tied groups were replaced
    cursor: Cursor
    metrics: dict[str, Any]
    probe: Sample | None = None  # a few tokens from the newest weights, where the batch's are older


class BatchSource(Protocol):
    def batch(self, step: int) -> Batch:
        """The batch for weights of version `step`. The learner's thread asks for the steps in order."""


class Supplies(NamedTuple):
    """What a source may draw on."""

    thread: EventLoopThread
    prompts: PromptLoader
    learner: Learner
    player: Player | None
    teacher_rows: PromptDataset | None  # the training rows, as the teacher is shown them


class Method(ABC):
    learning_rates: tuple[float, float]  # the defaults for all weights and for LoRA, from published recipes
    replies: int  # that each row is read with: none, one, or a chosen and a rejected one

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def on_policy(self) -> bool:
        """Whether it trains on the model's own samples, and not on replies that the rows hold."""
        return not self.replies

    @property
    def samples(self) -> bool:
        """Whether the run needs an engine, if only to score held-out answers."""
        return self.on_policy or any(self.config.rewards("data.eval").values())

    @property
    @abstractmethod
    def rows_per_step(self) -> int: ...

    @abstractmethod
    def vet(self) -> None:
        """Refuses a config that lacks what the method needs, or that has what it cannot use."""

    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def source(self, supplies: Supplies) -> BatchSource: ...

    def held_out_sums(self, learner: Learner, problems: list[Problem]) -> Sums:
        """Measures the replies of held-out rows. A method that is not `on_policy` gives at least a `loss`."""
        raise NotImplementedError

    def note(self) -> str | None:
        """Says so where a setting has no effect."""
        return None
