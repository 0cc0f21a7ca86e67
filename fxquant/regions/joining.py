"""A model's regions as one program: traced together where the model allows, and otherwise only listed."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from torch import Tensor, fx, nn

from fxquant import frontends
from fxquant.analysis.originals import originals_to_keep
from fxquant.compat.torch_api import storage_key
from fxquant.config.model import Config
from fxquant.ir import ops
from fxquant.ir.layers import LAYER, kind_of, layer_nodes, layer_of, weight_of
from fxquant.ir.originals import Originals
from fxquant.ir.program import Origin, Program
from fxquant.ir.runner import Context, run_passes
from fxquant.models import as_module, hugging_face, module_state
from fxquant.models.module import ProgramModule
from fxquant.passes.canonicalize import Canonicalize
from fxquant.regions.module import RegionModel, host_of, outer_tensors, runs_of, with_runs
from fxquant.workflow.listing import Listing


def listing(model: RegionModel) -> Program:
    host = host_of(model)
    listed, unread = Listing(host.program.copy(), host.fused_with), dict[str, Tensor]()
    for run in runs_of(model).values():
        region = run.frozen_program()
        listed.add_program(
            region, None if region.module_classes else layer_of(next(layer_nodes(region))).name
        )
        listed.program.events += region.events
        unread |= region.carried.weights
    stored = model.state_dict().keys()
    for name, tensor in outer_tensors(model).items():
        if name in stored:
            listed.results.append(
                listed.add_weight(name, tensor, Origin((name,), isinstance(tensor, nn.Parameter)))
            )
    listed.program.carried = dataclasses.replace(host.program.carried, weights=unread)
    return listed.finish(is_causal_lm=hugging_face.is_causal_lm(model))


def traced_whole(model: nn.Module, listed: Program, example: object) -> ProgramModule:
    """One graph of a model that holds frozen programs. `listed` has all their layers, and says what each is."""
    if isinstance(model, RegionModel):  # with no originals, no Python can stand in for a graph
        bare = {
            p: dataclasses.replace(run.frozen_program().copy(), originals=None)
            for p, run in runs_of(model).items()
        }
        model = with_runs(model, {path: as_module(program) for path, program in bare.items()})
    program = frontends.capture(model, example, holds_programs=True)
    traced = {name for origin in program.origins.values() for name in origin.names}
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
    is_rewritten = isinstance(model, RegionModel) or any(listed.calls(ops.hadamard, ops.aten.mul.Tensor))
    if not is_rewritten:  # as in eager mode, whose only rewrites are operators in front of the layers
        program.originals = Originals.of(model, {name for name in traced if module_state.WEIGHTS not in name})
        program.originals = originals_to_keep(program)
    return as_module(program)


def _layer_key(program: Program, node: fx.Node) -> Hashable:
    """A table and the head that is tied to it differ in their kind."""
    source = weight_of(node)
    weight = program.constant(source.args[0] if source.target is ops.dequantize_weight else source)
    return kind_of(node), None if weight is None else storage_key(weight)
