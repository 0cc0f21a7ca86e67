import copy
import dataclasses
import functools

import kit
import pytest
import torch
import transformers
import zoo
from kit import Function
from torch import nn
from torch.nn import functional as F

import fxquant as fq
from fxquant.analysis.labels import NONE
from fxquant.analysis.scale_groups import find_scale_groups

EVERY_ROTATION = fq.RotationConfig(r2=True, r3=True, r4=True, random_r1=True, random_r2=True)
REWRITES = {
    "smoothquant": [fq.SmoothQuantConfig(alpha=0.7)],
    "autosmoothquant": ["autosmoothquant"],
    "awq": ["awq"],
    "cle": ["cle"],
    "rotation": [EVERY_ROTATION],
    "online blocks": [fq.RotationConfig(online_r1_rotation=True, r4=True, rotation_size=32), "smoothquant"],
    "smoothing first": ["smoothquant", "cle", fq.RotationConfig(r2=True, rotation_size=16)],
}
pytestmark = pytest.mark.filterwarnings("ignore:(solve_weights|gptq|qronos|refit)")


def rewritten(model, algorithms, data, scheme="w4a8"):
    """The float model after the rewrites. None of them may have been undone."""
    module = kit.after("insert_observers", model, fq.preset(scheme, algorithms=algorithms), data)
    assert not [event for event in kit.events(module) if "undone:" in event.detail]
    return module


def groups_of(model, example):
    found = find_scale_groups(fq.prepare(model, kit.plain("w8a16"), example).program)
    return {group.name: group for group in found.groups}


@pytest.mark.parametrize("name", zoo.ZOO)
@pytest.mark.parametrize("rewrite", REWRITES)
def test_rewrites_leave_the_float_function_alone(name, rewrite):
    module = rewritten(name, REWRITES[rewrite], zoo.data(name, 2))
    assert zoo.error(module, zoo.model(name), zoo.batch(name, 3, 9)) < 2e-5
    assert {event.step for event in kit.events(module, outcome="changed")} & {
        "smoothquant",
        "autosmoothquant",
        "awq",
        "cle",
        "rotation",
    }


@pytest.mark.parametrize("name", zoo.DECODERS)
def test_rewrites_hold_through_the_cache(name):
    module, ids = rewritten(name, [EVERY_ROTATION, "smoothquant"], zoo.data(name, 2)), zoo.tokens()
    later = module(ids[:, 7:], cache=module(ids[:, :7]).cache).logits
    assert zoo.distance(later, zoo.logits(zoo.model(name), ids)[:, 7:]) < 2e-5
    changed = [event.subject for event in kit.events(module, "smoothquant", "changed")]
    assert len(changed) >= 8 and sum("run time" in subject for subject in changed) == 2 * (name == "gpt2")


@functools.cache
def with_outliers(name):
    model = zoo.build(name)
    for module in model.modules():
        if "norm" in type(module).__name__.lower() and module.weight.numel() == 64:
            module.weight.data[[3, 17]] *= 40
    return model


@pytest.mark.parametrize(
    ("scheme", "algorithms", "ratio"),
    [
        ("w8a8", ["smoothquant"], 0.7),
        ("w8a8", ["autosmoothquant"], 0.7),
        ("w8a8", ["rotation"], 0.9),
        ("w8a8", ["rotation", "smoothquant", "gptq"], 0.7),
        ("w8a8", None, 0.5),
        ("w3a16", ["awq"], 0.7),
        ("mxfp4", None, 0.7),
    ],
)
def test_rewrites_tame_outlier_channels(scheme, algorithms, ratio):
    model, data = with_outliers("llama"), zoo.data("llama", 4, 4, 32)
    errors = [
        zoo.error(
            kit.quantize(model, fq.preset(scheme, algorithms=a, exclude=["lm_head"]), data), model, data[0]
        )
        for a in (algorithms, [])
    ]
    assert errors[0] < ratio * errors[1]


def test_smoothquant_takes_the_papers_scales():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4)), torch.randn(50, 8)
    zoo.randomize(model)
    module = rewritten(model, [fq.SmoothQuantConfig(alpha=0.75)], [x])
    scales = model[0](x).abs().amax(dim=0) ** 0.75 / model[1].weight.abs().amax(dim=0) ** 0.25
    assert any(w.shape == (4, 8) and torch.allclose(w, model[1].weight * scales) for w in module.parameters())


