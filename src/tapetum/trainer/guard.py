"""Stop a run whose metrics show that it is not learning what it should."""

from typing import Any

from tapetum.config.schema import Config
from tapetum.errors import UserError

# Each is several times what rounding gives pretrained models.
_MOST_GAP = {"float32": 0.01, "bfloat16": 0.2, "fp8": 0.25}
_ENOUGH_TOKENS = 32  # the mean over fewer varies, and is allowed more
_MOST_SKIPPED_STEPS = 10


class Guard:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._skipped = 0  # steps in a row

    def check(self, line: dict[str, Any], compared_tokens: int) -> None:
        self._skipped = self._skipped + 1 if line["grad_norm"] is None else 0
        if self._skipped == _MOST_SKIPPED_STEPS:
            raise UserError(
                f"The gradient has not been finite for {self._skipped} steps, so nothing is being learnt. "
                "Check algorithm.loss and the rewards' scale, or lower optim.lr."
            )
        rollout = self.config.rollout
        precision = rollout.precision or str(self.config.model.dtype)
        most = _MOST_GAP[precision] if rollout.engine == "native" else rollout.vllm.max_gap or _MOST_GAP["fp8"]
        most *= max(1, 1 / rollout.temperature) * max(1, _ENOUGH_TOKENS / compared_tokens) ** 0.5
        if (gap := line.get("logprob_gap") or 0) > most:
            advice = (
                "Go on with rollout.precision=null." if rollout.precision else "They are not running the same model."
            )
            raise UserError(
                f"logprob_gap: the sampler differs from the trainer by {gap:.2f} in log-probability, and rounding in "
                f"{precision} explains {most:.2f} at most. {advice}"
            )
