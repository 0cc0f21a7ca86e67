"""Two sets of inputs on which a model runs, and which differ in every size that can vary."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import onnx
import torch
from torch import Tensor

from fxquant.errors import CaptureError, DataError, InputError, first_line
from fxquant.frontends.onnx.loading import DTYPES, OnnxFile, all_nodes, held_tensors
from fxquant.ir.program import Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types, is_tensor, shape_of
from fxquant.models import calls

Sizes = dict[str, int]
Totals = dict[str, tuple[str, int | str]]  # sizes that are the sum of two others
# Tried in turn where there is no example: a short text, images, a spectrogram, a second of sound.
_USUAL_LENGTHS = (8, 64, 224, 640, 3000, 16000)
_MOST_VALUES = 2**24
_FAR = 1024
_STRIDE = 32  # detectors and U-Nets take only multiples of this


class Probes(NamedTuple):
    signature: Signature
    inputs: list[list[Tensor]]
    outputs: list[list[object]]
    others: list[Sizes]  # far shorter and far longer ones, at which the model need not run
    other_inputs: Callable[[], Iterator[list[Tensor]]]  # for branches that need other sizes


class _Run(NamedTuple):
    sizes: Sizes
    inputs: list[Tensor]
    outputs: list[object]


def signature_of(source: OnnxFile, inputs: Sequence[Input], probes: Sequence[Sizes] = ({}, {})) -> Signature:
    names = tuple(entry.name for entry in inputs)
    arguments = {name: {"leaf": index} for index, name in enumerate(names)}
    output = {"outputs": [entry.name for entry in source.model.graph.output]}
    return Signature(tuple(inputs), tuple(probes), names, arguments, {}, output)


def find_probes(source: OnnxFile, example: object, run: Callable[[list[Tensor]], list[object]]) -> Probes:
    if not source.inputs:
        raise CaptureError(f"{source.label} has no inputs, so there is nothing to call it with.")
    inputs, tensors = _declared(source, example)
    return _SizeSearch(source, inputs, tensors, run).settle()


def add_type_probes(program: Program, others: Sequence[Sizes]) -> None:
    """Types the program. Of the `others`, it gets those at which a size moves that its own probes leave fixed."""
    infer_types(program)
    nodes = [node for node in program.graph.nodes if node.op != "output" and is_tensor(node)]
    for sizes in others:
        signature, shapes = program.signature, list(map(shape_of, nodes))
        program.signature = dataclasses.replace(signature, probes=(*signature.probes, sizes))
        # The graph may not hold there, or have results that only a run shows.
        with contextlib.suppress(Exception):
            infer_types(program)
            if list(map(shape_of, nodes)) != shapes:
                continue
        program.signature = signature
        infer_types(program)


def _greatest_stride(source: OnnxFile) -> int:
    """By how much a size must grow before all sizes that follow from it have grown too."""
    strides: dict[str, int] = {}
    for node in all_nodes(source.model.graph.node):
        own = max(
            (step for entry in node.attribute if entry.name == "strides" for step in entry.ints), default=1
        )
        before = max((strides.get(name, 1) for name in node.input), default=1)
        after = max(before // own, 1) if node.op_type == "ConvTranspose" else before * own
        strides |= dict.fromkeys(node.output, 1 if node.op_type in ("Resize", "Shape") else after)
    return max(strides.values(), default=1)


def _declared(source: OnnxFile, example: object) -> tuple[list[Input], list[Tensor] | None]:
    """The file's inputs. A size with no name is named after its axis, so that inputs share it."""
    names, given = [entry.name for entry in source.inputs], {}
    try:
        if example is not None:
            given = calls.name_file_inputs(names, *calls.split_batch(example))
        inputs = _with_batches([_input(entry, given.get(entry.name)) for entry in source.inputs])
        if example is None:
            return inputs, None
        inputs = _split_names(inputs, given)
        return inputs, [
            tensor.detach().cpu() for tensor in calls.bind(signature_of(source, inputs), (), given)
        ]
    except InputError as error:
        raise DataError(f"The example, or first batch, does not fit the model. {error}") from error


