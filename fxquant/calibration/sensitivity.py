"""How much the model's output depends on each token of each layer's output.

One backward pass gives it: the gradient of a random direction at the output, drawn so that its square
estimates the KL divergence (for scores over classes) or the squared error (for anything else).
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.calibration.progress import progress
from fxquant.ir.dataflow import reach, value_inputs
from fxquant.ir.interpreter import run_nodes
from fxquant.ir.layers import channel_axis, kind_of
from fxquant.ir.program import Program
from fxquant.ir.types import is_float, shape_of


def gives_scores(program: Program, result: fx.Node) -> bool:
    """Whether an output is a linear layer's scores over classes or tokens."""
    if program.signature.is_causal_lm:
        return True
    layers = [result] if kind_of(result) else reach([result], value_inputs, lambda node: bool(kind_of(node)))
    heads = [
        node for node in layers if getattr(node.meta.get("layer"), "role", None) and kind_of(node) == "linear"
    ]
    is_classifier = (
        "Classification" in program.metadata.get("hf_class", "") and (shape_of(result)[-1] or 0) > 1
    )
    return bool(heads) or is_classifier


def token_sensitivities(
    program: Program,
    layers: Sequence[fx.Node],
    batches: Iterable[list[Tensor]],
    device: torch.device,
    seed: int,
) -> list[dict[fx.Node, Tensor]]:
    """For each batch and layer, the squared gradient at each token, with a channel axis of size 1."""
    results = [node for node in program.results if is_float(node) and node.op != "get_attr"]
    scores = [gives_scores(program, node) for node in results]
    generator = torch.Generator().manual_seed(seed)
    wanted = set(layers)
    found: list[dict[fx.Node, Tensor]] = []

    def note(node: fx.Node, gradient: Tensor) -> None:
        found[-1][node] = gradient.float().square().sum(dim=channel_axis(node), keepdim=True)

    def watch(node: fx.Node, value: Any) -> Any:
        if node in wanted:
            if not value.requires_grad:
                roots.append(value.requires_grad_())
            value.register_hook(functools.partial(note, node))
        return value

    for inputs in progress(batches, "Weighing tokens"):
        found.append({})
        roots: list[Tensor] = []
        with torch.enable_grad():
            values = run_nodes(program, inputs, results, device, visit=watch)
        pairs = [
            (values[node], _direction(values[node].detach(), is_scores, generator))
            for node, is_scores in zip(results, scores, strict=True)
            if values[node].requires_grad
        ]
        if pairs:
            torch.autograd.grad([y for y, _ in pairs], roots, [d for _, d in pairs], allow_unused=True)
    return found


def _direction(output: Tensor, is_scores: bool, generator: torch.Generator) -> Tensor:
    def signs(*shape: int) -> Tensor:
        return torch.randint(2, shape, generator=generator).to(output.device) * 2.0 - 1

    if not is_scores:
        return signs(*output.shape).to(output.dtype)
    # Its covariance is the Fisher information diag(p) - p p^T. Each token's sign keeps tokens uncorrelated.
    p = output.float().softmax(dim=-1)
    direction = p.sqrt().mul_(signs(output.shape[-1]))
    direction.addcmul_(p, direction.sum(dim=-1, keepdim=True), value=-1)
    return direction.mul_(signs(*output.shape[:-1], 1)).to(output.dtype)
