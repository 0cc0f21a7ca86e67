"""Finding a Python loop over a language model's tokens, which tracing would take minutes to unroll and then refuse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from torch.overrides import TorchFunctionMode

from fxquant.errors import CaptureError
from fxquant.frontends.torch import blame
from fxquant.models import hugging_face

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SHORT, _LONG = 5, 300  # tokens; the second is more than one chunk of a scan


class _RepeatedError(Exception):
    pass


class _CallCounter(TorchFunctionMode):
    """Counts each line's calls of torch, and stops the run at one that makes more than it did `before`."""

    def __init__(self, before: Counter[Hashable]) -> None:
        super().__init__()
        self.before, self.counts = before, Counter[Hashable]()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if (frame := blame.model_frame()) is not None:
            # With its caller: a helper that a long text's arm calls once more is no loop.
            line = tuple((own.f_code, own.f_lineno) for own in (frame, frame.f_back) if own)
            self.counts[line] += 1
            if self.counts[line] > self.before[line] > 0:
                raise _RepeatedError
        return function(*args, **kwargs or {})


def refuse_token_loops(model: PreTrainedModel) -> None:
    counts = Counter[Hashable]()
    for length in (_SHORT, _LONG):
        ids = hugging_face.sample_tokens(model, 1, length)
        try:
            with _CallCounter(counts) as counter:
                model(input_ids=ids, use_cache=False)
        except _RepeatedError as error:
            raise CaptureError(
                f"Cannot trace {blame.failing_line(model, error)}: it loops over the tokens, and is no recurrence "
                "that fxquant has an operator for. Use QuantizationMode.eager_mode, or --eager."
            ) from None
        except (IndexError, RuntimeError, ValueError):  # the model takes no such length
            return
        counts = counter.counts
