"""The last check of a calibrated model: on its own data, it must cost about what its scheme costs.

A coarse format is far from float by nature, so the distance alone refuses nothing. The control is the same scheme
with plain rounding and each sample's own ranges, which no other sample can spoil.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, fx

from fxquant.calibration.simulation import Simulation
from fxquant.config.dtypes import ScaleType
from fxquant.errors import DataError
from fxquant.ir import losses, ops
from fxquant.ir.dataflow import reach
from fxquant.ir.interpreter import Interpreter, Values
from fxquant.ir.layers import LAYER, grid_of, layer_of, params_of
from fxquant.ir.observer import ActivationObserver
from fxquant.ir.program import Program
from fxquant.numerics.fitting import fake_quantize_dynamic
from fxquant.numerics.grid import fake_quantize

Batch = TypeVar("Batch")
Run = Callable[[Batch], Sequence[object]]

_ROWS, _TOKENS = 2, 64
_UNLIKE = "Remove or rescale the batches that are unlike the rest"
_FAR, _TIMES_THE_CONTROL = 0.2, 4.0
_QUANTILE = 0.7  # of the rows' errors, so that neither the largest row nor the luckiest half decides
_MOST_BATCHES, _VALUES_A_ROW, _LEAST_VALUES = 3, 1 << 14, 16


class Probe(Generic[Batch]):
    """A few batches, evenly spaced over however many go by."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._seen, self._stride = 0, 1

    def offer(self, make: Callable[[], Batch]) -> None:
        if self._seen % self._stride == 0:
            self.batches.append(make())
        if len(self.batches) > _MOST_BATCHES:
            self.batches, self._stride = self.batches[::2], 2 * self._stride
        self._seen += 1


class Reference(Generic[Batch]):
    """What the float model gives for some batches, thinned out."""

    def __init__(self, batches: Sequence[Batch], run: Run[Batch]) -> None:
        self.batches = batches
        self.outputs = [_thinned(run(batch)) for batch in batches]

    def error(self, run: Run[Batch]) -> float:
        """The relative error of a typical row, in the output where that is worst."""
        found: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for batch, wanted in zip(self.batches, self.outputs, strict=True):
            for index, (shape, got) in _thinned(run(batch)).items():
                if index in wanted and wanted[index][0] == shape:  # sizes may follow the data
                    found.setdefault(index, []).append((got, wanted[index][1]))
        return max(map(_typical_error, found.values()), default=0.0)

    def check(
        self, run: Run[Batch], control: Callable[[], float], suspects: Callable[[Batch], list[Suspect]]
    ) -> losses.Losses:
        """`control` gives the control's error. It is asked only if the result is far from float."""
        if (error := self.error(run)) <= _FAR or error <= _TIMES_THE_CONTROL * (usual := control()):
            return losses.on_calibration(error, len(self.batches))
        found = [item for batch in self.batches for item in suspects(batch)]
        worst = max((item.error for item in found if not item.is_range), default=0.0)
        causes = [
            *(item.cause for item in found if item.is_range and item.error > _FAR / 2),
            *(item.cause for item in found if not item.is_range and item.error >= worst / 2),
            "",
        ]
        raise DataError(
            f"On its own calibration data the result is {error:.0%} off the float model, where this scheme should "
            f"cost {usual:.1%}. {causes[0]}"
        )


def _thinned(outputs: Sequence[object]) -> dict[int, tuple[torch.Size, Tensor]]:
    """Each float output's shape, and some values of each of its rows."""
    found = {}
    for index, x in enumerate(outputs):
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            rows = x.detach().reshape(len(x) if x.dim() else 1, -1)
            step = rows.shape[1] // _VALUES_A_ROW | 1  # odd, so that it does not keep to one channel
            found[index] = x.shape, rows[:, ::step].to("cpu", torch.float64, copy=True)
    return found


def _typical_error(pairs: list[tuple[Tensor, Tensor]]) -> float:
    if sum(want.numel() for _, want in pairs) < _LEAST_VALUES:
        return 0.0
    gaps = torch.cat([(got - want).where(want.isfinite(), 0).norm(dim=1) for got, want in pairs])
    norms = torch.cat([want.nan_to_num(0, 0, 0).norm(dim=1) for _, want in pairs])
    errors = gaps.nan_to_num(torch.inf) / norms.clamp(min=max(float(norms.median()), 1e-30))
    return float(errors.sort().values[int(_QUANTILE * len(errors))])


