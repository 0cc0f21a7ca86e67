"""A model that was quantized in eager mode beside a float copy, compared module by module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.compat.torch_api import tree_leaves, tree_map_only
from fxquant.errors import InputError
from fxquant.inspection.pairs import Pair, Part, PartCall, Rounding
from fxquant.ir import ops
from fxquant.ir.layers import channel_axis, layer_nodes, quantized_weight, weight_of
from fxquant.ir.program import Origin

Batch = tuple[tuple[Any, ...], dict[str, Any]]


class Swapped(NamedTuple):
    """A weight that eager mode replaced: one layer, or one for each expert."""

    name: str
    origin: Origin
    layers: Sequence[Any]


class EagerPair(Pair):
    """A part is the module that owns a weight. So a stack of experts is one part, under that module's name."""

    def __init__(
        self, model: nn.Module, reference: nn.Module, swapped: Sequence[Swapped], *, is_causal: bool
    ) -> None:
        self.model, self.reference, self.is_causal = model, reference, is_causal
        self.paths: dict[Part, str] = {}
        modules, floats = (
            dict(model.named_modules()),
            dict(reference.named_parameters(remove_duplicate=False)),
        )
        owners: dict[str, list[Swapped]] = {}
        for entry in swapped:
            if entry.origin.names[0] not in floats:
                raise InputError(
                    f"The reference has no {entry.origin.names[0]!r}. Pass a float copy of this model."
                )
            owners.setdefault(
                entry.name if entry.name in modules else entry.name.rpartition(".")[0], []
            ).append(entry)
        for path, entries in owners.items():
            first = entries[0].layers[0]
            part = Part(entries[0].name if len(entries) == 1 else path, first.matrix.layer.kind, True)
            for entry in entries:
                part.weights += _weights(entry, floats[entry.origin.names[0]].detach())
            program = first.frozen().program
            node = next(layer_nodes(program))
            part.channel_axis = channel_axis(node)
            part.rounding = (
                Rounding.at(program, node.args[0]) if len(entries) == 1 and _is_plain(program) else None
            )
            self.paths[part] = path
        self.parts = list(self.paths)

    def samples(self, batch: Batch) -> int:
        return next((len(x) for x in tree_leaves(batch) if isinstance(x, Tensor) and x.dim()), 1)

    def run_float(self, batch: Batch, visit: Callable[[PartCall], Tensor]) -> Sequence[Any]:
        def seen(part: Part, args: Any, kwargs: Any, y: Tensor) -> Tensor:
            def alone() -> Tensor:
                own = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
                return _first(self.model.get_submodule(self.paths[part])(*own[0], **own[1]))

            x = next((x for x in args[:1] if isinstance(x, Tensor) and x.is_floating_point()), None)
            return visit(PartCall(part, x, y, alone))

        return self._run(self.reference, batch, seen)

    def run_quantized(self, batch: Batch, visit: Callable[[Part, Tensor], None]) -> Sequence[Any]:
        def seen(part: Part, args: Any, kwargs: Any, y: Tensor) -> Tensor:
            visit(part, y.clone())  # the model may write to it next
            return y

        return self._run(self.model, batch, seen)

    def _run(self, model: nn.Module, batch: Batch, seen: Callable[..., Tensor]) -> Sequence[Any]:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, batch)
        with self._hooks(model, seen):
            output = model(*args, **kwargs)
        return tree_leaves(list(output.values()) if isinstance(output, Mapping) else output)

    @contextlib.contextmanager
    def _hooks(self, model: nn.Module, seen: Callable[..., Tensor]) -> Iterator[None]:
        def hook_for(part: Part) -> Callable[..., Any]:
            def hook(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
                if isinstance(output, Tensor):
                    return seen(part, args, kwargs, output)
                is_tuple = type(output) is tuple and output and isinstance(output[0], Tensor)
                return (seen(part, args, kwargs, output[0]), *output[1:]) if is_tuple else output

            return hook

        with contextlib.ExitStack() as stack:
            for part, path in self.paths.items():
                stack.enter_context(
                    model.get_submodule(path).register_forward_hook(hook_for(part), with_kwargs=True)
                )
            yield


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _is_plain(program: Any) -> bool:
    """Whether the layer's weight and input are the model's own, with no scaling or rotation before it."""
    return not any(program.calls(ops.hadamard, torch.ops.aten.mul.Tensor))


def _weights(entry: Swapped, weight: Tensor) -> list[tuple[Tensor, Any]]:
    weight = weight.mT if entry.origin.transposed else weight
    found = []
    for layer, matrix in zip(entry.layers, weight if len(entry.layers) > 1 else [weight], strict=False):
        program = layer.frozen().program
        codes = quantized_weight(program, weight_of(next(layer_nodes(program))))
        if codes is not None and matrix.numel() != torch.Size(codes.shape).numel():
            raise InputError(
                f"The reference has another shape in {entry.name!r}. Pass a float copy of this model."
            )
        found += [(matrix.reshape(codes.shape), codes)] if codes is not None and _is_plain(program) else []
    return found
