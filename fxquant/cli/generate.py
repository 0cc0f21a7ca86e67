"""fxquant generate."""

from __future__ import annotations

import mimetypes
import os

import click
import torch

import fxquant as fq
from fxquant.api.named_models import open_model
from fxquant.cli import options
from fxquant.data.reading import read_samples
from fxquant.data.samples import Image, Sound
from fxquant.evaluation.predictions import Predictor
from fxquant.models import hugging_face


@click.command()
@options.model
@click.argument("words", required=False, metavar="[PROMPT | FILE]")
@click.option("-p", "--prompt", help="The text to continue or answer, or an image or sound, or their folder.")
@click.option("--max-new-tokens", default=128, type=click.IntRange(1, 2**20))
@click.option(
    "--temperature", default=0.0, type=click.FloatRange(0), help="0 always takes the likeliest token."
)
@click.option(
    "--beams", default=1, type=click.IntRange(1, 1024), help="Search so many continuations at once."
)
@click.option("--language", help="The language of speech, such as fr.  [default: detected]")
@click.option("--task", type=click.Choice(["transcribe", "translate"]), help="What to do with speech.")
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
    beams: int,
    language: str | None,
    task: str | None,
    chat: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
) -> None:
    """Run MODEL: the folder or the hub name of a quantized model, or of a float one.

    It prints the text that the model writes or hears, or a classifier's likeliest labels.

    \b
    Examples:
      fxquant generate smol "What is a compiler?"
      fxquant generate flan "Translate to German: Good morning." --beams 4
      fxquant generate whisper interview.wav --language fr
      fxquant generate vit cat.jpg
    """
    prompt = prompt or words
    if not prompt:
        raise click.UsageError("Give a prompt or a file, as an argument or with --prompt.")
    named = open_model(model, trust_remote_code)
    settings: dict[str, object] = {"num_beams": beams, "do_sample": bool(temperature)}
    if temperature:
        settings["temperature"] = temperature
    for name, value in (("language", language), ("task", task)):
        if value is None:
            continue
        if not (named.traits.generates and hugging_face.accepts_in_generate(named.traits.model, name)):
            raise click.UsageError(f"--{name} is for speech models that take one, and {model} does not.")
        settings[name] = value
    samples: list[tuple[str, str | Image | Sound]] = [(prompt, prompt)]
    if (modality := named.preprocessor.modality) == "text":
        _refuse_media(prompt, model)
    else:
        samples = [(s.name, s) for s in read_samples([prompt], modality) if isinstance(s, (Image, Sound))]
    predict = Predictor(
        named.runnable(on_kernels=lower), named.preprocessor, max_new_tokens, settings, as_chat=chat
    )
    torch.manual_seed(seed or 0)
    for name, sample in samples:
        click.echo(f"{name}: {predict(sample)}" if len(samples) > 1 else predict(sample))


def _refuse_media(prompt: str, model: str) -> None:
    """A language model would make up what an image shows from its name."""
    if os.path.isdir(prompt) and os.sep in prompt:
        names = os.listdir(prompt)
    else:
        names = [prompt] if os.path.isfile(prompt) or len(prompt.split()) == 1 else []
    kinds = {(mimetypes.guess_type(name)[0] or "").partition("/")[0] for name in names}
    if kinds & {"image", "audio", "video"}:
        raise fq.InputError(
            f"{prompt} is an image or a recording, and this command runs {model} on text only. To use a "
            "vision or audio tower, export with --format compressed-tensors and load that in transformers."
        )
