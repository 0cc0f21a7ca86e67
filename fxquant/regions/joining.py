"""A model's regions as one program: traced together where the model allows, and otherwise only listed."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor, fx, nn

from fxquant import frontends
from fxquant.compat.torch_api import storage_key
from fxquant.config.model import Config
from fxquant.ir import ops
from fxquant.ir.layers import LAYER, kind_of, layer_nodes, layer_of, weight_of
from fxquant.ir.program import Origin, Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.signature import Input, Signature
from fxquant.ir.types import infer_types
from fxquant.models import as_module, hugging_face
from fxquant.models.module import ProgramModule
from fxquant.passes.canonicalize import Canonicalize
from fxquant.regions.module import RegionModel, host_of, outer_tensors, runs_of


def listing(model: RegionModel) -> Program:
    """The regions' frozen graphs side by side, for reports and for formats that hold only weights. It is never run."""
    host = host_of(model)
    joined = _Joined(host.program, host.fused_with)
    for run in runs_of(model).values():
        joined.add(run.frozen_program())
    stored, names = model.state_dict().keys(), collections.defaultdict[Tensor, list[str]](list)
    for name, tensor in outer_tensors(model, host.paths).items():
        if name in stored:
            names[tensor].append(name)
    for tensor, own in names.items():
        origin = Origin(tuple(own), isinstance(tensor, nn.Parameter))
        joined.results.append(joined.program.add_weight(own[0], tensor, origin))
    return joined.finish(is_causal_lm=hugging_face.is_causal_lm(model))


class _Joined:
    def __init__(self, host: Program, fused_with: Mapping[str, str]) -> None:
        self.program, self.fused_with = host.copy(), fused_with
        self.inputs: list[Input] = []
        self.probes: list[Sequence[dict[str, int]]] = []
        self.results: list[fx.Node] = []
        self.shared: dict[Hashable, fx.Node] = {}  # tied weights, and the input of layers that a server fuses

    def add(self, region: Program) -> None:
        program, copies = self.program, dict[fx.Node, fx.Node]()
        prefix = f"region_{len(self.probes)}_"
        self.probes.append([{prefix + dim: size for dim, size in p.items()} for p in region.signature.probes])
        for node, entry in zip(region.placeholders, region.signature.inputs, strict=True):
            dims = tuple(prefix + dim if isinstance(dim, str) else dim for dim in entry.dims)
            copies[node] = self._input(Input(prefix + entry.name, entry.dtype, dims), _lone_layer(region))
        for node in region.graph.nodes:
            if region.constant(node) is not None:
                copies[node] = self._weight(region, node)
            elif node.op == "get_attr":  # an arm of a branch
                program.modules[prefix + node.target] = region.modules[node.target]
                with program.graph.inserting_before(program.output_node):
                    copies[node] = program.graph.create_node("get_attr", prefix + node.target)
            elif node.op == "call_function":
                key = copies[node.all_input_nodes[0]] if node.target is ops.dequantize_weight else node
                if key not in self.shared:
                    with program.graph.inserting_before(program.output_node):
                        self.shared[key] = program.graph.node_copy(node, copies.__getitem__)
                copies[node] = self.shared[key]
        self.results += [copies[node] for node in region.output_node.all_input_nodes]
        program.events += region.events
        unread = {**program.carried.weights, **region.carried.weights}
        program.carried = dataclasses.replace(program.carried, weights=unread)

    def _input(self, entry: Input, layer: str | None) -> fx.Node:
        key = self.fused_with.get(layer or "", entry.name)
        if key not in self.shared:
            self.inputs.append(entry)
            first = next(node for node in self.program.graph.nodes if node.op != "placeholder")
            with self.program.graph.inserting_before(first):
                self.shared[key] = self.program.graph.placeholder(f"input_{len(self.inputs)}")
        return self.shared[key]

    def _weight(self, region: Program, node: fx.Node) -> fx.Node:
        weight, origin = region.weight(node), region.origin(node)
        key = storage_key(weight) if origin else node
        if key not in self.shared:
            self.shared[key] = self.program.add_weight(str(node.target), weight, origin)
        elif origin and (known := self.program.origin(self.shared[key])):
            names = tuple(dict.fromkeys((*known.names, *origin.names)))
            self.program.origins[str(self.shared[key].target)] = dataclasses.replace(known, names=names)
        return self.shared[key]

    def finish(self, *, is_causal_lm: bool) -> Program:
        probes = tuple(
            {dim: size for own in self.probes for dim, size in own[index % len(own)].items()}
            for index in range(max(map(len, self.probes)))
        )
        self.program.signature = Signature(tuple(self.inputs), probes, is_causal_lm=is_causal_lm)
        self.program.output_node.args = (self.results,)
        self.program.prune()
        infer_types(self.program)
        return self.program


def _lone_layer(region: Program) -> str | None:
    return None if region.module_classes else layer_of(next(layer_nodes(region))).name


def traced_whole(model: nn.Module, listed: Program, example: object) -> ProgramModule:
    """One graph of a model that holds frozen programs. `listed` has all their layers, and says what each is."""
    program = frontends.capture(model, example, holds_programs=True)
    run_passes(program, [Canonicalize()], Context(Config()))
    origins = {storage_key(listed.weights[name]): origin for name, origin in listed.origins.items()}
    program.origins |= {
        name: origins[storage_key(weight)]
        for name, weight in program.weights.items()
        if storage_key(weight) in origins
    }
    layers = {_layer_key(listed, node): layer_of(node) for node in layer_nodes(listed) if kind_of(node)}
    for node in filter(kind_of, program.graph.nodes):
        if layer := layers.get(_layer_key(program, node)):
            LAYER.set(node, layer)
    read = {name for origin in program.origins.values() for name in origin.names}
    unread = {name: tensor for name, tensor in listed.carried.weights.items() if name not in read}
    unread |= {name: tensor for name, tensor in program.carried.weights.items() if tensor.numel()}
    program.carried = dataclasses.replace(listed.carried, weights=unread)
    program.events, program.metadata.config, program.transforms = (
        list(listed.events),
        listed.metadata.config,
        None,
    )
    return as_module(program)


def _layer_key(program: Program, node: fx.Node) -> Hashable:
    """A table and the head that is tied to it differ in their kind."""
    source = weight_of(node)
    weight = program.constant(source.args[0] if source.target is ops.dequantize_weight else source)
    return kind_of(node), None if weight is None else storage_key(weight)
