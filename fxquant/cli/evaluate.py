"""fxquant eval."""

from __future__ import annotations

from typing import Any

import click

import fxquant as fq
from fxquant.cli import dataloader, measuring, models, options, quality
from fxquant.cli import tasks as scoring
from fxquant.cli.dataloader import Feed

# Keeps the text that a model is scored on apart from the text that it was calibrated on.
_HELD_OUT_SEED = 1_000_003


@click.command("eval")
@click.argument("model")
@click.option("--reference", help="The float model.  [default: the one that MODEL came from]")
@dataloader.feed_options("--data", "--text", held_out=True)
@scoring.task_options
@click.option("--speed/--no-speed", default=True, help="Time both models too.")
@options.lowered
@options.seed
@options.trust
@options.reported
def evaluate(
    model: str,
    reference: str | None,
    feed: Feed,
    tasks: Any,
    speed: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
) -> None:
    """Show the size, quality and speed of MODEL beside its float model's.

    Without --data or --tasks, a language model is scored on text that the float model writes.

    \b
    Examples:
      fxquant eval smol --data held-out.txt
      fxquant eval smol --tasks gsm8k,wikitext --limit 100
      fxquant eval vit --data photos/ --samples 100
      fxquant eval minilm --data reviews.csv --column body
    """
    subject = models.open_model(model, trust_remote_code)
    chosen = scoring.open_tasks(tasks, subject)
    original = models.open_reference(subject, reference)
    batches = dataloader.completed(original, dataloader.read_batches(subject, feed))
    if not batches and not subject.is_causal_lm:
        raise click.UsageError(f"Give --data with {subject.modality} to compare the models on.")
    runner = fq.lower(subject.model) if lower and subject.is_quantized else subject.model
    if chosen is not None:
        columns = {"float": original.model} | ({} if original is subject else {"quantized": runner})
        click.echo(scoring.task_table(chosen, subject.tokenizer, columns))
        if not batches:
            return
    batches = batches or dataloader.own_text(original, feed, (seed or 0) + _HELD_OUT_SEED)
    rows = measuring.size(subject.model, original.model) | quality.measure(runner, original, batches)
    click.echo(measuring.table(rows | (measuring.speed(runner, original, batches[0]) if speed else {})))
