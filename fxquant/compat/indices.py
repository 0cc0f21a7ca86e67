"""Indices that are out of range as errors that can be caught, on any device.

A GPU's kernel answers one with an assertion, after which the process can no longer use the GPU at all. So whatever
tries a call that may be wrong runs under `checked_indices`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

_ASSERTING = frozenset(
    """embedding _embedding_bag _embedding_bag_forward_only gather index index_add index_copy index_fill index_put
    _index_put_impl index_reduce index_select masked_scatter nll_loss_forward nll_loss2d_forward put scatter
    scatter_add scatter_reduce take""".split()  # noqa: SIM905
)


class IndexCheck(TorchDispatchMode):
    """Each such operator first runs on the CPU, with its real indices and with any values."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        name, kwargs = operator.__name__.partition(".")[0].removesuffix("_"), kwargs or {}
        if name == "_assert_async" and _is_on_gpu(args[0]):
            operator(args[0].cpu(), *args[1:], **kwargs)
        elif name in _ASSERTING and _is_on_gpu(args[0]):
            others, named = tree_map_only(Tensor, _on_host, (args[1:], kwargs))
            with contextlib.suppress(NotImplementedError):  # a type that only the GPU takes
                operator(torch.empty_like(args[0], device="cpu"), *others, **named)
        return operator(*args, **kwargs)


def _is_on_gpu(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and not (x.is_cpu or x.is_meta)


def _on_host(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="cpu") if x.is_floating_point() else x.cpu()


def checked_indices(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[object]:
    """For work on these tensors. It costs nothing if they are the CPU's, and otherwise waits for each index."""
    is_needed = not _is_checking() and any(map(_is_on_gpu, tensors))
    return IndexCheck() if is_needed else contextlib.nullcontext()


@contextlib.contextmanager
def unchecked_indices() -> Iterator[None]:
    """For tracing, which has no values, and takes another course under a mode that it does not know."""
    with _pop_mode_temporarily() if _is_checking() else contextlib.nullcontext():
        yield


def _is_checking() -> bool:
    return isinstance(_get_current_dispatch_mode(), IndexCheck)
