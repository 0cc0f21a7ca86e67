import dataclasses
import json

import pytest
from torch import nn

import fxquant as fq
from fxquant import Dtype, QSchemeType, QuantizationSpec
from fxquant.config.algorithms import ALGORITHMS

QUARK_SCHEMES = """
w_uint4_per_group_asym w_int4_per_group_sym w_int4_per_group_asym w_int4_per_channel_sym w_uint4_per_channel_asym
w_int8_per_tensor_sym w_int8_per_group_sym w_uint8_per_group_asym w_int8_per_tensor_mse w_int8_per_tensor_percentile
w_mxfp4 w_mxfp6_e2m3 w_mxfp6_e3m2 w_mxfp8 w_mxint8 w_fp8_a_fp8 w_fp8_a_fp8_o_fp8 w_int8_a_int8_per_tensor_sym
w_int8_a_int8_per_tensor_sym_dynamic w_int8_a_int8_per_token_dynamic w_int8_per_channel_a_int8_per_tensor_sym
w_uint8_a_uint8_per_tensor_asym w_mxfp4_a_mxfp4 w_mxfp4_a_mxfp6 w_mxfp4_a_mxfp8 w_mxfp8_a_mxfp8 int4_wo_32
uint4_wo_128 int4_wo_per_channel int4_wa_64 int8 ptpc_fp8 int4_fp8 mxfp4_weight_only mxfp4_fp8 mxfp4_mxfp6_e2m3
mxfp6_e2m3 mxfp6_e3m2 fp4_block16_scale_e4m3
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", [*fq.PRESETS, *QUARK_SCHEMES])
def test_every_scheme_round_trips_through_json(name):
    config = fq.preset(name, exclude=["lm_head"], kv_cache="fp8")
    assert fq.Config.from_json(config.to_json()) == config


def test_rules_and_algorithms_round_trip_through_json():
    rule = fq.DEFAULT_W_FP8_A_FP8_PER_TENSOR_CONFIG
    cached = dataclasses.replace(
        rule, output_tensors=fq.FP8E4M3PerTensorSpec("min_max").to_quantization_spec()
    )
    for name in ALGORITHMS:
        config = fq.Config(
            rule, {nn.Conv2d: rule}, {"*.mlp.*": rule}, {"*k_proj": cached}, algo_config=[name], seed=3
        )
        assert fq.Config.from_json(config.to_json()) == config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1


def test_quarks_long_names_mean_what_they_say():
    rule = fq.preset("w_int8_per_channel_a_int8_per_tensor_sym").global_quant_config
    assert (rule.weight.qscheme, rule.input_tensors.qscheme) == (
        QSchemeType.per_channel,
        QSchemeType.per_tensor,
    )
    assert not rule.input_tensors.is_dynamic and rule.output_tensors is None
    rule = fq.preset("w_int4_per_group_asym", group_size=32).global_quant_config
    assert (rule.weight.dtype, rule.weight.symmetric, rule.weight.group_size) == (Dtype.int4, False, 32)
    rule = fq.preset("w_mxfp4_a_mxfp8").global_quant_config
    assert (rule.weight.element, rule.input_tensors.element, rule.input_tensors.is_dynamic) == (
        Dtype.fp4,
        Dtype.fp8_e4m3,
        True,
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: QuantizationSpec(Dtype.int4, group_size=32), "group_size.*per_group"),
        (lambda: QuantizationSpec(Dtype.int4, qscheme=QSchemeType.per_group), "group_size.*whole number"),
        (lambda: QuantizationSpec(Dtype.int4, qscheme=QSchemeType.per_group, group_size=True), "group_size"),
        (lambda: QuantizationSpec(Dtype.fp8_e4m3, symmetric=False), "symmetric.*only True"),
        (
            lambda: QuantizationSpec(Dtype.int8, fq.PerTensorMSEObserver, qscheme="per_channel"),
            "observer_cls.*per_tensor",
        ),
        (
            lambda: QuantizationSpec(Dtype.int8, fq.PerTensorMSEObserver, is_dynamic=True),
            "observer_cls.*MinMax",
        ),
        (lambda: QuantizationSpec(Dtype.int8, fq.PlaceholderObserver), "observer_cls.*float16"),
        (lambda: QuantizationSpec(Dtype.int8, nn.Linear), "observer_cls.*subclass"),
        (lambda: QuantizationSpec("int7"), "dtype.*int8"),
        (lambda: QuantizationSpec(Dtype.mx), "mx_element_dtype.*fp4"),
        (lambda: QuantizationSpec(Dtype.int8, round_method="up"), "round_method.*half_even, round, floor"),
        (lambda: QuantizationSpec.from_dict({"dtype": "int8", "symetric": True}), "'symetric'.*'symmetric'"),
        (lambda: QuantizationSpec.from_dict({}), "'dtype'"),
        (lambda: fq.Config.from_json('{"global_quant_config": {"wieght": null}}'), "'wieght'.*'weight'"),
        (lambda: fq.Config.from_json("{"), "not valid JSON"),
        (lambda: fq.Config(QuantizationSpec(Dtype.int8)), "QuantizationConfig"),
        (lambda: fq.QuantizationConfig(weight=fq.Int8PerTensorSpec()), "to_quantization_spec"),
        (lambda: fq.preset("w4a61"), "'w4a16'"),
        (lambda: fq.preset("mx9"), "nearest"),
        (lambda: fq.preset("w4a16", algorithms=["gtpq"]), "'gptq'"),
        (lambda: fq.preset("w4a16", algorithms=["gptq", "qronos"]), "only one"),
        (lambda: fq.preset("w4a16", kv_cache="fp7"), "kv_cache.*fp8"),
        (lambda: fq.preset("w4a16", group_size=0), "group_size"),
        (lambda: fq.preset("w4a16", target="tpu"), "target.*onnx"),
        (lambda: fq.preset("gguf-q4_0", target="onnx"), "gguf"),
        (lambda: fq.GPTQConfig(static_groups=False), "static_groups"),
        (lambda: fq.SmoothQuantConfig(alpha=2), "alpha.*0 to 1"),
    ],
)
def test_nonsense_is_refused_with_the_field_and_what_is_allowed(build, message):
    with pytest.raises(fq.ConfigError, match=message):
        build()


def test_quarks_algorithm_files(tmp_path):
    def load(**fields):
        (tmp_path / "a.json").write_text(json.dumps(fields), encoding="utf-16")
        return fq.load_quant_algo_config_from_file(tmp_path / "a.json")

    entry = {"prev_op": "norm", "layers": ["q"], "inp": "q", "condition": "1 / 0", "has_kwargs": True}
    smooth = load(
        name="smooth", scaling_layers=[entry], model_decoder_layers="model.layers", num_attention_heads=4
    )
    assert isinstance(smooth, fq.SmoothQuantConfig) and smooth.alpha == 1
    quarot = load(name="quarot", random=True, r3=False)
    assert (quarot.r1, quarot.r2, quarot.r3, quarot.r4, quarot.random_r2) == (True, True, False, True, True)
    with pytest.raises(fq.ConfigError, match="'damp'.*damp_percent"):
        load(name="gptq", damp=0.1)
