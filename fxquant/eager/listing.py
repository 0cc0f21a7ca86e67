"""An eager model's layers and weights as one program, for reports and for exporters that write only weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import fx, nn

from fxquant.eager.installation import EagerState
from fxquant.errors import ExportError
from fxquant.hosts.layers import QuantizedLayer
from fxquant.ir import ops
from fxquant.ir.annotations import MODULE
from fxquant.ir.layers import CACHE, LAYER, Layer, add_params, layer_nodes, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Origin, Program
from fxquant.ir.signature import Input
from fxquant.ir.table import LayerTable
from fxquant.models import hugging_face
from fxquant.models.float_model import tensor_names
from fxquant.numerics.grid import QParams
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.workflow.listing import Listing

if TYPE_CHECKING:
    from fxquant.eager.cache import CacheCodec


def listing(model: nn.Module, state: EagerState, *, as_graph: bool) -> Program:
    """The quantized layers as they run, each expert by itself.

    `as_graph` lists them as graph mode has them: experts in stacks, and the layers in float too.
    """
    return _EagerListing(model, state, as_graph).finish(is_causal_lm=hugging_face.is_causal_lm(model))


class _EagerListing(Listing):
    def __init__(self, model: nn.Module, state: EagerState, as_graph: bool) -> None:
        facts = LayerTable([], [], state.module_classes, state.metadata, state.carried)
        super().__init__(facts.empty_program(), state.fused_with)
        self.program.events = list(state.events)
        self.outputs: dict[str, fx.Node] = {}  # by layer
        for name, origin, layers in state.layers:
            if len(layers) > 1 and as_graph:
                self._add_experts(name, origin, layers)
            else:
                for layer in layers:
                    self._add_layer(layer, origin if len(layers) == 1 else None)
        self._add_float_tensors(model, state, state.float_layers if as_graph else {})
        if state.cache is not None:
            self._add_caches(state.cache)

    def _add_float_tensors(self, model: nn.Module, state: EagerState, layers: Mapping[Layer, Origin]) -> None:
        names, stored = tensor_names(model), model.state_dict().keys()
        inside = {module for layer in state.modules for module in layer.modules()}
        readers = {name: layer for layer, origin in layers.items() for name in origin.names}
        buffers = (
            x for module in model.modules() if module not in inside for x in module.buffers(recurse=False)
        )
        for tensor in dict.fromkeys((*model.parameters(), *buffers)):
            if (own := names[id(tensor)])[0] not in stored:
                continue
            layer = next((readers[name] for name in own if name in readers), None)
            transposed = layer is not None and layers[layer].transposed
            value = tensor.mT if transposed else tensor
            origin = Origin(tuple(own), isinstance(tensor, nn.Parameter), transposed)
            self.results.append(weight := self.program.add_weight(own[0], value, origin))
            if layer is not None and (layer.kind == "experts" or value.dim() == 2):
                x = self.add_input(Input("input", value.dtype, ("tokens", value.shape[-1])), layer.name)
                self._add_product(layer, x, weight)

    def _add_product(self, layer: Layer, x: fx.Node, weight: fx.Node) -> None:
        target = ops.expert_linear if layer.kind == "experts" else aten.linear.default
        node = self.outputs[layer.name] = self.call(target, x, weight)
        self.results.append(node)
        LAYER.set(node, layer)
        is_module = layer.name in self.program.module_classes
        MODULE.set(node, layer.name if is_module else layer.name.rpartition(".")[0])

    def _add_layer(self, layer: QuantizedLayer, origin: Origin | None) -> None:
        own, name = layer.frozen().program, layer.matrix.layer.name
        if origin is not None:
            weights = {
                key: origin for key, known in own.origins.items() if known.names[0].endswith(".weight")
            }
            own = dataclasses.replace(own, origins=own.origins | weights)
        (self.outputs[name],) = self.add_program(own, name)

    def _add_experts(self, name: str, origin: Origin, layers: list[QuantizedLayer]) -> None:
        programs = [layer.frozen().program for layer in layers]
        nodes = [next(layer_nodes(program)) for program in programs]
        pairs = zip(programs, nodes, strict=True)
        parts = [codes for program, node in pairs if (codes := quantized_weight(program, weight_of(node)))]
        x = nodes[0].all_input_nodes[0]
        if len(parts) < len(layers) or not (
            x.op == "placeholder" or (x.target is ops.fake_quantize and len(x.args) == 2)
        ):
            raise ExportError(
                f"In eager mode each expert of {name} has activation parameters of its own, which this format "
                "cannot hold. Use graph mode, or a weight-only or dynamic scheme."
            )
        stack, dtype = _stacked(parts), layers[0].matrix.dtype
        rows = self.add_input(Input("input", dtype, ("tokens", stack.shape[2])))
        packed = self.program.add_weight(name, stack.packed, origin)
        params = add_params(self.program, name, stack.params)
        weight = self.call(ops.dequantize_weight, packed, str(stack.grid), list(stack.shape), dtype, *params)
        rows = rows if x.op == "placeholder" else self.call(ops.fake_quantize, rows, x.args[1])
        self._add_product(Layer(name, "experts"), rows, weight)

    def _add_caches(self, codec: CacheCodec) -> None:
        for place, (name, value, producers) in codec.caches.items():
            new = self.add_input(Input("input", value.dtype, tuple(size or "size" for size in value.shape)))
            for layer in filter(None, map(self.outputs.get, producers)):  # so that dataflow leads to it
                new = self.call(aten.add.Tensor, new, self.call(aten.sum.default, layer))
            if observer := codec.observers.get(place):
                grid = str(observer.quantizer.grid)
                if observer.quantizer.is_dynamic:
                    new = self.call(ops.cache_encode, new, grid)
                else:
                    new = self.call(
                        ops.quantize, new, grid, *add_params(self.program, name, observer.params())
                    )
            self.results.append(append := self.call(aten.cat.default, [new, new], -2))
            MODULE.set(append, name.rpartition(".")[0])
            if observer:
                CACHE.set(append, name)


def _stacked(parts: list[QuantizedTensor]) -> QuantizedTensor:
    grid = parts[0].grid
    if parts[0].params.outer_scale is not None and not grid.outer_group_size:
        raise ExportError(
            "In eager mode each expert has its own NVFP4 outer scale, which this format cannot hold. Use graph mode."
        )
    axes = tuple(axis + 1 for axis in grid.axes)
    grid = (
        dataclasses.replace(grid, axes=axes)
        if grid.scope == "group"
        else dataclasses.replace(grid, scope="channel", axes=(0, *axes))
    )
    fields = zip(*(part.params for part in parts), strict=True)
    params = QParams(
        *(None if own[0] is None else torch.stack([torch.atleast_2d(p) for p in own]) for own in fields)
    )
    return QuantizedTensor.from_codes(torch.stack([part.codes() for part in parts]), grid, params)
