"""The rewrites of a model that has no record of them, as in a file of format version 1.

Rotations follow from the config. Scales came from data, and are read back from the frozen weights. Any scales leave
the float function as it is, so an error in reading them can only shift a little blame between two neighbours.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxquant.analysis.labels import NONE
from fxquant.analysis.quantizers import input_axis
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.config.algorithms import RotationConfig, ScalingConfig
from fxquant.config.model import Config
from fxquant.ir import ops
from fxquant.ir.layers import layer_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.types import infer_types
from fxquant.passes.rescale import apply_scales
from fxquant.passes.rotate import Rotate
from fxquant.recipes.choice import algorithms_for

_BEFORE_A_LAYER = (ops.quantize, ops.dequantize, ops.fake_quantize, ops.hadamard)


def recover_transforms(
    reference: Program, decoded: Program, layers: dict[fx.Node, fx.Node], config: Config
) -> list[str]:
    """Rewrites `reference`, whose `layers` map to those of `decoded`. Returns any caveats."""
    changes = [event for event in decoded.events if event.outcome == "changed"]
    ran = [a for a in algorithms_for(reference, config) if any(event.step == a.name for event in changes)]
    rotations = [algorithm for algorithm in ran if isinstance(algorithm, RotationConfig)]
    scalings = [algorithm for algorithm in ran if isinstance(algorithm, ScalingConfig)]
    run_passes(reference, map(Rotate, rotations), Context(config, device=reference.device), announces=False)
    if not scalings:
        return []
    scaled = {event.subject for event in changes if event.step in {algorithm.name for algorithm in scalings}}
    analysis = find_scale_groups(reference)
    for group, _ in analysis.unfoldable:
        factors = _run_time_factors(decoded, layers[group.layers[0]]) if group.name in scaled else None
        if factors is not None:
            apply_scales(reference, group, 1 / factors)
    for group in analysis.groups:
        if group.name in scaled:
            apply_scales(reference, group, _folded_scales(reference, decoded, layers, group))
    infer_types(reference)
    if any(rotation.r2 and ran.index(rotation) > ran.index(scalings[0]) for rotation in rotations):
        return [
            "Attention's values were scaled and then rotated, which cannot be read back from the weights, so the "
            "errors of the layers on both sides of them are overstated. Quantize the model again to avoid that."
        ]
    return []


def _run_time_factors(decoded: Program, layer: fx.Node) -> Tensor | None:
    x = layer.all_input_nodes[0]
    while x.target in _BEFORE_A_LAYER:
        x = x.all_input_nodes[0]
    factors = decoded.constant(x.args[1]) if x.target is aten.mul.Tensor else None
    return None if factors is None else factors.float().flatten()


def _folded_scales(
    reference: Program, decoded: Program, layers: dict[fx.Node, fx.Node], group: ScaleGroup
) -> Tensor:
    """From the source's rows or a sink's columns, whichever rounding has disturbed less."""
    assert group.source is not None
    (weight, axis), call = group.source.parts[0], group.source.calls[0]
    if group.source.is_layer:
        frozen = decoded.constant(weight_of(layers[call]))
    else:
        frozen = decoded.weights.get(str(weight.target))
    if frozen is None or frozen.shape != reference.weight(weight).shape:
        return torch.ones(group.width, device=reference.device)
    shrunk, least = _ratios(frozen, reference.weight(weight), axis)
    scales = 1 / shrunk
    for sink in group.sinks:
        axis = input_axis(layer_of(sink.layer).kind)
        grown, misfit = _ratios(
            decoded.weight(weight_of(layers[sink.layer])), reference.weight(weight_of(sink.layer)), axis
        )
        if misfit < least and len(grown) == len(sink.channels):
            is_scaled, least = (sink.channels != NONE).to(grown.device), misfit
            scales[sink.channels.to(grown.device)[is_scaled]] = grown[is_scaled]
    return scales


def _ratios(changed: Tensor, original: Tensor, axis: int) -> tuple[Tensor, float]:
    """The least-squares factor of each channel, and the channels' mean share of energy that it leaves unexplained."""
    ours, theirs = (
        x.to(original.device).float().movedim(axis, 0).reshape(x.shape[axis], -1) for x in (changed, original)
    )
    ratios = (ours * theirs).sum(dim=1) / theirs.square().sum(dim=1)
    ratios = torch.where(ratios.isfinite() & (ratios > 0), ratios, 1)
    misfits = (ours / ratios[:, None] - theirs).square().sum(dim=1) / theirs.square().sum(dim=1).clamp(
        min=1e-30
    )
    return ratios, float(misfits.mean())
