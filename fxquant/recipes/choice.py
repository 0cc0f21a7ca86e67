"""Which algorithms a config stands for on a program. A preset's follow from the planned grids."""

from __future__ import annotations

from fxquant.config.algorithms import (
    AlgoConfig,
    AutoSmoothQuantConfig,
    BalanceConfig,
    DistillConfig,
    LearnedTransformConfig,
    RangeSearchConfig,
    RefitConfig,
    RotationConfig,
)
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.ir.layers import Quantizer, kind_of, layer_nodes, layer_of, plan_of
from fxquant.ir.program import Program

# Wins back more than the eighth bit, needs no data, and costs 32 float products for each input value.
_SMALL_ROTATION = RotationConfig(r1=False, r2=True, r4=True, rotation_size=32)
_TUNING_STEPS = 300


def algorithms_for(annotated: Program, config: Config, *, has_data: bool = True) -> list[AlgoConfig]:
    """Those that will run, unless they are found not to pay."""
    if config.algo_config != "auto":
        return config.algorithms
    return [*fixed_algorithms(annotated, config), *best_algorithms(annotated, config, has_data=has_data)]


def uses_data(annotated: Program, config: Config) -> bool:
    """Whether the config's algorithms would use calibration data, given some."""
    return any(algorithm.uses_data for algorithm in algorithms_for(annotated, config))


def fixed_algorithms(annotated: Program, config: Config) -> list[AlgoConfig]:
    """What a preset runs before `best_algorithms`, and never undoes."""
    plans = [plan_of(node) for node in layer_nodes(annotated) if kind_of(node) == "linear"]
    pairs = [(plan.input, plan.weight) for plan in plans if plan.input and plan.weight]
    # ONNX Runtime's fast kernel needs 7-bit weights.
    is_narrow = annotated.signature.is_file and any(x.is_dynamic and w.grid.reduce_range for x, w in pairs)
    # A short text's vector is mostly that of its special tokens, whose outliers set the scales.
    is_exposed = annotated.metadata.in_embedder and any(
        x.grid.format.is_integer and x.grid.format.bits == 8 for x, _ in pairs
    )
    return [_SMALL_ROTATION] if _adds_operators(config) and (is_narrow or is_exposed) else []


def best_algorithms(annotated: Program, config: Config, *, has_data: bool) -> list[AlgoConfig]:
    """What measures best for the planned grids and the effort; docs/algorithms.md has the reasons."""
    usual = _usual_algorithms(annotated, config, has_data=has_data)
    if not has_data or config.effort == "default":
        return usual
    if config.effort == "fast":
        return [RefitConfig(sweeps=0) if isinstance(a, RefitConfig) else a for a in usual]
    weights = [plan.weight for plan in map(plan_of, layer_nodes(annotated)) if plan.weight]
    if not any(weight.grid.format.bits <= 8 for weight in weights):
        return usual
    others = [algorithm for algorithm in usual if not isinstance(algorithm, RefitConfig)]
    if config.quant_mode is QuantizationMode.eager_mode:  # it has no gradients of the output
        return [*others, RefitConfig(sweeps=4)]
    inputs = [plan_of(node).input for node in layer_nodes(annotated) if kind_of(node) == "linear"]
    if any(own and own.is_dynamic and own.grid.format.bits < 6 for own in inputs):
        others.append(LearnedTransformConfig())
    return [*others, RefitConfig(fisher=True, steps=_TUNING_STEPS), DistillConfig()]


def _usual_algorithms(annotated: Program, config: Config, *, has_data: bool) -> list[AlgoConfig]:
    layers = list(layer_nodes(annotated))
    body = [node for node in layers if not layer_of(node).role] or layers
    plans = [plan_of(node) for node in body]
    is_coarse = any(plan.weight.grid.format.bits < 8 for plan in plans if plan.weight)
    without_data: list[AlgoConfig] = [RangeSearchConfig()] if is_coarse else []
    inputs = [plan.input for plan in plans if plan.input and plan.input.grid.format.bits <= 8]
    if not inputs:
        # Beside 16-bit integers, the weights' rounding is all of the loss, and the ranges need data anyway.
        is_worthwhile = is_coarse or any(plan.input and plan.input.grid.format.is_integer for plan in plans)
        return [RefitConfig()] if has_data and is_worthwhile else without_data
    if 2 * sum(layer_of(node).kind == "conv" for node in body) > len(body):
        has_one_scale = any(plan.weight.grid.scope == "tensor" for plan in plans if plan.weight)
        balancing = [BalanceConfig()] if has_one_scale and _narrowest(inputs).grid.format.is_integer else []
        # Anything between two convolutions would take the values out of the integers.
        return [*balancing, RangeSearchConfig(), RefitConfig()] if has_data else without_data
    rewrites = _rewrites_for(inputs, annotated, config, has_data=has_data)
    if not has_data:
        return [*rewrites, *without_data]
    is_fine = not is_coarse and _narrowest(inputs).grid.format.is_integer and _are_dynamic(inputs)
    return rewrites if is_fine else [*rewrites, RefitConfig()]


def _rewrites_for(
    inputs: list[Quantizer], program: Program, config: Config, *, has_data: bool
) -> list[AlgoConfig]:
    format, is_static = _narrowest(inputs).grid.format, not _are_dynamic(inputs)
    is_language_model = program.signature.is_causal_lm or program.metadata.in_language_model
    rotates = format.bits < 6 or (is_static and format.is_integer and is_language_model)
    rewrites: list[AlgoConfig] = []
    if rotates and _adds_operators(config) and (has_data or format.is_integer):
        rewrites.append(RotationConfig(online_r1_rotation=True, r4=True))
    elif rotates and format.is_integer:
        rewrites.append(RotationConfig(r2=True))
    # A float's error is relative, so scaling a channel helps only where a rotation or a block mixes it.
    if has_data and (format.is_integer or format.bits < 6):
        # Dynamic 8-bit schemes lose little as they are, and without run-time operators every exporter takes them.
        needs_help = (format.bits < 8 or is_static) and not config.all_operators
        rewrites.append(AutoSmoothQuantConfig(wide_search=True, online_scales=None if needs_help else False))
    return rewrites


def _adds_operators(config: Config) -> bool:
    """In a fully integer graph the value before a new operator is rounded too, so nothing is gained."""
    return config.runs_online_ops and not config.all_operators


def _narrowest(quantizers: list[Quantizer]) -> Quantizer:
    return min(quantizers, key=lambda quantizer: quantizer.grid.format.bits)


def _are_dynamic(quantizers: list[Quantizer]) -> bool:
    return all(quantizer.is_dynamic for quantizer in quantizers)
