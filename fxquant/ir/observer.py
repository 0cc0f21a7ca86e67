"""The modules that stand in a prepared graph where activations will be quantized."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.config.dtypes import ScaleType
from fxquant.errors import ConfigError, DataError
from fxquant.ir.layers import Quantizer
from fxquant.ir.program import Program
from fxquant.numerics.fitting import FakeQuantizer, fit_range, outer_scale_for
from fxquant.numerics.grid import Grid, QParams
from fxquant.numerics.observers import Observer


class Watcher(nn.Module):
    """Returns its input, and gathers statistics from it while `is_on`."""

    is_on = False
    wants_data = True
    can_merge = True

    def __init__(self, subject: str) -> None:
        super().__init__()
        self.subject = subject

    def forward(self, x: Tensor, is_repeat: bool = False) -> Tensor:
        if self.is_on and not is_repeat and x.numel():
            self.observe(x)
        return x

    def observe(self, x: Tensor) -> None:
        raise NotImplementedError

    def blank(self) -> Watcher:
        """One like it that has seen nothing."""
        raise NotImplementedError

    def state(self) -> object:
        raise NotImplementedError

    def merge(self, state: Any) -> None:
        """Takes in what a `blank` has seen, in this process or another."""
        raise NotImplementedError


class ActivationObserver(Watcher):
    """One set of activation parameters. It is called with `is_repeat` where its values come by again."""

    is_conditional = False  # it stands in a branch or a loop, which the data need not reach

    def __init__(self, subject: str, quantizer: Quantizer) -> None:
        super().__init__(subject)
        self.quantizer = quantizer
        grid = quantizer.grid
        # Of a dynamic two-level scale only the outer one is calibrated, over the whole tensor.
        self.has_outer_scale = quantizer.is_dynamic and grid.scale_type is ScaleType.fp8_e4m3
        self.needs_data = grid.format.is_scaled and not quantizer.is_dynamic
        self.wants_data = self.needs_data or self.has_outer_scale
        self.watched = Grid(grid.element) if self.has_outer_scale else grid
        self.observer = quantizer.observer_cls(self.watched)
        self.can_merge = self.observer.can_merge()
        self.param_shape: tuple[int, ...] | None = None
        self.count = 0  # of values seen
        self._params: QParams | None = None

    @property
    def is_unreached(self) -> bool:
        """Whether its values stay float for want of a range."""
        return self.is_conditional and self.needs_data and not self.count

    def observe(self, x: Tensor) -> None:
        if self.wants_data:
            check_finite(x, self.subject)
            self.observer.observe(self.watched.rows(x.detach().float()))
            self.param_shape, self._params = self.watched.param_shape(x.shape), None
            self.count += x.numel()

    def blank(self) -> ActivationObserver:
        blank = ActivationObserver(self.subject, self.quantizer)
        blank.wants_data, blank.watched = self.wants_data, self.watched
        blank.observer = self.quantizer.observer_cls(self.watched)
        return blank

    def state(self) -> object:
        return (self.count, self.param_shape, self.observer.state()) if self.count else None

    def merge(self, state: Any) -> None:
        if state is not None:
            self.count, self.param_shape, self._params = self.count + state[0], state[1], None
            self.observer.merge(state[2])

    def params(self) -> QParams:
        if self._params is None:
            self._params = self._fit()
        return self._params

    def _fit(self) -> QParams:
        if self.param_shape is None:
            if self.needs_data:
                raise DataError(f"No calibration data reached {self.subject}, whose range is static.")
            return QParams()
        low, high = checked_range(self.observer, self.param_shape)
        if self.has_outer_scale:
            return QParams(outer_scale=outer_scale_for(torch.maximum(-low, high), self.quantizer.grid))
        return fit_range(low, high, self.quantizer.grid)

    def set_params(self, params: QParams) -> None:
        """They hold until more values are seen."""
        self._params = params

    def fake_quantizer(self) -> FakeQuantizer:
        return FakeQuantizer(self.quantizer.grid, self.params(), self.quantizer.is_dynamic)

    def make_dynamic(self) -> None:
        self.quantizer, self.needs_data = dataclasses.replace(self.quantizer, is_dynamic=True), False


class ExpertCounter(Watcher):
    """Watches the `ends` of an expert layer, to report how many tokens each expert saw."""

    def __init__(self, subject: str) -> None:
        super().__init__(subject)
        self.tokens: list[int] = []

    def observe(self, x: Tensor) -> None:
        self.merge(torch.diff(x, prepend=x.new_zeros(1)).tolist())

    def blank(self) -> ExpertCounter:
        return ExpertCounter(self.subject)

    def state(self) -> object:
        return self.tokens

    def merge(self, state: list[int]) -> None:
        self.tokens = [a + b for a, b in itertools.zip_longest(self.tokens, state, fillvalue=0)]


def checked_range(observer: Observer, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """An observer's range in the shape of the parameters. Users write observers, so it is checked."""
    low, high = (torch.as_tensor(bound).float() for bound in observer.range())
    count = torch.Size(shape).numel()
    if (
        low.numel() != count
        or high.numel() != count
        or not bool(((low <= high) & (low + high).isfinite()).all())
    ):
        raise ConfigError(
            f"{type(observer).__name__}.range() must return {count} finite pairs with low <= high."
        )
    return low.reshape(shape), high.reshape(shape)


def check_finite(x: Tensor, subject: str) -> None:
    if x.numel() and not all(bound.isfinite() for bound in torch.aminmax(x)):
        raise DataError(
            f"NaN or infinity reached {subject}. Remove that batch; if the data is sound, the model overflows "
            "in its own precision, so load it in float32 or bfloat16."
        )


def observer_at(program: Program, node: object) -> ActivationObserver | None:
    if not (isinstance(node, fx.Node) and node.op == "call_module"):
        return None
    module = program.modules.get(str(node.target))
    return module if isinstance(module, ActivationObserver) else None


def watchers(program: Program) -> list[Watcher]:
    return [module for module in program.modules.values() if isinstance(module, Watcher)]
