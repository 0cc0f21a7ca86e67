"""fxquant generate."""

from __future__ import annotations

import mimetypes
import os
import re
from collections.abc import Sequence

import click
import torch

import fxquant as fq
from fxquant.api.named_models import NamedModel, open_model
from fxquant.cli import options
from fxquant.cli.results import Results, json_option
from fxquant.data.reading import read_samples
from fxquant.data.samples import Chat, Image, Modality, Sound
from fxquant.evaluation.predictions import Predictor
from fxquant.models import hugging_face
from fxquant.models.towers import Medium

_MODALITIES: dict[Medium, Modality] = {"image": "images", "audio": "sound"}
_USUAL_TOKENS = 128
_NOUNS = {"image": "an image", "audio": "a recording"}


@click.command()
@options.model
@click.argument("words", required=False, metavar="[PROMPT | FILE]")
@click.option("-p", "--prompt", help="The text to continue or answer, or an image or sound, or their folder.")
@click.option(
    "--image", multiple=True, metavar="FILE", help="A picture to show with the prompt. May be repeated."
)
@click.option(
    "--audio", multiple=True, metavar="FILE", help="A recording to play with the prompt. May be repeated."
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1, 2**20),
    help=f"[default: {_USUAL_TOKENS}, and an unfinished answer ends at a whole word]",
)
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
@json_option
@options.reported
def generate(
    model: str,
    words: str | None,
    prompt: str | None,
    image: tuple[str, ...],
    audio: tuple[str, ...],
    max_new_tokens: int | None,
    temperature: float,
    beams: int,
    language: str | None,
    task: str | None,
    chat: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
    results: Results,
) -> None:
    """Run MODEL: the folder or the hub name of a quantized model, or of a float one.

    It prints the text that the model writes or hears, or a classifier's likeliest labels.

    \b
    Examples:
      fxquant generate smol "What is a compiler?"
      fxquant generate smolvlm "What is in this picture?" --image cat.jpg
      fxquant generate flan "Translate to German: Good morning." --beams 4
      fxquant generate whisper interview.wav --language fr
      fxquant generate vit cat.jpg
    """
    given = [text for text in (words, prompt) if text]
    if not (given or image or audio):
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
    samples = _samples(named, given, {"image": [*image], "audio": [*audio]})
    predict = Predictor(
        named.runnable(on_kernels=lower),
        named.preprocessor,
        max_new_tokens or _USUAL_TOKENS,
        settings,
        as_chat=chat,
    )
    torch.manual_seed(seed or 0)
    outputs = []
    for name, sample in samples:
        text = predict(sample)
        if predict.was_cut and max_new_tokens is None:
            text = re.sub(r"\s+\w{1,30}$", "", text)  # a longer run is a script without spaces
            click.echo("The model had more to say. --max-new-tokens lets it go on.", err=True)
        outputs.append({"input": name or None, "text": text})
        results.show(f"{name}: {text}" if len(samples) > 1 else text, {"outputs": outputs})


def _samples(
    named: NamedModel, given: Sequence[str], files: dict[Medium, list[str]]
) -> list[tuple[str, str | Chat | Image | Sound]]:
    """Each with its name. What is `given` is text, unless it names pictures or sound."""
    modality, texts = named.preprocessor.modality, list[str]()
    taken = named.traits.media or [medium for medium, kind in _MODALITIES.items() if kind == modality]
    for text in given:
        if medium := _medium_of(text) if modality == "text" else taken[0]:
            files[medium].append(text)
        else:
            texts.append(text)
    for medium, paths in files.items():
        if paths and medium not in taken:  # a language model would make up what it shows from its name
            raise fq.InputError(f"{paths[0]} is {_NOUNS[medium]}, which {named.name} does not take.")
    if len(texts) > 1:
        raise click.UsageError("Give the prompt once, as an argument or with --prompt.")
    found = [
        sample
        for medium, paths in files.items()
        for sample in read_samples(paths, _MODALITIES[medium])
        if isinstance(sample, (Image, Sound))
    ]
    if modality != "text":
        return [(sample.name, sample) for sample in found]
    if len(found) > sum(map(len, files.values())):  # a folder or a pattern
        return [(sample.name, Chat.asking([sample, *texts])) for sample in found]
    return [("", Chat.asking([*found, *texts]) if found else texts[0])]


def _medium_of(prompt: str) -> Medium | None:
    if os.path.isdir(prompt) and os.sep in prompt:
        names = os.listdir(prompt)
    else:
        names = [prompt] if os.path.isfile(prompt) or len(prompt.split()) == 1 else []
    kinds = {(mimetypes.guess_type(name)[0] or "").partition("/")[0] for name in names}
    if "video" in kinds:
        raise fq.InputError(
            f"{prompt} is a video, which this command does not read. Call generate() in Python."
        )
    return next((medium for medium in _MODALITIES if medium in kinds), None)
