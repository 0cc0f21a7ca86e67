"""Turns each observer into quantize and dequantize operators."""

from __future__ import annotations

import dataclasses

import torch
from torch import fx

from fxquant.ir import ops
from fxquant.ir.layers import CACHE, add_params
from fxquant.ir.observer import ActivationObserver, ExpertCounter
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, infer_node, sample_shape


class InsertQDQ(Pass):
    """Stores each observer's parameters as weights.

    - A static range becomes `quantize` and `dequantize`, and a dynamic one `fake_quantize`.
    - A quantized KV cache holds codes, so its inputs and outputs change their type.
    - A static range in a branch or a loop that the data never reached is left out.
    """

    name = "insert_qdq"
    requires = ("observers",)
    invalidates = ("observers",)

    def run(self, program: Program, context: Context) -> None:
        params: dict[ActivationObserver, list[fx.Node | None]] = {}
        for node in program.graph.find_nodes(op="call_module"):
            watcher = program.modules[node.target]
            x = node.all_input_nodes[0]
            if isinstance(watcher, ExpertCounter):
                self._report_tokens(program, watcher)
                program.replace(node, x)
                continue
            assert isinstance(watcher, ActivationObserver)
            if watcher.is_unreached:
                if len(node.args) == 1:  # it is no repeat
                    detail = "stays float: no calibration batch ran its branch or loop"
                    self.record(program, "fallback", watcher.subject, detail)
                program.replace(node, x)
                continue
            if watcher not in params:
                params[watcher] = add_params(program, f"{x.name}_activation", watcher.params())
                self._report(program, watcher)
            user = next(iter(node.users))
            if CACHE.has(user):
                _quantize_cache(program, node, user, watcher, params[watcher])
            else:
                program.replace(node, _round_trip(program, node, x, watcher, params[watcher]))

    def _report(self, program: Program, observer: ActivationObserver) -> None:
        timing = "dynamic" if observer.quantizer.is_dynamic else "static"
        self.record(program, "changed", observer.subject, f"{timing} {observer.quantizer.grid.describe()}")
        if observer.has_outer_scale and not observer.count:
            self.record(program, "note", observer.subject, "with no data, its outer scale is taken per token")

    def _report_tokens(self, program: Program, counter: ExpertCounter) -> None:
        if counter.tokens:
            self.record(program, "note", counter.subject, f"tokens per expert: {counter.tokens}")
        if unreached := [index for index, count in enumerate(counter.tokens) if not count]:
            detail = (
                f"no calibration token reached experts {unreached}; they share the others' activation ranges"
            )
            self.record(program, "fallback", counter.subject, detail)


def _round_trip(
    program: Program, place: fx.Node, x: fx.Node, observer: ActivationObserver, params: list[fx.Node | None]
) -> fx.Node:
    grid = str(observer.quantizer.grid)
    if observer.quantizer.is_dynamic:
        return program.insert_before(place, ops.fake_quantize, x, grid, *params[-1:])
    codes = program.insert_before(place, ops.quantize, x, grid, *params)
    return program.insert_before(place, ops.dequantize, codes, grid, dtype_of(place), *params)


def _quantize_cache(
    program: Program,
    node: fx.Node,
    append: fx.Node,
    observer: ActivationObserver,
    params: list[fx.Node | None],
) -> None:
    """The cache takes and returns codes, and attention reads them all, the new tokens' too."""
    grid, dtype, new = str(observer.quantizer.grid), dtype_of(node), node.all_input_nodes[0]
    readers = [user for user in append.users if user.op != "output"]
    if observer.quantizer.is_dynamic:
        codes = program.insert_before(node, ops.cache_encode, new, grid)
        values = program.insert_after(append, ops.cache_decode, append, grid, sample_shape(node)[-1], dtype)
    else:
        codes = program.insert_before(node, ops.quantize, new, grid, *params)
        values = program.insert_after(append, ops.dequantize, append, grid, dtype, *params)
    program.replace(node, infer_node(program, codes))
    for reader in readers:
        reader.replace_input_with(append, values)
    _retype_input(program, append.all_input_nodes[0], dtype_of(codes), sample_shape(codes)[-1])


def _retype_input(program: Program, placeholder: fx.Node, dtype: torch.dtype, width: int) -> None:
    index, inputs = program.placeholders.index(placeholder), list(program.signature.inputs)
    inputs[index] = dataclasses.replace(inputs[index], dtype=dtype, dims=(*inputs[index].dims[:-1], width))
    program.signature = dataclasses.replace(program.signature, inputs=tuple(inputs))
    if program.example is not None:
        program.example = program.signature.with_initial_state(program.example)
