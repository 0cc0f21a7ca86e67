"""Walks the graph once, taking each range and solving each layer at the moment its inputs are known."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fxquant.analysis.blocks import find_blocks, residual_add
from fxquant.calibration import patches
from fxquant.calibration.block_learning import learn_block
from fxquant.calibration.gathering import Sources, gather
from fxquant.calibration.progress import progress
from fxquant.calibration.rounding import weight_quantizer
from fxquant.calibration.solving import Problem, nearest, solve
from fxquant.calibration.storage import Store, batch_numbers, memory_budget
from fxquant.calibration.streams import Simulation, Stream
from fxquant.config.algorithms import AdaQuantConfig, AdaRoundConfig, GPTQConfig, RefitConfig, SolverConfig
from fxquant.errors import DataError
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import bias_of, kind_of, weight_of
from fxquant.ir.observer import Watcher
from fxquant.ir.program import Outcome, Program
from fxquant.ir.runner import Context
from fxquant.numerics.moments import Moments
from fxquant.numerics.tensor import QuantizedTensor


@dataclass(frozen=True)
class Task:
    solver: SolverConfig | None
    searches: bool
    corrects_bias: bool


class Engine:
    def __init__(
        self,
        program: Program,
        context: Context,
        layers: Sequence[fx.Node],
        task: Task,
        record: Callable[[Outcome, str, str], None],
    ) -> None:
        """`layers` has every call of each weight to solve. All other planned weights have their codes."""
        self.program, self.context, self.task, self.record = program, context, task, record
        self.simulation = Simulation(context.solved)
        self.pending = dict.fromkeys(layers)
        self.fitted = range(len(context.batches))
        self.held_out = range(len(context.batches), len(context.batches) + len(context.held_out))
        solver = task.solver
        is_refit = isinstance(solver, RefitConfig)
        adds = [found[0] for node in layers if (found := residual_add(node))]
        watched = [node for node in program.graph.nodes if node.op == "call_module"]
        self.calls = calls_needed_for(program, [*layers, *watched, *adds])
        self.store = Store(memory_budget())
        self.sources = Sources(
            self._stream(self.simulation),
            heals_stream=is_refit,
            balances_tokens=is_refit,
            numbers=[*batch_numbers(context.batches), *batch_numbers(context.held_out)],
        )
        if task.corrects_bias or not isinstance(solver, GPTQConfig | None):
            self.sources.reference = self._stream(None)

    def _batches(self) -> itertools.chain[list[Tensor]]:
        return itertools.chain(self.context.batches, self.context.held_out)

    def _stream(self, simulation: Simulation | None) -> Stream:
        own = self.context.float_batches if simulation is None else None
        return Stream(
            self.program, self.calls, own or self._batches(), self.context.device, self.store, simulation
        )

    def run(self) -> dict[str, Tensor]:
        """Fills `context.solved`, and returns the corrected biases."""
        solver, main = self.task.solver, self.sources.quantized
        self._solve_reused()
        generator = torch.Generator().manual_seed(self.context.config.seed)
        for block in progress(find_blocks(self.calls), "Solving blocks"):
            if isinstance(solver, GPTQConfig) and not solver.true_sequential:
                main.advance_to(block[0])
                unchanged = Simulation(dict(self.context.solved), dict(self.simulation.biases))
                self._walk(block, dataclasses.replace(self.sources, quantized=main.fork(unchanged)), solver)
            elif isinstance(solver, (AdaRoundConfig, AdaQuantConfig)) and solver.granularity == "block":
                self._learn(block, solver, generator)
            else:
                self._walk(block, self.sources, solver)
        return self.simulation.biases

    def _walk(self, block: Sequence[fx.Node], sources: Sources, solver: SolverConfig | None) -> None:
        for node in block:
            if node.op == "call_module" and len(node.args) == 1:
                self._observe(node, sources)
            elif node in self.pending:
                key = self._key(node)
                siblings = [other for other in node.all_input_nodes[0].users if other in self.pending]
                layers = sorted(other for other in siblings if self._key(other) == key)
                for stream in filter(None, (sources.quantized, sources.reference)):
                    stream.advance_to(node)
                checks = gather(layers, sources, self.held_out) if self.held_out else None
                self._solve(layers, gather(layers, sources, self.fitted), checks, solver)

    def _key(self, node: fx.Node) -> tuple[object, ...]:
        return patches.input_key(node), weight_quantizer(node).grid, self._owns_bias(node)

    def _owns_bias(self, node: fx.Node) -> bool:
        corrects = self.task.corrects_bias or isinstance(self.task.solver, (RefitConfig, AdaQuantConfig))
        bias = bias_of(node)
        return corrects and self.program.constant(bias) is not None and len(bias.users) == 1

    def _observe(self, node: fx.Node, sources: Sources) -> None:
        watcher = self.program.modules[str(node.target)]
        assert isinstance(watcher, Watcher)
        if not watcher.wants_data:
            return
        sources.quantized.advance_to(node)
        for batch, number in enumerate(sources.numbers):
            try:
                if (x := sources.quantized.value(node.all_input_nodes[0], batch)).numel():
                    watcher.observe(x)
            except DataError as error:
                raise DataError(f"Calibration batch {number}: {error}") from error

    def _solve(
        self, layers: list[fx.Node], moments: Moments, checks: Moments | None, solver: SolverConfig | None
    ) -> None:
        weights = [self.program.weight(weight_of(node)).to(self.context.device).float() for node in layers]
        has_bias = self._owns_bias(layers[0])
        problem = Problem(layers, weights, moments.centred() if has_bias else moments, self.task.searches)
        if kind_of(layers[0]) == "experts" and (unreached := (moments.tokens == 0).nonzero()[:, 0].tolist()):
            problem.remarks.append(
                f"no calibration token reached experts {unreached}, which were rounded to nearest"
            )
        solved = solve(problem, solver)
        plain = nearest(dataclasses.replace(problem, searches=False)) if checks else solved
        for node, weight, rows, codes, rounded in zip(
            layers, weights, problem.rows, solved, plain, strict=True
        ):
            name, change = node.meta["layer"].name, patches.as_stack(node, codes.dequantize() - weight)
            shift = moments.rows(rows).best_bias_change(change) if has_bias else None
            if checks is not None:
                rounding = patches.as_stack(node, rounded.dequantize() - weight)
                if not checks.rows(rows).error(change, shift) <= checks.rows(rows).error(rounding):
                    self.record(
                        "skipped", name, "plain rounding did better on the held-out batches, and was kept"
                    )
                    codes, shift = rounded, None
            self._accept(node, codes, shift)
            for remark in problem.remarks:
                self.record("fallback", name, remark)

    def _accept(self, node: fx.Node, codes: QuantizedTensor, shift: Tensor | None) -> None:
        self.context.solved[weight_of(node).target] = codes.to(self.program.device)
        for user in weight_of(node).users:
            self.pending.pop(user, None)
        if shift is not None:
            bias = self.program.weight(bias_of(node))
            self.simulation.biases[bias_of(node).target] = (
                bias.float() + shift.flatten().to(bias.device)
            ).to(bias.dtype)

    def _solve_reused(self) -> None:
        """A weight that is called again later is solved first, on the float inputs of all its calls."""
        reused = [node for node in self.pending if len(weight_of(node).users) > 1]
        if not reused:
            return
        sources = Sources(self.sources.quantized.fork(None), numbers=self.sources.numbers)
        totals: dict[fx.Node, Moments] = {}
        for node in reused:
            sources.quantized.advance_to(node)
            totals[weight_of(node)] = gather([node], sources, self.fitted, totals.get(weight_of(node)))
        for weight, moments in totals.items():
            self._solve([min(weight.users)], moments, None, self.task.solver)

    def _learn(
        self, block: list[fx.Node], solver: AdaRoundConfig | AdaQuantConfig, generator: torch.Generator
    ) -> None:
        main, reference = self.sources.quantized, self.sources.reference
        assert reference is not None
        main.advance_to(block[0])
        reference.advance_to(block[0])
        layers = [node for node in block if node in self.pending]
        scouts = dataclasses.replace(
            self.sources, quantized=main.fork(self.simulation), reference=reference.fork(None)
        )
        self._walk(block, scouts, None)  # the ranges, and the rounding that learning starts from
        if layers:
            learned = learn_block(block, layers, (main, reference), self.fitted, solver, generator)
            self.context.solved.update(learned or {})
            for node in layers if learned is None else ():
                self.record(
                    "fallback",
                    node.meta["layer"].name,
                    "learning did not beat rounding to nearest, which was kept",
                )
