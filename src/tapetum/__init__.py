"""Reinforcement learning (GRPO) for vision-language models."""

from tapetum.api import Run, evaluate, export, report, train
from tapetum.errors import UserError

__all__ = ["Run", "UserError", "evaluate", "export", "report", "train"]
