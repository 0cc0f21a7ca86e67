"""Calling native operators on tensors."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fxquant.kernels.attention import GrowingMask
from fxquant.kernels.build import Library
from fxquant.kernels.cache import KVCache
from fxquant.kernels.elementwise import copy
from fxquant.kernels.memory import address_of, plain, refuse_tracing
from fxquant.kernels.plan import (
    BoundSchedule,
    Operator,
    PlanBuilder,
    Results,
    Schedule,
    Templates,
    View,
    dense_strides,
)

_MOST_PLANS = 256  # an encoder meets every length of text


class NativeFunction:
    """Runs `describe(builder, *inputs)` natively; it is asked again only for shapes that are new.

    Arguments are CPU tensors, numbers and at most one `KVCache`. Those at the positions `growing_masks` are
    attention masks as long as that cache will be, so that one plan serves every length.
    """

    def __init__(
        self,
        library: Library,
        describe: Callable[..., Sequence[View | int]],
        growing_masks: Collection[int] = (),
    ) -> None:
        self.library = library
        self.describe = describe
        self.growing_masks = frozenset(growing_masks)
        self._plans: dict[tuple[object, ...], Schedule] = {}
        self._templates: Templates = {}

    @staticmethod
    def of(library: Library, operator: Operator) -> NativeFunction:
        """A function that runs one operator, and so returns a list of one tensor."""
        return NativeFunction(library, functools.partial(_alone, operator))

    def __reduce__(self) -> tuple[object, ...]:
        return NativeFunction, (self.library, self.describe, self.growing_masks)  # plans hold addresses

    def __call__(self, *arguments: object) -> list[Any]:
        if torch.compiler.is_compiling():  # Dynamo cannot trace addresses, so it must call this as it is
            return torch.compiler.disable(self._call)(arguments)
        return self._call(arguments)

    def _call(self, arguments: Sequence[object]) -> list[Any]:
        refuse_tracing(arguments)
        return self.prepare(arguments).run()

    def prepare(self, arguments: Sequence[object], results: Results | None = None) -> BoundSchedule:
        """A checked call, to be run later. It overwrites an earlier call's `results` if they suit it."""
        key: list[object] = []
        slots = array("q")
        storages: list[torch.UntypedStorage] = []
        blocks = None
        for position, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                x = plain(argument)
                if position in self.growing_masks:
                    x = GrowingMask.fit(x, arguments)
                    key.append((x.shape[:-1], x.dtype))
                    slots.extend((address_of(x, storages), *GrowingMask.strides(x)))
                else:
                    key.append((x.shape, x.is_contiguous() or x.stride(), x.dtype))
                    slots.append(address_of(x, storages))
            elif isinstance(argument, KVCache):
                key.append((argument.layout, argument.batch, argument.fresh))
                slots += argument.slot_values()
                blocks = argument.blocks
            else:
                key.append(argument)
        plan = self._plans.get(tuple(key)) or self._plan(tuple(key), arguments)
        return BoundSchedule(
            results if results and results.plan is plan else plan.allocate(), slots, (storages, blocks)
        )

    def _plan(self, key: tuple[Any, ...], arguments: Sequence[object]) -> Schedule:
        builder = PlanBuilder(self.library, self._templates)
        inputs: list[object] = []
        for position, (argument, traits) in enumerate(zip(arguments, key, strict=True)):
            if position in self.growing_masks:
                inputs.append(GrowingMask(builder, *traits))
            elif isinstance(argument, Tensor):
                shape, strides, dtype = traits
                inputs.append(
                    builder.input(shape, dense_strides(shape) if strides is True else strides, dtype)
                )
            else:
                inputs.append(argument.view(builder) if isinstance(argument, KVCache) else argument)
        outputs = [_owned(builder, output) for output in self.describe(builder, *inputs)]
        plan = Schedule(builder, outputs, inputs)
        # With no lock, which a fork could catch held: at worst two threads lose each other's new plan.
        plans = self._plans | {key: plan}
        if len(plans) > _MOST_PLANS:
            del plans[next(iter(plans))]
        self._plans = plans
        return plan


def _alone(operator: Operator, builder: PlanBuilder, *inputs: object) -> list[View]:
    output = operator.plan(builder, *inputs)
    assert isinstance(output, View)
    return [output]


def _owned(builder: PlanBuilder, output: View | int) -> View | int:
    if isinstance(output, View) and (output.buffer.slot is not None or output.buffer.block is not None):
        return copy(builder, output)
    return output
