"""Training a quantized program's scales and vectors, so that its outputs come nearer to the float model's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.analysis.originals import trainable_vectors
from fxquant.calibration.backprop import Blockwise, QuickInterpreter
from fxquant.calibration.storage import Held, Store
from fxquant.calibration.training import TrainableSimulation
from fxquant.config.algorithms import DistillConfig
from fxquant.ir.layers import FUSED_WITH, OPERANDS, kind_of, layer_of
from fxquant.ir.program import Program
from fxquant.ir.runner import Context
from fxquant.ir.table import LayerTable
from fxquant.numerics import formats
from fxquant.numerics.products import quick_dtype
from fxquant.numerics.trainable import TrainableParams
from fxquant.runs import memory
from fxquant.runs.devices import CPU
from fxquant.runs.progress import progress

_ROUNDS = 8  # each ends with a checkpoint
_WARM_UP, _MOST_EPOCHS = 0.05, 4
_RANGE_ERROR = 0.2  # stands for the rounding error, for the ranges of activations
_SAMPLED_VALUES = 1 << 16
_BYTES_PER_BYTE_OF_CODES = 3  # with their scales, gradients and Adam's sums


class Teacher:
    """The float outputs for each batch. It keeps the inputs of the last block, which are far smaller than scores."""

    def __init__(self, program: Program, batches: Sequence[list[Tensor]], device: torch.device) -> None:
        self.blockwise, self.interpreter = Blockwise(program), QuickInterpreter(program, device)
        self.batches, self.store = batches, Store.beside(program.scratch, 1 / 4)
        self.kept: dict[int, dict[fx.Node, Held]] = {}

    @torch.no_grad()
    def outputs(self, index: int) -> list[Tensor]:
        blockwise, interpreter = self.blockwise, self.interpreter
        if index not in self.kept:
            values = blockwise.inputs(self.batches[index], interpreter.device)
            for block in blockwise.blocks[:-1]:
                values = blockwise.run_block(interpreter, block, values)
            self.kept[index] = {node: self.store.hold(value) for node, value in values.items()}
        values = {node: held.get() for node, held in self.kept[index].items()}
        values = blockwise.run_block(interpreter, blockwise.blocks[-1], values)
        return [values[node] for node in blockwise.results]


class Student(TrainableSimulation, QuickInterpreter):
    """It keeps its weights unpacked while there is room, as decoding them would take longer than the products."""

    def __init__(self, program: Program, device: torch.device) -> None:
        size = _BYTES_PER_BYTE_OF_CODES * sum(codes.nbytes for codes in program.solved.values())
        home = device if size < memory.room_on(device) else CPU
        super().__init__(program, device, weights=trainable_vectors(program), home=home)
        self.store, self.steps = Store.beside(program.scratch, 1 / 4), dict[str, Tensor]()
        self.room = memory.room_on(device) // 4 if memory.is_gpu(device) else self.store.budget

    def load_weight(self, node: fx.Node) -> Tensor:
        name, weight = str(node.target), self.program.weight(node)
        if name not in self.codes or not self.codes[name].grid.format.is_scaled:
            return super().load_weight(node)
        grid, params, _ = self._weight_rounding(name)
        is_quick = weight.dtype is torch.float32 and all(
            kind_of(user) == "linear" and user.args[1] is node for user in node.users
        )
        dtype = quick_dtype(self.device, 256 * weight.numel()) if is_quick else torch.float32
        affine = params.affine(grid)._replace(zero_point=None)
        affine = affine.map(lambda part: grid.spread(part.to(dtype), weight.shape))
        values = affine.value(self._steps_of(name, dtype))
        return values if is_quick else values.to(weight.dtype)

    def _steps_of(self, name: str, dtype: torch.dtype) -> Tensor:
        """The elements less their zero point, which does not train."""
        if name in self.steps:
            return self.steps[name]
        codes = self.codes[name].to(self.device)
        steps, zero_point = formats.decode(codes.codes(), codes.grid.format), codes.affine().zero_point
        if zero_point is not None:
            steps = steps - codes.grid.spread(zero_point, codes.shape)
        steps = steps.to(dtype)
        if steps.nbytes <= self.room:
            self.steps[name], self.room = steps, self.room - steps.nbytes
        return steps


class Distillation:
    """Adam, on one batch a step in each process."""

    def __init__(self, program: Program, teacher: Program, context: Context, config: DistillConfig) -> None:
        self.context, self.config = context, config
        self.teacher = Teacher(teacher, context.batches, context.device)
        self.student = Student(program, context.device)
        self.blockwise = Blockwise(self.student.program)
        self.rates = _learning_rates(self.student, config.learning_rate, context.table)
        self.variables = list(self.rates)
        self.student.requires_grad_(False)
        for variable in self.variables:
            variable.requires_grad_(True)
        count = len(context.batches)
        self.length = math.ceil(min(max(config.steps, count), _MOST_EPOCHS * count) / context.world.size)

    def run(self) -> None:
        """Leaves the result in the program."""
        groups = [{"params": [variable]} for variable in self.variables]
        optimizer, resume = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12), self.context.resume
        for number in progress(range(_ROUNDS), "Distilling"):
            reused = resume.reused
            values, state = resume.step("distill", functools.partial(self._round, optimizer, number))
            if resume.reused > reused:
                optimizer.load_state_dict(state)
                self._set(values)
        self._set(self.context.world.agree([variable.detach() for variable in self.variables]))
        self.student.write_back()

    def _set(self, values: Sequence[Tensor]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.detach().copy_(value)

    def _round(self, optimizer: torch.optim.Optimizer, number: int) -> tuple[list[Tensor], dict[str, Any]]:
        order = self._order()
        for step in range(self.length * number // _ROUNDS, self.length * (number + 1) // _ROUNDS):
            share = min((step + 1) / (_WARM_UP * self.length + 1), 1 - step / self.length)
            for group, rate in zip(optimizer.param_groups, self.rates.values(), strict=True):
                group["lr"] = share * rate
            if self._find_gradients(order[step]):
                optimizer.step()
            optimizer.zero_grad()
        return [variable.detach() for variable in self.variables], optimizer.state_dict()

    def _order(self) -> list[int]:
        """This process's batch for each step. It keeps to its own share, whose float outputs it has."""
        world, total = self.context.world, len(self.context.batches)
        own = list(world.share(total)) or [world.rank % total]
        generator = torch.Generator().manual_seed(self.context.config.seed)
        order: list[int] = []
        while len(order) < self.length:
            order += [own[index] for index in torch.randperm(len(own), generator=generator).tolist()]
        return order

    def _find_gradients(self, index: int) -> bool:
        """Whether they are finite. Those of a 16-bit model may overflow."""
        wanted = self.teacher.outputs(index)
        with torch.inference_mode(False), torch.enable_grad():
            outputs = self.blockwise.run(self.student, self.context.batches[index])
            pairs = zip(outputs, self.blockwise.gradients(outputs, wanted), strict=True)
            if trained := [pair for pair in pairs if pair[0].requires_grad]:
                ends, gradients = zip(*trained, strict=True)
                torch.autograd.backward(ends, gradients)
        found = [torch.zeros_like(own) if own.grad is None else own.grad for own in self.variables]
        flat = torch.cat([gradient.flatten() for gradient in found])
        self.context.world.add_up(flat)
        # Each batch counts alike, so that one that is far off does not set the course.
        flat /= flat.norm().clamp(min=1e-30)
        for variable, part in zip(self.variables, flat.split([x.numel() for x in found]), strict=True):
            variable.grad = part.view(variable.shape)
        return bool(flat.isfinite().all())