def test_equalization_gives_both_sides_the_same_ranges():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 4, 1))
    model[0].weight.data *= torch.logspace(-2, 2, 6).view(-1, 1, 1, 1)
    module = rewritten(model, ["cle"], [torch.randn(2, 3, 9, 9)])
    first, second = (next(w for w in module.parameters() if w.shape == model[i].weight.shape) for i in (0, 3))
    assert torch.allclose(first.abs().amax(dim=(1, 2, 3)), second.abs().amax(dim=(0, 2, 3)), rtol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.015)])
@pytest.mark.parametrize("algorithm", ["smoothquant", "rotation"])
def test_a_gain_of_one_plus_w_near_minus_one(dtype, tolerance, algorithm):
    def forward(m, x):
        y = m.first(x).float()
        return m.fc((y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + m.w.float())).type_as(x))

    w = torch.randn(16) * 0.3
    w[3] = -0.996
    model, x = (
        Function(forward, w=w, first=nn.Linear(16, 16), fc=nn.Linear(16, 8)).to(dtype),
        torch.randn(40, 16, dtype=dtype),
    )
    module = rewritten(model, [algorithm], [x])
    assert any(
        event.outcome == "changed" and "run time) -> fc" not in event.subject
        for event in kit.events(module, algorithm)
    )
    assert zoo.error(module, model, x) < tolerance


def test_dataflow_decides_which_norm_feeds_the_mlp():
    names = [name for name in groups_of(zoo.model("gemma"), None) if name.endswith("0.mlp.up_proj")]
    assert names == [
        "model.layers.0.pre_feedforward_layernorm -> model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj"
    ]


def attend(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def split_qkv(m, x):
    return m.out(attend(*(part.unflatten(-1, (-1, 8)) for part in m.fused(x).split([32, 16, 16], dim=-1))))


def interleaved_qkv(m, x):
    return m.out(attend(*m.fused(x).unflatten(-1, (4, 3, 8)).unbind(3)))


def gate_and_up(m, x):
    gate, up = m.fused(x).chunk(2, dim=-1)
    return m.out(F.silu(gate) * up)


@pytest.mark.parametrize(
    ("forward", "rows", "expected"),
    [
        (split_qkv, 64, [48 + 8 * (head // 2) + i for head in range(4) for i in range(8)]),
        (interleaved_qkv, 96, [24 * head + 16 + i for head in range(4) for i in range(8)]),
        (gate_and_up, 64, list(range(32, 64))),
    ],
)
def test_only_the_value_rows_of_a_fused_layer_are_scaled(forward, rows, expected):
    model, x = Function(forward, fused=nn.Linear(32, rows), out=nn.Linear(32, 32)), torch.randn(2, 5, 32)
    model.fused.bias.data[expected[1]] = 50
    assert groups_of(model, x)["fused -> out"].sinks[0].channels.tolist() == expected
    module = rewritten(model, [fq.SmoothQuantConfig(alpha=0.5, online_scales=False)], [x])
    for original in (model.fused.weight, model.fused.bias):
        scaled = next(w for w in module.parameters() if w.shape == original.shape)
        assert (scaled != original).reshape(rows, -1).any(dim=1).nonzero()[:, 0].tolist() == sorted(
            set(expected)
        )
    assert zoo.error(module, model, x) < 1e-5


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).tanh()),
        lambda m, x: m.b(y := m.a(x)) + y,
        lambda m, x: m.b((y := m.a(x)) * y),
        lambda m, x: m.b(m.a(x) + 1),
        lambda m, x: m.b(m.a(x)) + m.b(x),
        lambda m, x: m.b(m.a(x)) + m.a(x * 2).sin(),
        lambda m, x: m.b(m.a(x).transpose(1, 2)),
        lambda m, x: m.b(F.relu6(m.a(x))),
    ],
)
def test_what_cannot_be_proved_is_declined(forward):
    model, x = Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.randn(2, 8, 8)
    assert not groups_of(model, x)
    assert zoo.error(rewritten(model, ["smoothquant"], [x]), model, x) < 1e-5


