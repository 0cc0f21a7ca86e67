"""A call that a model made of one of its modules, kept so that it can be made again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from fxquant.compat import kv_layers
from fxquant.models import trees

if TYPE_CHECKING:
    from transformers import DynamicCache


@dataclasses.dataclass(frozen=True)
class Call:
    tree: trees.Tree  # of (args, kwargs)
    shapes: tuple[tuple[int, ...], ...]
    tensors: Callable[[], Sequence[Tensor]]  # they may lie on disk
    cache: DynamicCache | None  # as it was before the call

    def fresh(self) -> tuple[tuple[object, ...], dict[str, object], DynamicCache | None]:
        """Arguments that the module may write to, and the cache among them."""
        cache = None if self.cache is None else kv_layers.snapshot(self.cache)
        args, kwargs = trees.rebuild(self.tree, [x.clone() for x in self.tensors()], cache)
        return args, kwargs, cache

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def form(self) -> Hashable:
        """Calls of one form differ only in their values, and in sizes above 1."""
        return repr(self.tree), tuple(tuple(size == 1 for size in shape) for shape in self.shapes)
