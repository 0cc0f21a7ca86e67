"""Gradients through a whole program, of the measure by which its outputs are validated."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fxquant.analysis.blocks import find_blocks
from fxquant.calibration.divergence import Divergence
from fxquant.calibration.storage import memory_budget
from fxquant.calibration.validation import compared_results, gives_scores
from fxquant.errors import FxQuantError, first_line
from fxquant.ir.control_flow import own_calls
from fxquant.ir.interpreter import Interpreter, Values, Visit, last_uses
from fxquant.ir.layers import weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.numerics.products import quick_dtype
from fxquant.runs import memory
from fxquant.runs.modes import ordinary

_SCORES_AT_ONCE = 1 << 20


class QuickInterpreter(Interpreter):
    """Large linear layers multiply in bfloat16 where that is faster. It is exact enough for gradients."""

    def load_weight(self, node: fx.Node) -> Tensor:
        return ordinary(super().load_weight(node))

    def evaluate(self, node: fx.Node, values: Values) -> Any:
        if node.target is not aten.linear.default:
            return super().evaluate(node, values)
        x, weight, *rest = self.load(node.args, values)
        dtype = quick_dtype(x.device, x.numel() * len(weight)) if x.dtype is torch.float32 else x.dtype
        if dtype is x.dtype or node.kwargs:
            return super().evaluate(node, values | {weight_of(node): weight.to(x.dtype)})
        product = functional.linear(x.to(dtype), weight.to(dtype)).float()
        return product if not rest or rest[0] is None else product + rest[0]


class Blockwise:
    """Runs a program for a backward pass. Past the memory budget, a block keeps only its inputs, and runs again."""

    def __init__(self, program: Program) -> None:
        self.program, self.results = program, compared_results(program)
        self.are_scores = [gives_scores(program, node) for node in self.results]
        calls = own_calls(self.results)
        self.blocks, self.dying = find_blocks(calls), last_uses(calls, set(self.results))

    def inputs(self, batch: Sequence[Tensor], device: torch.device) -> Values:
        return {node: x.to(device) for node, x in zip(self.program.placeholders, batch, strict=True)}

    def run(
        self, interpreter: Interpreter, batch: Sequence[Tensor], visit: Visit | None = None
    ) -> list[Tensor]:
        device, values, held = interpreter.device, self.inputs(batch, interpreter.device), 0
        is_paged = self.program.scratch is not None
        room = memory.room_on(device) if memory.is_gpu(device) else memory_budget(is_paged=is_paged)

        def counting(node: fx.Node, value: Any, live: Values) -> object:
            nonlocal held
            weights = map(self.program.constant, node.all_input_nodes)
            held += sum(x.nbytes for x in (value, *weights) if isinstance(x, Tensor))
            return value if visit is None else visit(node, value, live)

        for block in self.blocks:
            if held < room or block is self.blocks[-1] or not torch.is_grad_enabled():
                values = self.run_block(interpreter, block, values, counting)
            else:
                again = functools.partial(self.run_block, interpreter, block, visit=visit)
                values = checkpoint(again, values, use_reentrant=False, preserve_rng_state=False)
        return [values[node] for node in self.results]

    def run_block(
        self, interpreter: Interpreter, block: Sequence[fx.Node], values: Values, visit: Visit | None = None
    ) -> Values:
        values = dict(values)
        interpreter.run_calls(block, values, self.dying, visit)
        return values

    def probes(self, outputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        """Random directions that have the distance's curvature."""
        directions = []
        for output, is_scores in zip(outputs, self.are_scores, strict=True):
            x, probe = output.detach(), Divergence(is_scores).probe
            if is_scores:
                rows = [probe([piece], generator)[0] for piece in _pieces(x)]
                directions.append(torch.cat(rows).view(x.shape))
            else:
                directions.append(probe([x], generator)[0] / _size(x).sqrt().to(x.dtype))
        return directions

    def gradients(self, outputs: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
        """Those of the distance, times the number of tokens, so that 16-bit floats can hold them."""
        found = []
        for got, want, is_scores in zip(outputs, wanted, self.are_scores, strict=True):
            gradient = torch.zeros_like(got, memory_format=torch.contiguous_format)
            if got.shape != want.shape:  # its size follows the data
                pass
            elif is_scores:
                for into, ours, theirs in zip(*map(_pieces, (gradient, got.detach(), want)), strict=True):
                    into.copy_(ours.float().softmax(dim=-1).sub_(theirs.float().softmax(dim=-1)))
            else:
                gradient.copy_((got.detach().float() - want).nan_to_num_(0, 0, 0).div_(_size(want)))
            found.append(gradient)
        return found


def why_gradients_fail(error: RuntimeError) -> str:
    """Some operators have none. An error that is not of that kind is raised again."""
    if isinstance(error, FxQuantError) or memory.is_out_of_memory(error):
        raise error
    return f"the model's gradients fail ({first_line(error)})"


def _pieces(scores: Tensor) -> Sequence[Tensor]:
    return scores.reshape(-1, scores.shape[-1]).split(max(_SCORES_AT_ONCE // scores.shape[-1], 1))


def _size(x: Tensor) -> Tensor:
    """The mean square of the finite values."""
    return x.float().nan_to_num(0, 0, 0).square().mean().clamp(min=1e-30)
