"""fxquant generate."""

from __future__ import annotations

import click
import torch

import fxquant as fq
from fxquant.backends.saved import is_saved_model
from fxquant.cli import models, options


@click.command()
@click.argument("model")
@click.argument("words", required=False, metavar="[PROMPT]")
@click.option("-p", "--prompt", help="The text to continue or answer.")
@click.option("--max-new-tokens", default=128, type=click.IntRange(1))
@click.option(
    "--temperature", default=0.0, type=click.FloatRange(0), help="0 always takes the likeliest token."
)
@click.option("--chat/--no-chat", default=True, help="Apply the tokenizer's chat template, if it has one.")
@options.lowered
@options.seed
@options.trust
@options.reported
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
