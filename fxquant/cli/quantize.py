"""fxquant quantize."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import fxquant as fq
from fxquant.api.outputs import FORMATS, format_of
from fxquant.backends.atomic import check_folder
from fxquant.capture import hugging_face
from fxquant.cli import feeding, models, options, quality, recipe
from fxquant.cli.feeding import Batch, Feed
from fxquant.cli.models import Subject

_OWN_FORMAT = "fxquant"
_CHECKED_TOKENS = 16


@click.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder or file to write."
)
@recipe.recipe_options
@click.option(
    "--format", type=click.Choice([_OWN_FORMAT, *FORMATS]), help="[default: from the suffix, or fxquant]"
)
@feeding.feed_options("--calib")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16", "float16", "auto"]))
@click.option("--device", help="Where to calibrate and solve, such as cuda.  [default: cpu]")
@click.option(
    "--custom-mode", type=click.Choice(["quark", "fp8", "awq"]), help="The flavour of a Quark checkpoint."
)
@click.option(
    "--verify/--no-verify", default=True, help="Reload what was written, run it, and compare its outputs."
)
@options.trust
@options.reported
def quantize(
    model: str,
    output: Path,
    format: str | None,
    feed: Feed,
    dtype: str,
    device: str | None,
    custom_mode: str | None,
    verify: bool,
    trust_remote_code: bool,
    **choices: Any,
) -> None:
    """Quantize MODEL, a hub name or a folder: a language, text, vision or speech model.

    \b
    Examples:
      fxquant quantize HuggingFaceTB/SmolLM2-135M --scheme w4a16 -o smol
      fxquant quantize ./model --scheme gguf-q4_0 --calib chats.jsonl -o model.gguf
      fxquant quantize ./model --scheme fp8 --kv-cache fp8 --format quark -o served
      fxquant quantize google/vit-base-patch16-224 --scheme w8a8 --calib photos/ -o vit
      fxquant quantize openai/whisper-tiny --scheme w8a16 -o whisper
    """
    format = _format_for(output, format, custom_mode)
    config = recipe.config_from(None if format == _OWN_FORMAT else format, **choices)
    subject = models.open_float(model, dtype, trust_remote_code)
    batches = feeding.read_batches(subject, feed)
    quantized = _quantized(subject, config, feed, batches, device)
    click.echo(fq.inspect(quantized))
    processor = subject.processor_to_save()
    if format == _OWN_FORMAT:
        fq.save(quantized, output, tokenizer=processor)
        if verify:
            _check_saved(output, quantized, batches[0] if batches else feeding.noise_for(subject))
    else:
        extras = {"custom_mode": custom_mode} if custom_mode not in (None, "quark") else {}
        fq.export(quantized, output, format, tokenizer=processor, verify=verify, **extras)
    click.echo(f"Wrote {output}")


def _format_for(output: Path, format: str | None, custom_mode: str | None) -> str:
    """Also refuses, before any long work, an output that cannot be written."""
    is_file = output.suffix.lower() in (".onnx", ".gguf")
    format = format or (format_of(output, None) if is_file else _OWN_FORMAT)
    if custom_mode and format != "quark":
        raise click.UsageError("--custom-mode needs --format quark.")
    check_folder(output.parent if format in ("onnx", "gguf") else output)
    return format


def _quantized(
    subject: Subject, config: fq.Config, feed: Feed, batches: list[Batch], device: str | None
) -> Any:
    prepared = fq.prepare(subject.model, config, feeding.example_for(subject, batches))
    if not prepared.uses_data:
        if batches:
            options.note("This recipe needs no calibration data, so --calib is not used.")
    elif batches:
        fq.calibrate(prepared, feeding.completed(subject, batches), device=device)
    elif subject.is_causal_lm:
        fq.calibrate(prepared, feeding.own_text(subject, feed, config.seed), device=device)
    else:
        return _without_data(prepared, subject, device)
    return fq.convert(prepared, device=device)


def _without_data(prepared: Any, subject: Subject, device: str | None) -> Any:
    try:
        quantized = fq.convert(prepared, device=device)
    except fq.DataError as error:
        raise fq.DataError(
            f"This recipe needs data. Pass --calib with {subject.modality}, or choose a scheme such as w8a16."
        ) from error
    options.note(f"No data was given, so none was used. --calib with {subject.modality} is more accurate.")
    return quantized


def _check_saved(folder: Path, quantized: Any, batch: Batch) -> None:
    lowered = fq.lower(fq.load(folder))
    if lowered.program.signature.is_causal_lm:
        batch = {"input_ids": batch["input_ids"][:, :_CHECKED_TOKENS]}
    batch = hugging_face.with_decoder_ids(lowered, batch)
    ratio = quality.decibels(*(quality.main_output(model, batch) for model in (lowered, quantized)))
    kernels = {event.subject for event in lowered.program.events if event.outcome == "kernel"}
    click.echo(
        f"Reloaded and lowered: {len(kernels)} layers run on kernels, "
        f"with an SQNR of {ratio:.1f} dB against the simulation."
    )
