"""An eager model's layers and weights as one program, for reports and for exporters that write only weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import fx, nn

from fxquant.eager.installation import EagerState
from fxquant.eager.modules import QuantizedLayer
from fxquant.errors import ExportError
from fxquant.ir import ops
from fxquant.ir.annotations import MODULE
from fxquant.ir.layers import CACHE, LAYER, Layer, add_params, layer_nodes, quantized_weight, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Origin, Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types
from fxquant.models import hugging_face
from fxquant.models.float_model import tensor_names
from fxquant.numerics.grid import QParams
from fxquant.numerics.tensor import QuantizedTensor

if TYPE_CHECKING:
    from fxquant.eager.cache import CacheCodec


def listing(model: nn.Module, state: EagerState, *, as_graph: bool) -> Program:
    """The quantized layers as they run, each expert by itself.

    `as_graph` lists them as graph mode has them: experts in stacks, and the layers in float too.
    """
    return _Listing(model, state, as_graph).program


class _Listing:
    def __init__(self, model: nn.Module, state: EagerState, as_graph: bool) -> None:
        self.program = Program(
            fx.Graph(),
            {},
            Signature((), ({}, {})),
            metadata=dataclasses.replace(state.metadata),
            events=list(state.events),
        )
        self.program.module_classes, self.program.carried = state.module_classes, state.carried
        self.output = self.program.graph.output([])
        self.inputs: list[Input] = []
        self.results: list[fx.Node] = []
        self.shared: dict[int, fx.Node] = {}  # decoded weights, by the address of their codes
        self.fused_with, self.fused_inputs = state.fused_with, dict[str, fx.Node]()
        self.outputs: dict[str, fx.Node] = {}  # by layer
        for name, origin, layers in state.layers:
            if len(layers) > 1 and as_graph:
                self._add_experts(name, origin, layers)
            else:
                for layer in layers:
                    self._add_layer(layer, origin if len(layers) == 1 else None)
        self._add_float_tensors(model, state, state.float_layers if as_graph else {})
        self.results += self.outputs.values()
        if state.cache is not None:
            self._add_caches(state.cache)
        self.output.args = (self.results,)
        sizes = {dim for entry in self.inputs for dim in entry.dims if isinstance(dim, str)}
        probes = tuple(dict.fromkeys(sizes, size) for size in (64, 65))
        self.program.signature = Signature(
            tuple(self.inputs), probes, is_causal_lm=hugging_face.is_causal_lm(model)
        )
        self.program.prune()
        infer_types(self.program)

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
                x = self._input_of(layer.name, Input("input", value.dtype, ("tokens", value.shape[-1])))
                self._add_product(layer, x, weight)

    def _add_product(self, layer: Layer, x: fx.Node, weight: fx.Node) -> None:
        target = ops.expert_linear if layer.kind == "experts" else aten.linear.default
        node = self.outputs[layer.name] = self._call(target, x, weight)
        LAYER.set(node, layer)
        is_module = layer.name in self.program.module_classes
        MODULE.set(node, layer.name if is_module else layer.name.rpartition(".")[0])

    def _input_of(self, name: str, entry: Input) -> fx.Node:
        """Layers that a server fuses read one value."""
        first = self.fused_with.get(name, name)
        if first not in self.fused_inputs:
            self.fused_inputs[first] = self._input(entry)
        return self.fused_inputs[first]

    def _input(self, entry: Input) -> fx.Node:
        self.inputs.append(entry)
        with self.program.graph.inserting_before(
            next(n for n in self.program.graph.nodes if n.op != "placeholder")
        ):
            return self.program.graph.placeholder(f"input_{len(self.inputs)}")

    def _add_layer(self, layer: QuantizedLayer, origin: Origin | None) -> None:
        own, name = layer.frozen().program, layer.matrix.layer.name
        copies = {own.placeholders[0]: self._input_of(name, own.signature.inputs[0])}
        for node in own.graph.nodes:
            if node.op == "get_attr":
                value, source = own.weight(node), own.origin(node)
                is_weight = source is not None and source.names[0].endswith(".weight")
                copies[node] = self.program.add_weight(
                    str(node.target), value, origin if is_weight and origin else source
                )
            elif node.op == "call_function":
                copies[node] = self._copy(own, node, copies)
        self.outputs[name] = copies[own.outputs[0]]

    def _copy(self, own: Program, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        with self.program.graph.inserting_before(self.output):
            copy = self.program.graph.node_copy(node, copies.__getitem__)
        if node.target is ops.dequantize_weight:  # tied layers read one; the others are pruned
            return self.shared.setdefault(own.weight(node.args[0]).data_ptr(), copy)
        return copy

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
        rows = self._input(Input("input", dtype, ("tokens", stack.shape[2])))
        packed = self.program.add_weight(name, stack.packed, origin)
        params = add_params(self.program, name, stack.params)
        weight = self._call(ops.dequantize_weight, packed, str(stack.grid), list(stack.shape), dtype, *params)
        rows = rows if x.op == "placeholder" else self._call(ops.fake_quantize, rows, x.args[1])
        self._add_product(Layer(name, "experts"), rows, weight)

    def _call(self, target: fx.node.Target, *args: fx.node.Argument) -> fx.Node:
        return self.program.insert_before(self.output, target, *args)

    def _add_caches(self, codec: CacheCodec) -> None:
        for place, (name, value, producers) in codec.caches.items():
            new = self._input(Input("input", value.dtype, tuple(size or "size" for size in value.shape)))
            for layer in filter(None, map(self.outputs.get, producers)):  # so that dataflow leads to it
                new = self._call(aten.add.Tensor, new, self._call(aten.sum.default, layer))
            if observer := codec.observers.get(place):
                grid = str(observer.quantizer.grid)
                if observer.quantizer.is_dynamic:
                    new = self._call(ops.cache_encode, new, grid)
                else:
                    new = self._call(
                        ops.quantize, new, grid, *add_params(self.program, name, observer.params())
                    )
            self.results.append(append := self._call(aten.cat.default, [new, new], -2))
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
