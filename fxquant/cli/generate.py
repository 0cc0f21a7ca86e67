"""fxquant generate."""

from __future__ import annotations

import mimetypes
import os
from collections.abc import Iterator
from typing import Any

import click
import torch

import fxquant as fq
from fxquant import data
from fxquant.cli import dataloader, models, options, quality, text
from fxquant.cli.dataloader import Batch
from fxquant.cli.models import Subject
from fxquant.models import hugging_face

_LABELS_SHOWN = 5
# Room for the tokens with which a decoder starts, such as a language and a task.
_START_TOKENS = 4


@click.command()
@click.argument("model")
@click.argument("words", required=False, metavar="[PROMPT | FILE]")
@click.option(
    "-p", "--prompt", help="The text to continue or answer, or a picture or sound, or their folder."
)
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
    temperature: float,
    beams: int,
    chat: bool,
    lower: bool,
    seed: int | None,
    trust_remote_code: bool,
    **settings: Any,
) -> None:
    """Run MODEL: a quantized folder, or a float model's folder or hub name.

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
    subject = models.open_model(model, trust_remote_code)
    if subject.modality == "text":
        _refuse_media(prompt, subject)
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in sorted(settings.keys() & {"language", "task"}):
        if not (subject.generates and hugging_face.accepts_in_generate(subject.outline, name)):
            raise click.UsageError(f"--{name} is for speech models that take one, and {model} does not.")
    settings |= {"num_beams": beams, "do_sample": bool(temperature)}
    settings |= {"temperature": temperature} if temperature else {}
    samples: list[Any] = (
        [prompt] if subject.modality == "text" else data.read_samples([prompt], subject.modality)
    )
    runner = fq.lower(subject.model) if lower and subject.is_quantized else subject.model
    torch.manual_seed(seed or 0)
    for sample in samples:
        with models.quietly():
            if subject.is_causal_lm:
                result = _continued(subject, runner, sample, chat, settings)
            else:
                result = " ".join(
                    _result(subject, runner, batch, settings) for batch in _batches(subject, sample)
                )
        click.echo(f"{sample.name}: {result}" if len(samples) > 1 else result)


def _refuse_media(prompt: str, subject: Subject) -> None:
    """A language model would make up what a picture shows from its name."""
    if os.path.isdir(prompt) and os.sep in prompt:
        names = os.listdir(prompt)
    else:
        names = [prompt] if os.path.isfile(prompt) or len(prompt.split()) == 1 else []
    kinds = {(mimetypes.guess_type(name)[0] or "").partition("/")[0] for name in names}
    if kinds & {"image", "audio", "video"}:
        raise fq.InputError(
            f"{prompt} is a picture or a recording, and this command runs {subject.name} on text only. To use a "
            "vision or audio tower, export with --format compressed-tensors and load that in transformers."
        )


def _continued(subject: Subject, runner: Any, prompt: str, chat: bool, settings: dict[str, Any]) -> str:
    tokenizer = subject.tokenizer
    is_chat = chat and tokenizer.chat_template is not None
    ids = text.prompt_ids(prompt, tokenizer, as_chat=is_chat)
    room = subject.fitting_length(ids.shape[1] + settings["max_new_tokens"]) - ids.shape[1]
    if room < 1:
        raise fq.InputError(
            f"The prompt has {ids.shape[1]} tokens, which fills the model's context. Shorten it."
        )
    pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id
    settings = {**settings, "max_new_tokens": room}
    output = runner.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=pad, **settings)
    return tokenizer.decode(output[0, ids.shape[1] if is_chat else 0 :], skip_special_tokens=True)


def _batches(subject: Subject, sample: Any) -> Iterator[Batch]:
    if subject.modality == "text":
        length = len(subject.tokenizer(sample, verbose=False)["input_ids"])
        if subject.fitting_length(length) < length:
            options.note(
                f"The text has {length} tokens, of which the model reads {subject.fitting_length(length)}."
            )
        yield dataloader.process(subject, sample, length)
    elif subject.modality == "pictures":
        yield dataloader.process(subject, sample.load())
    else:
        yield from (dataloader.process(subject, clip) for clip in dataloader.clips_of(subject, sample))


def _result(subject: Subject, runner: Any, batch: Batch, settings: dict[str, Any]) -> str:
    if subject.generates:
        limit = getattr(subject.config, "max_target_positions", None)
        most = min(settings["max_new_tokens"], limit - _START_TOKENS) if limit else settings["max_new_tokens"]
        tokens = runner.generate(**batch, **{**settings, "max_new_tokens": most})
        return subject.tokenizer.decode(tokens[0], skip_special_tokens=True).strip()
    logits = quality.main_output(runner, batch)
    if subject.is_ctc:
        return subject.tokenizer.decode(logits[0].argmax(-1))
    if not subject.class_name.endswith("Classification") or logits.dim() != 2:
        raise fq.InputError(
            f"{subject.name} is a {subject.class_name}, which gives neither text nor a label. "
            "Use fxquant eval, or call it from Python after fq.load."
        )
    is_exclusive = logits.shape[1] > 1 and subject.config.problem_type in (
        None,
        "single_label_classification",
    )
    is_regression = subject.config.problem_type == "regression" or logits.shape[1] == 1
    scores = logits[0].softmax(-1) if is_exclusive else logits[0] if is_regression else logits[0].sigmoid()
    best = scores.topk(min(_LABELS_SHOWN, len(scores)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return "; ".join(f"{subject.config.id2label[index]} {score:.3f}" for index, score in pairs)
