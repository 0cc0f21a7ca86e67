"""Puts an observer wherever an activation will be quantized."""

from __future__ import annotations

import dataclasses
import itertools

from torch import fx
from torch.fx.node import Argument, Target

from fxquant.analysis import integer_graph, quantizers
from fxquant.analysis.scale_groups import describe_node
from fxquant.config.algorithms import RangeSearchConfig
from fxquant.config.targets import get_target
from fxquant.ir import ops
from fxquant.ir.annotations import MODULE, module_of
from fxquant.ir.control_flow import all_bodies
from fxquant.ir.dataflow import AVERAGE_POOLS, CLAMPS, LAYOUT_OPS, MAX_POOLS, sole_user, value_users
from fxquant.ir.layers import CACHE, LAYER, OPERANDS, RESULT, Quantizer, kind_of, layer_of, plan_of
from fxquant.ir.observer import ActivationObserver, ExpertCounter, Watcher, observer_at
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument, set_argument
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, infer_node, is_float, is_tensor, same_type
from fxquant.numerics.observers import MinMaxObserver, PerTensorMSEObserver

# Integer runtimes have kernels for these, given quantized inputs and a range for the result.
_REQUANTIZING = {aten.add.Tensor, aten.cat.default, aten.mean.dim, *AVERAGE_POOLS}
_GRID_PRESERVING = {aten.relu.default, *LAYOUT_OPS, *MAX_POOLS}


class InsertObservers(Pass):
    """Follows the layers' plans.

    - Layers that read one value alike share an observer, and a value that is on the same grid already keeps its range.
    - An output is observed after the ReLU that follows it.
    - An add, a pooling or a concatenation of quantized values gets a range of its own, and so stays in integers.
    - For a target that fuses them so, what is added to a convolution's float output is quantized like its input.
    - With `all_operators`, so does every operator that an integer runtime has.
    - The result of an operator that a rule names is rounded as that says, and by none of its readers.
    """

    name = "insert_observers"
    requires = ("annotations",)
    ensures = ("observers",)

    def run(self, program: Program, context: Context) -> None:
        searches = any(isinstance(algorithm, RangeSearchConfig) for algorithm in context.config.algorithms)
        config = context.config
        placement = _Placement(program, searches, get_target(config.target).quantizes_skips)
        taken, left = integer_graph.sort_operators(program, config) if config.all_operators else (set(), {})
        for node in list(program.graph.nodes):
            if placement.passes_on_rule(node):
                continue
            if node in taken:
                quantizer = quantizers.tensor_quantizer(integer_graph.activation_spec(config), dtype_of(node))
                placement.surround(
                    node, quantizer, shares=integer_graph.shares_scale_with_input(node, config)
                )
            elif node in left and node not in placement.observed:
                self.record(program, "skipped", describe_node(node), f"stays float: {left[node]}")
            else:
                placement.visit(node)
            if RESULT.has(node):
                placement.follow_rule(node)
        if config.all_operators and integer_graph.aligns_scales(config):
            placement.align_concatenations()
        for node in (node for body in all_bodies(program.graph) for node in (*body.setup, *body.calls)):
            if observer := observer_at(program, node):
                observer.is_conditional = True
        for subject in placement.joined:
            self.record(program, "changed", subject, "joins the integer graph")


