"""A quantized model beside its float one, as the measurements see them in graph mode and in eager mode alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from fxquant.numerics.fitting import FakeQuantizer
from fxquant.numerics.tensor import QuantizedTensor

Batch = TypeVar("Batch", contravariant=True)


@dataclass(eq=False)
class Part:
    """A layer with all its calls, one cached tensor, or a whole submodule."""

    name: str
    kind: str
    is_quantized: bool
    weights: list[tuple[Tensor, QuantizedTensor]] = field(default_factory=list)  # float, and as stored
    rounding: FakeQuantizer | None = None  # of its input
    channel_axis: int = -1
    # The ReLU that comes before its output is rounded, if one does.
    clamp: Callable[[Tensor], Tensor] = lambda y: y


class PartCall(NamedTuple):
    """One call of a part in the float model."""

    part: Part
    x: Tensor | None
    y: Tensor
    alone: Callable[[], Tensor]  # what the quantized part gives for the same input


class Pair(Protocol[Batch]):
    """Each of the two models computes on its own device. A `PartCall` is all on the float one's."""

    parts: list[Part]
    is_causal: bool
    notes: list[str]  # what the comparison leaves out or overstates

    def run_float(self, batch: Batch, visit: Callable[[PartCall], Tensor]) -> Sequence[object]:
        """The outputs. The run goes on with what `visit` returns for each call."""

    def run_quantized(self, batch: Batch, visit: Callable[[Part, Tensor], None]) -> Sequence[object]: ...