def test_a_declined_group_gives_its_reason_and_a_partly_blocked_one_keeps_the_rest():
    module = rewritten("bert", [fq.SmoothQuantConfig(online_scales=False)], zoo.data("bert"))
    assert any(
        "LayerNorm cannot take the scale: its values also reach add" in e.detail
        for e in kit.events(module, outcome="skipped")
    )
    model = Function(lambda m, x: m.b(y := m.a(x)) + y[:, :1].exp(), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    assert groups_of(model, torch.randn(2, 4))["a -> b"].sinks[0].channels.tolist() == [NONE, 1, 2, 3]


@pytest.mark.parametrize("width", [96, 112, 576])
def test_rotation_at_any_width_with_biases_and_a_tied_head(width):
    shape = {**zoo.DECODER, "hidden_size": width, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**shape, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    )
    module = rewritten(zoo.randomize(model).eval(), [EVERY_ROTATION], zoo.data("llama", 1), "w8a8")
    assert zoo.error(module, model, zoo.batch("llama")) < 2e-5
    assert (
        f"tie was undone, which adds {4 * zoo.VOCAB * width:,} bytes"
        in kit.events(module, "rotation", "note")[0].detail
    )


def test_online_rotations_match_the_mx_block_and_are_refused_where_they_cannot_run():
    module = rewritten("llama", [fq.RotationConfig(r4=True)], None, "mxfp4")
    assert {node.args[1] for node in module.program.calls(torch.ops.fxquant.hadamard.default)} == {32}
    with pytest.raises(fq.ConfigError, match="r4"):
        kit.prepare("llama", fq.preset("mxfp4", algorithms=[fq.RotationConfig(r4=True)], target="quark"))
    assert "hadamard" not in kit.operators(kit.quantize("llama", fq.preset("mxfp4", target="quark")))


def test_awq_on_a_bfloat16_layer_with_a_tiny_group_and_a_dead_channel():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).bfloat16()
    model[2].weight.data[:, :32] *= 1e-10
    model[0].weight.data[40], model[0].bias.data[40] = 0, 0
    x = torch.randn(100, 64, dtype=torch.bfloat16)
    awq, plain = (
        fq.quantize(model, fq.preset("w4a16", group_size=32, algorithms=a), [x]) for a in (["awq"], [])
    )
    assert all(t.float().isfinite().all() for t in awq.state_dict().values())
    assert zoo.error(awq, model, x) <= zoo.error(plain, model, x)


def hint(source, *layers):
    return {
        "prev_op": source,
        "layers": list(layers),
        "inp": layers[0],
        "condition": "__import__('os').abort()",
    }


def test_hints_narrow_the_groups_and_the_layers():
    hints = {"model_decoder_layers": "model.layers"}
    smooth = fq.SmoothQuantConfig(scaling_layers=[hint("mlp.up_proj", "mlp.down_proj")], **hints)
    gptq = fq.GPTQConfig(inside_layer_modules=["self_attn.k_proj"], **hints)
    stream = {
        "prev_modules": ["model.layers.layer_id.self_attn.o_proj"],
        "next_modules": ["model.layers.layer_id.mlp.up_proj"],
    }
    stream["norm_module"] = "model.layers.layer_id.post_attention_layernorm"
    rotation = fq.RotationConfig(
        scaling_layers={"middle_layers": [stream]}, backbone="model", v_proj="self_attn.v_proj", **hints
    )
    quantized = kit.quantize("llama", fq.preset("w4a8", algorithms=[rotation, smooth, gptq]))
    assert [event.subject.split(".")[-1] for event in kit.events(quantized, "smoothquant", "changed")] == [
        "down_proj"
    ] * 2
    solved = [event for event in kit.events(quantized, outcome="changed") if event.detail == "gptq"]
    assert [event.subject.split(".")[-1] for event in solved] == ["k_proj"] * 2
    wrong = copy.deepcopy(stream) | {"norm_module": "model.layers.layer_id.input_layernorm"}
    with pytest.raises(fq.ConfigError, match="the graph does not"):
        kit.prepare(
            "llama",
            fq.preset(
                "w4a8", algorithms=[dataclasses.replace(rotation, scaling_layers={"middle_layers": [wrong]})]
            ),
        )


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (
            fq.AWQConfig(scaling_layers=[hint("post_attention_layernorm", "mlp.up_proj")]),
            "fed by .*pre_feedforward_layernorm",
        ),
        (fq.AWQConfig(scaling_layers=[hint("input_layernorm", "mlp.fc1")]), "'mlp.fc1' names no module"),
        (fq.GPTQConfig(model_decoder_layers="transformer.h"), "no module"),
        (fq.GPTQConfig(inside_layer_modules=["input_layernorm"]), "no layer"),
    ],
)
def test_a_hint_that_contradicts_the_graph_is_an_error_in_prepare(algorithm, message):
    with pytest.raises(fq.ConfigError, match=message):
        kit.prepare("gemma", fq.preset("w4a16", algorithms=[algorithm]))
