"""Walks the graph once, taking each range and solving each layer at the moment its inputs are known."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.analysis.blocks import find_blocks, residual_add
from fxquant.calibration import im2col
from fxquant.calibration.checkpoints import Checkpoints, Findings
from fxquant.calibration.distribution import SharedData
from fxquant.calibration.fisher import Fisher
from fxquant.calibration.gathering import Sources, gather
from fxquant.calibration.observing import rewinding
from fxquant.calibration.rounding import weight_quantizer
from fxquant.calibration.simulation import Simulation
from fxquant.calibration.solvers.base import Solver
from fxquant.calibration.solvers.head import improved_codes, searches_head
from fxquant.calibration.solvers.problem import UNFACTORIZABLE
from fxquant.calibration.solving import Task, solve_layers
from fxquant.calibration.storage import Store
from fxquant.calibration.streams import Stream
from fxquant.config.algorithms import SolverConfig
from fxquant.ir.interpreter import calls_needed_for
from fxquant.ir.layers import layer_of, weight_of
from fxquant.ir.observer import Watcher
from fxquant.ir.program import Outcome, Program
from fxquant.ir.runner import Context
from fxquant.numerics.fisher import OutputFisher
from fxquant.numerics.moments import Moments
from fxquant.runs.progress import progress


class Engine:
    """`layers` has every call of each weight to solve. All other planned weights have their codes, which for
    `heads` are then improved.
    """

    def __init__(
        self,
        program: Program,
        context: Context,
        task: Task,
        layers: Sequence[fx.Node] = (),
        heads: Sequence[fx.Node] = (),
    ) -> None:
        self.program, self.context, self.task = program, context, task
        self.layers, self.pending, self.heads = layers, dict.fromkeys(layers), heads
        self.weights = {weight_of(node).target: weight_of(node) for node in (*layers, *heads)}
        self.findings = Findings.none()
        self.generator = torch.Generator().manual_seed(context.config.seed)
        adds = [found[0] for node in layers if (found := residual_add(node))]
        watched = program.graph.find_nodes(op="call_module")
        self.calls = calls_needed_for(program, [*layers, *heads, *watched, *adds])
        self.simulation = Simulation(program, context.device)

    @functools.cached_property
    def data(self) -> SharedData:
        return SharedData(self.program, self.context)

    @functools.cached_property
    def fisher(self) -> Fisher:
        """It is kept in no checkpoint, so a resumed run measures it again if it has a layer left to solve."""
        return Fisher(self.program, self.layers, self.data)

    @functools.cached_property
    def sources(self) -> Sources:
        """They start at the inputs, and catch up when they are first needed."""
        program, task, store = self.program, self.task, Store.beside(self.program.scratch)

        def stream(batches: Iterable[Sequence[Tensor]], simulation: Simulation | None) -> Stream:
            return Stream(program, self.calls, batches, self.context.device, store, simulation)

        return Sources(
            stream(self.data.batches(), self.simulation if task.simulates else None),
            stream(map(self.data.float_batch, self.data.indices), None) if task.aims_at_float else None,
            heals_stream=task.solver is not None and task.solver.heals_stream,
            balances_tokens=task.solver is not None and task.solver.balances_tokens,
            numbers=self.data.numbers,
        )

    def run(self, record: Callable[[Outcome, str, str], None]) -> None:
        """Leaves the codes and the refitted biases in the program, and the ranges in its observers."""
        checkpoints = Checkpoints(self.context.resume, lambda: self.sources.streams, self.generator)

        def step(work: Callable[[], None], block: Sequence[fx.Node] = ()) -> None:
            findings_of = functools.partial(self._findings_of, work, block)
            for event in checkpoints.step(findings_of, self._take_over).events:
                record(*event)

        step(self._before_blocks)
        for block in progress(
            find_blocks(self.calls), "Solving blocks" if self.pending else "Calibrating blocks"
        ):
            step(functools.partial(self._work_on, block), block)
        checkpoints.close()
        program, corrected = self.program, self.simulation.biases
        program.float_biases = {name: program.weights[name] for name in corrected} | program.float_biases
        program.weights.update(corrected)

    def walk(
        self, block: Sequence[fx.Node], solver: Solver[SolverConfig] | None, sources: Sources | None = None
    ) -> None:
        """Takes the block's ranges and solves its layers, in order."""
        sources = sources or self.sources
        for node in block:
            if node.op == "call_module" and len(node.args) == 1:
                self._observe(node, sources)
            elif node in self.heads:
                self._improve_head(node, sources)
            elif node in self.pending:
                self._solve_siblings(node, solver, sources)

    def accept(self, found: Findings) -> None:
        """From now on the quantized stream computes with these codes and biases."""
        codes = {target: own.map(self.program.stored) for target, own in found.codes.items()}
        biases = {target: self.program.stored(bias) for target, bias in found.biases.items()}
        self.program.solved.update(codes)
        self.simulation.biases.update(biases)
        self.findings.codes.update(codes)
        self.findings.biases.update(biases)
        self.findings.events.extend(found.events)
        for target in codes:
            for user in self.weights[target].users:
                self.pending.pop(user, None)

    def _findings_of(self, work: Callable[[], None], block: Sequence[fx.Node]) -> Findings:
        def attempt(context: Context) -> Findings:
            self.context, self.simulation.device, self.findings = context, context.device, Findings.none()
            work()
            return self.findings

        return self.context.within_memory("a block", self.program, attempt, lambda: self._undoing(block))

    def _undoing(self, block: Sequence[fx.Node]) -> Callable[[], None]:
        """A function that takes back all that is done from now on in the block, and drops the streams."""
        tables: list[dict[Any, Any]] = [self.pending, self.program.solved, self.simulation.biases]
        entries, random_state = [dict(table) for table in tables], self.generator.get_state()
        rewind = rewinding(self._watcher(str(node.target)) for node in block if node.op == "call_module")

        def undo() -> None:
            for name in ("sources", "data", "fisher"):
                vars(self).pop(name, None)
            for table, own in zip(tables, entries, strict=True):
                table.clear()
                table.update(own)
            self.generator.set_state(random_state)
            rewind()

        return undo

    def _take_over(self, found: Findings) -> None:
        self.accept(found)
        for name, state in found.observed:
            self._watcher(name).merge(state)

    def _before_blocks(self) -> None:
        self._solve_reused()
        if self.pending and self.task.solver is not None and self.task.solver.uses_fisher:
            _ = self.fisher  # now, or the time that is left would be reckoned as if each block took so long

    def _work_on(self, block: Sequence[fx.Node]) -> None:
        if self.task.solver is None:
            self.walk(block, None)
        else:
            self.task.solver.solve_block(self, block)

    def _watcher(self, name: str) -> Watcher:
        watcher = self.program.modules[name]
        assert isinstance(watcher, Watcher)
        return watcher

    def _observe(self, node: fx.Node, sources: Sources) -> None:
        name = str(node.target)
        if self._watcher(name).wants_data:
            sources.quantized.advance_to(node)
            states = self.data.observe(self._watcher(name), node.all_input_nodes[0], sources)
            self.findings.observed.extend((name, state) for state in states)

    def _improve_head(self, node: fx.Node, sources: Sources) -> None:
        sources.quantized.advance_to(node)
        weight, name, hessian = weight_of(node), layer_of(node).name, self.data.hessian(node, sources)
        rounded = self.program.solved[weight.target]
        searches = searches_head(weight_quantizer(node))
        codes = improved_codes(
            self.program.weight(weight), rounded, hessian, self.context.world, searches=searches
        )
        if codes is None:
            self.accept(Findings({}, {}, [], [("fallback", name, UNFACTORIZABLE)]))
        else:
            self.accept(
                Findings({weight.target: codes}, {}, [], [("changed", name, "rounded by damped GPTQ")])
            )

    def _solve_siblings(self, node: fx.Node, solver: Solver[SolverConfig] | None, sources: Sources) -> None:
        """Layers that read one input alike share their moments."""

        def key(layer: fx.Node) -> tuple[object, ...]:
            refits_bias = self.task.refits_bias_of(self.program, layer)
            return im2col.input_key(layer), weight_quantizer(layer).grid, refits_bias

        readers = [other for other in node.all_input_nodes[0].users if other in self.pending]
        layers = sorted(other for other in readers if key(other) == key(node))
        for stream in sources.streams:
            stream.advance_to(node)
        fishers: list[OutputFisher | None] = []
        if solver is not None and solver.uses_fisher:
            sources = dataclasses.replace(sources, token_weights=self.fisher.token_weights)
            fishers = [self.fisher.outputs.get(layer) for layer in layers]
            if self.fisher.failure:
                detail = f"solved without the Fisher matrix: {self.fisher.failure}"
                self.findings.events.extend(("fallback", layer_of(layer).name, detail) for layer in layers)
        moments = self.data.moments(layers, sources, self.data.fitted)
        held_out = None
        if self.context.held_out:
            held_out = functools.partial(self.data.moments, layers, sources, self.data.held_out)
        self.accept(
            solve_layers(self.program, self.context, self.task, solver, layers, moments, held_out, fishers)
        )

    def _solve_reused(self) -> None:
        """A weight that is called again later is solved first, on the float inputs of all its calls."""
        reused = [node for node in self.pending if len(weight_of(node).users) > 1]
        if not reused:
            return
        sources = Sources(self.sources.quantized.fork(None), numbers=self.data.numbers)
        totals: dict[fx.Node, Moments] = {}
        for node in reused:
            sources.quantized.advance_to(node)
            totals[weight_of(node)] = gather([node], sources, self.data.fitted, totals.get(weight_of(node)))
        for weight, own in totals.items():
            layers, moments = [min(weight.users)], self.data.summed(own)
            self.accept(
                solve_layers(self.program, self.context, self.task, self.task.solver, layers, moments)
            )
