"""A program computes on one device, that of its weights. The operators that make tensors name it too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx, nn

from fxquant.ir.program import Program
from fxquant.runs.memory import is_gpu


def name_device(graph: fx.Graph, modules: Iterable[nn.Module], device: torch.device) -> None:
    """Puts `device` in the place of every other, in the graph and in those of the modules."""
    owners = [own for module in modules for own in module.modules() if isinstance(own, fx.GraphModule)]
    for own in dict.fromkeys([graph, *(owner.graph for owner in owners)]):
        for node in own.nodes:
            if any(isinstance(x, torch.device) for x in (*node.args, *node.kwargs.values())):
                node.args, node.kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda x: device if isinstance(x, torch.device) else x
                )
    for owner in owners:
        owner.recompile()


def gather_on(program: Program, device: torch.device) -> None:
    """A model on a GPU may keep constants on the host, or make tensors there. Its program does neither."""
    if is_gpu(device):
        program.weights = {name: weight.to(device) for name, weight in program.weights.items()}
        name_device(program.graph, program.modules.values(), device)


def inputs_on(inputs: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """A model on a GPU may take inputs on the host, such as lengths. The copies that it made are not in its graph."""
    return [x.to(device) for x in inputs] if is_gpu(device) else inputs
