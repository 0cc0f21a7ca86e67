"""A model with quantized submodules beside a float copy, compared module by module."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fxquant.compat import kv_layers
from fxquant.compat.torch_api import tree_leaves, tree_map_only
from fxquant.eager.installation import EagerState
from fxquant.errors import InputError
from fxquant.hosts.layers import QuantizedLayer
from fxquant.inspection.pairs import Pair, Part, PartCall
from fxquant.ir import ops
from fxquant.ir.layers import (
    channel_axis,
    fake_quantizer_at,
    layer_nodes,
    layer_of,
    quantized_weight,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.models import hugging_face
from fxquant.models.module_calls import Arguments
from fxquant.numerics.tensor import QuantizedTensor

# It gets a part, its call and its output, and returns the output to go on with.
_Seen = Callable[[Part, Arguments, Tensor], Tensor]


class ModulePair(Pair[Arguments]):
    """`parts` are by their paths in both models. A module's output is the first float tensor that it returns."""

    def __init__(self, model: nn.Module, reference: nn.Module, parts: Mapping[str, Part]) -> None:
        self.model, self.reference = model, reference
        self.paths = {part: path for path, part in parts.items()}
        self.parts, self.notes = list(self.paths), []
        self.is_causal = hugging_face.is_causal_lm(reference)
        if missing := parts.keys() - dict(reference.named_modules(remove_duplicate=False)).keys():
            raise InputError(f"The reference has no {min(missing)!r}. Pass a float copy of this model.")

    def run_float(self, batch: Arguments, visit: Callable[[PartCall], Tensor]) -> Sequence[object]:
        def seen(part: Part, call: Arguments, y: Tensor) -> Tensor:
            def alone() -> Tensor:
                args, kwargs = _copied_for(self.model, tree_map_only(object, _detached, call))
                return _floats(self.model.get_submodule(self.paths[part])(*args, **kwargs))[0].to(y.device)

            x = next((x for x in call[0][:1] if isinstance(x, Tensor) and x.is_floating_point()), None)
            return visit(PartCall(part, x, y, alone))

        return self._run(self.reference, batch, seen)

    def run_quantized(self, batch: Arguments, visit: Callable[[Part, Tensor], None]) -> Sequence[object]:
        def seen(part: Part, call: Arguments, y: Tensor) -> Tensor:
            visit(part, y.clone())  # the model may write to it next
            return y

        return self._run(self.model, batch, seen)

    def _run(self, model: nn.Module, batch: Arguments, seen: _Seen) -> Sequence[object]:
        def hook(
            part: Part, _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object
        ) -> object:
            if not (floats := _floats(output)):
                return output
            y = seen(part, (args, kwargs), floats[0])
            return tree_map_only(Tensor, lambda x: y if x is floats[0] else x, output)

        args, kwargs = _copied_for(model, batch)
        with contextlib.ExitStack() as stack:
            for part, path in self.paths.items():
                module = model.get_submodule(path)
                stack.enter_context(
                    module.register_forward_hook(functools.partial(hook, part), with_kwargs=True)
                )
            return _floats(model(*args, **kwargs))


def _copied_for(model: nn.Module, call: Arguments) -> Arguments:
    device = hugging_face.device_of(model)
    return tree_map_only(Tensor, lambda x: x.to(device, copy=True), call)


def _detached(value: object) -> object:
    """A KV cache was empty when the call was made, and by now holds its tokens."""
    return None if kv_layers.is_cache(value) else value.detach() if isinstance(value, Tensor) else value


def _floats(output: object) -> list[Tensor]:
    leaves = tree_leaves(list(output.values()) if isinstance(output, Mapping) else output)
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]


def eager_parts(model: nn.Module, state: EagerState, reference: nn.Module) -> dict[str, Part]:
    """A part is the module that owns a weight. So a stack of experts is one part, under that module's name."""
    modules, floats = dict(model.named_modules()), dict(reference.named_parameters(remove_duplicate=False))
    parts: dict[str, Part] = {}
    for name, origin, layers in state.layers:
        if origin.names[0] not in floats:
            raise InputError(f"The reference has no {origin.names[0]!r}. Pass a float copy of this model.")
        path = name if name in modules else name.rpartition(".")[0]
        if path in parts:
            parts[path].name, parts[path].rounding = path, None
        else:
            program = layers[0].frozen().program
            node = next(layer_nodes(program))
            rounding = fake_quantizer_at(program, node.args[0]) if _is_plain(program) else None
            parts[path] = Part(
                name, layer_of(node).kind, True, rounding=rounding, channel_axis=channel_axis(node)
            )
        weight = floats[origin.names[0]].detach()
        parts[path].weights += _weights(name, layers, weight.mT if origin.transposed else weight)
    return parts


def _is_plain(program: Program) -> bool:
    """Whether the layer's weight and input are the model's own, with no scaling or rotation before it."""
    return not any(program.calls(ops.hadamard, ops.kronecker, torch.ops.aten.mul.Tensor))


def _weights(
    name: str, layers: Sequence[QuantizedLayer], weight: Tensor
) -> list[tuple[Tensor, QuantizedTensor]]:
    """`layers` are one layer, or one for each expert."""
    found = []
    for layer, matrix in zip(layers, weight if len(layers) > 1 else [weight], strict=False):
        program = layer.frozen().program
        if (codes := quantized_weight(program, weight_of(next(layer_nodes(program))))) is None:
            continue
        if matrix.numel() != torch.Size(codes.shape).numel():
            raise InputError(f"The reference has another shape in {name!r}. Pass a float copy of this model.")
        if _is_plain(program):
            found.append((matrix.reshape(codes.shape), codes))
    return found
