"""An eager model's layers and weights as one program, for reports and for exporters that write only weights."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx, nn

from fxquant.eager.installation import EagerState
from fxquant.eager.modules import QuantizedLayer
from fxquant.errors import ExportError
from fxquant.frontends import meta_capture
from fxquant.ir import ops
from fxquant.ir.annotations import MODULE
from fxquant.ir.layers import (
    CACHE,
    LAYER,
    Layer,
    add_params,
    bias_of,
    layer_nodes,
    quantized_weight,
    weight_of,
)
from fxquant.ir.ops import aten
from fxquant.ir.program import Origin, Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types
from fxquant.models import calls, hugging_face
from fxquant.models.float_model import tensor_names
from fxquant.numerics.grid import QParams
from fxquant.numerics.tensor import QuantizedTensor


class Catalogue(nn.Module):
    """Has the program of a frozen module, and runs the eager model. The graph lists layers; it is never run."""

    def __init__(
        self, model: nn.Module, state: EagerState, *, stacks_experts: bool, example: Any = None
    ) -> None:
        super().__init__()
        self.model, self.example = model, state.example if example is None else example
        self.program = _Builder(model, state, stacks_experts).program
        self.device = hugging_face.device_of(model)
        for name in ("config", "generation_config"):
            if getattr(model, name, None) is not None:
                setattr(self, name, getattr(model, name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def sample_call(self, float_model: nn.Module) -> dict[str, Any]:
        """The arguments of one call of a transformers model. With no example, its float twin suggests them."""
        example = meta_capture.guess_example(float_model) if self.example is None else self.example
        if example is None:
            raise ExportError(
                "To check this export, fq.export needs example_inputs: one batch for the model."
            )
        args, kwargs = calls.split_batch(example)
        named = calls.name_arguments(calls.positional_names(self.model, len(args)), args, kwargs)
        return hugging_face.with_decoder_ids(self.model, hugging_face.without_labels(named, self.config))


class _Builder:
    def __init__(self, model: nn.Module, state: EagerState, stacks_experts: bool) -> None:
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
        self.shared: dict[int, fx.Node] = {}  # by the id of a tied weight's packed codes
        self.fused_inputs: dict[str, fx.Node] = {}  # layers that a server fuses read one value
        for name, origin, layers in state.layers:
            if len(layers) > 1 and stacks_experts:
                self._add_experts(name, origin, layers)
            else:
                for layer in layers:
                    self._add_layer(layer, origin if len(layers) == 1 else None)
        self._add_float_tensors(model, state)
        if state.cache is not None:
            self._add_caches(model, state.cache)
        self.output.args = (self.results,)
        sizes = {dim for entry in self.inputs for dim in entry.dims if isinstance(dim, str)}
        probes = tuple(dict.fromkeys(sizes, size) for size in (64, 65))
        self.program.signature = Signature(
            tuple(self.inputs), probes, is_causal_lm=hugging_face.is_causal_lm(model)
        )
        self.program.prune()
        infer_types(self.program)

    def _add_float_tensors(self, model: nn.Module, state: EagerState) -> None:
        names, stored = tensor_names(model), model.state_dict().keys()
        inside = {module for _, _, layers in state.layers for layer in layers for module in layer.modules()}
        buffers = (
            x for module in model.modules() if module not in inside for x in module.buffers(recurse=False)
        )
        for tensor in dict.fromkeys((*model.parameters(), *buffers)):
            if (own := names[id(tensor)])[0] in stored:
                origin = Origin(tuple(own), isinstance(tensor, nn.Parameter))
                self.results.append(self.program.add_weight(own[0], tensor, origin))

    def _input(self, entry: Input) -> fx.Node:
        self.inputs.append(entry)
        with self.program.graph.inserting_before(
            next(n for n in self.program.graph.nodes if n.op != "placeholder")
        ):
            return self.program.graph.placeholder(f"input_{len(self.inputs)}")

    def _add_layer(self, layer: QuantizedLayer, origin: Origin | None) -> fx.Node:
        own: Program = layer.frozen().program
        x = self._input(own.signature.inputs[0])
        if fused_set := own.metadata.fused_set:
            x = self.fused_inputs.setdefault(fused_set, x)
        copies = {own.placeholders[0]: x}
        for node in own.graph.nodes:
            if node.op == "get_attr":
                value, source = own.weight(node), own.origin(node)
                is_weight = source is not None and source.names[0].endswith(".weight")
                copies[node] = self.program.add_weight(
                    str(node.target), value, origin if is_weight and origin else source
                )
            elif node.op == "call_function":
                copies[node] = self._copy(own, node, copies)
        self.results.append(copies[own.outputs[0]])
        node = copies[next(layer_nodes(own))]
        LAYER.set(node, layer.matrix.layer)
        return node

    def _copy(self, own: Program, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
        key = own.weight(node.args[0]).data_ptr() if node.target is ops.dequantize_weight else id(node)
        if key not in self.shared:
            with self.program.graph.inserting_before(self.output):
                self.shared[key] = self.program.graph.node_copy(node, copies.__getitem__)
        return self.shared[key]

    def _add_experts(self, name: str, origin: Origin, layers: list[QuantizedLayer]) -> None:
        programs = [layer.frozen().program for layer in layers]
        nodes = [next(layer_nodes(program)) for program in programs]
        parts = [
            quantized_weight(program, weight_of(node)) for program, node in zip(programs, nodes, strict=True)
        ]
        x = nodes[0].all_input_nodes[0]
        if (
            None in parts
            or bias_of(nodes[0])
            or not (x.op == "placeholder" or (x.target is ops.fake_quantize and len(x.args) == 2))
        ):
            raise ExportError(
                f"In eager mode each expert of {name} has activation parameters of its own, which this format "
                "cannot hold. Use graph mode, or a weight-only or dynamic scheme."
            )
        stack, dtype = _stacked(parts), layers[0].matrix.dtype  # type: ignore[arg-type]
        rows = self._input(Input("input", dtype, ("tokens", stack.shape[2])))
        packed = self.program.add_weight(name, stack.packed, origin)
        params = add_params(self.program, name, stack.params)
        weight = self._call(ops.dequantize_weight, packed, str(stack.grid), list(stack.shape), dtype, *params)
        rows = rows if x.op == "placeholder" else self._call(ops.fake_quantize, rows, x.args[1])
        self.results.append(self._call(ops.expert_linear, rows, weight))
        LAYER.set(self.results[-1], Layer(name, "experts"))
        MODULE.set(self.results[-1], name.rpartition(".")[0])

    def _call(self, target: Any, *args: Any) -> fx.Node:
        return self.program.insert_before(self.output, target, *args)

    def _add_caches(self, model: nn.Module, codec: Any) -> None:
        # An attention module is the innermost one that knows its layer's number.
        paths = {
            module.layer_idx: path for path, module in model.named_modules() if hasattr(module, "layer_idx")
        }
        for (index, side), observer in codec.observers.items():
            grid, name = (
                str(observer.quantizer.grid),
                f"{paths.get(index, index)}.{'value' if side else 'key'}_cache",
            )
            new = self._input(
                Input(
                    "input",
                    torch.float32,
                    tuple(s if s > 1 else "size" for s in observer.param_shape or (1, 1, 1, 1)),
                )
            )
            if observer.quantizer.is_dynamic:
                codes = self._call(ops.cache_encode, new, grid)
            else:
                codes = self._call(
                    ops.quantize, new, grid, *add_params(self.program, name, observer.params())
                )
            self.results.append(self._call(aten.cat.default, [codes, codes], -2))
            CACHE.set(self.results[-1], name)
            MODULE.set(self.results[-1], paths.get(index, ""))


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
