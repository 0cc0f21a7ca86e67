"""Rotations as in QuaRot (Ashkboos et al., 2024): they spread outliers over all channels, and cancel out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, fx

from fxquant.analysis.attention import QueryKeySite, query_key_sites
from fxquant.analysis.residual import NormWeight, ResidualStream, find_streams
from fxquant.analysis.scale_groups import ScaleGroup, find_scale_groups
from fxquant.config.algorithms import RotationConfig
from fxquant.config.dtypes import Role
from fxquant.errors import ConfigError
from fxquant.ir import ops
from fxquant.ir.layers import (
    LAYER,
    add_transforms,
    bias_of,
    ensure_bias,
    first_name,
    kind_of,
    layer_nodes,
    layer_of,
    plan_of,
    takes_activations,
    weight_of,
)
from fxquant.ir.originals import Change, Side, add_change
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.transforms import Rotations
from fxquant.ir.types import infer_node, sample_shape
from fxquant.numerics.hadamard import Rotation, hadamard_transform, online_block, sign_generator

Edit = Callable[[Tensor], Tensor]
Site = TypeVar("Site", ResidualStream, QueryKeySite)


class Rotate(Pass):
    """Rotates what the config asks for, and records it in the program.

    - r1: each residual stream, in the weights that write and read it. Norms' weights are folded into the readers.
    - r2: each head of attention's values, in the weights on both sides.
    - r3: queries and keys, at run time.
    - r4: the input of each other quantized layer, at run time. With `online_r1_rotation`, streams are read so too.
    """

    name = "rotation"
    preserves_outputs = True
    requires = ("annotations", "float")

    def __init__(self, config: RotationConfig) -> None:
        self.config = config

    def run(self, program: Program, context: Context) -> None:
        config, seed, device = self.config, context.config.seed, context.device
        if (config.r3 or config.r4 or config.online_r1_rotation) and not context.config.runs_online_ops:
            raise ConfigError(
                f"The target {context.config.target!r} cannot run online rotations. "
                "Set r3, r4 and online_r1_rotation to False."
            )
        streams = find_streams(program) if config.r1 else []
        online: set[fx.Node] = set()
        if config.online_r1_rotation:
            online, streams = {layer for stream in streams for layer in stream.readers}, []
        streams = self._unobstructed(program, streams)
        made = [self._rotate_streams(program, streams, seed if config.random_r1 else None, device)]

        groups = _value_groups(program) if config.r2 else []
        drawn = sum(stream.width for stream in streams) if config.random_r1 else 0
        made.append(self._rotate_values(program, groups, seed if config.random_r2 else None, drawn, device))
        if config.r3:
            made.append(self._rotate_keys(program))
        if config.r4:
            folded = {layer for stream in streams for layer in stream.readers}
            folded.update(layer for group in groups for layer in group.layers)
            online.update(set(layer_nodes(program)) - folded)
        made.append(self._rotate_inputs(program, sorted(filter(_takes_rotation, online)), device))

        if made := [rotations for rotations in made if rotations.blocks]:
            add_transforms(program, *made)
        else:
            self.record(
                program,
                "fallback",
                "the model",
                "nothing in it could be rotated; r4=True rotates at run time",
            )

    def _unobstructed(self, program: Program, sites: list[Site]) -> list[Site]:
        for site in sites:
            if site.obstacle:
                self.record(program, "skipped", site.name, site.obstacle)
        return [site for site in sites if not site.obstacle]

    def _block(self, program: Program, width: int, subject: str, default: int) -> int:
        size = self.config.rotation_size
        if size is not None and width % size:
            self.record(
                program, "note", subject, f"rotated in blocks of {default}: {size} does not divide {width}"
            )
        return size if size is not None and width % size == 0 else default

    def _rotate_streams(
        self, program: Program, streams: list[ResidualStream], seed: int | None, device: torch.device
    ) -> Rotations:
        blocks, signs = {}, sign_generator(seed)
        for stream in streams:
            block = blocks[first_name(stream.readers)] = self._block(
                program, stream.width, stream.name, stream.width
            )
            for name, size in _rotate_stream(program, stream, block, signs, device):
                self.record(
                    program, "note", name, f"its tie was undone, which adds {size:,} bytes before quantizing"
                )
            self.record(
                program,
                "changed",
                stream.name,
                f"{len(stream.writers)} writers, {len(stream.readers)} readers",
            )
        return Rotations("stream", blocks, seed)

    def _rotate_values(
        self, program: Program, groups: list[ScaleGroup], seed: int | None, offset: int, device: torch.device
    ) -> Rotations:
        blocks, signs = {}, sign_generator(seed, offset)
        for group in groups:
            size = _head_size(group)
            block = blocks[first_name(group.layers)] = self._block(program, size, group.name, size)
            _rotate_heads(program, group, block, signs, device)
            self.record(program, "changed", group.name, f"heads of {size}")
        return Rotations("values", blocks, seed, offset)

    def _rotate_keys(self, program: Program) -> Rotations:
        blocks = {}
        for site in self._unobstructed(program, query_key_sites(program)):
            block = blocks[site.name] = _key_size(site)
            _rotate_queries_and_keys(program, site, block)
            self.record(program, "changed", site.name, "queries and keys, at run time")
        return Rotations("keys", blocks)

    def _rotate_inputs(self, program: Program, layers: list[fx.Node], device: torch.device) -> Rotations:
        blocks = {}
        for node in layers:
            name, quantizer, width = layer_of(node).name, plan_of(node).input, _input_width(node)
            group = quantizer.grid.group_size if quantizer else 0
            default = group if group and width % group == 0 else online_block(width)
            blocks[node] = self._block(program, width, name, default)
            self.record(program, "changed", name, f"its input, at run time, in blocks of {blocks[node]}")
        _rotate_at_run_time(program, blocks, device)
        return Rotations("input", {layer_of(node).name: block for node, block in blocks.items()})


def replay(program: Program, rotations: Rotations) -> list[str]:
    """Makes the rotations again, in another annotated program of the model. Returns the places that it lacks."""
    device = program.device
    signs = sign_generator(rotations.seed, rotations.offset)
    missing = dict(rotations.blocks)

    def block_at(name: str, width: int) -> int | None:
        if name not in rotations.blocks or width % rotations.blocks[name]:
            return None
        missing.pop(name, None)
        return rotations.blocks[name]

    match rotations.site:
        case "stream":
            for stream in find_streams(program):
                if not stream.obstacle and (block := block_at(first_name(stream.readers), stream.width)):
                    _rotate_stream(program, stream, block, signs, device)
        case "values":
            for group in _value_groups(program):
                if block := block_at(first_name(group.layers), _head_size(group)):
                    _rotate_heads(program, group, block, signs, device)
        case "keys":
            for site in query_key_sites(program):
                if not site.obstacle and (block := block_at(site.name, _key_size(site))):
                    _rotate_queries_and_keys(program, site, block)
        case "input":
            layers = filter(_takes_rotation, layer_nodes(program))
            blocks = {n: block for n in layers if (block := block_at(layer_of(n).name, _input_width(n)))}
            _rotate_at_run_time(program, blocks, device)
    return list(missing)


def _value_groups(program: Program) -> list[ScaleGroup]:
    return [group for group in find_scale_groups(program).groups if group.heads is not None]


def _takes_rotation(node: fx.Node) -> bool:
    """Whether the layer's input can be rotated at run time, and something quantized would gain by it."""
    plan, layer = plan_of(node), layer_of(node)
    is_wanted = plan.input is not None or (plan.weight is not None and layer.role is not Role.head)
    is_product = takes_activations(node) and layer.kind in ("linear", "experts")
    return is_wanted and is_product and node.all_input_nodes[0].target is not ops.hadamard


