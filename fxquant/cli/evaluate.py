"""fxquant eval."""

from __future__ import annotations

from pathlib import Path

import click

import fxquant as fq
from fxquant.backends.saved import is_saved_model
from fxquant.cli import measuring, models, options, text


@click.command("eval")
@click.argument("model")
@click.option("--reference", help="The float model.  [default: the one that MODEL came from]")
@click.option(
    "--text",
    "--data",
    "files",
    multiple=True,
    type=options.FILE,
    help="[default: the float model writes some]",
)
@click.option("--samples", default=8, type=click.IntRange(1), help="How many windows to score.")
@click.option("--seq-len", default=512, type=click.IntRange(2), help="Tokens in a window.")
@click.option("--speed/--no-speed", default=True, help="Time prefill and decode too.")
@options.lowered
@options.seed
@options.trust
@options.reported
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
