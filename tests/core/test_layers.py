"""Every kind of layer, format and tensor, in graph mode and in eager mode."""

import copy
import dataclasses

import kit
import pytest
import torch
import zoo
from kit import Function, Spec
from torch import nn
from torch.nn import functional as F

import fxquant as fq
from fxquant import Dtype

ROWS = Spec(Dtype.int8, qscheme="per_channel", ch_axis=0)
MODES = pytest.mark.parametrize("mode", [lambda config: config, kit.eager], ids=["graph", "eager"])


def rounded(x, axes, highest=127):
    scale = x.abs().amax(dim=axes, keepdim=True) / highest
    return (x / scale).round() * scale


@MODES
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(8, 6), (2, 3, 8)),
        (nn.Conv1d(4, 6, 3, padding="same"), (2, 4, 9)),
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
        (nn.Conv3d(2, 3, 2), (2, 2, 4, 5, 6)),
        (nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1), (2, 4, 5, 5)),
        (nn.ConvTranspose3d(2, 3, 2), (2, 2, 3, 4, 5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_layer_computes_what_naive_rounding_does(layer, shape, mode):
    x, naive = torch.randn(shape), copy.deepcopy(layer)
    outputs = int("Transpose" in type(layer).__name__)
    naive.weight.data = rounded(
        layer.weight.data, [axis for axis in range(layer.weight.dim()) if axis != outputs]
    )
    quantized = fq.quantize(
        nn.Sequential(copy.deepcopy(layer)), mode(kit.config(ROWS, Spec(Dtype.int8))), [x]
    )
    assert torch.allclose(quantized(x), naive(rounded(x, list(range(x.dim())))), atol=1e-5)


@MODES
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_tables_are_quantized_only_where_a_rule_says_so(kind, mode):
    model, ids = nn.Sequential(kind(20, 8), nn.Linear(8, 4)), torch.randint(20, (3, 5))
    assert list(kit.weights(fq.quantize(copy.deepcopy(model), mode(kit.config(ROWS)), [ids]))) == ["1"]
    rule, naive = fq.QuantizationConfig(weight=ROWS), copy.deepcopy(model)
    naive[0].weight.data = rounded(model[0].weight.data, 1)
    quantized = fq.quantize(model, mode(fq.Config(layer_type_quant_config={kind: rule})), [ids])
    assert torch.allclose(quantized(ids), naive(ids), atol=1e-6)


@MODES
def test_outputs_and_biases(mode):
    layer, x = nn.Linear(8, 6), torch.randn(5, 8)
    config = kit.config(outputs=Spec(Dtype.int8, is_dynamic=True), bias=Spec(Dtype.int16))
    expected = rounded(F.linear(x, layer.weight, rounded(layer.bias, 0, 32767)), [0, 1])
    assert torch.allclose(fq.quantize(nn.Sequential(layer), mode(config), [x])(x), expected, atol=1e-6)


def test_an_int32_bias_takes_the_accumulators_scale_and_survives_a_dead_channel():
    layer, x = nn.Linear(8, 6), torch.randn(5, 8)
    config = kit.config(ROWS, Spec(Dtype.uint8), bias=Spec(Dtype.int32))
    quantized = fq.quantize(layer, config, [x])
    product = kit.activation_scales(quantized) * kit.weights(quantized)["weight"].params.scale.flatten()
    assert any(torch.equal(product, tensor) for tensor in quantized.state_dict().values())
    layer.weight.data[0] = 0
    quantized = fq.quantize(layer, config, [x])
    assert not kit.events(quantized, "freeze", "skipped") and zoo.error(quantized, layer, x) < 0.02


def test_static_activations_per_channel_and_the_refusal_of_a_varying_axis():
    layer, x = nn.Linear(8, 4), torch.randn(2, 5, 8) * torch.logspace(-2, 2, 8)
    spec = Spec(Dtype.int8, qscheme="per_channel", ch_axis=-1)
    assert torch.allclose(
        fq.quantize(layer, kit.config(inputs=spec), [x])(x), layer(rounded(x, [0, 1])), atol=1e-4
    )
    with pytest.raises(fq.ConfigError, match="varies from call to call"):
        fq.prepare(layer, kit.config(inputs=dataclasses.replace(spec, ch_axis=1)), x)


@MODES
@pytest.mark.parametrize("dtype", [dtype for dtype in Dtype if dtype not in (Dtype.mx, Dtype.iq4)])
def test_every_dtype_is_stored_at_its_width_and_runs_lowered(dtype, mode):
    model, x = nn.Sequential(nn.Linear(64, 16)), torch.randn(5, 64)
    quantized = fq.quantize(copy.deepcopy(model), mode(kit.config(Spec(dtype), Spec(dtype))), [x])
    assert kit.weights(quantized)["0"].packed.nbytes == 64 * 16 * dtype.format.bits // 8
    assert zoo.error(quantized, model, x) < 4 / 2 ** min(dtype.format.mantissa_bits + 1, 12)
    lowered = fq.lower(quantized)
    assert zoo.error(lowered, quantized, x) < 0.02
    expected = "kernel" if dtype.format.bits <= 8 else "simulation"
    assert [event.outcome for event in kit.events(lowered, "lower")] == [expected]


LAYERS_ONLY = [name for name in fq.PRESETS if not (name.startswith("gguf") or fq.preset(name).all_operators)]


@pytest.mark.parametrize("scheme", LAYERS_ONLY)
def test_graph_mode_and_eager_mode_give_the_same_codes(scheme):
    config, data = kit.plain(scheme), zoo.data("llama")
    graph, eager = (
        kit.quantize("llama", config, data),
        fq.quantize(zoo.build("llama"), kit.eager(config), data),
    )
    assert kit.same_codes(graph, eager) and zoo.error(eager, graph, data[0]) < 0.01
    assert fq.inspect(eager).quantized_fraction == pytest.approx(fq.inspect(graph).quantized_fraction)


@pytest.mark.parametrize("name", ["gemma", "opt", "gpt2", "mixtral", "bert", "vit", "t5"])
def test_eager_mode_agrees_with_graph_mode_across_the_zoo(name):
    config, model = kit.plain("w4a8"), zoo.build(name)
    eager = fq.quantize(model, kit.eager(config), zoo.data(name))
    assert (
        eager is model and zoo.error(copy.deepcopy(eager), kit.quantize(name, config), zoo.batch(name)) < 0.02
    )
    assert fq.inspect(eager).quantized_fraction > 0.9


@pytest.mark.parametrize("algorithm", ["gptq", "qronos"])
def test_solvers_agree_between_the_modes(algorithm):
    model, data = (
        nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)),
        [torch.randn(64, 32) for _ in range(3)],
    )
    config = fq.preset("w4a8", algorithms=[algorithm])
    assert kit.same_codes(fq.quantize(model, config, data), fq.quantize(model, kit.eager(config), data))


