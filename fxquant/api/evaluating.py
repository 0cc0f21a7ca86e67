"""evaluate and evaluate_tasks."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from torch import nn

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
    quantized: nn.Module,
    data: Data,
    reference: nn.Module | None = None,
    processor: AnyProcessor | None = None,
    *,
    samples: int | None = None,
    seq_len: int | None = None,
) -> Scores:
    """Scores a model, converted, lowered, in eager mode or float, against the float `reference`. It takes no labels.

    `data`, `processor`, `samples` and `seq_len` are as in `quantize`. A language model needs no reference for its
    perplexity. A quantized model keeps its latest scores for its model card, unless the reference is quantized too.
    """
    model = _runnable(quantized, "the model")
    preprocessor = preprocessor_for(quantized, processor, reference)
    traits = preprocessor.traits
    if reference is not None:
        _check_reference(reference, quantized, traits)
    elif not traits.is_causal_lm:
        raise InputError(
            "Only a causal language model has a score of its own. Pass its float model as reference=."
        )
    batches = batches_for(data, preprocessor, Amount(samples, seq_len, held_out=True), reference or model)
    scores = quality.score(model, traits, batches, reference, _reader(preprocessor))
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
    """lm-eval's scores for a causal language model. `limit` is the most examples of each task."""
    return Tasks(tasks, num_fewshot, limit).score(_runnable(model, "the model"), tokenizer)


def _runnable(model: nn.Module, what: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"Got a {type(model).__name__} for {what}. Load it, and pass the module.")
    if isinstance(model, Calibrating):
        raise InputError(
            f"Got a prepared model for {what}, which would calibrate on the data. Convert it first."
        )
    return without_host(model)


def _check_reference(reference: nn.Module, model: nn.Module, traits: Traits) -> None:
    _runnable(reference, "the reference")
    if (reference is model and isinstance(model, QuantizedModel)) or state_of(reference) is not None:
        raise InputError(
            "The reference has been quantized in place, as eager mode and ModelQuantizer do. "
            "Pass a copy of the model from before that."
        )
    quality.check_comparable(traits, Traits(outline_of(reference), "The reference"))
