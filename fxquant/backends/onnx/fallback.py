"""Operators with no rule here are translated by torch.onnx, one call at a time, checked, and spliced in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target

from fxquant.backends.exports.verification import MARGIN
from fxquant.backends.onnx.builder import Value
from fxquant.backends.onnx.translation import NodeTranslation, computed_type
from fxquant.errors import ExportError, first_line
from fxquant.frontends.onnx.loading import BASE_OPSET
from fxquant.frontends.onnx.runtime import Runner, to_arrays, to_tensors
from fxquant.frontends.torch.tracing import quiet
from fxquant.ir.annotations import module_of
from fxquant.ir.interpreter import relative_error
from fxquant.ir.program import Program
from fxquant.ir.signature import TensorType
from fxquant.ir.types import axis_sizes, is_tensor, samples_of, shape_of

_HALVES = (torch.float16, torch.bfloat16)
_PROBE = 1  # its sizes are above 1, which tracing would fix
_MAGNITUDES = (1.0, 100.0, 1e-7)  # of the values on which a translation is tried
_TOLERANCE = 1e-4


class _OneCall(nn.Module):
    """A size that varies arrives as the length of a tensor."""

    def __init__(self, node: fx.Node, sources: list[fx.Node]) -> None:
        super().__init__()
        self.node, self.sources = node, sources

    def forward(self, *tensors: Tensor) -> object:
        given = dict(zip(self.sources, tensors, strict=True))

        def load(item: Argument) -> Any:
            if not isinstance(item, fx.Node):
                return torch.float32 if isinstance(item, torch.dtype) and item in _HALVES else item
            if item not in given:
                return samples_of(item)[_PROBE]
            return given[item] if is_tensor(item) else given[item].shape[0]

        args, kwargs = fx.node.map_aggregate((self.node.args, self.node.kwargs), load)
        kwargs = {name: item for name, item in kwargs.items() if name != "device"}
        assert callable(self.node.target)
        return self.node.target(*args, **kwargs)


def translate(call: NodeTranslation) -> Value | list[Value]:
    node, translation = call.node, call.translation
    sources = [s for s in node.all_input_nodes if is_tensor(s) or _varies(s)]
    if (
        not sources
        and is_tensor(node)
        and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
    ):
        return call.cast(call.graph.store(node.name, _OneCall(node, [])()))  # such as a window
    part = translation.once(_form(node), lambda: _checked_export(translation.program, node, sources))
    inputs = [translation.read(source) for source in sources]
    inputs = [
        value if is_tensor(source) else call.graph.constant(0, onnx.TensorProto.FLOAT).then("Expand", [value])
        for source, value in zip(sources, inputs, strict=True)
    ]
    sample = samples_of(node)[0]
    results = splice(call, part, inputs)
    if isinstance(sample, list):
        return [value.to(computed_type(item)) for value, item in zip(results, sample, strict=True)]
    return results[0].to(computed_type(sample))


def _checked_export(program: Program, node: fx.Node, sources: list[fx.Node]) -> onnx.GraphProto:
    try:
        with quiet():
            model = _export(node, sources)
            _compare(program, node, sources, model)
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise ExportError(
            f"ONNX has no form for {node.target} in {module_of(node) or 'the model'} "
            f"({first_line(error)}). Rewrite that step with other operators, or use fq.save."
        ) from error
    return model.graph


def _form(node: fx.Node) -> tuple[Target, str]:
    """What a translation depends on. Each takes seconds, and a model's layers repeat their calls."""
    forms: dict[fx.Node, str] = {}
    for index, source in enumerate(node.all_input_nodes):
        samples = samples_of(source)
        forms[source] = repr(source.target if isinstance(samples[0], nn.Module) else (index, samples))
    return node.target, repr(fx.node.map_arg((node.args, node.kwargs), forms.__getitem__))


def _varies(source: fx.Node) -> bool:
    first, *others = samples_of(source)
    return not isinstance(first, nn.Module) and any(other != first for other in others)


def _export(node: fx.Node, sources: list[fx.Node]) -> onnx.ModelProto:
    examples, free_axes = [], []
    for source in sources:
        sample = samples_of(source)[_PROBE]
        if is_tensor(source):
            shape, dtype = shape_of(source), torch.float32 if sample.dtype in _HALVES else sample.dtype
        elif type(sample) is int and min(samples_of(source)) >= 0:
            sample, shape, dtype = TensorType((sample,), torch.float32), (None,), torch.float32
        else:
            raise NotImplementedError(f"its argument {source.name} varies and is no size")
        examples.append(torch.zeros(sample.shape, dtype=dtype))
        free_axes.append({axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size is None})
    exported = torch.export.export(
        _OneCall(node, sources), tuple(examples), dynamic_shapes={"tensors": tuple(free_axes)}, strict=False
    )
    result = torch.onnx.export(exported, opset_version=BASE_OPSET, verbose=False)
    assert result is not None
    model = result.model_proto
    for entry, axes in zip(model.graph.input, free_axes, strict=True):
        if any(entry.type.tensor_type.shape.dim[axis].HasField("dim_value") for axis in axes):
            raise NotImplementedError("its translation holds for one size only")
    return model


