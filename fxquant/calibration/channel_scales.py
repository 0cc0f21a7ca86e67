"""Applying a scale group's scales: to the weights on both sides, or to those that read it and at run time."""

from __future__ import annotations

import torch
from torch import Tensor

from fxquant.analysis.labels import NONE
from fxquant.analysis.scale_groups import ScaleGroup
from fxquant.calibration.scale_search import scaled_weight
from fxquant.ir.layers import channel_axis, weight_of
from fxquant.ir.ops import aten
from fxquant.ir.originals import Change, add_change
from fxquant.ir.program import Program
from fxquant.ir.types import dtype_of


def apply_scales(program: Program, group: ScaleGroup, scales: Tensor) -> bool:
    """Whether they could be applied."""
    used = scale_weights(program, group, scales.to(program.device))
    if used is not None:
        divide_at_run_time(program, group, used)
    return used is not None


def scale_weights(program: Program, group: ScaleGroup, scales: Tensor) -> Tensor | None:
    """Returns the scales as they were used; None, changing nothing, where a result would overflow its dtype."""
    is_read = torch.zeros(group.width + 1, dtype=torch.bool)
    is_read[torch.cat([sink.channels for sink in group.sinks])] = True
    scales = torch.where(is_read[:NONE].to(scales.device), scales, 1)
    inverse = _inverse(group, scales)
    # The weights must undo a run-time multiplier as it is stored.
    exact = scales if group.source else 1 / inverse.float()
    values = {weight_of(sink.layer): scaled_weight(program, sink, exact) for sink in group.sinks}
    if group.source is not None:
        for weight, axis in group.source.parts:
            value = values.get(weight, program.weight(weight).to(scales.device).float())
            values[weight] = (value.movedim(axis, -1) / scales).movedim(-1, axis)
    if not all(bool(x.to(inverse.dtype).isfinite().all()) for x in (exact, inverse, *values.values())):
        return None
    for weight, value in values.items():
        program.set_weight(weight, value)
    for sink in group.sinks:
        factors = torch.cat([exact.cpu(), torch.ones(1)])[sink.channels]  # NONE picks the last
        add_change(sink.layer, Change("input", factors), before_last=sink.entry is not sink.layer)
    if group.source is not None and group.source.is_layer:
        for layer in group.source.calls:
            add_change(layer, Change("output", 1 / scales.cpu()))
    return scales


def _inverse(group: ScaleGroup, scales: Tensor) -> Tensor:
    return (1 / scales).to(dtype_of(group.layers[0]))


def divide_at_run_time(program: Program, group: ScaleGroup, scales: Tensor) -> None:
    """Only where the group has no source, whose weights would have taken the scales."""
    if group.source is not None:
        return
    readers = [sink.entry for sink in group.sinks]
    first, axis = min(readers), channel_axis(group.layers[0])
    factors = _inverse(group, scales).view(-1, *[1] * (-1 - axis))
    constant = program.add_weight(f"{first.name}_smoothing", factors.to(program.device))
    scaled = program.insert_before(first, aten.mul.Tensor, first.args[0], constant)
    for reader in readers:
        reader.update_arg(0, scaled)
