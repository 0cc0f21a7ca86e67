"""Fits the plans to the export format before any work is done: what it cannot hold is adjusted or refused."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx

from fxquant.analysis import checkpoint_limits as limits
from fxquant.analysis import ggml
from fxquant.analysis.checkpoint_limits import Scheme
from fxquant.analysis.quantizers import HALF_SCALES
from fxquant.analysis.serving import fused_sets, tensor_parallel_notice
from fxquant.config.algorithms import BiasCorrectionConfig, RotationConfig, ScalingConfig
from fxquant.config.dtypes import Dtype, Role, ScaleType
from fxquant.config.model import Config
from fxquant.errors import ConfigError, warn
from fxquant.ir.layers import (
    CACHE,
    PLAN,
    SCALE_GROUP,
    LayerPlan,
    Quantizer,
    bias_of,
    layer_nodes,
    layer_of,
    plan_of,
    takes_bias,
    weight_of,
)
from fxquant.ir.program import Program
from fxquant.ir.runner import Context, Pass
from fxquant.ir.types import dtype_of, sample_shape
from fxquant.numerics.grid import Grid
from fxquant.numerics.observers import MinMaxObserver

_LEAST_GROUP = 16


class FitTarget(Pass):
    name = "fit_target"

    def run(self, program: Program, context: Context) -> None:
        config = context.config
        if (
            config.target is None and program.metadata.hf_config is not None
        ):  # it may be exported to any format
            _share_scales(program, limits.shares_scale)
        if config.target not in ("gguf", *limits.CHECKPOINTS):
            return
        fitting = _Fitting(program, config.target)
        fitting.refuse_online_rewrites(config)
        if program.metadata.hf_config is None:
            detail = f"it is fitted to {config.target}, but only a transformers model can be exported so"
            self.record(program, "fallback", "the model", detail)
        if config.target == "gguf":
            fitting.fit_gguf()
        else:
            fitting.fit_checkpoint()
        for detail, names in fitting.changes.items():
            subject = ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more layers"
            self.record(program, "fallback", subject, detail)
        for detail in fitting.notes:
            self.record(program, "note", "the model", detail)


class _Fitting:
    def __init__(self, program: Program, target: str) -> None:
        self.program, self.target = program, target
        self.caches = [q for node in program.graph.nodes if CACHE.has(node) and (q := plan_of(node).output)]
        self.changes: dict[str, list[str]] = {}  # the layers that each adjustment was made to
        self.notes: list[str] = []

    @property
    def planned(self) -> list[fx.Node]:
        plans = ((node, plan_of(node)) for node in layer_nodes(self.program))
        return [node for node, plan in plans if plan.weight or plan.bias or plan.output or any(plan.inputs)]

    def refuse(self, subject: str, reason: str, way_out: str) -> NoReturn:
        raise ConfigError(f"The target {self.target!r} cannot hold {subject}: {reason}. {way_out}")

    def change(self, node: fx.Node, plan: LayerPlan, detail: str) -> None:
        PLAN.set(node, plan)
        self.changes.setdefault(detail, []).append(_name(node))

    def refuse_online_rewrites(self, config: Config) -> None:
        for algorithm in config.algorithms:
            options = {RotationConfig: ("r3", "r4", "online_r1_rotation"), ScalingConfig: ("online_scales",)}
            online = [
                name
                for kind, names in options.items()
                for name in names
                if isinstance(algorithm, kind) and getattr(algorithm, name)
            ]
            if online:
                self.refuse(
                    f"{algorithm.name} with {' and '.join(online)}",
                    "that adds operators, and the consumer runs the original architecture",
                    f"Set {'=False, '.join(online)}=False, or choose the target 'cpu' or 'onnx'.",
                )
            unbiased = [node for node in self.planned if takes_bias(node) and bias_of(node) is None]
            if isinstance(algorithm, BiasCorrectionConfig) and unbiased:
                reason = f"{_name(unbiased[0])} has no bias in the original architecture"
                self.refuse(algorithm.name, reason, "Leave it out, or choose the target 'cpu' or 'onnx'.")

    def fit_gguf(self) -> None:
        config = self.program.metadata.hf_config
        if config and (reason := ggml.model_objection(config, self.program.signature.is_causal_lm)):
            self.refuse("this model", reason, "Choose a preset such as 'w4a16', and another format.")
        if reason := ggml.carried_objection(self.program.carried.tensors):
            self.refuse("this model", reason, "Choose a checkpoint format, or save the model without them.")
        if self.caches:
            way_out = "Leave kv_cache unset, and start llama.cpp with --cache-type-k and --cache-type-v."
            self.refuse("a quantized KV cache", "the file describes only weights", way_out)
        for node in self.planned:
            plan = plan_of(node)
            if plan.weight is None or plan.output or any(plan.inputs):
                reason = "the file describes only weights"
                self.refuse(f"the activations of {_name(node)}", reason, "Choose a gguf-* preset.")
            self._fit_ggml_type(node, plan, plan.weight)
        self._refuse_if_all_float("its types need rows that are a multiple of 32 long")

    def _fit_ggml_type(self, node: fx.Node, plan: LayerPlan, quantizer: Quantizer) -> None:
        shape, grid = sample_shape(weight_of(node)), quantizer.grid
        if len(shape) != 2:  # not a layer of any architecture that is exported
            return
        native = ggml.native_type(grid)
        name = native or ggml.integer_type(grid)
        if name is None:
            reason = f"no type has room for {grid.describe()}; the types are {', '.join(ggml.TYPES)}"
            self.refuse(f"the weight of {_name(node)}", reason, "Choose a gguf-* preset.")
        if shape[1] % ggml.BLOCK:
            self.change(node, LayerPlan(), f"stays float: rows of {shape[1]} are no multiple of {ggml.BLOCK}")
        elif name in ggml.K_FALLBACKS and shape[1] % ggml.SUPER_BLOCK:
            fallback = ggml.K_FALLBACKS[name]
            detail = (
                f"{fallback} in place of {name}: rows of {shape[1]} are no multiple of {ggml.SUPER_BLOCK}"
            )
            self.change(node, dataclasses.replace(plan, weight=Quantizer(ggml.TYPES[fallback])), detail)
        elif native is None:
            detail = f"{name} in place of {grid.describe()}, which GGUF does not have"
            self.change(node, dataclasses.replace(plan, weight=Quantizer(ggml.TYPES[name])), detail)

    def fit_checkpoint(self) -> None:
        has_zero_points = any((grid := _scheme(node).weight) and not grid.symmetric for node in self.planned)
        reasons = {node: why for node in self.planned if (why := self._stays_float(node, has_zero_points))}
        for node, why in reasons.items():
            self.change(node, LayerPlan(), f"stays float: {why}")
        self._refuse_if_all_float(statistics.mode(reasons.values() or [""]))
        self._make_groups_whole()
        for node in self.planned:
            self._fit_grids(node)
        self._unify_fused_layers()
        for node in self.planned:
            if reason := limits.scheme_objection(
                self.target, _scheme(node), sample_shape(weight_of(node))[-2:]
            ):
                self.refuse(_name(node), reason, "Choose another scheme for it, or exclude it.")
        experts = {_name(n): _scheme(n) for n in layer_nodes(self.program) if layer_of(n).kind == "experts"}
        if reason := limits.experts_objection(self.target, experts):
            self.refuse("these experts", reason, "Give them the same rule.")
        if self.caches and (reason := limits.cache_objection(self.target, self.program, self.caches)):
            self.refuse("this KV cache", reason, "Or leave kv_cache unset.")
        _share_scales(self.program, lambda grid: limits.is_nvfp4(grid) or grid.scope == "tensor")
        self._announce_serving()

    def _stays_float(self, node: fx.Node, has_zero_points: bool) -> str | None:
        layer = layer_of(node)
        if layer.kind == "matmul":
            self.refuse(
                layer.name, "it has no quantized attention", "Remove the rule for the attention role."
            )
        reason = limits.float_reason(self.target, node, has_zero_points)
        return reason or limits.module_objection(self.program, node)

    def _refuse_if_all_float(self, reason: str) -> None:
        if (
            not self.caches
            and all(layer_of(node).role is Role.head for node in self.planned)
            and self.changes
        ):
            self.refuse("this model's layers", reason, "Choose another format.")

    def _make_groups_whole(self) -> None:
        matrices = {
            node: (grid, sample_shape(weight_of(node))[-1])
            for node in self.planned
            if (grid := _scheme(node).weight)
        }
        for grid, size in limits.whole_group_sizes(matrices.values()).items():
            widths = {node: width for node, (other, width) in matrices.items() if other == grid}
            odd = next(node for node, width in widths.items() if width % grid.group_size)
            reason = f"{grid.group_size} does not divide the {widths[odd]} inputs of {_name(odd)}"
            if size < _LEAST_GROUP:
                fitting = [str(n) for n in range(_LEAST_GROUP, 257) if math.gcd(*widths.values()) % n == 0]
                way_out = f", or use a group_size of {', '.join(fitting)}" if fitting else ""
                self.refuse("a short last group", reason, f"Exclude that layer{way_out}.")
            for node in widths:
                plan = plan_of(node)
                assert plan.weight is not None
                whole = dataclasses.replace(plan.weight.grid, group_size=size)
                self.change(node, _with_grid(plan, whole), f"groups of {size}: {reason}")

    def _fit_grids(self, node: fx.Node) -> None:
        plan, shape = plan_of(node), sample_shape(weight_of(node))
        if plan.weight is None:
            return
        grid = plan.weight.grid
        if len(shape) == 3 and grid.format.is_integer and not grid.symmetric and self.target != "quark":
            signed = Dtype[grid.element.name.removeprefix("u")]
            symmetric = dataclasses.replace(grid, element=signed, symmetric=True, float_offset=False)
            self.change(
                node,
                plan := _with_grid(plan, symmetric),
                "symmetric: transformers cannot load experts' zero points",
            )
        # Loaders keep scales in the model's dtype, which would round any others a second time.
        if scale_type := HALF_SCALES.get(dtype_of(weight_of(node))):
            weight, *inputs = (_with_scale_type(q, scale_type) for q in (plan.weight, *plan.inputs))
            PLAN.set(node, dataclasses.replace(plan, weight=weight, inputs=tuple(inputs)))

    def _unify_fused_layers(self) -> None:
        def precision(node: fx.Node) -> tuple[float, ...]:
            weight, inputs, _ = _scheme(node)
            bits = (grid.format.bits if grid else torch.inf for grid in (weight, inputs and inputs.grid))
            return (*bits, -(weight.group_size or torch.inf) if weight else 0)

        for nodes in fused_sets(self.program):
            finest = max(nodes, key=precision)
            for node in nodes:
                if _scheme(node)[:2] != _scheme(finest)[:2]:
                    detail = f"takes {_scheme(finest)}, as servers fuse it with a layer that has them"
                    self.change(node, plan_of(finest), detail)
        self._refuse_if_all_float("servers fuse each with a layer that stays float")

    def _announce_serving(self) -> None:
        objections = [limits.vllm_objection(self.target, scheme) for scheme in map(_scheme, self.planned)]
        objections += map(limits.vllm_cache_objection, self.caches)
        notices = [(f"{objection}.", True) for objection in dict.fromkeys(objections) if objection]
        groups = {n: grid.group_size for n in self.planned if (grid := _scheme(n).weight) and grid.group_size}
        for text, is_warning in filter(None, (*notices, tensor_parallel_notice(self.program, groups))):
            self.notes.append(text)
            if is_warning:
                warn(text)


def _name(node: fx.Node) -> str:
    return str(layer_of(node).name)


def _scheme(node: fx.Node) -> Scheme:
    def unobserved(quantizer: Quantizer | None) -> Quantizer | None:
        return quantizer and dataclasses.replace(quantizer, observer_cls=MinMaxObserver)

    plan = plan_of(node)
    weight = limits.matrix_grid(plan.weight.grid, len(sample_shape(weight_of(node)))) if plan.weight else None
    return Scheme(weight, unobserved(plan.input), unobserved(plan.output))


def _with_grid(plan: LayerPlan, grid: Grid) -> LayerPlan:
    assert plan.weight is not None
    return dataclasses.replace(plan, weight=dataclasses.replace(plan.weight, grid=grid))


def _with_scale_type(quantizer: Quantizer | None, scale_type: ScaleType) -> Any:
    if quantizer is None or quantizer.is_dynamic or quantizer.grid.scale_type not in limits.FLOAT_SCALES:
        return quantizer
    return dataclasses.replace(quantizer, grid=dataclasses.replace(quantizer.grid, scale_type=scale_type))


def _share_scales(program: Program, is_shared: Callable[[Grid], bool]) -> None:
    """A fused layer has room for one tensor-wide scale, so its parts must be rounded under one."""
    for nodes in fused_sets(program):
        grid, *others = {_scheme(node).weight for node in nodes}
        if grid and not others and is_shared(grid):
            for node in nodes:
                SCALE_GROUP.set(node, _name(nodes[0]))
