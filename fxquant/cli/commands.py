"""The commands and their options."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch

import fxquant as fq
from fxquant.api.outputs import FORMATS, format_of
from fxquant.backends.atomic import check_folder
from fxquant.backends.saved import is_saved_model
from fxquant.cli import measuring, models, text
from fxquant.config.presets import adjusted

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OWN_FORMAT = "fxquant"


def _reported(command: Callable[..., None]) -> Callable[..., None]:
    """Shows errors and warnings as a line of text each."""

    @click.option("--verbose", is_flag=True, help="Show the traceback of an error.")
    @functools.wraps(command)
    def run(verbose: bool, **options: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            try:
                command(**options)
            except fq.FxQuantError as error:
                if verbose:
                    raise
                raise click.ClickException(str(error)) from None

    return run


_trust = click.option("--trust-remote-code", is_flag=True, help="Let a model's own Python code run.")
_seed = click.option("--seed", type=click.IntRange(0), help="Seeds every random choice.  [default: 0]")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(fq.__version__)
def main() -> None:
    """Quantize language models, run them on fast kernels, and measure what was lost."""


@main.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder or file to write."
)
@click.option("--scheme", help=f"{', '.join(fq.PRESETS)}, or one of Quark's names.  [default: w4a16]")
@click.option("--config", "config_file", type=_FILE, help="A Config as JSON, in place of --scheme.")
@click.option(
    "--format", type=click.Choice([_OWN_FORMAT, *FORMATS]), help="[default: from the suffix, or fxquant]"
)
@click.option("--group-size", type=click.IntRange(1), help="[default: what suits the model]")
@click.option(
    "--exclude", multiple=True, help="A pattern of module paths to leave in float. May be repeated."
)
@click.option("--kv-cache", help="fp8, int8, fp8_dynamic, int8_dynamic, or one of Quark's names.")
@click.option(
    "--algorithms", help='Names or Quark JSON files, joined by commas, or "none".  [default: the best recipe]'
)
@click.option(
    "--calib", multiple=True, type=_FILE, help="Calibration text.  [default: the model writes its own]"
)
@click.option("--samples", default=32, type=click.IntRange(1), help="How many windows to calibrate on.")
@click.option("--seq-len", default=512, type=click.IntRange(2), help="Tokens in a window.")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "bfloat16", "float16", "auto"]))
@click.option("--device", help="Where to calibrate and solve, such as cuda.  [default: cpu]")
@click.option("--eager", is_flag=True, help="Replace modules in place of tracing the model.")
@click.option(
    "--custom-mode", type=click.Choice(["quark", "fp8", "awq"]), help="The flavour of a Quark checkpoint."
)
@click.option(
    "--verify/--no-verify", default=True, help="Reload an export with its consumer, and compare logits."
)
@_seed
@_trust
@_reported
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
    **recipe: Any,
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
    config = _config(None if format == _OWN_FORMAT else format, **recipe)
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
        options = {"custom_mode": custom_mode} if custom_mode not in (None, "quark") else {}
        fq.export(quantized, output, format, tokenizer=tokenizer, verify=verify, **options)
    click.echo(f"Wrote {output}")


def _config(
    target: str | None,
    scheme: str | None,
    config_file: Path | None,
    algorithms: str | None,
    eager: bool,
    seed: int | None,
    **options: Any,
) -> fq.Config:
    if scheme and config_file:
        raise click.UsageError("Give --scheme or --config, not both.")
    named: Any = None
    if algorithms is not None:
        words = [] if algorithms.strip() == "none" else [word.strip() for word in algorithms.split(",")]
        named = [fq.load_quant_algo_config_from_file(w) if w.lower().endswith(".json") else w for w in words]
        named = "auto" if named == ["auto"] else named
    options |= {"algorithms": named, "target": target}
    default = "gguf-q4_1" if target == "gguf" else "w4a16"
    config = (
        adjusted(fq.Config.from_file(config_file), **options)
        if config_file
        else fq.preset(scheme or default, **options)
    )
    mode = fq.QuantizationMode.eager_mode if eager else config.quant_mode
    return dataclasses.replace(config, quant_mode=mode, seed=config.seed if seed is None else seed)


_lowered = click.option("--lower/--no-lower", default=True, help="Run on kernels, or on the frozen graph.")


@main.command()
@click.argument("model")
@click.argument("words", required=False, metavar="[PROMPT]")
@click.option("-p", "--prompt", help="The text to continue or answer.")
@click.option("--max-new-tokens", default=128, type=click.IntRange(1))
@click.option(
    "--temperature", default=0.0, type=click.FloatRange(0), help="0 always takes the likeliest token."
)
@click.option("--chat/--no-chat", default=True, help="Apply the tokenizer's chat template, if it has one.")
@_lowered
@_seed
@_trust
@_reported
def generate(
    model: str,
    words: str | None,
    prompt: str | None,
    max_new_tokens: int,
    temperature: float,
    chat: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
) -> None:
    """Generate text with MODEL: a quantized folder, or a float model's folder or hub name.

    \b
    fxquant generate smol "What is a compiler?"
    """
    prompt = prompt or words
    if not prompt:
        raise click.UsageError("Give a prompt, as an argument or with --prompt.")
    loaded = models.load_language_model(model, trust_remote_code)
    tokenizer = models.tokenizer_for(model, loaded, trust_remote_code)
    is_chat = chat and tokenizer.chat_template is not None
    if is_chat:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )
    ids = torch.tensor([(inputs if is_chat else tokenizer(prompt))["input_ids"]])
    room = models.fitting_length(loaded, ids.shape[1] + max_new_tokens) - ids.shape[1]
    if room < 1:
        raise fq.InputError(
            f"The prompt has {ids.shape[1]} tokens, which fills the model's context. Shorten it."
        )
    torch.manual_seed(seed or 0)
    runner = fq.lower(loaded) if lower and is_saved_model(model) else loaded
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id
    output = runner.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, pad_token_id=pad, **sampling
    )
    click.echo(tokenizer.decode(output[0, ids.shape[1] if is_chat else 0 :], skip_special_tokens=True))


@main.command("eval")
@click.argument("model")
@click.option("--reference", help="The float model.  [default: the one that MODEL came from]")
@click.option(
    "--text", "--data", "files", multiple=True, type=_FILE, help="[default: the float model writes some]"
)
@click.option("--samples", default=8, type=click.IntRange(1), help="How many windows to score.")
@click.option("--seq-len", default=512, type=click.IntRange(2), help="Tokens in a window.")
@click.option("--speed/--no-speed", default=True, help="Time prefill and decode too.")
@_lowered
@_seed
@_trust
@_reported
def evaluate(
    model: str,
    reference: str | None,
    files: tuple[Path, ...],
    samples: int,
    seq_len: int,
    speed: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
) -> None:
    """Show the size, perplexity, KL divergence and speed of MODEL beside its float model's.

    \b
    fxquant eval smol --text held-out.txt
    """
    content = text.read_texts(files) if files else None
    loaded, is_quantized = models.load_language_model(model, trust_remote_code), is_saved_model(model)
    tokenizer = models.tokenizer_for(model, loaded, trust_remote_code)
    reference = reference or (models.source_of(model, loaded) if is_quantized else None)
    original = (
        loaded if reference is None else models.load_float(reference, trust_remote_code=trust_remote_code)
    )
    if original.config.get_text_config().vocab_size != loaded.config.get_text_config().vocab_size:
        raise fq.InputError(
            f"{reference} has another vocabulary than {model}. Pass the model that it came from."
        )
    length = models.fitting_length(original, seq_len)
    if content is not None:
        windows = text.windows_of(content, tokenizer, samples, length)
    else:
        click.echo(
            "No --text was given, so both are scored on new text that the float model writes.", err=True
        )
        windows = text.written_by_model(original, tokenizer, samples, length, seed=(seed or 0) + 1_000_003)
    sizes = [sum({p.data_ptr(): p.nbytes for p in m.parameters()}.values()) / 1e6 for m in (original, loaded)]
    runner = fq.lower(loaded) if lower and is_quantized else loaded
    rows = {"weights, MB": (sizes[0], sizes[1]), **measuring.quality(runner, original, windows)}
    click.echo(measuring.table(rows | (measuring.speed(runner, original, windows[0]) if speed else {})))


@main.command("inspect")
@click.argument("model", type=click.Path(path_type=Path))
@_reported
def inspect_model(model: Path) -> None:
    """Show what is quantized in the saved MODEL, and what was left alone and why."""
    click.echo(fq.inspect(fq.load(model)))
