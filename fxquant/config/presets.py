"""The presets: for each format, the best recipe that we know."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from fxquant.config import quark_names, specs
from fxquant.config.algorithms import AlgoConfig
from fxquant.config.dtypes import Dtype, QSchemeType, QuantizationMode, Role, ScaleType
from fxquant.config.model import Config
from fxquant.config.spec import GroupSize, QuantizationConfig, QuantizationSpec
from fxquant.errors import ConfigError, suggest

Algorithms = str | AlgoConfig | Sequence[str | AlgoConfig | Mapping[str, object]]

_INT8_ROWS = specs.per_channel(Dtype.int8)
_UINT8 = QuantizationSpec(Dtype.uint8)
_FIXED_POINT = QuantizationSpec(Dtype.int8, scale_type=ScaleType.pof2)
_BFLOAT16 = QuantizationSpec(Dtype.bfloat16)
_Q8_0 = specs.per_group(Dtype.int8, 32, scale_type=ScaleType.float16)
_IQ4_NL = specs.per_group(Dtype.iq4, 32, scale_type=ScaleType.float16, signed_scale=True)


def _grouped(dtype: Dtype) -> QuantizationSpec:
    return specs.per_group(dtype, "auto", scale_type=ScaleType.float16)


def _k_quant(dtype: Dtype, group_size: int = 32, scale_type: ScaleType = ScaleType.uint6) -> QuantizationSpec:
    is_signed = dtype.format.is_signed
    return specs.per_group(
        dtype,
        group_size,
        scale_type=scale_type,
        outer_group_size=256,
        float_offset=not is_signed,
        signed_scale=is_signed,
    )


_Q2_K = _k_quant(Dtype.uint2, 16, ScaleType.uint4)
_Q3_K, _Q6_K = _k_quant(Dtype.int3, 16, ScaleType.int6), _k_quant(Dtype.int6, 16, ScaleType.int8)


class _Preset(NamedTuple):
    weight: QuantizationSpec
    inputs: QuantizationSpec | None = None
    tables: QuantizationSpec = _INT8_ROWS  # for the embedding and the head
    target: str | None = None  # whose blocks these are
    has_integer_convolutions: bool = False
    reduce_range_for_onnx: bool = False
    head: QuantizationSpec | None = None  # where it differs from `tables`
    mix: str | None = None
    bias: QuantizationSpec | None = None
    all_operators: bool = False


def _block(element: Dtype) -> _Preset:
    return _Preset(specs.mx(element), specs.mx(element, is_dynamic=True))


def _gguf(weight: QuantizationSpec) -> _Preset:
    return _Preset(weight, tables=_Q8_0, target="gguf")


def _small_gguf(weight: QuantizationSpec, mix: str | None = None) -> _Preset:
    """With the embedding and the head as llama-quantize has them, since they count towards the size."""
    return _Preset(weight, tables=weight, target="gguf", head=_Q6_K, mix=mix)


_PRESETS = {
    "w8a8": _Preset(_INT8_ROWS, _UINT8, has_integer_convolutions=True, reduce_range_for_onnx=True),
    "xint8": _Preset(_FIXED_POINT, _FIXED_POINT, _FIXED_POINT, bias=_FIXED_POINT, all_operators=True),
    "a16w8": _Preset(_INT8_ROWS, QuantizationSpec(Dtype.uint16), all_operators=True),
    "bf16": _Preset(_BFLOAT16, _BFLOAT16, _BFLOAT16, bias=_BFLOAT16),
    "w8a8-dynamic": _Preset(_INT8_ROWS, specs.per_token(Dtype.int8), reduce_range_for_onnx=True),
    "w8a16": _Preset(_INT8_ROWS),
    "w4a16": _Preset(_grouped(Dtype.uint4)),
    "w3a16": _Preset(_grouped(Dtype.uint3)),
    "w2a16": _Preset(_grouped(Dtype.uint2)),
    "w4a8": _Preset(_grouped(Dtype.uint4), specs.per_token(Dtype.int8)),
    "w4a4": _Preset(_grouped(Dtype.uint4), specs.per_token(Dtype.int4, symmetric=False)),
    "fp8": _Preset(QuantizationSpec(Dtype.fp8_e4m3), QuantizationSpec(Dtype.fp8_e4m3)),
    "fp8-dynamic": _Preset(specs.per_channel(Dtype.fp8_e4m3), specs.per_token(Dtype.fp8_e4m3)),
    # A power of two costs a float format no precision, and kernels that take no other scale need not round again.
    "fp8-block": _Preset(
        specs.per_group(Dtype.fp8_e4m3, 128, group_rows=128, scale_type=ScaleType.pof2),
        specs.per_group(Dtype.fp8_e4m3, 128, is_dynamic=True),
    ),
    "mxfp8": _block(Dtype.fp8_e4m3),
    "mxfp6": _block(Dtype.fp6_e2m3),
    "mxfp4": _block(Dtype.fp4),
    "mxint8": _block(Dtype.int8),
    "nvfp4": _Preset(specs.nvfp4(), specs.nvfp4(is_dynamic=True)),
    "gguf-q4_0": _gguf(specs.per_group(Dtype.int4, 32, scale_type=ScaleType.float16, signed_scale=True)),
    "gguf-q4_1": _gguf(specs.per_group(Dtype.uint4, 32, scale_type=ScaleType.float16, float_offset=True)),
    "gguf-q8_0": _gguf(_Q8_0),
    "gguf-mxfp4": _gguf(specs.mx(Dtype.fp4)),
    "gguf-q4_k": _gguf(_k_quant(Dtype.uint4)),
    "gguf-q5_k": _gguf(_k_quant(Dtype.uint5)),
    "gguf-q6_k": _gguf(_Q6_K),
    "gguf-q2_k": _small_gguf(_Q2_K),
    "gguf-q3_k": _small_gguf(_Q3_K),
    "gguf-iq4_nl": _small_gguf(_IQ4_NL),
    "gguf-iq4_xs": _small_gguf(_k_quant(Dtype.iq4, 32, ScaleType.int6)),
    "gguf-q2_k_m": _small_gguf(_Q2_K, "Q2_K_M"),
    "gguf-q3_k_m": _small_gguf(_Q3_K, "Q3_K_M"),
    "gguf-q4_k_m": _small_gguf(_k_quant(Dtype.uint4), "Q4_K_M"),
    "gguf-q5_k_m": _small_gguf(_k_quant(Dtype.uint5), "Q5_K_M"),
}
PRESETS = tuple(_PRESETS)
# A target's presets also go by its consumer's names, such as Q4_K_M, where no other preset has that name.
_SPELLINGS = {
    spelling: name
    for name, own in _PRESETS.items()
    for spelling in (name, name.removeprefix(f"{own.target}-"))
    if own.target and (spelling == name or spelling not in _PRESETS)
}

# Integer convolutions write integers. Without VNNI they sum pairs of products in 16 bits, which only
# 7-bit weights cannot overflow.
_INTEGER_CONVOLUTION = QuantizationConfig(
    input_tensors=_UINT8,
    output_tensors=_UINT8,
    weight=specs.per_channel(Dtype.int8, reduce_range=True),
    bias=specs.per_channel(Dtype.int32),
)


def preset(
    name: str,
    *,
    group_size: GroupSize | None = None,
    algorithms: Algorithms | None = None,
    effort: str | None = None,
    exclude: Sequence[str] | str = (),
    kv_cache: str | QuantizationSpec | None = None,
    tower: str | None = None,
    target: str | None = None,
    all_operators: bool = False,
    eager: bool = False,
) -> Config:
    """Builds the config of a preset, with changes.

    Args:
        name: One of `fq.PRESETS`, one of llama.cpp's names for them such as "Q4_K_M", or a scheme name of Quark.
        group_size: How many weights share a scale. By default the preset decides.
        algorithms: Names and configs of algorithms. `[]` is plain rounding. None is the best known recipe, or plain
            rounding for Quark's names.
        effort: How much time that recipe takes for accuracy: "fast", "default" or "max".
        exclude: Shell patterns for the paths of modules that stay float.
        kv_cache: The format of a language model's KV cache, such as "fp8" or "int8_dynamic", or a spec.
        tower: The scheme for a language model's encoders of pictures and sound. It is "float" (the default), "same",
            or a preset's name.
        target: The format or device that the result is for, such as "onnx". The plan is then fitted to it.
        all_operators: Quantizes around every operator that can take it, and not only around the layers.
        eager: Swaps the layers of the model itself, and traces no graph of it.

    Returns:
        The config.

    Raises:
        ConfigError: The name or an option is unknown, or they contradict each other.
    """
    config = _base(name)
    if eager:  # it sees only the layers
        config = dataclasses.replace(config, all_operators=False)
    if target is not None and config.target not in (None, target):
        raise ConfigError(f"The preset {name!r} is for the target {config.target!r}, not {target!r}.")
    weight = config.global_quant_config.weight
    if group_size is not None and config.target and weight and group_size != weight.group_size:
        raise ConfigError(f"The preset {name!r} has a fixed block size. Leave group_size unset.")
    return adjusted(
        config,
        group_size=group_size,
        algorithms=algorithms,
        effort=effort,
        exclude=exclude,
        kv_cache=kv_cache,
        tower=tower,
        target=target,
        all_operators=all_operators,
        eager=eager,
    )


def adjusted(
    config: Config,
    *,
    group_size: GroupSize | None = None,
    algorithms: Algorithms | None = None,
    effort: str | None = None,
    exclude: Sequence[str] | str = (),
    kv_cache: str | QuantizationSpec | None = None,
    tower: str | None = None,
    target: str | None = None,
    all_operators: bool = False,
    eager: bool = False,
) -> Config:
    """The config with those of the options that are given."""
    changes: dict[str, Any] = {
        "exclude": [*config.exclude, *([exclude] if isinstance(exclude, str) else exclude or ())]
    }
    if group_size is not None:
        changes["global_quant_config"] = _regrouped(config.global_quant_config, group_size)
    if algorithms is not None:
        changes["algo_config"] = algorithms or None
    if effort is not None:
        changes["effort"] = effort
    if kv_cache is not None:
        changes["kv_cache_quant_config"] = _cache_spec(kv_cache)
    if tower is not None:
        rule = _tower_rule(tower, changes.get("global_quant_config", config.global_quant_config))
        changes["role_quant_config"] = config.role_quant_config | {Role.tower: rule}
    if target is not None:
        changes["target"] = target
    if all_operators:
        changes["all_operators"] = all_operators
    if eager:
        changes["quant_mode"] = QuantizationMode.eager_mode
    config = dataclasses.replace(config, **changes)
    config.check_effort()
    return config


def as_config(config: Config | str) -> Config:
    if not isinstance(config, (Config, str)):
        hint = " Wrap it: Config(global_quant_config=...)." if isinstance(config, QuantizationConfig) else ""
        raise ConfigError(
            f"config must be an fq.Config or a preset's name, not {type(config).__name__}.{hint}"
        )
    return preset(config) if isinstance(config, str) else config


def _spelled(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name) if isinstance(name, str) else name


def _base(name: str) -> Config:
    name = _spelled(name)
    floats = {Role.router: QuantizationConfig()}
    if name not in _PRESETS:
        rule = quark_names.scheme(name) if isinstance(name, str) else None
        if rule is None:
            near = suggest(str(name).lower(), dict.fromkeys((*PRESETS, *_SPELLINGS)))
            raise ConfigError(
                f"Unknown preset {name!r}.{near} Allowed values are {', '.join(PRESETS)}, "
                "and Quark's scheme names, such as w_fp8_a_fp8."
            )
        # As in Quark's script: plain rounding, with the head and the embedding in float.
        return Config(rule, role_quant_config={**floats, Role.head: QuantizationConfig()})
    own = _PRESETS[name]
    tables, head = (QuantizationConfig(weight=spec) for spec in (own.tables, own.head or own.tables))
    convolutions = (nn.Conv1d, nn.Conv2d, nn.Conv3d) if own.has_integer_convolutions else ()
    return Config(
        QuantizationConfig(input_tensors=own.inputs, weight=own.weight, bias=own.bias),
        layer_type_quant_config=dict.fromkeys(convolutions, _INTEGER_CONVOLUTION),
        role_quant_config={**floats, Role.embedding: tables, Role.head: head, Role.trunk: head},
        algo_config="auto",
        target=own.target,
        reduce_range_for_onnx=own.reduce_range_for_onnx,
        mix=own.mix,
        all_operators=own.all_operators,
    )


def _regrouped(rule: QuantizationConfig, group_size: GroupSize) -> QuantizationConfig:
    if rule.weight is None or not rule.weight.element.format.is_scaled:
        raise ConfigError("group_size needs a scheme with scaled weights. Leave it unset.")
    weight = dataclasses.replace(
        rule.weight, qscheme=QSchemeType.per_group, ch_axis=-1, group_size=group_size, observer_cls=None
    )
    inputs = rule.input_tensors
    if inputs is not None and inputs.group_size is not None:
        inputs = dataclasses.replace(inputs, group_size=group_size)
    return dataclasses.replace(rule, weight=weight, input_tensors=inputs)


def _tower_rule(tower: str, body: QuantizationConfig) -> QuantizationConfig:
    rules = {"float": QuantizationConfig(), "same": body}
    if not isinstance(tower, str) or not (
        tower in rules or _spelled(tower) in _PRESETS or quark_names.scheme(tower)
    ):
        raise ConfigError(
            f"tower is {tower!r}; allowed values are float, same, and a preset's name, such as w8a16."
        )
    return rules[tower] if tower in rules else _base(tower).global_quant_config


def _cache_spec(kv_cache: str | QuantizationSpec) -> QuantizationSpec:
    if isinstance(kv_cache, QuantizationSpec):
        return kv_cache
    if not isinstance(kv_cache, str) or kv_cache not in quark_names.KV_CACHES:
        allowed = ", ".join(quark_names.KV_CACHES)
        raise ConfigError(f"kv_cache is {kv_cache!r}; allowed values are a QuantizationSpec, {allowed}.")
    return quark_names.KV_CACHES[kv_cache]
