"""Scoring a model: its quality beside its float model's, its size and speed, and lm-eval's tasks."""

from fxquant.evaluation.quality import Scores
from fxquant.evaluation.tasks import TaskScore

__all__ = ["Scores", "TaskScore"]
