"""fxquant eval."""

from __future__ import annotations

import click

from fxquant.api import evaluating
from fxquant.api.named_models import open_model, open_reference
from fxquant.api.outputs import save
from fxquant.backends.saved import is_saved_model
from fxquant.cli import options, tables
from fxquant.cli.data import HeldOutOptions, data_options
from fxquant.cli.tasks import TaskOptions, show_scores, task_options
from fxquant.data.own_text import HELD_OUT_SEED
from fxquant.evaluation import cost


@click.command("eval")
@options.model
@click.option("--reference", help="The float model.  [default: the one that MODEL came from]")
@data_options(HeldOutOptions, "--data", "--text")
@task_options
@click.option("--speed/--no-speed", default=True, help="Time both models too.")
@click.option("--update-card", is_flag=True, help="Save MODEL again, with the scores in its model card.")
@options.lowered
@options.seed
@options.trust
@options.reported
def evaluate(
    model: str,
    reference: str | None,
    data: HeldOutOptions,
    scoring: TaskOptions,
    speed: bool,
    update_card: bool,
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
    if update_card and not is_saved_model(model):
        raise click.UsageError("--update-card is for a quantized model's folder.")
    named = open_model(model, trust_remote_code)
    tasks = scoring.open(named)
    original = open_reference(named, reference)
    batches = data.batches_to_compare(named, original)
    runner = named.runnable(on_kernels=lower)
    if tasks is not None:
        show_scores(
            tasks, named, {"float": original.model} | ({} if original is named else {"quantized": runner})
        )
        if not (batches or update_card):
            return
    batches = batches or data.own_text(original, (seed or 0) + HELD_OUT_SEED)
    processor = original.preprocessor.processor if original.traits.answers_in_words else None
    rows = [tables.size_row(cost.weight_bytes(original.model), cost.weight_bytes(named.model))]
    rows += tables.quality_rows(evaluating.evaluate(runner, batches, original.model, processor))
    if speed:
        rows += map(tables.speed_row, cost.timings(runner, original.model, batches[0]))
    click.echo(tables.comparison(rows))
    if update_card:
        save(runner, model)
