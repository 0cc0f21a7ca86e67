"""evaluate and evaluate_tasks."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from torch import nn

from fxquant import frontends
from fxquant.api import diffusion
from fxquant.api.data import batches_for, outline_of, preprocessor_for
from fxquant.api.frozen import without_host
from fxquant.api.outputs import record_scores
from fxquant.data.amounts import Amount
from fxquant.data.dataloader import Data
from fxquant.data.preprocessing import AnyProcessor, Preprocessor
from fxquant.data.traits import Traits
from fxquant.eager.installation import state_of
from fxquant.errors import DataError, InputError
from fxquant.evaluation import quality
from fxquant.evaluation.onnx_model import OnnxModel
from fxquant.evaluation.quality import Scores
from fxquant.evaluation.tasks import TaskNames, Tasks, TaskScore
from fxquant.models.quantized import QuantizedModel
from fxquant.runs.modes import plain_modes
from fxquant.workflow.calibrating import Calibrating

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@diffusion.takes_pipeline
@plain_modes()
def evaluate(
    quantized: nn.Module | str | os.PathLike[str],
    data: Data,
    reference: nn.Module | str | os.PathLike[str] | None = None,
    processor: AnyProcessor | None = None,
    *,
    samples: int | None = None,
    seq_len: int | None = None,
) -> Scores:
    """Scores a model against its float model. It takes no labels.

    A quantized model keeps its latest scores for its model card, unless the reference is quantized too.

    Args:
        quantized: The model to score. It may be converted, lowered, in eager mode or float; or the path of
            an ONNX file, which ONNX Runtime then runs.
        data: Anything that `quantize` takes. Use data that the model was not calibrated on.
        reference: The float model, which may be an ONNX file. A causal language model needs none for its perplexity.
        processor: As in `quantize`.
        samples: As in `quantize`.
        seq_len: As in `quantize`.

    Returns:
        The figures that suit this kind of model, and a verdict on the loss.

    Raises:
        InputError: A model is only prepared, or the reference is missing or is not this model's float model.
        DataError: The data cannot be used.
    """
    model = _runnable(quantized, "the model")
    is_file = isinstance(model, OnnxModel)
    if frontends.is_onnx(reference):
        reference = _runnable(reference, "the reference")
    if is_file and reference is None:
        raise InputError("An ONNX file is scored against its float model. Pass that as reference=.")
    quantized = quantized if isinstance(quantized, nn.Module) else model
    preprocessor = preprocessor_for(reference if is_file else quantized, processor, reference)
    traits = preprocessor.traits
    if reference is not None:
        _check_reference(reference, quantized, traits)
        assert isinstance(reference, nn.Module)
    elif not traits.is_causal_lm:
        raise InputError(
            "Only a causal language model has a score of its own. Pass its float model as reference=."
        )
    batches = batches_for(data, preprocessor, Amount(samples, seq_len, held_out=True), reference or model)
    scores = quality.score(model, traits, batches, reference, None if is_file else _reader(preprocessor))
    if reference is None or not any(isinstance(x, QuantizedModel) for x in reference.modules()):
        record_scores(quantized, {name: x for name, x in dataclasses.asdict(scores).items() if x is not None})
    return scores


def _reader(preprocessor: Preprocessor) -> PreTrainedTokenizerBase | None:
    """What turns a model's answers into words, if it is known."""
    try:
        return preprocessor.tokenizer if preprocessor.traits.answers_in_words else None
    except (InputError, DataError):
        return None


def evaluate_tasks(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    tasks: TaskNames,
    *,
    num_fewshot: int | None = None,
    limit: int | None = None,
) -> list[TaskScore]:
    """Runs lm-eval's tasks on a causal language model.

    Args:
        model: A float, converted or lowered model.
        tokenizer: The model's tokenizer.
        tasks: lm-eval's names, or the paths of YAML task files. They are a list, or one string with commas.
        num_fewshot: How many solved examples come before each question. By default the task decides.
        limit: The most examples to score in each task.

    Returns:
        One score for each metric of each task.

    Raises:
        MissingExtraError: The extra `eval` is not installed.
        ConfigError: A task is unknown.
        DataError: A task or its data set cannot be loaded.
        InputError: The model is no causal language model, or is only prepared.
    """
    return Tasks(tasks, num_fewshot, limit).score(_runnable(model, "the model"), tokenizer)


def _runnable(model: object, what: str) -> nn.Module:
    if isinstance(model, str | os.PathLike) and frontends.is_onnx(model):
        return OnnxModel(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"Got a {type(model).__name__} for {what}. Load it, and pass the module.")
    if isinstance(model, Calibrating):
        raise InputError(
            f"Got a prepared model for {what}, which would calibrate on the data. Convert it first."
        )
    return without_host(model)


def _check_reference(reference: object, model: nn.Module, traits: Traits) -> None:
    _runnable(reference, "the reference")
    if (reference is model and isinstance(model, QuantizedModel)) or state_of(reference) is not None:
        raise InputError(
            "The reference has been quantized in place, as eager mode and ModelQuantizer do. "
            "Pass a copy of the model from before that."
        )
    quality.check_comparable(traits, Traits(outline_of(reference), "The reference"))