def _head_size(group: ScaleGroup) -> int:
    assert group.heads is not None
    return group.heads.shape[1]


def _key_size(site: QueryKeySite) -> int:
    return sample_shape(site.edges[0][1])[-1]


def _input_width(layer: fx.Node) -> int:
    return sample_shape(layer.args[0])[-1]


def _rotate_stream(
    program: Program, stream: ResidualStream, block: int, signs: torch.Generator | None, device: torch.device
) -> list[tuple[str, int]]:
    """Returns the name and size of each layer's weight that had to be copied."""
    rotation = Rotation(stream.width, block, signs, keeps_ones=stream.has_layer_norm)
    edits = _Edits(program, device)
    for norm in stream.norm_weights:
        _fold_norm_weight(edits, norm, rotation)
    for layer in stream.readers:
        edits.add(layer, weight_of(layer), "read", rotation)
        add_change(layer, _turn("input", rotation))
    for layer in stream.writers:
        axis = {"embedding": -1, "experts": 1}.get(str(kind_of(layer)), 0)
        edits.add(layer, weight_of(layer), "write", functools.partial(rotation, axis=axis))
        add_change(layer, _turn("output", rotation))
        if bias_of(layer) is not None:
            edits.add(layer, bias_of(layer), "write", rotation)
    for constant, axis in stream.constants:
        for user in constant.users:
            edits.add(user, constant, "write", functools.partial(rotation, axis=axis))
    return edits.commit()


