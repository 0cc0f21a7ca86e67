"""A program as a module that is called like the model it came from."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxquant.capture import calls, hugging_face, padding
from fxquant.errors import FxQuantError, InputError, first_line
from fxquant.ir.program import Program


class ProgramModule(nn.Module):
    """Takes ownership of `program`. It is for inference: its weights take no gradients."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.graph_module = program.to_graph_module()
        if (config := hugging_face.config_of(program)) is not None:
            self.config = config
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.program.device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self.program.signature, self.run_graph, args, kwargs)

    def run_graph(self, inputs: Sequence[Tensor]) -> Sequence[Any]:
        try:
            with torch.no_grad():
                return self.graph_module.forward(*inputs)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, FxQuantError):
                raise
            entries = zip(self.program.signature.inputs[:3], inputs, strict=False)
            shapes = ", ".join(f"{entry.name} {tuple(tensor.shape)}" for entry, tensor in entries)
            raise InputError(
                f"The model cannot run on {shapes}: {first_line(error)}. Check the sizes and the range of any ids."
            ) from error

    def unpadded_inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> padding.Unpadded:
        """A calibration batch as one or more sets of graph inputs with no padding in them."""
        signature = self.program.signature
        named = calls.name_arguments(signature.positional, args, kwargs)
        if "labels" not in signature.arguments:
            named = hugging_face.without_labels(named, getattr(self, "config", None))
        given = {name for name, value in named.items() if value is not None}
        return padding.remove_padding(self.program, signature.inputs, calls.bind(signature, (), named), given)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.program.weights and change(torch.zeros(1, dtype=torch.float64)).dtype is not torch.float64:
            raise InputError("A graph's dtypes are fixed. Convert the model before you quantize it.")
        super()._apply(change, recurse)
        self.program.weights.update(self.graph_module.named_parameters(recurse=False))
        for node in self.graph_module.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", self.device)
        self.graph_module.recompile()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        program = self.program.copy()
        program.weights = {name: weight.detach().clone() for name, weight in program.weights.items()}
        twin = type(self)(program)
        for name in ("config", "generation_config"):
            if hasattr(self, name):
                setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        return twin