def text_corner(x: Tensor) -> Tensor:
    """As much of a language model's batch as is checked: its scores are large."""
    return x[:_ROWS, :_TOKENS]


def samples_in(tensors: Sequence[Tensor]) -> int:
    return next((len(x) for x in tensors if x.dim() and len(x)), 1)


class _OwnRanges(Simulation):
    def __init__(self, program: Program, device: torch.device, samples: int) -> None:
        super().__init__(program, device)
        self.samples = samples

    def round_activation(self, observer: ActivationObserver, x: Tensor) -> Tensor:
        grid = observer.quantizer.grid
        if grid.scale_type is ScaleType.float16:
            grid = dataclasses.replace(grid, scale_type=ScaleType.float32)
        if observer.quantizer.is_dynamic or grid.scope == "group" or not x.numel():
            return fake_quantize_dynamic(x, grid)
        rows = x.reshape(self.samples if x.dim() and len(x) % self.samples == 0 else 1, -1)
        by_row = dataclasses.replace(grid, scope="channel", axes=(0,))
        return fake_quantize_dynamic(rows, by_row).reshape(x.shape)


def run_control(program: Program, inputs: Sequence[Tensor], samples: int, device: torch.device) -> list[Any]:
    """`program` has its weights frozen and its observers still in place. The batch has so many `samples`."""
    return _OwnRanges(program, device, samples).run(inputs)


@dataclasses.dataclass(frozen=True)
class Suspect:
    """A static range or a layer, with the error that it leaves in a typical row."""

    error: float
    cause: str
    is_range: bool


def suspects(
    result: Program,
    inputs: Sequence[Tensor],
    source: Program,
    float_inputs: Sequence[Tensor],
    device: torch.device,
) -> list[Suspect]:
    """Each static range of the frozen `result` and each of its layers, in order."""
    ranges = {node.all_input_nodes[0]: node for node in result.calls(ops.quantize)}
    wanted: dict[str, dict[int, tuple[torch.Size, Tensor]]] = {}
    found = []

    def keep(node: fx.Node, x: Tensor, _: Values) -> Tensor:
        if LAYER.has(node):
            wanted.setdefault(layer_of(node).name, _thinned([x]))
        return x

    def compare(node: fx.Node, x: Tensor, _: Values) -> Tensor:
        name = layer_of(node).name if LAYER.has(node) else None
        want = wanted.pop(name, {}).get(0) if name is not None else None
        if want is not None and want[0] == x.shape:
            way_out = f"{_UNLIKE}, exclude that layer, or turn any algorithms off with algorithms=[]"
            cause = f"The error arises at the layer {name!r}. {way_out}."
            found.append(Suspect(_typical_error([(_thinned([x])[0][1], want[1])]), cause, False))
        if node in ranges and x.numel():
            found.append(_range_suspect(result, ranges[node], x))
        return x

    Interpreter(source, device).run(float_inputs, visit=keep)
    Interpreter(result, device).run(inputs, visit=compare)
    return found


def _range_suspect(program: Program, node: fx.Node, x: Tensor) -> Suspect:
    grid, params = grid_of(node), params_of(program, node).map(lambda part: part.to(x.device))
    rows, rounded = (_thinned([y])[0][1] for y in (x, fake_quantize(x, grid, params)))
    span = float(params.affine(grid).scale.max()) * grid.highest
    usual = float(rows.abs().amax(dim=1).median())
    cause = (
        f"The static range at {_layer_at(node)} reaches {span:.3g}, where half of its rows stay within {usual:.3g}. "
        f"{_UNLIKE}, exclude that layer, or choose a dynamic scheme such as w8a8-dynamic."
    )
    return Suspect(_typical_error([(rounded, rows)]), cause, True)


def _layer_at(node: fx.Node) -> str:
    """The first layer that reads the value, or else the last before it."""
    later = [other for other in reach([node], lambda n: list(n.users)) if LAYER.has(other)]
    earlier = [other for other in reach([node], lambda n: n.all_input_nodes) if LAYER.has(other)]
    layer = min(later, default=None) or max(earlier, default=None)
    return f"the layer {layer_of(layer).name!r}" if layer else node.name
