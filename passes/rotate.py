"""Rotations as in QuaRot (Ashkboos et al., 2024): they spread outliers over all channels, and cancel out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.analysis.attention import query_key_sites
from fxquant.analysis.residual import Gain, ResidualStream, find_streams
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.config.algorithms import RotationConfig
from fxquant.config.dtypes import Role
from fxquant.errors import ConfigError
from fxquant.ir import ops
from fxquant.ir.layers import (
    LAYER,
    bias_of,
    ensure_bias,
    kind_of,
    layer_nodes,
    layer_of,
    plan_of,
    takes_activations,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import infer_node, sample_shape
from fxquant.numerics.hadamard import Rotation, hadamard_transform, online_block

Edit = Callable[[Tensor], Tensor]


class Rotate(Pass):
    name = "rotation"
    preserves_outputs = True

    def __init__(self, config: RotationConfig) -> None:
        self.config = config

    def run(self, program: Program, context: Context) -> None:
        config, streams = self.config, find_streams(program)
        if (config.r3 or config.r4 or config.online_r1_rotation) and not context.config.runs_online_ops:
            raise ConfigError(
                f"The target {context.config.target!r} cannot run online rotations. "
                "Set r3, r4 and online_r1_rotation to False."
            )
        generator = torch.Generator().manual_seed(context.config.seed)
        rotated: set[fx.Node] = set()
        online: list[fx.Node] = []
        for stream in streams if config.r1 else ():
            if config.online_r1_rotation:
                online += stream.readers
            elif stream.obstacle:
                self.record(program, "skipped", stream.name, stream.obstacle)
            else:
                self._rotate_stream(program, stream, generator, context.device)
                rotated.update(stream.readers)
        for group in find_scale_groups(program).groups if config.r2 else ():
            if group.heads is not None:
                self._rotate_values(program, group, group.heads, generator, context.device)
                rotated.update(sink.layer for sink in group.sinks)
        if config.r3:
            self._rotate_keys(program)
        online += [node for node in layer_nodes(program) if config.r4 and node not in rotated]
        self._rotate_online(program, sorted(set(online)), context.device)
        if not any(event.step == self.name and event.outcome == "changed" for event in program.events):
            self.record(
                program,
                "fallback",
                "the model",
                "nothing in it could be rotated; r4=True rotates at run time",
            )

    def _block(self, program: Program, width: int, subject: str, default: int) -> int:
        size = self.config.rotation_size
        if size is not None and width % size:
            self.record(
                program, "note", subject, f"rotated in blocks of {default}: {size} does not divide {width}"
            )
        return size if size is not None and width % size == 0 else default

    def _rotate_stream(
        self, program: Program, stream: ResidualStream, generator: torch.Generator, device: torch.device
    ) -> None:
        block = self._block(program, stream.width, stream.name, stream.width)
        signs = generator if self.config.random_r1 else None
        rotation = Rotation(stream.width, block, signs, keeps_ones=stream.has_layer_norm)
        edits = _Edits(program, device)
        for gain in stream.gains:
            _fold_gain(edits, gain, rotation)
        for layer in stream.readers:
            edits.add(layer, weight_of(layer), "read", rotation)
        for layer in stream.writers:
            axis = {"embedding": -1, "experts": 1}.get(str(kind_of(layer)), 0)
            edits.add(layer, weight_of(layer), "write", lambda w, axis=axis: rotation(w, axis))  # type: ignore[misc]
            if bias_of(layer) is not None:
                edits.add(layer, bias_of(layer), "write", rotation)
        for constant, axis in stream.constants:
            for user in constant.users:
                edits.add(user, constant, "write", lambda w, axis=axis: rotation(w, axis))  # type: ignore[misc]
        for name, size in edits.commit():
            self.record(
                program, "note", name, f"its tie was undone, which adds {size:,} bytes before quantizing"
            )
        self.record(
            program, "changed", stream.name, f"{len(stream.writers)} writers, {len(stream.readers)} readers"
        )

    def _rotate_values(
        self,
        program: Program,
        group: ScaleGroup,
        heads: Tensor,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        assert group.source is not None
        size = heads.shape[1]
        block = self._block(program, size, group.name, size)
        rotation = Rotation(size, block, generator if self.config.random_r2 else None)
        for weight, _ in group.source.parts:
            value = program.weight(weight).to(device, torch.float32, copy=True)
            value[heads] = rotation(value[heads], 1)
            program.set_weight(weight, value)
        for weight in {weight_of(sink.layer) for sink in group.sinks}:
            value = program.weight(weight).to(device).float()
            program.set_weight(weight, rotation(value.unflatten(-1, (-1, size))).flatten(-2))
        self.record(program, "changed", group.name, f"heads of {size}")

    def _rotate_keys(self, program: Program) -> None:
        for site in query_key_sites(program):
            if site.obstacle:
                self.record(program, "skipped", site.name, site.obstacle)
                continue
            for reader, value in site.edges:
                rotated = program.insert_before(reader, ops.hadamard, value, sample_shape(value)[-1])
                reader.replace_input_with(value, infer_node(program, rotated))
            self.record(program, "changed", site.name, "queries and keys, at run time")

    def _rotate_online(self, program: Program, layers: list[fx.Node], device: torch.device) -> None:
        transforms: dict[tuple[Any, int], fx.Node] = {}
        edits = _Edits(program, device)
        for node in layers:
            plan, layer, x = plan_of(node), layer_of(node), node.all_input_nodes[0]
            is_wanted = plan.input or (plan.weight and layer.role is not Role.head)
            if (
                not (is_wanted and takes_activations(node) and layer.kind in ("linear", "experts"))
                or x.target is ops.hadamard
            ):
                continue
            width = sample_shape(x)[-1]
            group = plan.input.grid.group_size if plan.input else 0
            block = self._block(
                program, width, layer.name, group if group and width % group == 0 else online_block(width)
            )
            if (x, block) not in transforms:
                transforms[x, block] = infer_node(
                    program, program.insert_before(node, ops.hadamard, x, block)
                )
            node.update_arg(0, transforms[x, block])
            edits.add(node, weight_of(node), block, lambda w, block=block: hadamard_transform(w, block))  # type: ignore[misc]
            self.record(program, "changed", layer.name, f"its input, at run time, in blocks of {block}")
        edits.commit()


def _fold_gain(edits: _Edits, gain: Gain, rotation: Rotation) -> None:
    """Leaves a gain of one, through which a rotation passes."""
    program, device = edits.program, edits.device
    scale = program.weight(gain.weight).to(device).float().flatten()
    if gain.bias is not None:
        shift = program.weight(gain.bias).to(device).float()
        has_biases = all(program.constant(bias_of(layer)) is not None for layer in gain.readers)
        if not has_biases and bool(scale.abs().min() > 1e-3 * scale.abs().max()):
            # No new biases needed.
            edits.add(gain.node, gain.bias, gain.weight, lambda _: rotation(shift / scale))
        else:
            edits.add(gain.node, gain.bias, "folded", torch.zeros_like)
            for layer in gain.readers:
                gained = program.weight(weight_of(layer)).to(device).float() @ shift
                edits.add(layer, ensure_bias(program, layer), gain.bias, gained.add)
    edits.add(gain.node, gain.weight, "folded", torch.ones_like)
    for layer in gain.readers:
        edits.add(layer, weight_of(layer), gain.weight, scale.mul)


class _Edits:
    """Changes to weights, by user. Users go on sharing a weight only where they change it alike."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.device = program, device
        self.steps: dict[fx.Node, dict[fx.Node, list[tuple[object, Edit]]]] = {}

    def add(self, user: fx.Node, weight: fx.Node, kind: object, edit: Edit) -> None:
        self.steps.setdefault(weight, {}).setdefault(user, []).append((kind, edit))

    def commit(self) -> list[tuple[str, int]]:
        """Returns the name and size of each layer's weight that had to be copied."""
        copies = []
        for weight, by_user in self.steps.items():
            original = self.program.weight(weight)
            alike: dict[tuple[object, ...], list[fx.Node]] = {}
            for user in weight.users:
                alike.setdefault(tuple(kind for kind, _ in by_user.get(user, ())), []).append(user)
            for index, users in enumerate(alike.values()):
                own = weight
                if index:
                    own = self.program.add_weight(str(weight.target), original, self.program.origin(weight))
                    for user in users:
                        user.replace_input_with(weight, infer_node(self.program, own))
                    copies += [(layer_of(users[0]).name, original.nbytes)] if LAYER.has(users[0]) else []
                value = original.to(self.device).float()
                for _, edit in by_user.get(users[0], ()):
                    value = edit(value)
                self.program.set_weight(own, value)
        return copies
