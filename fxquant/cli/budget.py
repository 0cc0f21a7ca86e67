"""The options that mix precisions to a budget, and fxquant search."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import fxquant as fq
from fxquant.api.exporting import FORMATS
from fxquant.api.searching import check_budget
from fxquant.backends.atomic import check_folder
from fxquant.cli import dataloader, models, options, recipe
from fxquant.cli.dataloader import Batch, Feed
from fxquant.cli.models import Subject
from fxquant.cli.options import with_options
from fxquant.config.presets import adjusted
from fxquant.inspection.candidates import candidate_config
from fxquant.inspection.writing import check_file, write_text

_POSITIVE = click.FloatRange(0, min_open=True)
_OPTIONS = (
    click.option(
        "--bits", type=_POSITIVE, help="Mix formats to this mean width of the layers' codes, such as 3.5."
    ),
    click.option("--size", help="Mix formats so that the weights take at most this, such as 80MB."),
    click.option("--max-kl", type=_POSITIVE, help="Mix formats to the least size within this KL divergence."),
    click.option(
        "--candidates", help="The presets to mix, joined by commas.  [default: the scheme at other widths]"
    ),
)


@dataclass(frozen=True)
class Budget:
    bits: float | None
    size: str | None
    max_kl: float | None
    candidates: tuple[str, ...] | None
    group_size: int | None


def budget_options(command: Any) -> Any:
    """Adds the options. The command gets them as `budget`, which is None where none was set."""

    @functools.wraps(command)
    def run(
        bits: float | None, size: str | None, max_kl: float | None, candidates: str | None, **values: Any
    ) -> None:
        limits = [limit for limit in (bits, size, max_kl) if limit is not None]
        if len(limits) > 1 or (candidates is not None and not limits):
            raise click.UsageError("Give exactly one of --bits, --size and --max-kl.")
        try:
            if limits:
                check_budget(bits, size, max_kl)
        except fq.ConfigError as error:
            raise click.UsageError(str(error)) from None
        names = None if candidates is None else tuple(name.strip() for name in candidates.split(","))
        command(
            budget=Budget(bits, size, max_kl, names, values.get("group_size")) if limits else None, **values
        )

    return with_options(run, _OPTIONS)


def within(
    budget: Budget | None, subject: Subject, config: fq.Config, feed: Feed, batches: list[Batch]
) -> tuple[fq.Config, list[Batch]]:
    """The config that meets the budget, and the batches that it was found on, to calibrate with."""
    if budget is None:
        return config, batches
    if not batches and not subject.is_causal_lm:
        raise click.UsageError(f"Mixing formats needs data. Give --calib with {subject.modality}.")
    candidates = budget.candidates and [_candidate(name, budget.group_size) for name in budget.candidates]
    batches = dataloader.completed(subject, batches) or dataloader.own_text(subject, feed, config.seed)
    limits: dict[str, Any] = {"bits": budget.bits, "size": budget.size, "max_kl": budget.max_kl}
    return fq.search(subject.model, candidates, batches, base=config, **limits), batches


def _candidate(name: str, group_size: int | None) -> Any:
    config = candidate_config(name)
    weight = config.global_quant_config.weight
    return adjusted(config, group_size=group_size) if weight and weight.group_size == "auto" else config


@click.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The JSON file."
)
@budget_options
@recipe.recipe_options
@click.option("--format", type=click.Choice(FORMATS), help="The export format whose limits to keep.")
@dataloader.feed_options("--calib")
@options.dtype
@options.trust
@options.reported
def search(
    model: str,
    output: Path,
    budget: Budget | None,
    format: str | None,
    feed: Feed,
    dtype: str | None,
    trust_remote_code: bool,
    **choices: Any,
) -> None:
    """Choose a format for each layer of MODEL, and write the config, for quantize --config.

    \b
    Examples:
      fxquant search HuggingFaceTB/SmolLM2-135M --bits 3.5 --calib text.txt -o mixed.json
      fxquant search ./model --size 2GB --format gguf -o mixed.json
    """
    if budget is None:
        raise click.UsageError("Give one of --bits, --size and --max-kl.")
    check_folder(output.parent)
    check_file(output)
    config, subject = (
        recipe.config_from(format, **choices),
        models.open_float(model, dtype, trust_remote_code),
    )
    config, batches = within(budget, subject, config, feed, dataloader.read_batches(subject, feed))
    write_text(output, config.to_json())
    click.echo(fq.plan(subject.outline, config, dataloader.example_for(subject, batches)))
    click.echo(f"Wrote {output}")
