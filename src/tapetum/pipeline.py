"""Batches in order. With `rollout.max_staleness`, later ones are sampled and scored while the learner updates."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tapetum.data.feed import Feed
from tapetum.errors import UserError
from tapetum.sampling import Batch, Sampler


class Pipeline:
    def __init__(self, sampler: Sampler, feed: Feed) -> None:
        self.sampler, self.feed = sampler, feed
        self.ahead, self.steps = sampler.config.rollout.max_staleness, sampler.config.steps
        self._thread = ThreadPoolExecutor(1, "tapetum-sampler")
        self._started: deque[Future[Callable[[], Batch]]] = deque()

    def batch(self, step: int) -> Batch:
        """The batch for weights of version `step`.

        The lag is bounded by when a batch is let in, so however slow it is, it never has to be thrown away.
        """
        batch = self._next(step)
        oldest = min(completion.version for completion in batch.completions)
        if step - oldest > self.ahead:
            raise UserError(
                f"Step {step + 1} was sampled with the weights of step {oldest}, beyond "
                f"rollout.max_staleness={self.ahead}. A weight sync was missed."
            )
        return batch

    def _next(self, step: int) -> Batch:
        if not self.ahead:
            return self.sampler.start(self.feed, step)()
        for later in range(step + len(self._started), min(step + self.ahead + 1, self.steps)):
            self._started.append(self._thread.submit(self.sampler.start, self.feed, later))
        return self._started.popleft().result()()

    def close(self) -> None:
        self.sampler.cancel()
        self._thread.shutdown(cancel_futures=True)