def _input(entry: onnx.ValueInfoProto, example: object) -> Input:
    kind = entry.type.tensor_type
    if kind.elem_type not in DTYPES:
        raise CaptureError(
            f"The input {entry.name!r} is no tensor of numbers. Cut the graph after the part that reads it, "
            "with onnx.utils.extract_model."
        )
    if kind.HasField("shape"):
        dims = list(kind.shape.dim)
    elif isinstance(example, Tensor):
        dims = [onnx.TensorShapeProto.Dimension()] * example.dim()
    else:
        raise CaptureError(f"The file gives no shape for the input {entry.name!r}. Pass example_inputs.")
    sizes = [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param.strip("?") or f"axis_{axis}"
        for axis, dim in enumerate(dims)
    ]
    return Input(entry.name, DTYPES[kind.elem_type], tuple(sizes))


def _with_batches(inputs: list[Input]) -> list[Input]:
    """A recurrence's state is [layers, batch, width]. If the file does not name its batch, it is the first input's."""
    batch = inputs[0].dims[:1]

    def named(dims: tuple[int | str, ...]) -> tuple[int | str, ...]:
        is_state = [type(dim) for dim in dims] == [int, str, int] and dims[1] == "axis_1"
        return (dims[0], *batch, dims[2]) if is_state and batch and isinstance(batch[0], str) else dims

    return [Input(entry.name, entry.dtype, named(entry.dims)) for entry in inputs]


def _split_names(inputs: list[Input], example: dict[str, object]) -> list[Input]:
    """Runtimes ignore the names of sizes, so some files give one name to sizes that differ."""
    seen: Sizes = {}
    result = []
    for entry in inputs:
        dims = list(entry.dims)
        for axis, size in zip(range(len(dims)), getattr(example[entry.name], "shape", ()), strict=False):
            while isinstance(dim := dims[axis], str) and seen.setdefault(dim, size) != size:
                dims[axis] = f"{dim}'"
        result.append(Input(entry.name, entry.dtype, tuple(dims)))
    return result


