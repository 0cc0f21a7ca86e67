"""fxquant quantize."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import fxquant as fq
from fxquant.api.outputs import FORMATS, format_of
from fxquant.backends.atomic import check_folder
from fxquant.cli import models, options, recipe, text

_OWN_FORMAT = "fxquant"


@click.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder or file to write."
)
@recipe.recipe_options
@click.option(
    "--format", type=click.Choice([_OWN_FORMAT, *FORMATS]), help="[default: from the suffix, or fxquant]"
)
@click.option(
    "--calib", multiple=True, type=options.FILE, help="Calibration text.  [default: the model writes its own]"
)
@click.option("--samples", default=32, type=click.IntRange(1), help="How many windows to calibrate on.")
@click.option("--seq-len", default=512, type=click.IntRange(2), help="Tokens in a window.")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16", "float16", "auto"]))
@click.option("--device", help="Where to calibrate and solve, such as cuda.  [default: cpu]")
@click.option(
    "--custom-mode", type=click.Choice(["quark", "fp8", "awq"]), help="The flavour of a Quark checkpoint."
)
@click.option(
    "--verify/--no-verify", default=True, help="Reload an export with its consumer, and compare logits."
)
@options.trust
@options.reported
def quantize(
    model: str,
    output: Path,
    format: str | None,
    calib: tuple[Path, ...],
    samples: int,
    seq_len: int,
    dtype: str,
    device: str | None,
    custom_mode: str | None,
    verify: bool,
    trust_remote_code: bool,
    **choices: Any,
) -> None:
    """Quantize MODEL, a hub name or a folder.

    \b
    fxquant quantize HuggingFaceTB/SmolLM2-135M --scheme w4a16 -o smol
    fxquant quantize ./model --scheme gguf-q4_0 --calib text.txt -o model.gguf
    fxquant quantize ./model --scheme fp8 --kv-cache fp8 --format quark -o served
    """
    format = format or (
        format_of(output, None) if output.suffix.lower() in (".onnx", ".gguf") else _OWN_FORMAT
    )
    if custom_mode and format != "quark":
        raise click.UsageError("--custom-mode needs --format quark.")
    config = recipe.config_from(None if format == _OWN_FORMAT else format, **choices)
    check_folder(output.parent if format in ("onnx", "gguf") else output)
    calibration_text = text.read_texts(calib) if calib else None
    tokenizer = models.load_tokenizer(model, trust_remote_code)
    original = models.load_float(model, dtype, trust_remote_code)
    prepared = fq.prepare(original, config)
    length = models.fitting_length(original, seq_len)
    if not prepared.uses_data:
        if calib:
            click.echo("This recipe needs no calibration data, so --calib is not used.", err=True)
    elif calibration_text is not None:
        fq.calibrate(prepared, text.windows_of(calibration_text, tokenizer, samples, length), device=device)
    else:
        click.echo(
            f"No --calib was given, so the model writes {samples} windows of {length} tokens.", err=True
        )
        fq.calibrate(
            prepared, text.written_by_model(original, tokenizer, samples, length, config.seed), device=device
        )
    quantized = fq.convert(prepared, device=device)
    click.echo(fq.inspect(quantized))
    if format == _OWN_FORMAT:
        fq.save(quantized, output, tokenizer=tokenizer)
    else:
        extras = {"custom_mode": custom_mode} if custom_mode not in (None, "quark") else {}
        fq.export(quantized, output, format, tokenizer=tokenizer, verify=verify, **extras)
    click.echo(f"Wrote {output}")
