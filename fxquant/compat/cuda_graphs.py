"""Recording a function's launches as a CUDA graph, and finding out beforehand whether that can be done."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class HostWatch(TorchDispatchMode):
    """Notes this thread's operators that wait for the device or read the host's memory, which no graph can hold.

    A recording that meets one fails, or keeps the values that it met. `insides` has the Python
    function of each custom operator, whose own operators would otherwise go unseen.
    """

    def __init__(self, device: torch.device, insides: Mapping[object, Callable[..., object]]) -> None:
        super().__init__()
        self.device, self.insides = device, insides
        self.found: list[object] = []

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if operator in self.insides:
            inner = HostWatch(self.device, self.insides)
            with inner:
                self.insides[operator](*args, **kwargs)
            self.found += [operator] if inner.found else []
        result = operator(*args, **kwargs)
        if self._needs_host(
            operator, args, [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        ):
            self.found.append(operator)
        return result

    def _needs_host(self, operator: Any, args: Sequence[Any], tensors: list[Tensor]) -> bool:
        others = [x for x in tensors if x.device.type != self.device.type]
        if len(others) == len(tensors):
            return False
        is_copy = operator in (aten._to_copy.default, aten.copy_.default)
        if any(is_copy or x.dim() for x in others) or operator is aten.lift_fresh.default:
            return True
        if operator in _INDEXING:
            return any(index is not None and index.dtype in _MASKS for index in args[1])
        return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(run: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that makes the launches of `run`, none of which is made now. Other threads may use the GPU.

    `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes longer than all the rest.
    """
    with torch.cuda.device(device), contextlib.ExitStack() as stack:
        if gc.isenabled():  # to free another graph would end the recording
            gc.disable()
            stack.callback(gc.enable)
        # A workspace that cuBLAS made during one recording is freed with that graph, so no other may use it.
        torch._C._cuda_clearCublasWorkspaces()
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        try:
            return _recorded(run).replay
        except RuntimeError:
            # The generator would draw no more numbers until a recording ends well.
            _recorded(lambda: torch.zeros(1, device=device))
            raise


def _recorded(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Streams come from a pool for each priority, and other threads seldom draw on this one.
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph
