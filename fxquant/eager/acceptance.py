"""The check of `calibration.acceptance`, for a model whose layers are programs of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fxquant.calibration import acceptance
from fxquant.compat.torch_api import tree_leaves, tree_map_only
from fxquant.eager.installation import install
from fxquant.eager.layers import EagerLayer, by_site
from fxquant.ir.interpreter import run_program
from fxquant.ir.program import Program
from fxquant.models import hugging_face
from fxquant.models.float_model import evaluating
from fxquant.models.module_calls import Arguments

_Compute = Callable[[EagerLayer, list[Tensor]], list[Any]]


def accept(
    model: nn.Module, frozen: Mapping[EagerLayer, Program], cache: Any, calls: Sequence[Arguments]
) -> None:
    """`model` is still in float, and is left so."""
    device = hugging_face.device_of(model)

    def run(compute: _Compute, call: Arguments) -> list[Any]:
        modules = {
            layer: layer.module(_Computed(program, functools.partial(compute, layer)))
            for layer, program in frozen.items()
        }
        undo = install(model, by_site(modules), cache)
        try:
            return _outputs(model, call)
        finally:
            undo()

    def control() -> float:
        programs = {layer: layer.prepared([]).control(device) for layer in frozen}

        def outputs(call: Arguments) -> list[Any]:
            samples = acceptance.samples_in(_tensors(call))
            return run(lambda layer, x: acceptance.run_control(programs[layer], x, samples, device), call)

        return reference.error(outputs)

    def suspects(call: Arguments) -> list[acceptance.Suspect]:
        found = []

        def compute(layer: EagerLayer, x: list[Tensor]) -> list[Any]:
            found.extend(acceptance.suspects(frozen[layer], x, layer.annotated, x, device))
            return run_program(frozen[layer], x)

        run(compute, call)
        return found

    reference = acceptance.Reference(
        [_shortened(model, call) for call in calls], functools.partial(_outputs, model)
    )
    reference.check(functools.partial(run, lambda layer, x: run_program(frozen[layer], x)), control, suspects)


def _tensors(call: Arguments) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)]


def _shortened(model: nn.Module, call: Arguments) -> Arguments:
    is_text = hugging_face.is_causal_lm(model) and all(x.dim() == 2 for x in _tensors(call))
    return tree_map_only(Tensor, acceptance.text_corner, call) if is_text else call


def _outputs(model: nn.Module, call: Arguments) -> list[Any]:
    args, kwargs = tree_map_only(Tensor, Tensor.clone, call)  # the model may write to its inputs
    with evaluating(model):
        return tree_leaves(model(*args, **kwargs))


class _Computed(nn.Module):
    """Stands for a frozen layer, whose outputs `compute` gives."""

    def __init__(self, program: Program, compute: Callable[[list[Tensor]], list[Any]]) -> None:
        super().__init__()
        self.program, self.device, self.compute = program, program.device, compute

    def forward(self, x: Tensor) -> Tensor:
        return self.compute([x])[0]
