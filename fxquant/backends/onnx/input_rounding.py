"""ONNX Runtime's kernel for weight-only layers rounds their inputs to 8 bits. This finds where that is harmless."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, fx

from fxquant.backends.exports.verification import Exact, in_bytes
from fxquant.backends.onnx import samples
from fxquant.backends.onnx.fusions import is_integer_input, rounded_block
from fxquant.backends.onnx.stepping import FileInterpreter
from fxquant.ir import ops
from fxquant.ir.control_flow import all_bodies
from fxquant.ir.interpreter import Values
from fxquant.ir.layers import bias_of, grid_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program

# The error of a layer's results, relative to their size. Inputs without outliers cost about 0.005.
HARMLESS = 0.05
_OUTLIER = 8  # times the median feature
_MOST_ROWS, _IMAGINED_ROWS = 256, 8
_LARGEST_IMAGINED = 1000
_UNSUITED = (IndexError, RuntimeError, ValueError)  # made-up inputs need not suit the model
_LEAST_WIDTH = 16  # a narrower result is often near zero by chance


class InputRounding(NamedTuple):
    """How a layer's input is rounded. The features in `outliers` go into a row of their own."""

    block: int
    outliers: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.outliers is None:
            return in_bytes(x, self.block)
        outliers = self.outliers.to(x.device)
        return in_bytes(x * outliers, self.block) + in_bytes(x * ~outliers, self.block)


def candidates(program: Program) -> dict[fx.Node, int]:
    """The layers that the kernel would take, each with the length of the runs that share a scale."""
    found = {}
    for node in program.calls(aten.linear.default, ops.expert_linear):
        weight = weight_of(node)
        packed = weight.args[0] if weight.target is ops.expert_weights else weight
        if packed.target is ops.dequantize_weight and not is_integer_input(node.args[0], grid_of(packed)):
            found[node] = rounded_block(grid_of(packed))
    return {node: block for node, block in found.items() if block}


@torch.no_grad()
def measure(program: Program) -> dict[str, InputRounding]:
    """By node, for the layers of a typed program that may round. What could not be measured may not."""
    blocks, found = candidates(program), dict[str, InputRounding | None]()
    if not blocks:
        return {}
    # Any ids are like the caller's. Float inputs need not be like the example, so the weights are asked too.
    own, _ = program.signature.split_state(program.signature.inputs)
    imagines = any(entry.dtype.is_floating_point for entry in own)
    interpreter = FileInterpreter(program, Exact(program.scratch))

    def visit(node: fx.Node, value: Tensor, values: Values) -> Tensor:
        if node in blocks and node.name not in found:
            x, weight, bias = interpreter.load((node.args[0], weight_of(node), bias_of(node)), values)
            found[node.name] = _choose(blocks[node], imagines, x, weight, bias, value)
        return value

    for body in all_bodies(program.graph):  # the example need not reach them
        with contextlib.suppress(*_UNSUITED):
            interpreter.step(body, visit)(samples.body_inputs(program, body))
    with contextlib.suppress(*_UNSUITED):
        interpreter.run(samples.first_inputs(program), [], visit, through=blocks)
    return {name: rounding for name, rounding in found.items() if rounding}


def _choose(
    block: int, imagines: bool, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor
) -> InputRounding | None:
    energies = sum(part.float().square().sum(0) for part in weight.flatten(0, -2).split(1024))
    energies = torch.as_tensor(
        energies / weight.shape[:-2].numel()
    )  # what each feature's square adds to a row's
    x, y = (part.reshape(-1, part.shape[-1]) for part in (x, y))
    if len(x) != len(y) or not len(x):
        return None
    x, y = (part[:: -(-len(part) // _MOST_ROWS)].float() for part in (x, y))
    cases = [(x, _energy(y) if bias is None else torch.minimum(_energy(y), _energy(y - bias)))]
    if imagines:  # a model that nearly ignores a feature may have learned that it is large
        noise = torch.randn(_IMAGINED_ROWS, len(energies), generator=torch.Generator().manual_seed(0))
        sizes = (energies.mean() / energies).sqrt().nan_to_num(1).clamp(max=_LARGEST_IMAGINED)
        imagined = noise.to(x.device) * sizes
        cases.append((imagined, imagined.square() @ energies))
    peaks = [rows.abs().amax(0) for rows, _ in cases]
    outliers = torch.stack([peak > _OUTLIER * peak.median() for peak in peaks]).any(0)
    for rounding in (InputRounding(block), InputRounding(block, outliers.cpu())):
        shares = [
            ((rounding(rows) - rows).square() @ energies / energy.clamp(min=1e-30)) for rows, energy in cases
        ]
        if all(share.mean().sqrt() <= HARMLESS for share in shares):
            return rounding
    return None


def _energy(y: Tensor) -> Tensor:
    """Of each row. A softmax or a norm ignores a row's mean, whose size would hide any error."""
    if y.shape[-1] < _LEAST_WIDTH:
        return y.square().sum(-1).mean().expand(len(y))
    return (y - y.mean(-1, keepdim=True)).square().sum(-1)
