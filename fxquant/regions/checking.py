"""Checks that a model with its regions swapped in, still in float, is the model."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tensors_in, tree_map_only
from fxquant.errors import CaptureError, first_line
from fxquant.ir.interpreter import relative_error
from fxquant.models.module_calls import Arguments
from fxquant.regions.module import RegionModel, host_of
from fxquant.regions.trials import Trial, calling
from fxquant.runs.progress import progress

# Both sides run the same operators, which a library may sum in another order.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 0.03


class SwapCheck:
    """Values may reach or leave a region unseen, and a global may hold the float modules, which no copy changes."""

    def __init__(self, model: nn.Module, trials: Sequence[Trial], example: Arguments) -> None:
        self.model, self.trials = model, trials
        self.expected = [_outputs(model, trial) for trial in progress(trials, "Running the model")]
        if len(trials) == 1:  # so that what a hook keeps elsewhere is no longer this call's
            with contextlib.suppress(Exception):
                _outputs(model, calling(tree_map_only(Tensor, _other_values, example)))

    def check(self, swapped: RegionModel) -> None:
        def refuse(module: nn.Module, args: object) -> None:
            raise CaptureError(f"a copy of it still calls the original's {type(module).__name__}")

        with contextlib.ExitStack() as hooks:
            for path in host_of(swapped).paths:
                for module in self.model.get_submodule(path).modules():
                    hooks.enter_context(module.register_forward_pre_hook(refuse))
            try:
                outputs = [
                    _outputs(swapped, trial) for trial in progress(self.trials, "Checking the regions")
                ]
            except Exception as failure:
                raise CaptureError(
                    f"It fails with its regions swapped in: {first_line(failure)}."
                ) from failure
        is_half = any(weight.dtype.itemsize == 2 for weight in self.model.parameters())
        for got, expected in zip(outputs, self.expected, strict=True):
            if not relative_error(got, expected) <= (_HALF_TOLERANCE if is_half else _TOLERANCE):
                raise CaptureError(
                    "It computes other results with its regions swapped in, so some value goes around them."
                )


def _other_values(x: Tensor) -> Tensor:
    return x / 2 if x.is_floating_point() else x.roll(1)


def _outputs(model: nn.Module, trial: Trial) -> list[Tensor]:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # the model's own Python may sample
        return [x.clone() for x in tensors_in(trial.run(model))]
