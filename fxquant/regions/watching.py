"""A few runs of the float model, which show how each module is called, and which ones are closed to outside code."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.calibration.storage import Store
from fxquant.compat.torch_api import tensors_in, tree_leaves, tree_map_only
from fxquant.errors import CaptureError
from fxquant.frontends.torch.tracing import autocast_dtypes
from fxquant.models import trees
from fxquant.models.float_model import attributes_kept, changed_settings, evaluating, settings_of
from fxquant.models.module_calls import Arguments

_CALLS_KEPT = 2  # of each kind, in each run
_MOST_KINDS = 4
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
        # No graph can stand for these. Outside code calls a child of theirs or reads one of their tensors, a run
        # changes their attributes, or their calls hold other objects.
        self.open: set[nn.Module] = set()
        self.under_autocast: set[nn.Module] = set()
        # The attributes that runs change, and each module's calls but for their sizes and values.
        self.written: dict[nn.Module, set[str]] = collections.defaultdict(set)
        self.kinds: dict[nn.Module, set[str]] = collections.defaultdict(set)
        self._turns: dict[nn.Module, int] = {}
        self._calls: dict[nn.Module, list[Callable[[], Arguments]]] = collections.defaultdict(list)
        self._running: list[nn.Module] = []
        self._store, self._holders = Store.beside(None), _holders(model)
        self._settings = {module: settings_of(module) for module in model.modules()}
        with contextlib.ExitStack() as hooks:
            for module in self._settings:
                hooks.enter_context(
                    module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            for call in calls:
                self._run(model, call)

    def _run(self, model: nn.Module, call: Arguments) -> None:
        self._kept = collections.Counter[tuple[nn.Module, str]]()
        self._sizes = {size for x in tensors_in(call) for size in x.shape if size > 1}
        args, kwargs = tree_map_only(Tensor, Tensor.clone, call)
        with evaluating(model), attributes_kept(model):
            with self:
                model(*args, **kwargs)
            for module in self._settings:
                self._note_changes(module)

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
        self._note_changes(module)
        if autocast_dtypes():
            self.under_autocast.add(module)
        # A graph would fix a number, and this one may be the batch's length.
        takes_size = any(type(leaf) is int and leaf in self._sizes for leaf in tree_leaves((args, kwargs)))
        if takes_size or not _is_plain((args, kwargs)) or len(self.kinds[module]) > _MOST_KINDS:
            self.open.add(module)
        elif has_matrix(module):
            self._keep(module, (args, kwargs))

    def _keep(self, module: nn.Module, call: Arguments) -> None:
        tensors: list[Tensor] = []
        tree = trees.flatten(call, tensors, "")
        kind = repr((tree, [(x.dtype, x.dim()) for x in tensors]))
        self.kinds[module].add(kind)
        if tensors and all(x.numel() for x in tensors) and self._kept[module, kind] < _CALLS_KEPT:
            self._kept[module, kind] += 1
            held = self._store.hold([x.clone() for x in tensors])
            self._calls[module].append(lambda: trees.rebuild(tree, [x.clone() for x in held.get()]))

    def _note_changes(self, module: nn.Module) -> None:
        # weight_norm and pruning set `weight` before each call, from parameters such as `weight_v`.
        derived = {name.rpartition("_")[0] for name, _ in module.named_parameters(recurse=False)}
        if names := changed_settings(module, self._settings[module]) - derived:
            self.written[module] |= names
            self.open.update([module], *self._holders[id(module)])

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
