"""A few runs of the float model, which show how each module is called, and which ones are closed to outside code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.calibration.storage import Held, Store
from fxquant.compat.torch_api import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from fxquant.errors import CaptureError
from fxquant.models import trees
from fxquant.models.float_model import attributes_kept, evaluating
from fxquant.models.module_calls import Arguments

_CALLS_KEPT = 2  # of each module in each run
# What may be asked of a weight that is gone.
DESCRIPTIONS = {
    "dtype",
    "device",
    "shape",
    "ndim",
    "dim",
    "size",
    "numel",
    "is_floating_point",
    "requires_grad",
}


class Observations(TorchFunctionMode):
    """Runs the model on each of `calls`."""

    def __init__(self, model: nn.Module, calls: Iterable[Arguments]) -> None:
        super().__init__()
        self._turns: dict[nn.Module, int] = {}
        # Outside code calls a child of these or reads one of their tensors, or their calls hold other objects.
        self.open: set[nn.Module] = set()
        self._calls: dict[nn.Module, list[Callable[[], Arguments]]] = {
            module: [] for module in model.modules()
        }
        self._running: list[nn.Module] = []
        self._store = Store.beside(None)
        self._holders = _holders(model)
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            for call in calls:
                self._room = dict.fromkeys(self._calls, _CALLS_KEPT)
                args, kwargs = tree_map_only(Tensor, Tensor.clone, call)
                with evaluating(model), attributes_kept(model), self:
                    model(*args, **kwargs)

    def calls_of(self, module: nn.Module) -> list[Arguments]:
        """Some of those that held values."""
        return [call() for call in self._calls[module]]

    def turn(self, module: nn.Module) -> int:
        """Its place in the order of first calls. Those that were never called come last."""
        return self._turns.get(module, len(self._turns))

    def _enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._running.append(module)
        self._turns.setdefault(module, len(self._turns))
        self._note_use(module)
        if not _is_plain((args, kwargs)):
            self.open.add(module)
        elif self._room[module] and has_matrix(module):
            leaves, structure = tree_flatten((args, kwargs))
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            if tensors and all(x.numel() for x in tensors):
                self._room[module] -= 1
                held = self._store.hold([x.clone() for x in tensors])
                blanks = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                self._calls[module].append(functools.partial(_filled, blanks, structure, held))

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._running.pop()
        if not _is_plain(output):
            self.open.add(module)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # A property's getter is a method of the property.
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        if name not in DESCRIPTIONS:
            for leaf in tree_leaves((args, kwargs)):
                self._note_use(leaf)
        return function(*args, **(kwargs or {}))

    def _note_use(self, member: object) -> None:
        """A tied tensor or a shared module has several places. It is used at the one whose holders are running."""
        if places := self._holders.get(id(member)):
            idle = [[module for module in place if module not in self._running] for place in places]
            self.open.update(sorted(idle, key=len)[0])


def has_matrix(module: nn.Module) -> bool:
    return any(weight.dim() > 1 and weight.is_floating_point() for weight in module.parameters())


def _holders(model: nn.Module) -> dict[int, list[list[nn.Module]]]:
    """For each place of a module or a tensor, by its id, the modules around it."""
    around: dict[str, list[nn.Module]] = {}
    holders: dict[int, list[list[nn.Module]]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        outer = around[path.rpartition(".")[0]] if path else []
        around[path] = [*outer, module]
        holders.setdefault(id(module), []).append(outer)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            holders.setdefault(id(tensor), []).append(around[path])
    return holders


def _is_plain(value: object) -> bool:
    """Whether a graph can take or return it. A KV cache, say, is an object that the model's Python must keep."""
    try:
        trees.flatten(value, [], "")
    except CaptureError:
        return False
    return True


def _filled(blanks: list[object], structure: object, held: Held) -> Arguments:
    tensors = map(Tensor.clone, held.get())
    return tree_unflatten([next(tensors) if leaf is Tensor else leaf for leaf in blanks], structure)  # type: ignore[arg-type]