class _Placement:
    def __init__(self, program: Program, searches_ranges: bool, quantizes_skips: bool) -> None:
        self.program, self.searches_ranges, self.quantizes_skips = program, searches_ranges, quantizes_skips
        self.on_grid: dict[fx.Node, fx.Node] = {}  # a value that is already quantized, and its observer
        self.observed_inputs: dict[fx.Node, dict[Quantizer, fx.Node]] = {}
        self.joined: list[str] = []
        self.observed: set[fx.Node] = set()
        self.ruled: set[fx.Node] = set()  # their readers take them as they are

    def follow_rule(self, node: fx.Node) -> None:
        user, quantizer = sole_user(node), RESULT.of(node)
        last = user if user is not None and user.target in CLAMPS else node
        if quantizer is None:
            self.ruled |= {node, last}
        else:
            self._output(node, quantizer, f"the output of {describe_node(node)}")
            self.ruled.add(last.next)

    def passes_on_rule(self, node: fx.Node) -> bool:
        """Whether the node is, or only moves, a value that a rule has settled. It is then done with."""
        if node not in self.ruled:
            reader = integer_graph.reader_of(node)
            if (
                node.op != "call_function"
                or not integer_graph.keeps_grid(node)
                or reader.args[0] not in self.ruled
            ):
                return False
            self.ruled.add(node)
            if (observer := self.on_grid.get(reader.all_input_nodes[0])) is not None:
                self._observe_after(node, observer.target, True)
                self.ruled.add(node.next)
        return True

    def align_concatenations(self) -> None:
        """The parts share one observer, whose range the result has too."""
        for cat in self.program.calls(aten.cat.default, aten.concat.default):
            calls = [x for x in (*cat.all_input_nodes, *cat.users) if observer_at(self.program, x)]
            if len({self._quantizer_at(call).grid for call in calls}) != 1 or RESULT.has(cat):
                continue
            merged, shared = {call.target for call in calls}, calls[0].target
            for call in self.program.graph.find_nodes(op="call_module"):
                call.target = shared if call.target in merged else call.target

    def visit(self, node: fx.Node) -> None:
        plan = plan_of(node)
        if CACHE.has(node) and plan.output:
            past, new = argument(node, "tensors")
            node.update_arg(0, [past, self._call(node, self._observer(CACHE.of(node), plan.output), new)])
        elif LAYER.has(node):
            name = layer_of(node).name
            for index, quantizer in enumerate(plan.inputs):
                if quantizer is not None and isinstance(x := node.args[index], fx.Node):
                    node.update_arg(index, self._input(node, x, quantizer, f"the input of {name}"))
            if node.target is ops.expert_linear and argument(node, "ends") is not None:
                counter = self._register(ExpertCounter(name))
                set_argument(node, "ends", self._call(node, counter, argument(node, "ends")))
            if plan.output is not None:
                self._output(node, plan.output, f"the output of {name}")
        elif self._preserves_grid(node) and node.args[0] in self.on_grid:
            self.on_grid[node] = self.on_grid[node.all_input_nodes[0]]
        elif self.quantizes_skips and node.target is aten.add.Tensor:
            self._quantize_skip(node)
        elif node.target in _REQUANTIZING and not RESULT.has(node):
            self._join(node)

    def _quantize_skip(self, add: fx.Node) -> None:
        operands = [x for x in add.all_input_nodes if x.op != "get_attr" and same_type(x, add)]
        for convolution, skip in itertools.permutations(operands, 2):
            quantizer = plan_of(convolution).input
            if quantizer and kind_of(convolution) == "conv" and sole_user(convolution) is add:
                subject = f"the skip connection to {layer_of(convolution).name}"
                add.replace_input_with(skip, self._input(add, skip, quantizer, subject))
                return

    def _preserves_grid(self, node: fx.Node) -> bool:
        return node.target in _GRID_PRESERVING or (
            self.program.signature.is_file and integer_graph.only_repeats(node)
        )

    def surround(self, node: fx.Node, quantizer: Quantizer, *, shares: bool) -> None:
        """Quantizes an operator's operands and its result. `quantize_constants` sees to the constant ones."""
        if node in self.observed:  # a clamp, which counts as part of the operator before it
            return
        subject, reader = describe_node(node), integer_graph.reader_of(node)
        for source in reader.all_input_nodes:
            if is_float(source) and source.op != "get_attr" and self.on_grid.get(source) is not source:
                reader.replace_input_with(
                    source, self._input(reader, source, quantizer, f"the input of {subject}")
                )
        OPERANDS.set(node, quantizer)
        earlier = reader.all_input_nodes[0]
        if (shares or integer_graph.keeps_grid(node)) and observer_at(self.program, earlier) is not None:
            self._observe_after(node, earlier.target, True)
        elif not RESULT.has(node):
            self._output(node, quantizer, f"the output of {subject}")

    def _register(self, watcher: Watcher) -> str:
        target = f"observer_{len(self.program.modules)}"
        self.program.modules[target] = watcher
        return target

    def _observer(self, subject: str, quantizer: Quantizer) -> str:
        has_range = _is_shareable(quantizer) and quantizer.grid.format.is_scaled
        if self.searches_ranges and quantizer.observer_cls is MinMaxObserver and has_range:
            quantizer = dataclasses.replace(quantizer, observer_cls=PerTensorMSEObserver)
        return self._register(ActivationObserver(subject, quantizer))

    def _call(self, place: fx.Node, target: Target, *args: Argument) -> fx.Node:
        with self.program.graph.inserting_before(place):
            node = self.program.graph.call_module(str(target), args)
        MODULE.set(node, module_of(place))
        return infer_node(self.program, node)

    def _quantizer_at(self, observer: fx.Node) -> Quantizer:
        module = observer_at(self.program, observer)
        assert module is not None
        return module.quantizer

    def _input(self, layer: fx.Node, source: fx.Node, quantizer: Quantizer, subject: str) -> fx.Node:
        if source in self.ruled:
            return source
        known = self.observed_inputs.setdefault(source, {})
        if quantizer not in known:
            earlier = self.on_grid.get(source)
            if (
                earlier is not None
                and self._quantizer_at(earlier).grid == quantizer.grid
                and not quantizer.is_dynamic
            ):
                known[quantizer] = (
                    source if source is earlier else self._call(layer, earlier.target, source, True)
                )
            else:
                known[quantizer] = self._call(layer, self._observer(subject, quantizer), source)
        return known[quantizer]

    def _output(self, node: fx.Node, quantizer: Quantizer, subject: str) -> None:
        # After a ReLU the whole range serves the values that survive it.
        user = sole_user(node)
        last = user if user is not None and user.target in CLAMPS else node
        self._observe_after(last, self._observer(subject, quantizer))

    def _observe_after(self, node: fx.Node, target: Target, *is_repeat: bool) -> None:
        users = value_users(node)
        observer = self._call(node.next, target, node, *is_repeat)
        for user in users:
            user.replace_input_with(node, observer)
        self.observed.add(node)
        if _is_shareable(self._quantizer_at(observer)):
            self.on_grid[observer] = observer

    def _join(self, node: fx.Node) -> None:
        """Keeps a residual add, a pooling or a concatenation between quantized values in integers."""
        operands = [source for source in node.all_input_nodes if is_tensor(source)]
        quantized = [self.on_grid[source] for source in operands if source in self.on_grid]
        if not quantized or (node.target is aten.add.Tensor and not all(map(is_tensor, node.args))):
            return
        quantizer = self._quantizer_at(quantized[0])
        # A skip connection can read the copy that was quantized for the block's first layer.
        copies = {}
        for source in operands:
            if source not in self.on_grid:
                shareable = [n for q, n in self.observed_inputs.get(source, {}).items() if _is_shareable(q)]
                if not shareable:
                    return
                copies[source] = shareable[0]
        if not quantizer.grid.format.is_integer:
            return
        for source, copy in copies.items():
            node.replace_input_with(source, copy)
        subject = f"{node.name} in {module_of(node) or 'the model'}"
        self._output(node, quantizer, subject)
        self.joined.append(subject)


def _is_shareable(quantizer: Quantizer) -> bool:
    """One fixed scale stays valid wherever layout operators move the values."""
    return quantizer.grid.scope == "tensor" and not quantizer.is_dynamic
