"""Walks the graph once, taking each range and solving each layer at the moment its inputs are known."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxquant.analysis.blocks import find_blocks, residual_add
from fxquant.calibration import im2col
from fxquant.calibration.block_learning import learn_block
from fxquant.calibration.gathering import Sources, gather, gather_hessian
from fxquant.calibration.rounding import weight_quantizer
from fxquant.calibration.snapshots import Snapshots
from fxquant.calibration.solvers import solve
from fxquant.calibration.solvers.head import with_feedback
from fxquant.calibration.solvers.problem import UNFACTORIZABLE, Problem, nearest
from fxquant.calibration.storage import Store
from fxquant.calibration.streams import Share, Simulation, Stream
from fxquant.config.algorithms import AdaQuantConfig, AdaRoundConfig, GPTQConfig, RefitConfig, SolverConfig
from fxquant.errors import DataError
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import bias_of, kind_of, layer_of, weight_of
from fxquant.ir.observer import Watcher
from fxquant.ir.program import Outcome, Program
from fxquant.ir.runner import Context
from fxquant.numerics.moments import Moments
from fxquant.numerics.tensor import QuantizedTensor
from fxquant.runs.progress import progress
from fxquant.runs.values import on_cpu


@dataclass(frozen=True)
class Task:
    solver: SolverConfig | None = None
    searches: bool = False
    corrects_bias: bool = False
    simulates: bool = True  # ranges are taken on the quantized model's values, not the float one's


class Progress(NamedTuple):
    """All that one block's work changed, in the form that is checkpointed."""

    codes: dict[str, QuantizedTensor]
    biases: dict[str, Tensor]
    observed: list[tuple[str, Any]]  # a watcher's name, and a state that it took in
    events: list[tuple[Outcome, str, str]]


