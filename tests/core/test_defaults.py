"""What happens when the user says nothing more: no data, odd data, odd weights, or an ambient mode."""

import contextlib
import copy
import dataclasses
import warnings

import kit
import pytest
import torch
import zoo
from kit import Function
from torch import nn
from torch.profiler import profile

import fxquant as fq
from fxquant.data import own_text

MODES = pytest.mark.parametrize("mode", [lambda config: config, kit.eager], ids=["graph", "eager"])
pytestmark = pytest.mark.filterwarnings("ignore:(refit|gptq|eager)")


def mlp(bias=True):
    return nn.Sequential(nn.Linear(64, 64, bias), nn.ReLU(), nn.Linear(64, 16, bias)).eval()


def quantized(model, config, data=None, **options):
    return fq.quantize(copy.deepcopy(model), config, data, **options)


def wrote_text(model):
    return any("wrote" in event.detail for event in kit.events(model, "calibrate"))


@MODES
def test_with_no_data_a_language_model_calibrates_on_its_own_text(mode):
    model = zoo.model("llama")
    own, plain = (
        quantized(model, mode(c)) if mode is kit.eager else fq.convert(kit.prepare("llama", c))
        for c in (fq.preset("w4a16"), kit.plain("w4a16"))
    )
    unseen = torch.cat(own_text.self_written_windows(model, None, 8, 32, seed=5))
    assert wrote_text(own) and not wrote_text(plain)
    assert zoo.error(own, model, unseen) < 0.8 * zoo.error(plain, model, unseen)
    assert (unseen[:, 0] == model.config.bos_token_id).all() and unseen[:, 1:].min() > 2


def test_text_is_written_only_where_it_is_used_and_gives_way_to_the_users_data():
    assert not wrote_text(fq.convert(kit.prepare("llama", "w8a16")))
    assert not wrote_text(fq.convert(kit.prepare("llama", kit.plain("nvfp4"))))
    prepared, data = kit.prepare("llama", kit.plain("w8a8")), [zoo.tokens(1, 3)]
    assert wrote_text(fq.convert(prepared))
    later, fresh = fq.convert(fq.calibrate(prepared, data)), kit.quantize("llama", kit.plain("w8a8"), data)
    assert not wrote_text(later) and torch.equal(*map(kit.activation_scales, (later, fresh)))


