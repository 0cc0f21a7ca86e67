"""Scoring a language model on lm-eval's tasks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxquant.api.frozen import without_host
from fxquant.errors import ConfigError, DataError, FxQuantError, InputError, first_line, require, suggest

_TASK_FILES = (".yaml", ".yml")
_PURPOSE = "Evaluating on tasks"


class TaskScore(NamedTuple):
    task: str
    metric: str  # with lm-eval's filter, if it has one
    value: float
    stderr: float | None


class _Harnessed(nn.Module):
    """What lm-eval calls on a transformers model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config, self.device = model, model.config, model.device
        self.name_or_path = str(getattr(model.config, "name_or_path", ""))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs, use_cache=False)

    def generate(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.model.generate(*args, **kwargs)

    def tie_weights(self) -> None:
        """Ties were settled when the model was loaded or quantized."""

    def train(self, mode: bool = True) -> _Harnessed:
        self.model.train(mode)
        return self


class Tasks:
    """Finds the tasks and their data at once, so that a typo shows before any long work.

    `tasks` are lm-eval's names or the paths of task files, as a list or joined by commas.
    """

    def __init__(
        self,
        tasks: str | Sequence[str | os.PathLike[str]],
        num_fewshot: int | None = None,
        limit: int | None = None,
    ) -> None:
        given = tasks.split(",") if isinstance(tasks, str) else [str(task) for task in tasks]
        self.names = list(dict.fromkeys(name.strip() for name in given if name.strip()))
        if not self.names:
            raise ConfigError(
                "No task is named. Name lm-eval's tasks, such as gsm8k,wikitext, or a task file."
            )
        for option, value, least in (("num_fewshot", num_fewshot, 0), ("limit", limit, 1)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
                raise ConfigError(f"{option} is {value!r}; it must be a whole number of at least {least}.")
        self.num_fewshot, self.limit = num_fewshot, limit
        files = [name for name in self.names if name.lower().endswith(_TASK_FILES)]
        for name in (name for name in files if not Path(name).is_file()):
            raise ConfigError(f"The task file {name} does not exist. Check its path.")
        require("lm_eval", "eval", _PURPOSE)
        self.harness = require("lm_eval.models.huggingface", "eval", _PURPOSE).HFLM
        # Listing lm-eval's own tasks takes many seconds.
        self.manager = require("lm_eval.tasks", "eval", _PURPOSE).TaskManager(
            include_defaults=files != self.names
        )
        for name in self.names:
            if name not in files and name not in self.manager.task_index:
                raise ConfigError(
                    f"lm-eval has no task {name!r}.{suggest(name, self.manager.all_tasks)} See `lm-eval ls tasks`."
                )
            try:
                self.manager.load(name)
            except Exception as error:
                raise DataError(
                    f"Cannot load the task {name!r} ({first_line(error)}). Check its file, and that its data set "
                    "can be reached."
                ) from error

    def score(self, model: Any, tokenizer: Any) -> list[TaskScore]:
        """`model` is a causal language model: float, converted, lowered or in eager mode."""
        model = without_host(model)
        config = getattr(model, "config", None)
        if config is None or not hasattr(model, "generate") or getattr(config, "is_encoder_decoder", False):
            raise InputError(
                "lm-eval's tasks are for causal language models. Compare others on data of your own."
            )
        try:
            results = require("lm_eval", "eval", _PURPOSE).simple_evaluate(
                model=self.harness(_Harnessed(model), backend="causal", tokenizer=tokenizer, batch_size=1),
                tasks=self.names,
                num_fewshot=self.num_fewshot,
                limit=self.limit,
                task_manager=self.manager,
                log_samples=False,
                bootstrap_iters=1000,
            )["results"]
        except FxQuantError:
            raise
        except (ValueError, AssertionError) as error:
            raise DataError(f"lm-eval refuses these tasks or options ({first_line(error)}).") from error
        return [score for task, figures in results.items() for score in _scores(task, figures)]


def _scores(task: str, figures: dict[str, Any]) -> list[TaskScore]:
    scores = []
    for key, value in figures.items():
        metric, _, sieve = key.partition(",")
        if sieve and not metric.endswith("_stderr") and isinstance(value, (int, float)):
            stderr = figures.get(f"{metric}_stderr,{sieve}")
            label = metric if sieve == "none" else f"{metric} ({sieve})"
            scores.append(TaskScore(task, label, float(value), stderr if isinstance(stderr, float) else None))
    return scores


def evaluate_tasks(
    model: Any,
    tokenizer: Any,
    tasks: str | Sequence[str | os.PathLike[str]],
    *,
    num_fewshot: int | None = None,
    limit: int | None = None,
) -> list[TaskScore]:
    """lm-eval's scores for a causal language model. `limit` is the most examples of each task."""
    return Tasks(tasks, num_fewshot, limit).score(model, tokenizer)
