"""The options that score a model on lm-eval's tasks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import click

from fxquant.api.tasks import Tasks
from fxquant.cli import models
from fxquant.cli.models import Subject
from fxquant.cli.options import with_options
from fxquant.inspection import text

_OPTIONS = (
    click.option("--tasks", help="lm-eval's tasks or task files, joined by commas, such as gsm8k,wikitext."),
    click.option(
        "--num-fewshot", type=click.IntRange(0), help="Examples in each prompt.  [default: the task's own]"
    ),
    click.option("--limit", type=click.IntRange(1), help="The most examples of each task.  [default: all]"),
)


def task_options(command: Any) -> Any:
    """Adds the options. The command gets them as `tasks`, a function that `open_tasks` takes, or None."""

    @functools.wraps(command)
    def run(tasks: str | None, num_fewshot: int | None, limit: int | None, **values: Any) -> None:
        if tasks is None and (num_fewshot is not None or limit is not None):
            raise click.UsageError("--num-fewshot and --limit need --tasks.")
        command(
            tasks=None if tasks is None else functools.partial(Tasks, tasks, num_fewshot, limit), **values
        )

    return with_options(run, _OPTIONS)


def open_tasks(tasks: Any, subject: Subject) -> Tasks | None:
    """Call it before the long work, as it refuses what cannot be scored."""
    if tasks is None:
        return None
    if not subject.is_causal_lm:
        raise click.UsageError(f"--tasks is for causal language models, and {subject.name} is none.")
    with models.quietly():
        return tasks()


def task_table(tasks: Tasks, tokenizer: Any, columns: Mapping[str, Any]) -> str:
    """`columns` has a model for each heading."""
    with models.quietly():
        scored = [{score[:2]: score for score in tasks.score(model, tokenizer)} for model in columns.values()]
    rows = [("task", "metric", *columns)]
    for key in scored[0]:
        scores = [own[key] for own in scored]
        rows.append(
            (
                *key,
                *(f"{s.value:.4f}" + (f" ± {s.stderr:.4f}" if s.stderr is not None else "") for s in scores),
            )
        )
    return "\n".join(text.table(rows, left=2, indent=""))
