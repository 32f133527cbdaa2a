"""Post-training for vision-language models: reinforcement learning (GRPO), supervised training and distillation."""

from tapetum.api import Run, evaluate, export, predict, report, sft, train
from tapetum.errors import UserError

__all__ = ["Run", "UserError", "evaluate", "export", "predict", "report", "sft", "train"]
