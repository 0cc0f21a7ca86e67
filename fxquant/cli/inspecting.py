"""fxquant plan and fxquant inspect."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import fxquant as fq
from fxquant.api.exporting import FORMATS
from fxquant.backends.atomic import check_folder
from fxquant.cli import budget, dataloader, models, options, recipe
from fxquant.cli.dataloader import Feed
from fxquant.data import array_batches
from fxquant.frontends import is_onnx
from fxquant.inspection.writing import check_file

_ARRAY_SAMPLES = 64
# Keeps the text that a model is inspected on apart from the text that it was calibrated on.
_HELD_OUT_SEED = 2_000_003
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
_every_layer = click.option("--all-layers", is_flag=True, help="List every layer.")


@click.command()
@click.argument("model")
@recipe.recipe_options
@click.option("--format", type=click.Choice([options.OWN_FORMAT, *FORMATS]), default=options.OWN_FORMAT)
@options.dtype
@click.option(
    "--samples", default=32, type=click.IntRange(0), help="Of calibration data, for the estimate of memory."
)
@click.option("--seq-len", default=512, type=click.IntRange(1), help="The tokens in a sample.")
@_every_layer
@_as_json
@options.trust
@options.reported
def plan(
    model: str,
    format: str,
    dtype: str | None,
    samples: int,
    seq_len: int,
    all_layers: bool,
    as_json: bool,
    trust_remote_code: bool,
    **choices: Any,
) -> None:
    """Show what quantize would do to MODEL, from its config alone. It fails if the format would refuse.

    \b
    Examples:
      fxquant plan HuggingFaceTB/SmolLM2-135M --scheme w4a16 --exclude '*.down_proj'
      fxquant plan ./model --scheme fp8 --format compressed-tensors --json
    """
    config = recipe.config_from(None if format == options.OWN_FORMAT else format, **choices)
    forecast = fq.plan(
        model,
        config,
        dtype=dtype or ("auto" if is_onnx(model) else models.usual_dtype(model, trust_remote_code)),
        calibration_tokens=samples * seq_len,
        trust_remote_code=trust_remote_code,
    )
    click.echo(forecast.to_json() if as_json else forecast.to_text(every_layer=all_layers))
    if forecast.refusals:
        raise click.ClickException(options.one_line(forecast.refusals[0]))


@click.command("inspect")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--reference", help="The float model to compare with.  [default: the one that MODEL came from]")
@dataloader.feed_options("--data", "--calib", held_out=True)
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write the report as one page, too."
)
@click.option(
    "--measured", type=click.IntRange(0), help="How many effects to run.  [default: as many as are cheap]"
)
@_every_layer
@_as_json
@options.seed
@options.trust
@options.reported
def inspect_model(
    model: Path,
    reference: str | None,
    feed: Feed,
    html: Path | None,
    measured: int | None,
    all_layers: bool,
    as_json: bool,
    seed: int | None,
    trust_remote_code: bool,
) -> None:
    """Show what is quantized in the saved MODEL. With --data or --reference, rank its layers by the harm they do.

    \b
    Examples:
      fxquant inspect smol
      fxquant inspect smol --data held-out.txt --html report.html
      fxquant inspect vit --data photos/ --json > report.json
    """
    if html is not None:
        check_folder(html.parent)
        check_file(html)
    quantized = fq.load(model)
    original, batches = None, None
    if reference is not None or feed.sources:
        subject = models.Subject(str(model), quantized, lambda: quantized, trust_remote_code)
        original, batches = _reference_and_data(subject, reference, feed, seed or 0)
    report = fq.inspect(quantized, original, batches, measured=measured)
    click.echo(report.to_json() if as_json else report.to_text(None if all_layers else 10))
    if html is not None:
        report.to_html(html)
        options.note(f"Wrote {html}")


def _reference_and_data(
    subject: models.Subject, reference: str | None, feed: Feed, seed: int
) -> tuple[Any, Any]:
    if is_onnx(source := reference or subject.source):
        if not feed.sources:
            raise click.UsageError("Give --data with .npy or .npz files to compare the models on.")
        return source, array_batches(feed.sources, subject.inputs, samples=feed.samples or _ARRAY_SAMPLES)
    original = models.open_reference(subject, reference)
    batches = dataloader.completed(original, dataloader.read_batches(subject, feed))
    if not batches and not subject.is_causal_lm:
        raise click.UsageError(f"Give --data with {subject.modality} to compare the models on.")
    return original.model, batches or dataloader.own_text(original, feed, seed + _HELD_OUT_SEED)


COMMANDS = (plan, inspect_model, budget.search)
