"""evaluate and evaluate_tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from fxquant.api.frozen import without_host
from fxquant.data.dataloader import Data, as_batches
from fxquant.data.preprocessing import Preprocessor
from fxquant.data.traits import Traits
from fxquant.eager.installation import state_of
from fxquant.errors import InputError
from fxquant.evaluation import quality
from fxquant.evaluation.quality import Scores
from fxquant.evaluation.tasks import TaskNames, Tasks, TaskScore
from fxquant.runs.modes import plain_modes
from fxquant.workflow.calibrating import Calibrating

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from fxquant.models.pretrained import Processor


@plain_modes()
def evaluate(
    quantized: nn.Module,
    data: Data,
    reference: nn.Module | None = None,
    processor: Processor | None = None,
    *,
    samples: int | None = None,
    seq_len: int | None = None,
) -> Scores:
    """Scores a model, converted, lowered, in eager mode or float, against the float `reference`. It takes no labels.

    `data` is batches, or else strings, chats or files, which need the model's tokenizer or other `processor`.
    Of those, `samples` are spread evenly over the data, with at most `seq_len` tokens each. A language model needs
    no reference for its perplexity.
    """
    model = _runnable(quantized, "the model")
    traits = Traits(model)
    if reference is not None:
        _check_reference(reference, traits)
    elif not traits.is_causal_lm:
        raise InputError(
            "Only a causal language model has a score of its own. Pass its float model as reference=."
        )

    def given_processor() -> Processor:
        if not callable(processor):
            raise InputError(
                "This data needs the model's tokenizer or processor. Load it, and pass it as processor=."
            )
        return processor

    batches = as_batches(data, Preprocessor(traits, given_processor), samples, seq_len, held_out=True)
    tokenizer = getattr(processor, "tokenizer", processor)
    return quality.score(model, batches, reference, tokenizer if hasattr(tokenizer, "batch_decode") else None)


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


def _check_reference(reference: nn.Module, traits: Traits) -> None:
    if _runnable(reference, "the reference") is not reference or state_of(reference) is not None:
        raise InputError(
            "The reference has been quantized in place, as eager mode and ModelQuantizer do. "
            "Pass a copy of the model from before that."
        )
    quality.check_comparable(traits, Traits(reference, "The reference"))