def _compare(program: Program, node: fx.Node, sources: list[fx.Node], model: onnx.ModelProto) -> None:
    """torch.onnx ignores some arguments, overflows in places, and may assume what holds only at the traced sizes."""
    runner, call = Runner(model), _OneCall(node, sources)
    for tensors in _trials(program, sources):
        try:
            expected = _results(call, tensors)
        except Exception:  # no valid call
            continue
        actual = to_tensors(
            runner.run({e.name: to_arrays(x) for e, x in zip(model.graph.input, tensors, strict=True)})
        )
        for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
            error = relative_error([got], [want])
            if error > _TOLERANCE and error > MARGIN * _own_error(call, tensors, index, want):
                shapes = " and ".join(str(tuple(x.shape)) for x in tensors)
                raise NotImplementedError(
                    f"torch.onnx's translation is off by {error:.2g} for inputs of {shapes}"
                )


def _results(call: _OneCall, tensors: list[Tensor]) -> list[Tensor]:
    results = call(*tensors)
    return list(map(torch.as_tensor, results if isinstance(results, (list, tuple)) else [results]))


def _own_error(call: _OneCall, tensors: list[Tensor], index: int, result: Tensor) -> float:
    """What PyTorch's result moves by when the inputs move in their last bits."""
    generator, errors = torch.Generator().manual_seed(0), [0.0]
    for _ in range(MARGIN):
        shaken = [
            x * (1 + 2**-21 * torch.randn(x.shape, generator=generator)) if x.is_floating_point() else x
            for x in tensors
        ]
        errors.append(relative_error([_results(call, shaken)[index]], [result]))
    return max(error for error in errors if error < torch.inf)


def _trials(program: Program, sources: list[fx.Node]) -> Iterator[list[Tensor]]:
    """Inputs of each magnitude at the first probe; then with each size that varies changed, alone."""
    shapes = [
        [axis_sizes(source, axis) for axis in range(len(shape_of(source)))]
        if is_tensor(source)
        else [tuple(samples_of(source))]
        for source in sources
    ]
    free = [sizes for sizes in dict.fromkeys(itertools.chain(*shapes)) if len(set(sizes)) > 1]
    changes = [{sizes: other} for sizes in free for other in (sizes[0] + 1, sizes[0] + 2, 2 * sizes[0])]
    changes.append({sizes: sizes[_PROBE] for sizes in free})
    generator = torch.Generator().manual_seed(0)
    for magnitude, change in [*((m, {}) for m in _MAGNITUDES), *((1.0, change) for change in changes)]:
        tensors = []
        for source, shape in zip(sources, shapes, strict=True):
            dtype = samples_of(source)[0].dtype if is_tensor(source) else torch.float32
            noise = torch.randn([change.get(sizes, sizes[0]) for sizes in shape], generator=generator)
            values = noise * magnitude if dtype.is_floating_point else noise > 0  # 0 and 1 are valid indices
            constant = program.constant(source)
            tensors.append(
                (values if constant is None else constant.to("cpu", copy=True)).to(
                    torch.float32 if dtype in _HALVES else dtype
                )
            )
        yield tensors


def splice(call: NodeTranslation, part: onnx.GraphProto, inputs: list[Value]) -> list[Value]:
    """Copies a graph in, under names of its own."""
    graph = call.graph
    prefix = graph.name(f"{graph.scope}/part") + "/"
    outer = {entry.name: value.name for entry, value in zip(part.input, inputs, strict=True)}

    def rename(name: str) -> str:
        return outer.get(name, prefix + name) if name else name

    def adopt(body: onnx.GraphProto) -> None:
        del body.metadata_props[:]
        del body.value_info[:]  # its names for sizes would collide with those of other parts
        for entry in (*body.input, *body.output, *body.initializer):
            entry.name = rename(entry.name)
            del entry.metadata_props[:]
        for entry in (*body.input, *body.output):
            for dim in entry.type.tensor_type.shape.dim:
                if dim.HasField("dim_param"):
                    dim.ClearField("dim_param")
        for node in body.node:
            node.name = node.name and prefix + node.name
            node.input[:], node.output[:] = map(rename, list(node.input)), map(rename, list(node.output))
            del node.metadata_props[:]  # stack traces, with the user's paths
            node.ClearField("doc_string")
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    adopt(attribute.g)

    body = onnx.GraphProto()
    body.CopyFrom(part)
    adopt(body)
    for tensor in body.initializer:
        graph.raw(tensor.name, tensor.data_type, tuple(tensor.dims), onnx.numpy_helper.to_array(tensor))
    graph.nodes.extend(body.node)
    graph.types |= {entry.name: entry.type.tensor_type.elem_type for entry in body.output}
    return [Value(graph, entry.name, entry.type.tensor_type.elem_type) for entry in body.output]