def _learning_rates(student: Student, rate: float, table: LayerTable | None) -> dict[nn.Parameter, float]:
    """Each variable moves in proportion to the rounding error that it has to make up for.

    With a `table`, the program is a part of a model, and what must stay equal to another part's does not train.
    """
    errors = {name: _rounding_error(student, name) for name in student.codes}
    usual = sum(errors.values()) / max(len(errors), 1)
    tied = {entry.name for entry in table.layers if entry.is_tied} if table else set()
    is_fused_elsewhere = any(map(FUSED_WITH.has, student.layers.values()))
    rates: dict[nn.Parameter, float] = {}
    for name, params in student.weight_params.items():
        assert isinstance(params, TrainableParams)
        if layer_of(student.layers[name]).name not in tied:
            shifts = [shift for shift in params.continuous() if shift.dim() or not is_fused_elsewhere]
            rates |= dict.fromkeys(shifts, rate * errors[name])
    # An integer graph's operators tie ranges to each other, and to fixed values.
    if not is_fused_elsewhere and not any(map(OPERANDS.has, student.program.graph.nodes)):
        for params in student.activation_params.values():
            assert isinstance(params, TrainableParams)
            rates |= dict.fromkeys(params.continuous(), _RANGE_ERROR * rate)
    for vector in student.weights.values():
        rates[vector] = rate * usual * float(vector.detach().abs().median())
    return {variable: own for variable, own in rates.items() if own > 0}


def _rounding_error(student: Student, name: str) -> float:
    """Relative, and of its first rows."""
    rounded = student.codes[name].pieces(_SAMPLED_VALUES)[0].dequantize()
    exact = student.program.weights[name][: len(rounded)].to(rounded)
    return float((rounded - exact).norm() / exact.norm().clamp(min=1e-30))