@MODES
def test_attention_projections_that_are_used_functionally(mode):
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 5, 32)
    quantized = fq.quantize(copy.deepcopy(model), mode(kit.plain("w8a16")), [x])
    assert len(kit.weights(quantized)) == 4 and fq.inspect(quantized).quantized_fraction > 0.94
    assert 0 < zoo.error(quantized, model, x) < 0.01


def test_an_eager_layer_shows_its_weight_and_bias_at_every_stage():
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 5, 32)
    quantized = fq.quantize(copy.deepcopy(model), kit.eager(kit.plain("w8a8")), [x])
    lowered = fq.lower(quantized)
    assert torch.equal(lowered.linear1.weight.tensor(), quantized.linear1.weight.tensor())
    assert torch.equal(lowered.linear1.bias, quantized.linear1.bias)
    assert zoo.distance(lowered.linear1.bias, model.linear1.bias.detach()) < 1e-3
    assert zoo.error(lowered, model, x) < 0.02


def test_cross_attention_splits_its_packed_projection():
    model = Function(
        lambda m, q, kv: m.attn(q, kv, kv)[0], attn=nn.MultiheadAttention(32, 4, batch_first=True)
    ).eval()
    inputs = (torch.randn(2, 5, 32), torch.randn(2, 7, 32))
    quantized = fq.quantize(model, kit.plain("w8a8"), [inputs])
    assert len(kit.weights(quantized)) == 3 and zoo.error(quantized, model, inputs) < 0.05


@pytest.mark.parametrize("name", ["llama", "gemma", "bert"])
def test_attentions_products_are_quantized_on_request(name):
    rule = fq.QuantizationConfig(input_tensors=Spec(Dtype.fp8_e4m3))
    quantized = kit.quantize(name, fq.Config(role_quant_config={fq.Role.attention: rule}))
    assert [layer.inputs for layer in fq.inspect(quantized).layers if layer.kind == "matmul"] == [
        "static fp8_e4m3 per tensor"
    ] * 4
    assert 0 < zoo.error(quantized, zoo.model(name), zoo.batch(name)) < 0.1