class _SizeSearch:
    def __init__(
        self,
        source: OnnxFile,
        inputs: list[Input],
        example: list[Tensor] | None,
        run: Callable[[list[Tensor]], list[object]],
    ) -> None:
        self.source, self.inputs, self.example, self.run = source, inputs, example, run
        self.names = list(dict.fromkeys(d for entry in inputs for d in entry.dims if isinstance(d, str)))
        self.batches = {entry.dims[0] for entry in inputs if len(entry.dims) > 1}
        self.totals = self._totals()
        self.free = [name for name in self.names if name not in self.totals]
        self.error: Exception | None = None
        self.fill, self.stride = 0, _greatest_stride(source)
        self.has_branches = any(node.op_type == "If" for node in all_nodes(source.model.graph.node))

    def _totals(self) -> Totals:
        """A decoder's mask covers the cached tokens and the new ones. Only its size's name says so."""
        sums = [name for name in self.names if "+" in name or "total" in name]
        past = next((name for name in self.names if "past" in name and name not in sums), None)
        new = self.inputs[0].dims[1:2]
        return dict.fromkeys(sums, (past, new[0])) if past and new and new[0] not in sums else {}

    def settle(self) -> Probes:
        first = next(filter(None, map(self._attempt, self._starts())), None)
        if first is None:
            assert self.error is not None
            if self.example is not None:
                shapes = ", ".join(
                    f"{e.name} {tuple(x.shape)}" for e, x in zip(self.inputs, self.example, strict=True)
                )
                raise DataError(
                    f"The model itself fails on the example, or first batch, with the shapes {shapes}. Check them "
                    f"and the range of any ids. ONNX Runtime says: {first_line(self.error)}"
                ) from self.error
            raise CaptureError(
                f"{self.source.label} does not run on made-up inputs ({first_line(self.error)}). "
                "Pass example_inputs or calibration data."
            ) from self.error
        second, tied = self._vary(first)
        tied = {} if self.has_branches else tied  # they may hold for one branch only
        inputs = [Input(e.name, e.dtype, tuple(tied.get(dim, dim) for dim in e.dims)) for e in self.inputs]
        runs = first, second
        sizes = [first.sizes, second.sizes, *self._extremes(second.sizes, tied)]
        probes = [{name: size for name, size in probe.items() if name not in tied} for probe in sizes]
        signature = signature_of(self.source, inputs, probes[:2])
        others = functools.partial(self._other_inputs, first.sizes, second.sizes)
        return Probes(signature, [r.inputs for r in runs], [r.outputs for r in runs], probes[2:], others)

    def _other_inputs(self, first: Sizes, second: Sizes) -> Iterator[list[Tensor]]:
        """At sizes that the model itself may refuse: each size alone halved, doubled, 1, or another length."""
        grown = [
            {name: max(size, 2 + probe) for name, size in sizes.items()}
            for probe, sizes in enumerate((first, second))
        ]
        lengths = [name for name in self.free if name not in self.batches]
        changes = [{}, *({n: size} for n in self.free for size in (1, first[n] // 2, 2 * first[n]))]
        changes += [{name: size} for size in self._lengths() for name in lengths]
        tried = [first, second]
        for change, sizes in itertools.product(changes, grown):
            sizes = _summed(sizes | change, self._totals())
            if sizes not in tried and self._is_small(sizes):
                tried.append(sizes)
                yield self._tensors(sizes)

    def _extremes(self, sizes: Sizes, tied: Container[int | str]) -> Iterator[Sizes]:
        names = [
            n for n in self.free if n not in self.batches and n not in tied and n not in self._channels()
        ]
        if names:
            yield _summed(sizes | {name: 2 + index for index, name in enumerate(names)}, self.totals)
        if names and all(sum(dim in names for dim in entry.dims) < 2 for entry in self.inputs):  # no image
            yield _summed(sizes | {name: sizes[name] + _FAR for name in names}, self.totals)

    def _starts(self) -> Iterator[Sizes]:
        if self.example is not None:
            pairs = (
                zip(e.dims, x.shape, strict=True) for e, x in zip(self.inputs, self.example, strict=True)
            )
            given = {dim: size for dim, size in itertools.chain(*pairs) if isinstance(dim, str)}
            self.totals = {
                n: parts for n, parts in self.totals.items() if _summed(given, self.totals)[n] == given[n]
            }
            self.free = [name for name in self.names if name not in self.totals]
            known = self._channels()
            # A size of 1 broadcasts, and so would hide which sizes must agree.
            small = {name: 2 if name in self.batches else max(size, 2) for name, size in given.items()}
            yield from (small | known, given)
            return
        lengths = self._lengths()
        for self.fill, length, batch in itertools.product((0, 1), lengths, (2, 1)):
            sizes = {
                name: batch if name in self.batches else length for name in self.names
            } | self._channels()
            if not self._is_small(sizes):
                continue
            yield sizes
            if self.has_branches and self.totals:  # a merged decoder's first step has no past
                yield sizes | {past: 0 for past, _ in self.totals.values()}

    def _lengths(self) -> list[int]:
        """Sizes to try. A branch may be chosen by an input's width, which one of its weights then has."""
        tensors = held_tensors(self.source.model.graph.node)
        shapes = [*(weight.shape for weight in self.source.weights.values()), *(t.dims for t in tensors)]
        widths = {size for shape in shapes if len(shape) > 1 and self.has_branches for size in shape}
        return [*_USUAL_LENGTHS, *sorted(widths.difference(_USUAL_LENGTHS))]

    def _is_small(self, sizes: Sizes) -> bool:
        return all(math.prod(self._shape(entry, sizes)) <= _MOST_VALUES for entry in self.inputs)

    def _channels(self) -> Sizes:
        """Sizes that the file leaves open, but that the first layer's weight fixes."""
        dims, found = {entry.name: entry.dims for entry in self.inputs}, {}
        for node in self.source.model.graph.node:
            if len(node.input) > 1 and node.input[0] in dims and node.input[1] in self.source.weights:
                own, shape = dims[node.input[0]], self.source.weights[node.input[1]].shape
                if node.op_type == "Conv" and len(own) > 1:
                    groups = next(
                        (attribute.i for attribute in node.attribute if attribute.name == "group"), 1
                    )
                    found[own[1]] = shape[1] * groups
                elif node.op_type == "MatMul" and len(shape) == 2 and own:
                    found[own[-1]] = shape[0]
        return {name: size for name, size in found.items() if isinstance(name, str)}

    def _vary(self, first: _Run) -> tuple[_Run, dict[int | str, str]]:
        """The second probe, and for each size that can only change with another, that other's name."""
        start = first.sizes
        free = [name for name in self.free if name not in self._channels()]
        sizes = dict(start)
        for name in free:
            sizes[name] = next(self._others(name, start[name], sizes))
        if at_once := self._attempt(sizes) if free else first:
            return at_once, {}
        best, tied = first, dict[int | str, str]()
        for name in (name for name in free if name not in tied):
            peers = [other for other in free if other != name and best.sizes[other] == start[name]]
            groups = [group for count in (0, 1, len(peers)) for group in itertools.combinations(peers, count)]
            options = itertools.product(
                dict.fromkeys(groups), list(self._others(name, start[name], best.sizes))
            )
            for group, size in options:
                if found := self._attempt(best.sizes | dict.fromkeys((name, *group), size)):
                    best, tied = found, tied | dict.fromkeys(group, name)
                    break
        return best, tied

    def _others(self, name: str, size: int, taken: Sizes) -> Iterator[int]:
        """Sizes to try. A long step comes first, so that sizes after a stride differ too."""
        step = 1 if name in self.batches else _STRIDE if size % _STRIDE == 0 else max(size // 2, 5)
        step *= 1 if name in self.batches else -(-self.stride // step)
        longer = next(n for n in itertools.count(size + step, step) if n not in taken.values())
        others = [longer, 2 * size, size // 2] if name not in self.batches else [longer]
        return (other for other in dict.fromkeys(others) if other > 1 and other != size)

    def _shape(self, entry: Input, sizes: Sizes) -> list[int]:
        return [sizes[dim] if isinstance(dim, str) else dim for dim in entry.dims]

    def _tensors(self, sizes: Sizes) -> list[Tensor]:
        tensors, generator = [], torch.Generator().manual_seed(0)
        for index, entry in enumerate(self.inputs):
            shape = self._shape(entry, sizes)
            if self.example is not None and (self.example[index].numel() or not math.prod(shape)):
                tensors.append(tiled(self.example[index], shape))
            else:
                tensors.append(self._made_up(entry, shape, sizes, generator))
        return tensors

    def _attempt(self, sizes: Sizes) -> _Run | None:
        sizes = _summed(sizes, self.totals)
        tensors = self._tensors(sizes)
        try:
            return _Run(sizes, tensors, self.run(tensors))
        except Exception as error:
            self.error = error if self.example is not None else self.error or error
            return None

    def _made_up(self, entry: Input, shape: list[int], sizes: Sizes, generator: torch.Generator) -> Tensor:
        if "mask" in entry.name:
            return torch.ones(shape, dtype=entry.dtype)
        # A short vector holds settings, such as a speed, which are positive.
        if entry.dtype.is_floating_point:
            values = torch.randn(shape, generator=generator) if len(shape) > 1 else torch.full(shape, 0.75)
            return values.to(entry.dtype)
        lengths = [sizes[name] for name in self.free if name not in self.batches]
        is_length = "len" in entry.name and len(shape) < 2 and lengths and not self.fill
        return torch.full(shape, lengths[0] if is_length else self.fill).to(entry.dtype)


def _summed(sizes: Sizes, totals: Totals) -> Sizes:
    return sizes | {
        n: sum(sizes[p] if isinstance(p, str) else p for p in parts) for n, parts in totals.items()
    }


def tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % max(tensor.shape[axis], 1))
    return tensor.clone()