class Masked(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(32, 32), nn.Linear(32, 32), function

    def forward(self, x, mask):
        return self.b(self.function(self.a, x, mask[..., None]))


def attend(a, x, hidden):
    return (a(x) @ x.mT / 32).masked_fill(hidden.mT, -torch.inf).softmax(-1) @ x


@MODES
@pytest.mark.filterwarnings("ignore:The model does not treat")
@pytest.mark.parametrize(
    ("function", "cut"),
    [
        (lambda a, x, mask: a(x * mask), False),
        (lambda a, x, mask: a(x.masked_fill(mask, 0)), True),
        (lambda a, x, mask: attend(a, x, ~mask), False),
        (lambda a, x, mask: attend(a, x, mask), True),
        (lambda a, x, mask: a(x) + mask, None),
        (lambda a, x, mask: a(x * mask).mean(1) + a(x).amax(1), None),
    ],
    ids=["keeps", "hides", "attends", "attends-not", "feature", "reads-all"],
)
def test_only_what_the_model_takes_for_padding_is_left_out(mode, function, cut):
    """`cut` is the mask's value on the places that must go."""
    model, x, mask = Masked(function), torch.randn(4, 12, 32), torch.arange(12) < torch.arange(4, 8)[:, None]
    x = x * torch.where(mask == bool(cut), 3, 1)[..., None]
    result = quantized(model, mode(kit.plain("w8a8")), [(x, mask)])
    kept = x if cut is None else x[mask != cut]
    spans = kit.activation_scales(result) * 255
    assert any(span.item() == pytest.approx((kept.max() - kept.min()).item()) for span in spans)
    if cut is not None:
        assert spans.max() < 0.9 * (x.max() - x.min())


@MODES
def test_pad_ids_that_the_model_reads_are_calibrated_on(mode):
    model, ids = zoo.build("bert"), zoo.tokens(2, 12)
    ids[0, 6:] = 0
    with pytest.warns(fq.FxQuantWarning, match="The model reads them"):
        guessed = quantized(model, mode(kit.plain("w8a8")), [{"input_ids": ids}])
    told = quantized(model, mode(kit.plain("w8a8")), [{"input_ids": ids, "attention_mask": ids >= 0}])
    assert torch.equal(*map(kit.activation_scales, (guessed, told)))


@MODES
@pytest.mark.parametrize(
    ("config", "shape", "place", "value"),
    [
        (fq.preset("w8a8"), (8, 16, 64), (3, 2, 1), 1e5),
        (kit.plain("w8a8"), (8, 16, 64), (0, 0, 0), -300),
        (kit.plain("w8a8"), (1, 1, 128, 64), (0, 0, 5, 5), 1e5),
        (kit.plain("fp8"), (128, 1, 64), (0, 0, 0), 1e7),
        (fq.preset("w8a16", algorithms=["bias_correction"]), (2, 64, 64), (1, 7), 1e6),
    ],
)
def test_a_stray_value_decides_nothing(mode, config, shape, place, value):
    model, data, clean = mlp(), torch.randn(shape), torch.randn(shape[1:])
    usual = zoo.error(quantized(model, mode(config), list(data)), model, clean)
    data[place] = value
    with pytest.warns(fq.FxQuantWarning, match="stray value"):
        assert zoo.error(quantized(model, mode(config), iter(data)), model, clean) < 1.5 * usual


def test_a_loud_feature_and_a_heavy_tail_are_no_strays():
    loud, heavy = torch.randn(8, 16, 64), torch.randn(8, 16, 64) * torch.randn(8, 16, 1).exp()
    loud[..., 3] *= 1000
    for data in (loud, heavy):
        scale = kit.activation_scales(quantized(mlp(), kit.plain("w8a8"), list(data)))[0]
        assert scale.item() == pytest.approx((data.max() - data.min()).item() / 255)


@MODES
@pytest.mark.parametrize("config", [fq.preset("w8a8"), kit.plain("w8a8")], ids=["recipe", "plain"])
def test_a_result_that_its_data_spoiled_is_refused(mode, config):
    model, data = mlp(bias=False), [torch.randn(16, 64) * (1e4 if index == 2 else 1) for index in range(8)]
    with pytest.raises(fq.DataError, match="off the float model.*the layer '0'.*w8a8-dynamic"):
        fq.quantize(model, mode(config), data)
    assert isinstance(model[0], nn.Linear)


@MODES
def test_a_solver_that_its_data_misled_is_refused_by_its_layer(mode):
    data = [torch.randn(16, 64) * (1e4 if index == 1 else 1) for index in range(8)]
    with pytest.raises(fq.DataError, match=r"arises at the layer '\d'.*algorithms=\[\]"):
        fq.quantize(mlp(), mode(fq.preset("w4a16", algorithms=["bias_correction"])), data)


def test_a_range_that_the_model_itself_spoils_is_refused_by_its_layer():
    table = nn.Embedding(200, 64)
    table.weight.data[199] *= 1e5
    model = Function(lambda m, ids: m.body(m.table(ids)), table=table, body=mlp(bias=False))
    with pytest.raises(fq.DataError, match="the layer 'body.0'"):
        fq.quantize(model, kit.plain("w8a8"), [torch.arange(200).view(50, 4)])


@MODES
@pytest.mark.parametrize("scheme", ["w2a16", "static"])
def test_what_a_coarse_format_costs_is_not_refused(mode, scheme):
    static = kit.config(kit.Spec(fq.Dtype.int3), kit.Spec(fq.Dtype.int3), bias=kit.Spec(fq.Dtype.int2))
    config = static if scheme == "static" else fq.preset(scheme)
    model, data = (
        nn.Sequential(mlp(False), nn.Linear(16, 64, False), mlp(False)),
        list(torch.randn(4, 32, 64)),
    )
    assert zoo.error(quantized(model, mode(config), data), model, data[0]) > 0.2


@pytest.mark.parametrize("factor", [1e-7, 1e8])
@pytest.mark.parametrize(
    "scheme", ["w4a16", "w3a16", "mxfp4", "nvfp4", "gguf-q4_0", "gguf-q4_1", "gguf-q6_k", "gguf-q4_k"]
)
def test_weights_of_any_magnitude_cost_the_same(scheme, factor):
    config = kit.config(fq.preset(scheme).global_quant_config.weight)
    model, x = nn.Linear(256, 8, bias=False), torch.randn(32, 256)
    usual = zoo.error(fq.quantize(model, config, example_inputs=x), model, x)
    model.weight.data *= factor
    result = fq.quantize(model, config, example_inputs=x)
    assert zoo.error(result, model, x) < 1.3 * usual and zoo.error(fq.lower(result), model, x) < 1.3 * usual


@pytest.mark.parametrize(
    ("config", "factor", "message"),
    [
        (kit.plain("gguf-q4_1"), 1e8, "too large for float16 scales, which the target 'gguf' needs"),
        (kit.plain("gguf-q8_0"), 1e-7, "too small for float16 scales"),
        (kit.plain("w8a16"), 1e-25, "too small for float32 scales"),
        (kit.config(kit.Spec(fq.Dtype.float16)), 1e8, "too large for float16"),
    ],
)
def test_a_scale_that_cannot_be_widened_is_refused_before_the_work(config, factor, message):
    def scale(step, program):
        for name in program.weights if step == "canonicalize" else ():
            if "layers_1_mlp_up_proj" in name:
                program.weights[name] = program.weights[name] * factor

    with pytest.raises(fq.ConfigError, match=f"layers.1.mlp.up_proj.*{message}"):
        kit.prepare("llama", config, after_pass=scale)


def test_only_a_layer_with_quiet_rows_gets_wider_scales():
    model, x = mlp(bias=False), torch.randn(32, 64)
    model[2].weight.data[:4] = 0
    model[0].weight.data[:32] *= 1e-7
    model[2].weight.data[:, :32] *= 1e6
    result = fq.quantize(model, kit.plain("w4a16", group_size=32), example_inputs=x)
    assert [codes.params.scale.dtype for codes in kit.weights(result).values()] == [
        torch.float32,
        torch.float16,
    ]
    assert zoo.error(result, model, x) < 0.15


@pytest.mark.parametrize("algorithms", [[], None])
def test_a_group_wider_than_its_layer_costs_no_memory(algorithms):
    model, data = mlp(), [torch.randn(80, 64)]
    prepared = fq.prepare(model, fq.preset("w3a16", group_size=2**20, algorithms=algorithms), data[0])
    with profile(profile_memory=True) as recorded:
        huge = fq.convert(fq.calibrate(prepared, data))
    assert max(event.self_cpu_memory_usage for event in recorded.events()) < 1 << 20
    assert kit.same_codes(
        huge, fq.quantize(model, fq.preset("w3a16", group_size=64, algorithms=algorithms), data)
    )


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


AMBIENT = {
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "meta": lambda: torch.device("meta"),
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
}


@MODES
@pytest.mark.parametrize("algorithms", [None, [fq.AdaRoundConfig(iterations=5, granularity="block")]])
def test_ambient_modes_and_inference_tensors_change_nothing(mode, algorithms):
    def made():
        torch.manual_seed(0)
        return nn.Sequential(mlp(), nn.LayerNorm(16), nn.Linear(16, 8)), list(torch.randn(2, 70, 64))

    config = mode(fq.preset("w4a8", algorithms=algorithms))
    model, data = made()
    expected = quantized(model, config, data)
    for name, ambient in AMBIENT.items():
        model, data = made()
        with ambient(), warnings.catch_warnings(action="ignore"):
            result = fq.quantize(model, config, data)
        assert kit.same_codes(result, expected), name
    with torch.inference_mode():
        model, data = made()
    assert kit.same_codes(fq.quantize(model, config, data), expected)


@dataclasses.dataclass
class Planted(fq.Pass):
    """Multiplies the last layer's weight."""

    factor: float
    name = "planted"
    preserves_outputs = True

    def run(self, program, context):
        weight = list(program.calls(torch.ops.aten.linear.default))[-1].args[1]
        program.set_weight(weight, program.weight(weight).float() * self.factor)


@pytest.mark.parametrize(("dtype", "fault"), [(torch.bfloat16, 1.02), (torch.float16, 1.004)])
def test_the_check_of_a_rewrite_in_16_bits_can_fail(dtype, fault):
    config, model = (
        fq.preset("w8a16", algorithms=["cle"]),
        nn.Sequential(mlp(), nn.ReLU(), nn.Linear(16, 64, False)),
    )
    pipeline = fq.pipeline(config).insert(Planted(fault), after="canonicalize")
    with pytest.warns(fq.FxQuantWarning, match="undone"):
        prepared = fq.prepare(model.to(dtype), config, torch.randn(8, 64, dtype=dtype), pipeline=pipeline)
    assert [event.step for event in kit.events(prepared) if "undone:" in event.detail] == ["planted"]
    assert kit.events(prepared, "cle", "changed")