EXPERT_USES = {
    "bmm": lambda m, x: torch.bmm(x.expand(4, -1, -1), m.w.mT),
    "grouped": lambda m, x: torch._grouped_mm(
        x.repeat(4, 1), m.w.mT, (torch.arange(1, 5) * x.shape[0]).int()
    ),
    "linear": lambda m, x: torch.stack([F.linear(x, m.w[e]) for e in range(4)]),
    "gathered": lambda m, x: torch.bmm(m.w[x[:, :4].argmax(dim=1)], x[..., None]),
    "einsum": lambda m, x: torch.einsum("tk,enk->etn", x, m.w),
}


@MODES
@pytest.mark.parametrize("use", EXPERT_USES)
def test_each_expert_gets_its_own_scale(use, mode):
    dtype = torch.bfloat16 if use == "grouped" else torch.float32
    weight = (torch.randn(4, 32, 64) * torch.logspace(-3, 0, 4)[:, None, None]).to(dtype)
    model, x = Function(EXPERT_USES[use], w=weight), torch.randn(8, 64, dtype=dtype)
    quantized = fq.quantize(copy.deepcopy(model), mode(kit.config(Spec(Dtype.int8))), [x])
    values = torch.cat([codes.dequantize().reshape(-1, 32, 64) for codes in kit.weights(quantized).values()])
    assert (
        torch.allclose(values, rounded(weight.float(), [1, 2]))
        and fq.inspect(quantized).quantized_fraction == 1
    )
    assert zoo.error(quantized, model, x) < 0.02


def test_experts_that_stay_float_do_not_look_like_success():
    model = Function(
        lambda m, x: (m.fc(x)[:, None, None] * m.w).sum(dim=-1),
        fc=nn.Linear(64, 64),
        w=torch.randn(4, 32, 64),
    )
    with pytest.warns(fq.FxQuantWarning, match="w .stays float"):
        assert (
            fq.inspect(fq.quantize(model, "w8a16", example_inputs=torch.randn(2, 64))).quantized_fraction
            < 0.4
        )


def sorted_experts(m, x):
    choice, order = m.router(x).argmax(dim=1).sort()
    ends = (choice[:, None] <= torch.arange(4)).sum(dim=0).int()
    return torch.ops.fxquant.expert_linear(x[order], m.w, ends)[order.argsort()]


def looped_experts(m, x):
    choice, y = m.router(x).argmax(dim=1), torch.zeros_like(x)
    for index in choice.unique().tolist():
        y[choice == index] = m.experts[index](x[choice == index])
    return y


@pytest.mark.parametrize("algorithms", [[], ["gptq"]])
@pytest.mark.parametrize("is_eager", [False, True])
def test_experts_that_no_token_or_one_token_reaches(algorithms, is_eager):
    router, x = nn.Linear(16, 4, bias=False), torch.randn(41, 16)
    router.weight.data = torch.eye(4, 16)
    x[:, :4] = 3 * F.one_hot(torch.tensor([0] * 20 + [1] * 20 + [2]), 4)
    config = fq.preset("w8a8", algorithms=algorithms)
    if is_eager:
        model = Function(
            looped_experts, router=router, experts=nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        )
    else:
        model = Function(sorted_experts, router=router, w=torch.randn(4, 16, 16))
    with pytest.warns(fq.FxQuantWarning, match="no calibration token reached"):
        quantized = fq.quantize(copy.deepcopy(model), kit.eager(config) if is_eager else config, [x])
    assert "tokens per expert: [20, 20, 1, 0]" in str(fq.inspect(quantized))
    assert [
        layer.name
        for layer in fq.inspect(quantized).layers
        if layer.weight != "float" and "router" in layer.name
    ] == []
    x[:, :4] = torch.tensor([0, 0, 0, 3.0])
    assert zoo.error(quantized, model, x) < 0.1


def test_eager_mode_takes_what_cannot_be_traced_and_a_failure_leaves_the_model_alone():
    model = Function(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), a=nn.Linear(8, 4), b=nn.Linear(8, 4))
    original, x = copy.deepcopy(model), torch.rand(20, 8)
    for config in (kit.plain("w8a8"), fq.preset("w8a8")):
        with pytest.raises(fq.DataError, match="batch 1"):
            fq.quantize(model, kit.eager(config), [x, x * torch.inf])
        assert type(model.a) is nn.Linear and torch.equal(model(x), original(x))
    fq.quantize(model, kit.eager(fq.preset("w8a8")), [x, -x])
    assert type(model.a) is not nn.Linear and all(0 < zoo.error(model, original, y) < 0.02 for y in (x, -x))
    with pytest.raises(fq.ExportError, match="needs one graph of this model"):
        fq.save(model, "unused")
