"""fxquant plan and fxquant inspect."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click
from torch import nn

import fxquant as fq
from fxquant.api.named_models import NamedModel, open_reference, open_saved, usual_dtype
from fxquant.backends.files.atomic import check_folder
from fxquant.cli import budget, options
from fxquant.cli.data import HeldOutOptions, data_options
from fxquant.cli.recipe import RecipeOptions, recipe_options
from fxquant.cli.results import Results, json_option
from fxquant.data.arrays import named_batches
from fxquant.data.preprocessing import Inputs
from fxquant.frontends import is_onnx
from fxquant.inspection.commands import MODEL
from fxquant.inspection.writing import check_file

# Keeps the text that a model is inspected on apart from the text that it was calibrated on.
_HELD_OUT_SEED = 2_000_003
_every_layer = click.option("--all-layers", is_flag=True, help="List every layer.")


@click.command()
@options.model
@recipe_options
@click.option("--format", type=options.FORMATS, default=options.OWN_FORMAT)
@options.dtype
@click.option(
    "--samples",
    default=32,
    type=click.IntRange(0),
    help="Of calibration data, for the estimates of memory and time.",
)
@click.option("--seq-len", default=512, type=click.IntRange(1), help="The tokens in a sample.")
@_every_layer
@options.trust
@json_option
@options.reported
def plan(
    model: str,
    recipe: RecipeOptions,
    format: str,
    dtype: str | None,
    samples: int,
    seq_len: int,
    all_layers: bool,
    results: Results,
    trust_remote_code: bool,
) -> None:
    """Show what quantize would do to MODEL, from its config alone. It fails if the format would refuse.

    \b
    Examples:
      fxquant plan HuggingFaceTB/SmolLM2-135M --scheme w4a16 --exclude '*.down_proj'
      fxquant plan ./model --scheme fp8 --format compressed-tensors --json
    """
    config = recipe.config(options.export_format(format))
    forecast = fq.plan(
        model,
        config,
        dtype=dtype or ("auto" if is_onnx(model) else usual_dtype(model, trust_remote_code)),
        calibration_tokens=samples * seq_len,
        trust_remote_code=trust_remote_code,
    )
    results.show(forecast.to_text(every_layer=all_layers), forecast.to_dict())
    if forecast.refusals:
        raise click.ClickException(options.one_line(forecast.refusals[0]))


@click.command("inspect")
@options.model
@click.option("--reference", help="The float model to compare with.  [default: the one that MODEL came from]")
@data_options(HeldOutOptions, "--data", "--calib")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write the report as one page, too."
)
@click.option(
    "--measured", type=click.IntRange(0), help="How many effects to run.  [default: as many as are cheap]"
)
@_every_layer
@options.seed
@options.trust
@json_option
@options.reported
def inspect_model(
    model: str,
    reference: str | None,
    data: HeldOutOptions,
    html: Path | None,
    measured: int | None,
    all_layers: bool,
    results: Results,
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
    named = open_saved(model, trust_remote_code)
    original, batches = None, None
    if reference is not None or data.sources:
        original, batches = _reference_and_batches(named, reference, data, seed or 0)
    report = fq.inspect(named.model, original, batches, measured=measured)
    # The JSON and the page may be passed on, so only the terminal gets the path of a local model.
    shown = report
    if batches is not None and (reference or report.source == MODEL):
        shown = dataclasses.replace(report, source=reference or named.source)
    results.show(shown.to_text(None if all_layers else 10), report.to_dict())
    if html is not None:
        report.to_html(html)
        options.note(f"Wrote {html}")


def _reference_and_batches(
    named: NamedModel, reference: str | None, data: HeldOutOptions, seed: int
) -> tuple[str | nn.Module, list[Inputs]]:
    if is_onnx(source := reference or named.source):
        if not data.sources:
            raise click.UsageError("Give --data with .npy or .npz files to compare the models on.")
        return source, named_batches(data.sources, named.traits.inputs, samples=data.count("arrays"))
    original = open_reference(named, reference)
    batches = data.batches_to_compare(named, original) or data.own_text(original, seed + _HELD_OUT_SEED)
    return original.model, batches


COMMANDS = (plan, inspect_model, budget.search)
