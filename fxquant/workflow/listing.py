"""A model's programs side by side in one, for reports and for formats that hold only weights. It is never run."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor, fx

from fxquant.compat.torch_api import storage_key
from fxquant.ir import ops
from fxquant.ir.program import Origin, Program
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types

_PROBED_SIZES = (64, 65)  # for the inputs that come from no program


class Listing:
    def __init__(self, empty: Program, fused_with: Mapping[str, str]) -> None:
        """`empty` says what the model is. `fused_with` has, for each layer that servers fuse, the first of its set."""
        self.program, self.fused_with = empty, fused_with
        self.results: list[fx.Node] = []
        self._inputs: list[Input] = []
        self._probes: list[Sequence[dict[str, int]]] = []
        self._shared: dict[Hashable, fx.Node] = {}  # tied weights, and the one input of fused layers

    def add_program(self, part: Program, layer: str | None = None) -> list[fx.Node]:
        """Returns its outputs. `layer` is the name of its one layer, if it has no more."""
        program, copies = self.program, dict[fx.Node, fx.Node]()
        prefix = f"part_{len(self._probes)}_"
        self._probes.append([{prefix + dim: size for dim, size in p.items()} for p in part.signature.probes])
        for node, entry in zip(part.placeholders, part.signature.inputs, strict=True):
            dims = tuple(prefix + dim if isinstance(dim, str) else dim for dim in entry.dims)
            copies[node] = self.add_input(Input(entry.name, entry.dtype, dims), layer)
        for node in part.graph.nodes:
            if part.constant(node) is not None:
                copies[node] = self.add_weight(str(node.target), part.weight(node), part.origin(node))
            elif node.op == "get_attr":  # an arm of a branch
                program.modules[prefix + node.target] = part.modules[node.target]
                with program.graph.inserting_before(program.output_node):
                    copies[node] = program.graph.create_node("get_attr", prefix + node.target)
            elif node.op == "call_function":
                with program.graph.inserting_before(program.output_node):
                    copies[node] = program.graph.node_copy(node, copies.__getitem__)
                if node.target is ops.dequantize_weight:  # tied layers read one, and the others are pruned
                    copies[node] = self._shared.setdefault(copies[node].all_input_nodes[0], copies[node])
        outputs = [copies[node] for node in part.output_node.all_input_nodes]
        self.results += outputs
        return outputs

    def add_input(self, entry: Input, layer: str | None = None) -> fx.Node:
        key = len(self._inputs) if layer is None else self.fused_with.get(layer, layer)
        if key not in self._shared:
            self._inputs.append(entry)
            first = next(node for node in self.program.graph.nodes if node.op != "placeholder")
            with self.program.graph.inserting_before(first):
                self._shared[key] = self.program.graph.placeholder(f"input_{len(self._inputs)}")
        return self._shared[key]

    def add_weight(self, name: str, weight: Tensor, origin: Origin | None) -> fx.Node:
        """One node for all the names of a tied weight."""
        if origin is None:
            return self.program.add_weight(name, weight)
        if (node := self._shared.get(storage_key(weight))) is None:
            node = self._shared[storage_key(weight)] = self.program.add_weight(name, weight, origin)
        known = self.program.origins[str(node.target)]
        names = tuple(dict.fromkeys((*known.names, *origin.names)))
        self.program.origins[str(node.target)] = dataclasses.replace(known, names=names)
        return node

    def call(self, target: fx.node.Target, *args: fx.node.Argument) -> fx.Node:
        return self.program.insert_before(self.program.output_node, target, *args)

    def finish(self, *, is_causal_lm: bool) -> Program:
        dims = {dim for entry in self._inputs for dim in entry.dims if isinstance(dim, str)}
        parts = [[dict.fromkeys(dims, size) for size in _PROBED_SIZES], *self._probes]
        probes = tuple(
            {dim: size for own in parts for dim, size in own[index % len(own)].items()}
            for index in range(max(map(len, parts)))
        )
        self.program.signature = Signature(tuple(self._inputs), probes, is_causal_lm=is_causal_lm)
        self.program.output_node.args = (self.results,)
        self.program.prune()
        infer_types(self.program)
        return self.program
