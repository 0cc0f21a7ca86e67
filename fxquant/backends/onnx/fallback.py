"""Operators with no rule here are translated by torch.onnx, one call at a time, and spliced in."""

from __future__ import annotations

from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn

from fxquant.backends.onnx.builder import BASE_OPSET, Value
from fxquant.backends.onnx.translation import Call, computed_type
from fxquant.capture.tracing import quiet
from fxquant.errors import ExportError, first_line
from fxquant.ir.signature import TensorType
from fxquant.ir.types import is_tensor, shape_of

_HALVES = (torch.float16, torch.bfloat16)
_PROBE = -1  # the one with the larger sizes


class _OneCall(nn.Module):
    """A size that varies arrives as the length of a tensor."""

    def __init__(self, node: fx.Node, sources: list[fx.Node]) -> None:
        super().__init__()
        self.node, self.sources = node, sources

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self.sources, tensors, strict=True))

        def load(item: Any) -> Any:
            if not isinstance(item, fx.Node):
                return torch.float32 if isinstance(item, torch.dtype) and item in _HALVES else item
            if item not in given:
                return item.meta["samples"][_PROBE]
            return given[item] if is_tensor(item) else given[item].shape[0]

        args, kwargs = fx.node.map_aggregate((self.node.args, self.node.kwargs), load)
        kwargs = {name: item for name, item in kwargs.items() if name != "device"}
        return self.node.target(*args, **kwargs)  # type: ignore[operator]


def translate(call: Call) -> Any:
    node, translation = call.node, call.translation
    sources = [s for s in node.all_input_nodes if is_tensor(s) or _varies(s)]
    key = _form(node)
    if key not in translation.memo:
        try:
            with quiet():
                translation.memo[key] = _export(node, sources)
        except Exception as error:
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            raise ExportError(
                f"ONNX has no form for {node.target} in {node.meta.get('module') or 'the model'} "
                f"({first_line(error)}). Rewrite that step with other operators, or use fq.save."
            ) from error
    inputs = [translation.read(source) for source in sources]
    inputs = [
        value if is_tensor(source) else call.graph.constant(0, onnx.TensorProto.FLOAT).then("Expand", [value])
        for source, value in zip(sources, inputs, strict=True)
    ]
    sample = node.meta["samples"][0]
    results = splice(call, translation.memo[key], inputs)
    if isinstance(sample, list):
        return [value.to(computed_type(item)) for value, item in zip(results, sample, strict=True)]
    return results[0].to(computed_type(sample))


def _form(node: fx.Node) -> tuple[Any, str]:
    """What a translation depends on. Each takes seconds, and a model's layers repeat their calls."""
    forms: dict[fx.Node, Any] = {}
    for index, source in enumerate(node.all_input_nodes):
        samples = source.meta["samples"]
        forms[source] = source.target if isinstance(samples[0], nn.Module) else (index, samples)
    return node.target, repr(fx.node.map_arg((node.args, node.kwargs), forms.__getitem__))


def _varies(source: fx.Node) -> bool:
    first, second = source.meta["samples"]
    return not isinstance(first, nn.Module) and first != second


def _export(node: fx.Node, sources: list[fx.Node]) -> onnx.GraphProto:
    examples, free_axes = [], []
    for source in sources:
        sample = source.meta["samples"][_PROBE]
        if is_tensor(source):
            shape, dtype = shape_of(source), torch.float32 if sample.dtype in _HALVES else sample.dtype
        elif type(sample) is int and min(source.meta["samples"]) >= 0:
            sample, shape, dtype = TensorType((sample,), torch.float32), (None,), torch.float32
        else:
            raise NotImplementedError(f"its argument {source.name} varies and is no size")
        examples.append(torch.zeros(sample.shape, dtype=dtype))
        free_axes.append({axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size is None})
    exported = torch.export.export(
        _OneCall(node, sources), tuple(examples), dynamic_shapes={"tensors": tuple(free_axes)}, strict=False
    )
    result: Any = torch.onnx.export(exported, opset_version=BASE_OPSET, verbose=False)
    graph = result.model_proto.graph
    for entry, axes in zip(graph.input, free_axes, strict=True):
        if any(entry.type.tensor_type.shape.dim[axis].HasField("dim_value") for axis in axes):
            raise NotImplementedError("its translation holds for one size only")
    return graph


def splice(call: Call, part: onnx.GraphProto, inputs: list[Value]) -> list[Value]:
    """Copies a graph in, under names of its own."""
    graph = call.graph
    prefix = graph.name(f"{graph.scope}/part") + "/"
    outer = {entry.name: value.name for entry, value in zip(part.input, inputs, strict=True)}

    def rename(name: str) -> str:
        return outer.get(name, prefix + name) if name else name

    def adopt(body: onnx.GraphProto) -> None:
        del body.value_info[:]  # its names for sizes would collide with those of other parts
        for entry in (*body.input, *body.output, *body.initializer):
            entry.name = rename(entry.name)
        for entry in (*body.input, *body.output):
            for dim in entry.type.tensor_type.shape.dim:
                if dim.HasField("dim_param"):
                    dim.ClearField("dim_param")
        for node in body.node:
            node.name = node.name and prefix + node.name
            node.input[:], node.output[:] = map(rename, list(node.input)), map(rename, list(node.output))
            del node.metadata_props[:]  # stack traces, with the user's paths
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    adopt(attribute.g)

    body = onnx.GraphProto()
    body.CopyFrom(part)
    adopt(body)
    for tensor in body.initializer:
        graph.raw(tensor.name, tensor.data_type, tuple(tensor.dims), onnx.numpy_helper.to_array(tensor))
    graph.nodes.extend(body.node)
    return [Value(graph, entry.name, entry.type.tensor_type.elem_type) for entry in body.output]