def _rotate_heads(
    program: Program, group: ScaleGroup, block: int, signs: torch.Generator | None, device: torch.device
) -> None:
    assert group.source is not None
    size = _head_size(group)
    rotation = Rotation(size, block, signs)
    for weight, _ in group.source.parts:
        value = program.weight(weight).to(device, torch.float32, copy=True)
        value[group.heads] = rotation(value[group.heads], 1)
        program.set_weight(weight, value)
    for weight in set(map(weight_of, group.layers)):
        value = program.weight(weight).to(device).float()
        program.set_weight(weight, rotation(value.unflatten(-1, (-1, size))).flatten(-2))
    for layer in group.source.calls:
        add_change(layer, _turn("output", rotation, group.heads))
    for layer in group.layers:
        add_change(layer, _turn("input", rotation))


def _turn(side: Side, rotation: Rotation, channels: Tensor | None = None) -> Change:
    return Change(side, rotation.signs, None, rotation.block, rotation.mirror is not None, channels)


def _rotate_queries_and_keys(program: Program, site: QueryKeySite, block: int) -> None:
    for reader, value in site.edges:
        rotated = program.insert_before(reader, ops.hadamard, value, block)
        reader.replace_input_with(value, infer_node(program, rotated))


def _rotate_at_run_time(program: Program, blocks: dict[fx.Node, int], device: torch.device) -> None:
    rotated: dict[tuple[fx.Node, int], fx.Node] = {}
    edits = _Edits(program, device)
    for layer, block in blocks.items():
        x = layer.all_input_nodes[0]
        if (x, block) not in rotated:
            rotated[x, block] = infer_node(program, program.insert_before(layer, ops.hadamard, x, block))
        layer.update_arg(0, rotated[x, block])
        edits.add(layer, weight_of(layer), block, functools.partial(hadamard_transform, block=block))
        add_change(layer, _turn("input", Rotation(block, block)))
    edits.commit()


def _fold_norm_weight(edits: _Edits, norm: NormWeight, rotation: Rotation) -> None:
    """Leaves a weight of one, through which a rotation passes."""
    program, device = edits.program, edits.device
    scale = program.weight(norm.weight).to(device).float().flatten()
    moved = None
    if norm.bias is not None:
        shift = program.weight(norm.bias).to(device).float()
        has_biases = all(program.constant(bias_of(layer)) is not None for layer in norm.readers)
        if not has_biases and bool(scale.abs().min() > 1e-3 * scale.abs().max()):
            # No new biases needed.
            edits.add(norm.node, norm.bias, norm.weight, lambda _: rotation(shift / scale))
        else:
            edits.add(norm.node, norm.bias, "folded", torch.zeros_like)
            moved = shift.cpu()
            for layer in norm.readers:
                added = program.weight(weight_of(layer)).to(device).float() @ shift
                edits.add(layer, ensure_bias(program, layer), norm.bias, added.add)
    edits.add(norm.node, norm.weight, "folded", torch.ones_like)
    for layer in norm.readers:
        edits.add(layer, weight_of(layer), norm.weight, scale.mul)
        add_change(layer, Change("input", scale.cpu(), moved))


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
                    if LAYER.has(users[0]):
                        copies.append((layer_of(users[0]).name, original.nbytes))
                value = original.to(self.device).float()
                for _, edit in by_user.get(users[0], ()):
                    value = edit(value)
                self.program.set_weight(own, value)
        return copies
