"""Running a model on a GPU while its weights, its inputs and its outputs stay where they are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.compat.torch_api import is_transformed, tree_map_only
from fxquant.ir.interpreter import run_program
from fxquant.ir.program import Program
from fxquant.models.module import program_modules
from fxquant.runs import memory
from fxquant.runs.transfers import Shelf, on_device

_PRODUCTS = ("linear", "addmm", "conv1d", "conv2d", "conv3d")
_LEAST_BYTES = 1 << 20  # of a weight whose product is worth the trip
_MORE_ROOM = 1.5  # no activations are held meanwhile


@contextlib.contextmanager
def offloaded(device: torch.device, *models: object) -> Iterator[None]:
    """Their programs run on `device`, and so do the large products of their own Python, while those weights fit."""
    modules = [model for model in models if isinstance(model, nn.Module)]
    shelf = Shelf(device, int(_MORE_ROOM * memory.room_on(device)))
    runs = {run for model in modules for run in program_modules(model) if run.source is None}
    weights = [weight for model in modules if model not in runs for weight in model.parameters()]
    large = {x.data_ptr() for x in weights if _is_plain(x) and x.nbytes >= _LEAST_BYTES}
    with contextlib.ExitStack() as stack:
        stack.callback(shelf.release)
        for run in runs:
            if run.device != device:
                vars(run)["run_graph"] = functools.partial(_interpret, run.program, shelf)
                stack.callback(vars(run).pop, "run_graph")
        if large and shelf.room:
            stack.enter_context(_Products(shelf, large))
        yield


def _interpret(program: Program, shelf: Shelf, inputs: Sequence[Tensor]) -> list[object]:
    """A language model's cache stays on the device, since only its next step reads it."""
    for weight in program.weights.values():
        shelf.add(weight)
    with torch.no_grad():
        outputs = run_program(program, inputs, shelf.device)
    own, state = program.signature.split_state(outputs) if program.signature.is_causal_lm else (outputs, [])
    return [*tree_map_only(Tensor, lambda x: x.to(program.device), own), *state]


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu


class _Products(TorchFunctionMode):
    def __init__(self, shelf: Shelf, addresses: set[int]) -> None:
        super().__init__()
        self.shelf, self.addresses = shelf, addresses

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_product = getattr(function, "__name__", "").partition(".")[0] in _PRODUCTS
        # Whatever traces or watches the model must see its own weights.
        if is_product and not kwargs and not is_transformed():
            try:
                if self._takes([x for x in args if isinstance(x, Tensor)]):
                    move = functools.partial(on_device, device=self.shelf.device)
                    return function(*tree_map_only(Tensor, move, args)).cpu()
            except RuntimeError as error:
                if not memory.is_out_of_memory(error):
                    raise
                self.shelf.release()
        return function(*args, **(kwargs or {}))

    def _takes(self, tensors: list[Tensor]) -> bool:
        return all(map(_is_plain, tensors)) and any(
            x.data_ptr() in self.addresses and self.shelf.add(x) for x in tensors
        )
