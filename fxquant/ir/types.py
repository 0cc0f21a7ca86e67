"""The shape and dtype of every node.

`SAMPLES` holds the node's value at each of the signature's probes, with tensors reduced to a
`TensorType`. A dimension is fixed when it is the same at all of them, and two dimensions are the same when they
agree at all of them. Capture chooses the probes and guards so that this is true of every call.
So no symbolic arithmetic is needed, and a loaded program is as well typed as a fresh one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.compat import torch_api
from fxquant.ir.annotations import Annotation
from fxquant.ir.onnx_ops import recorded_sample
from fxquant.ir.program import Program
from fxquant.ir.signature import TensorType

# A `TensorType`, a number, or a list of these.
Sample = Any
SAMPLES = Annotation[tuple[Sample, ...]]("samples")

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
NODE_NOTE = "in %"  # how the note starts that names the node at which typing failed
_results: dict[object, Sample] = {}
_MOST_RESULTS = 50_000


def infer_types(program: Program) -> None:
    """Types every node afresh. Raises, with a note that names the node, where its arguments do not fit."""
    signature = program.signature
    inputs = zip(*(signature.input_types(probe) for probe in signature.probes), strict=True)
    for node, samples in zip(program.placeholders, inputs, strict=True):
        SAMPLES.set(node, samples)
    for node in program.graph.nodes:
        if node.op not in ("placeholder", "output"):
            infer_node(program, node)


def infer_node(program: Program, node: fx.Node) -> fx.Node:
    """Types one node, and any of its inputs that are new."""
    for source in node.all_input_nodes:
        if not SAMPLES.has(source):
            infer_node(program, source)
    probes = range(len(program.signature.probes))
    if node.op == "get_attr":
        value = program.weights.get(str(node.target), program.modules.get(str(node.target)))
        SAMPLES.set(node, tuple(abstract(value) for _ in probes))
    elif node.op == "call_module":  # observers return what they are given
        SAMPLES.set(node, samples_of(node.all_input_nodes[0]))
    else:
        try:
            SAMPLES.set(node, tuple(_result(node, probe) for probe in probes))
        except Exception as error:
            error.add_note(f"in {node.format_node()}")
            raise
    return node


def _result(node: fx.Node, probe: int) -> Sample:
    args, kwargs = sample_arguments(node, probe)
    if (recorded := recorded_sample(node.target, args, probe)) is not None:
        return recorded
    if node.target in _ITEMS and args[0].dtype in (torch.int64, torch.int32):
        # It follows a tensor's values, so what it sizes must not look fixed.
        return min(probe, 1)
    key = (node.target, repr(args), repr(kwargs))
    is_operator = not torch_api.is_higher_order(node.target)
    if is_operator and key in _results:
        return _results[key]
    try:
        result = _run(node.target, args, kwargs, "meta")
    except Exception:  # no meta kernel, or a shape that depends on values; a real fault raises again
        result = _run(node.target, args, kwargs, "cpu")
    if len(_results) > _MOST_RESULTS:
        _results.clear()
    _results[key] = result
    return result


def _are_items(sizes: Any) -> bool:
    return all(isinstance(size, fx.Node) and size.target in _ITEMS for size in sizes)


def _parts(total: int, count: int, probe: int) -> list[int]:
    """Sizes that follow a tensor's values, as the tokens of each expert do, must still add up to the whole."""
    if probe == 0:
        return [0] * (count - 1) + [total]
    if probe == 1 and total < count:
        raise ValueError(f"{total} rows are too few to show that each of {count} parts varies")
    return [(total + index) // count for index in range(count)]


def samples_of(node: Argument) -> tuple[Sample, ...]:
    assert isinstance(node, fx.Node)
    return SAMPLES.of(node)


def sample_arguments(node: fx.Node, probe: int = 0) -> tuple[tuple[Sample, ...], Mapping[str, Sample]]:
    args: Any
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: samples_of(source)[probe])
    if node.target is torch.ops.aten.split_with_sizes.default and _are_items(node.args[1]):
        whole, sizes, axis = args[0], args[1], args[2] if len(args) > 2 else 0
        args = (whole, _parts(whole.shape[axis], len(sizes), probe), *args[2:])
    return args, kwargs


def _run(target: Any, args: Sequence[Sample], kwargs: Mapping[str, Sample], device: str) -> Sample:
    def concrete(value: object) -> Any:
        if isinstance(value, TensorType):
            fill = value.dtype.is_floating_point or value.dtype is torch.bool  # zero is always a valid index
            return torch.full(value.shape, fill, dtype=value.dtype, device=device)
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(concrete(item) for item in value)
        return torch.device(device) if isinstance(value, torch.device) else value

    if target is torch.ops.higher_order.cond:  # both arms have one type
        return abstract(args[1](*concrete(args[3])))
    with torch.no_grad():
        return abstract(target(*concrete(args), **{name: concrete(v) for name, v in kwargs.items()}))


def abstract(value: object) -> Sample:
    if isinstance(value, Tensor):
        return TensorType(tuple(value.shape), value.dtype)
    return [abstract(item) for item in value] if isinstance(value, (list, tuple)) else value


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(samples_of(node)[0], TensorType)


def is_float(node: object) -> bool:
    return isinstance(node, fx.Node) and is_tensor(node) and dtype_of(node).is_floating_point


def dtype_of(node: Argument) -> torch.dtype:
    return samples_of(node)[0].dtype


def sample_shape(node: Argument, probe: int = 0) -> tuple[int, ...]:
    return samples_of(node)[probe].shape


def rank_of(node: Argument) -> int:
    return len(sample_shape(node))


def axis_sizes(node: Argument, axis: int) -> tuple[int, ...]:
    """One dimension at each probe."""
    return tuple(sample.shape[axis] for sample in samples_of(node))


def shape_of(node: Argument) -> tuple[int | None, ...]:
    """The node's shape, with None for each size that varies."""
    sizes = zip(*(sample.shape for sample in samples_of(node)), strict=True)
    return tuple(size[0] if len(set(size)) == 1 else None for size in sizes)


def same_type(a: Argument, b: Argument) -> bool:
    return bool(samples_of(a) == samples_of(b))
