"""Checks that a model with its regions swapped in, still in float, is the model."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tensors_in, tree_map_only
from fxquant.errors import CaptureError, first_line
from fxquant.ir.interpreter import relative_error
from fxquant.models.float_model import attributes_kept, evaluating
from fxquant.models.module_calls import Arguments
from fxquant.regions.module import RegionModel, host_of

# Both sides run the same operators, which a library may sum in another order.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 0.03


def check_swap(model: nn.Module, swapped: RegionModel, trials: Sequence[Arguments]) -> None:
    """Values may reach or leave a region unseen, and a closure may hold the float modules, which no copy changes."""

    def refuse(module: nn.Module, args: object) -> None:
        raise CaptureError(f"a copy of it still calls the original's {type(module).__name__}")

    for trial in trials:
        expected = _outputs(model, trial)
        with contextlib.suppress(Exception):  # so that what a hook keeps elsewhere is no longer this call's
            _outputs(model, tree_map_only(Tensor, _other_values, trial))
        with contextlib.ExitStack() as hooks:
            for path in host_of(swapped).paths:
                hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(refuse))
            try:
                error = relative_error(_outputs(swapped, trial), expected)
            except Exception as failure:
                raise CaptureError(
                    f"It fails with its regions swapped in: {first_line(failure)}."
                ) from failure
        is_half = any(weight.dtype.itemsize == 2 for weight in model.parameters())
        if not error <= (_HALF_TOLERANCE if is_half else _TOLERANCE):
            raise CaptureError(
                "It computes other results with its regions swapped in, so some value goes around them."
            )


def _other_values(x: Tensor) -> Tensor:
    return x / 2 if x.is_floating_point() else x.roll(1)


def _outputs(model: nn.Module, call: Arguments) -> list[Tensor]:
    args, kwargs = tree_map_only(Tensor, Tensor.clone, call)
    with evaluating(model), attributes_kept(model), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # the model's own Python may sample
        return [x.clone() for x in tensors_in(model(*args, **kwargs))]