class Engine:
    def __init__(
        self,
        program: Program,
        context: Context,
        layers: Sequence[fx.Node],
        task: Task,
        record: Callable[[Outcome, str, str], None],
        heads: Sequence[fx.Node] = (),
    ) -> None:
        """`layers` has every call of each weight to solve. All other planned weights have their codes, which for
        `heads` are then improved.
        """
        self.program, self.context, self.task, self.record = program, context, task, record
        self.simulation = Simulation(context.solved)
        self.pending, self.heads = dict.fromkeys(layers), heads
        self.weights = {weight_of(node).target: weight_of(node) for node in (*layers, *heads)}
        self.shares = [Share.of(batches, context.world) for batches in (context.batches, context.held_out)]
        numbers = [number for share in self.shares for number in share.numbers]
        self.fitted = range(len(self.shares[0].numbers))
        self.held_out = range(len(self.fitted), len(numbers))
        self.progress = Progress({}, {}, [], [])
        self.generator = torch.Generator().manual_seed(context.config.seed)
        solver = task.solver
        is_refit = isinstance(solver, RefitConfig)
        adds = [found[0] for node in layers if (found := residual_add(node))]
        watched = [node for node in program.graph.nodes if node.op == "call_module"]
        self.calls = calls_needed_for(program, [*layers, *heads, *watched, *adds])
        self.store = Store.beside(program.scratch)
        self.sources = Sources(
            self._stream(self.simulation if task.simulates else None),
            heals_stream=is_refit,
            balances_tokens=is_refit,
            numbers=numbers,
        )
        if task.corrects_bias or not isinstance(solver, GPTQConfig | None):
            self.sources.reference = self._stream(None)
        streams = [
            stream for stream in (self.sources.quantized, self.sources.reference) if stream is not None
        ]
        self.snapshots = Snapshots(context.resume, streams)

    def _stream(self, simulation: Simulation | None) -> Stream:
        own = self.context.float_batches if simulation is None and self.task.simulates else None
        batches = own or itertools.chain(*(share.batches for share in self.shares))
        return Stream(self.program, self.calls, batches, self.context.device, self.store, simulation)

    def run(self) -> dict[str, Tensor]:
        """Fills `context.solved`, and returns the corrected biases."""
        self._checkpointed(self._solve_reused)
        for block in progress(
            find_blocks(self.calls), "Solving blocks" if self.pending else "Calibrating blocks"
        ):
            self._checkpointed(functools.partial(self._work_on, block))
        self.snapshots.discard()
        return self.simulation.biases

    def _checkpointed(self, work: Callable[[], None]) -> None:
        """Does the work, or takes over what it did in an earlier run."""
        fresh = self.progress = Progress({}, {}, [], [])
        is_done = False

        def compute() -> tuple[Any, ...]:
            nonlocal is_done
            work()
            is_done = True
            return *fresh, self.generator.get_state()

        *fields, random_state = self.context.resume.step("block", compute)
        found = Progress(*fields)
        if is_done:
            self.snapshots.save_if_due()
        else:
            self.generator.set_state(random_state)
            self._accept(found.codes, found.biases)
            for name, state in found.observed:
                self._watcher(name).merge(state)
            self.snapshots.restore_if_here()
        for event in found.events:
            self.record(*event)

    def _work_on(self, block: list[fx.Node]) -> None:
        solver, main = self.task.solver, self.sources.quantized
        if isinstance(solver, GPTQConfig) and not solver.true_sequential:
            main.advance_to(block[0])
            unchanged = Simulation(dict(self.context.solved), dict(self.simulation.biases))
            self._walk(block, dataclasses.replace(self.sources, quantized=main.fork(unchanged)), solver)
        elif isinstance(solver, (AdaRoundConfig, AdaQuantConfig)) and solver.granularity == "block":
            self._learn(block, solver)
        else:
            self._walk(block, self.sources, solver)

    def _walk(self, block: Sequence[fx.Node], sources: Sources, solver: SolverConfig | None) -> None:
        for node in block:
            if node.op == "call_module" and len(node.args) == 1:
                self._observe(node, sources)
            elif node in self.heads:
                self._improve_head(node, sources)
            elif node in self.pending:
                key = self._key(node)
                siblings = [other for other in node.all_input_nodes[0].users if other in self.pending]
                layers = sorted(other for other in siblings if self._key(other) == key)
                for stream in (sources.quantized, sources.reference):
                    if stream is not None:
                        stream.advance_to(node)
                moments = self._summed(gather(layers, sources, self.fitted))
                checks = (
                    functools.partial(gather, layers, sources, self.held_out)
                    if self.context.held_out
                    else None
                )
                self._solve(layers, moments, checks, solver)

    def _improve_head(self, node: fx.Node, sources: Sources) -> None:
        world, weight = self.context.world, weight_of(node)
        sources.quantized.advance_to(node)
        world.add_up(hessian := gather_hessian(node, sources, self.fitted))
        rounded = self.context.solved[weight.target]
        codes, name = (
            with_feedback(self.program.weight(weight), rounded, hessian, world),
            layer_of(node).name,
        )
        if codes is None:
            self.progress.events.append(("fallback", name, UNFACTORIZABLE))
        else:
            self._accept({weight.target: codes}, {})
            self.progress.events.append(("changed", name, "rounded with feedback"))

    def _key(self, node: fx.Node) -> tuple[object, ...]:
        return im2col.input_key(node), weight_quantizer(node).grid, self._owns_bias(node)

    def _owns_bias(self, node: fx.Node) -> bool:
        corrects = self.task.corrects_bias or isinstance(self.task.solver, (RefitConfig, AdaQuantConfig))
        bias = bias_of(node)
        return corrects and self.program.constant(bias) is not None and len(bias.users) == 1

    def _watcher(self, name: str) -> Watcher:
        watcher = self.program.modules[name]
        assert isinstance(watcher, Watcher)
        return watcher

    def _observe(self, node: fx.Node, sources: Sources) -> None:
        watcher, world = self._watcher(str(node.target)), self.context.world
        if not watcher.wants_data:
            return
        sources.quantized.advance_to(node)
        own = watcher.blank() if watcher.can_merge else watcher
        for batch, number in enumerate(sources.numbers):
            try:
                if (x := sources.quantized.value(node.all_input_nodes[0], batch)).numel():
                    own.observe(x)
            except DataError as error:
                raise DataError(f"Calibration batch {number}: {error}") from error
        # States are kept on the CPU, which is where those of checkpoints and other processes arrive.
        for state in world.gather(on_cpu(own.state())) if watcher.can_merge else ():
            watcher.merge(state)
            self.progress.observed.append((str(node.target), state))

    def _summed(self, moments: Moments) -> Moments:
        self.context.world.add_up(*vars(moments).values())
        return moments

    def _solve(
        self,
        layers: list[fx.Node],
        moments: Moments,
        gather_checks: Callable[[], Moments] | None,
        solver: SolverConfig | None,
    ) -> None:
        weights = [self.program.weight(weight_of(node)).to(self.context.device).float() for node in layers]
        has_bias = self._owns_bias(layers[0])
        problem = Problem(
            layers,
            weights,
            moments.centred() if has_bias else moments,
            self.task.searches,
            world=self.context.world,
        )
        if kind_of(layers[0]) == "experts" and (unreached := (moments.tokens == 0).nonzero()[:, 0].tolist()):
            problem.remarks.append(
                f"no calibration token reached experts {unreached}, which were rounded to nearest"
            )
        solved = solve(problem, solver)
        checks = self._summed(gather_checks()) if gather_checks else None
        plain = nearest(dataclasses.replace(problem, searches=False)) if checks else solved
        for node, weight, rows, codes, rounded in zip(
            layers, weights, problem.rows, solved, plain, strict=True
        ):
            name, shift = layer_of(node).name, None
            if has_bias or checks is not None:
                change = im2col.as_stack(node, codes.dequantize() - weight)
                shift = moments.rows(rows).best_bias_change(change) if has_bias else None
            if checks is not None:
                rounding = im2col.as_stack(node, rounded.dequantize() - weight)
                if not self._does_better(checks.rows(rows), (change, shift), (rounding, None)):
                    self.progress.events.append(
                        ("skipped", name, "plain rounding did better on the held-out batches, and was kept")
                    )
                    codes, shift = rounded, None
            chosen = {weight_of(node).target: codes}, self._shifted_bias(node, shift)
            self._accept(*self.context.world.agree(chosen))
            self.progress.events.extend(("fallback", name, remark) for remark in problem.remarks)

    def _does_better(self, checks: Moments, *changes: tuple[Tensor, Tensor | None]) -> bool:
        """Whether the first change to a weight and its bias leaves no more error than the second."""
        first, second = self.context.world.map(lambda change: checks.error(*change), changes)
        return first <= second

    def _shifted_bias(self, node: fx.Node, shift: Tensor | None) -> dict[str, Tensor]:
        if shift is None:
            return {}
        bias = self.program.weight(bias_of(node))
        return {bias_of(node).target: (bias.float() + shift.flatten().to(bias.device)).to(bias.dtype)}

    def _accept(self, codes: dict[str, QuantizedTensor], biases: dict[str, Tensor]) -> None:
        codes = {target: own.map(self.program.stored) for target, own in codes.items()}
        biases = {target: self.program.stored(bias) for target, bias in biases.items()}
        self.context.solved.update(codes)
        self.simulation.biases.update(biases)
        self.progress.codes.update(codes)
        self.progress.biases.update(biases)
        for user in (user for target in codes for user in self.weights[target].users):
            self.pending.pop(user, None)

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
            self._solve([min(weight.users)], self._summed(moments), None, self.task.solver)

    def _learn(self, block: list[fx.Node], solver: AdaRoundConfig | AdaQuantConfig) -> None:
        world = self.context.world
        if len(self.context.batches) < world.size:
            raise DataError(
                f"Learning by block needs a batch for each of the {world.size} processes. Pass more."
            )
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
            learned = learn_block(
                block, layers, (main, reference), self.fitted, solver, self.generator, world
            )
            self._accept(learned or {}, {})
            remark = "learning did not beat rounding to nearest, which was kept"
            for node in layers if learned is None else ():
                self.progress.events.append(("fallback", layer_of(node).name, remark))
