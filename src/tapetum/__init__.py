"""Post-training for vision-language models: GRPO, supervised training, DPO and distillation."""

from tapetum.api import Run, dpo, evaluate, export, predict, report, sft, train
from tapetum.errors import UserError

__all__ = ["Run", "UserError", "dpo", "evaluate", "export", "predict", "report", "sft", "train"]
