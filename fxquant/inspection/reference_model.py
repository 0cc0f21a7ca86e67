"""The float model, rewritten as the quantized one was, so that their layers can be compared one by one.

A frozen model keeps no float weights. Rotations follow from the config and are made again. Scales came from data,
and are read back from the frozen weights. Any scales leave the float function as it is, so an error in reading them
can only shift a little blame between two neighbours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.analysis.labels import NONE
from fxquant.analysis.quantizers import input_axis
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.config.algorithms import AlgoConfig, RotationConfig, ScalingConfig
from fxquant.config.model import Config
from fxquant.errors import InputError
from fxquant.ir import ops
from fxquant.ir.layers import kind_of, layer_nodes, layer_of, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, run_passes
from fxquant.ir.types import infer_types, sample_shape
from fxquant.passes import rescale
from fxquant.passes.rotate import Rotate

_BEFORE_A_LAYER = (ops.quantize, ops.dequantize, ops.fake_quantize, ops.hadamard)


def paired_layers(twin: Program, frozen: Program) -> dict[fx.Node, fx.Node]:
    """The frozen program's layer for each of the twin's."""
    calls: dict[str, list[fx.Node]] = {}
    for node in layer_nodes(twin):
        calls.setdefault(layer_of(node).name, []).append(node)
    pairs = {}
    for node in layer_nodes(frozen):
        name = layer_of(node).name
        own = calls[name].pop(0) if calls.get(name) else None
        if own is None or (kind_of(node) and sample_shape(weight_of(own)) != sample_shape(weight_of(node))):
            problem = "no layer" if own is None else "another shape in"
            raise InputError(
                f"The reference has {problem} {name!r}. Pass the float model that this one came from."
            )
        pairs[own] = node
    return pairs


@torch.no_grad()
def rewrite_alike(
    twin: Program, decoded: Program, config: Config, algorithms: Sequence[AlgoConfig]
) -> list[str]:
    """`twin` is annotated, and `decoded` is the frozen program with its weights unpacked. Returns any caveats."""
    changes = [event for event in decoded.events if event.outcome == "changed"]
    ran = [algorithm for algorithm in algorithms if any(event.step == algorithm.name for event in changes)]
    rotations = [algorithm for algorithm in ran if isinstance(algorithm, RotationConfig)]
    scalings = [algorithm for algorithm in ran if isinstance(algorithm, ScalingConfig)]
    run_passes(twin, map(Rotate, rotations), Context(config, device=twin.device), announces=False)
    if not scalings:
        return []
    scaled = {event.subject for event in changes if event.step in {algorithm.name for algorithm in scalings}}
    pairs, analysis = paired_layers(twin, decoded), find_scale_groups(twin)
    for group in (group for group, _ in analysis.unfoldable if group.name in scaled):
        if (factors := _run_time_factors(decoded, pairs[group.sinks[0].layer])) is not None:
            rescale.apply_scales(twin, group, 1 / factors)
    for group in (group for group in analysis.groups if group.name in scaled):
        rescale.apply_scales(twin, group, _folded_scales(twin, decoded, pairs, group))
    infer_types(twin)
    if any(rotation.r2 and ran.index(rotation) > ran.index(scalings[0]) for rotation in rotations):
        return [
            "Attention's values were scaled and then rotated, which cannot be read back from the weights, so the "
            "errors of the layers on both sides of them are overstated. List the rotation first to avoid that."
        ]
    return []


def _run_time_factors(decoded: Program, layer: fx.Node) -> Tensor | None:
    x: Any = layer.args[0]
    while x.target in _BEFORE_A_LAYER:
        x = x.args[0]
    factors = decoded.constant(x.args[1]) if x.target is aten.mul.Tensor else None
    return None if factors is None else factors.float().flatten()


def _folded_scales(
    twin: Program, decoded: Program, pairs: dict[fx.Node, fx.Node], group: ScaleGroup
) -> Tensor:
    """From the source's rows or a sink's columns, whichever rounding has disturbed less."""
    assert group.source is not None
    (weight, axis), call = group.source.parts[0], group.source.calls[0]
    if group.source.is_layer:
        frozen = decoded.constant(weight_of(pairs[call]))
    else:
        frozen = decoded.weights.get(str(weight.target))
    if frozen is None or frozen.shape != twin.weight(weight).shape:
        return torch.ones(group.width, device=twin.device)
    shrunk, least = _ratios(frozen, twin.weight(weight), axis)
    scales = 1 / shrunk
    for sink in group.sinks:
        axis = input_axis(layer_of(sink.layer).kind)
        grown, misfit = _ratios(
            decoded.weight(weight_of(pairs[sink.layer])), twin.weight(weight_of(sink.layer)), axis
        )
        if misfit < least and len(grown) == len(sink.channels):
            is_scaled, least = (sink.channels != NONE).to(grown.device), misfit
            scales[sink.channels.to(grown.device)[is_scaled]] = grown[is_scaled]
    return scales


def _ratios(changed: Tensor, original: Tensor, axis: int) -> tuple[Tensor, float]:
    """The least-squares factor of each channel, and the channels' mean share of energy that it leaves unexplained."""
    ours, theirs = (x.float().movedim(axis, 0).reshape(x.shape[axis], -1) for x in (changed, original))
    ratios = (ours * theirs).sum(dim=1) / theirs.square().sum(dim=1)
    ratios = torch.where(ratios.isfinite() & (ratios > 0), ratios, 1)
    misfits = (ours / ratios[:, None] - theirs).square().sum(dim=1) / theirs.square().sum(dim=1).clamp(
        min=1e-30
    )
    return ratios, float(misfits.mean())
