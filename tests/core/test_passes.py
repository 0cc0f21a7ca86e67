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
from fxquant.ir.pattern import Op, rewrite

aten = torch.ops.aten
W8, W8A8 = kit.plain("w8a16"), kit.plain("w8a8")
IMAGES = [torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]


def conv(inputs=4, outputs=4):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


@pytest.mark.parametrize("name", zoo.ZOO)
@pytest.mark.parametrize(
    ("scheme", "tolerance", "size"),
    [("w8a8", 0.08, 0.31), ("w8a8-dynamic", 0.06, 0.31), ("w4a16", 0.3, 0.23)],
)
def test_the_zoo_gets_smaller_and_stays_close(name, scheme, tolerance, size):
    before = copy.deepcopy(zoo.model(name).state_dict())
    quantized = kit.quantize(name, kit.plain(scheme))
    report = fq.inspect(quantized)
    assert 0 < zoo.error(quantized, zoo.model(name), zoo.batch(name, 3, 9)) < tolerance
    assert report.quantized_fraction > 0.93
    stored = sum(tensor.nbytes for tensor in quantized.state_dict().values())
    assert stored < (size + 0.1 * (name in ("depthwise", "resnet"))) * report.summary.float_bytes
    assert all(torch.equal(tensor, before[key]) for key, tensor in zoo.model(name).state_dict().items())


@pytest.mark.parametrize("name", zoo.ZOO)
def test_results_do_not_depend_on_batch_neighbours(name):
    quantized, batch = kit.quantize(name, kit.plain("w8a8-dynamic")), zoo.batch(name, 3)
    first = {k: v[:1] for k, v in batch.items()} if isinstance(batch, dict) else (batch[0][:1],)
    assert zoo.distance(zoo.logits(quantized, first), zoo.logits(quantized, batch)[:1]) < 5e-3


@pytest.mark.parametrize("scheme", ["w8a8-dynamic", "w4a4", "fp8-dynamic", "mxfp4", "nvfp4"])
def test_dynamic_scales_are_per_token(scheme):
    quantized, x = (
        fq.quantize(nn.Linear(32, 4), kit.plain(scheme), example_inputs=torch.randn(2, 32)),
        torch.randn(1, 32),
    )
    assert torch.allclose(quantized(x), quantized(torch.cat([x, 100 * torch.randn(1, 32)]))[:1], atol=1e-6)


LINEAR_VARIANTS = {
    "addmm": lambda m, x: torch.addmm(m.b, x.flatten(0, 1), m.wt).view(*x.shape[:2], -1),
    "matmul": lambda m, x: x @ m.wt + m.b,
    "transposed": lambda m, x: m.b + torch.matmul(x, m.w.t()),
    "on the left": lambda m, x: (m.w @ x.mT).mT + m.b,
    "einsum": lambda m, x: torch.einsum("btk,nk->btn", x, m.w) + m.b,
    "einsum, transposed": lambda m, x: torch.einsum("kn,...k->...n", m.wt, x) + m.b,
    "functional": lambda m, x: F.linear(x, m.w, m.b),
}


@pytest.mark.parametrize("variant", LINEAR_VARIANTS)
@pytest.mark.parametrize("outputs", [96, 64])
def test_every_variant_of_linear_gets_the_same_codes(variant, outputs):
    layer, x, config = nn.Linear(64, outputs), torch.randn(2, 5, 64), kit.plain("w4a8", group_size=32)
    model = Function(
        LINEAR_VARIANTS[variant], w=layer.weight.data, wt=layer.weight.data.T.contiguous(), b=layer.bias.data
    )
    ours, plain = (fq.quantize(m, config, [x]) for m in (model, layer))
    assert torch.equal(*(next(iter(kit.weights(q).values())).codes() for q in (ours, plain)))
    assert zoo.error(ours, plain, x) < 1e-6


def test_batch_norm_from_train_mode_folds_with_its_own_eps():
    model = nn.Sequential(conv(), nn.BatchNorm2d(4, eps=1e-3), nn.Dropout())
    zoo.randomize(model)[1].running_var.fill_(1e-4)
    before = copy.deepcopy(model)
    prepared = fq.prepare(model, W8, IMAGES[0]).eval()
    assert kit.operators(prepared) == ["conv2d"] and all(module.training for module in model.modules())
    assert all(
        torch.equal(a, b)
        for a, b in zip(model.state_dict().values(), before.state_dict().values(), strict=True)
    )
    assert zoo.error(prepared, before.eval(), IMAGES[1]) < 1e-5


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        (lambda m, x: m.a(y := m.conv(x)) + m.b(y), 2),
        (lambda m, x: m.a(m.conv(x)) + m.b(m.conv(x * 2)), 0),
        (lambda m, x: m.a(m.conv(m.a(m.conv(x)))), 0),
        (lambda m, x: m.a(y := m.conv(x)) + y, 1),
        (lambda m, x: m.a(m.up(x)), 0),
    ],
)
def test_batch_norm_is_folded_once_cloned_or_declined(forward, left):
    parts = {
        "conv": conv(),
        "a": nn.BatchNorm2d(4),
        "b": nn.BatchNorm2d(4),
        "up": nn.ConvTranspose2d(4, 4, 3, groups=2),
    }
    model = zoo.randomize(Function(forward, **parts)).eval()
    prepared = fq.prepare(model, W8, IMAGES[0])
    assert (
        kit.operators(prepared).count("batch_norm")
        == len(kit.events(prepared, "fold_batch_norm", "skipped"))
        == left
    )
    assert zoo.error(prepared, model, IMAGES[1]) < 1e-5 and not kit.events(
        prepared, "fold_batch_norm", "fallback"
    )


def test_a_residual_block_stays_in_integers_however_it_is_written():
    def in_place(m, x):
        y = m.b(m.a(x).relu_())
        y += x
        return m.c(y.relu_())

    parts = {"a": conv(), "b": conv(), "c": conv()}
    variants = (in_place, lambda m, x: m.c((m.b(m.a(x).relu()) + x).relu()))
    first, second = (fq.quantize(Function(forward, **parts), W8A8, IMAGES) for forward in variants)
    pair = ["quantize", "dequantize"]
    assert kit.operators(first) == [*pair, "conv2d", *pair, "conv2d", *pair, "add", *pair, "conv2d", *pair]
    assert kit.operators(second) == kit.operators(first) and torch.equal(first(IMAGES[0]), second(IMAGES[0]))


@pytest.mark.parametrize("spec", [Spec(fq.Dtype.uint8), Spec(fq.Dtype.int8), Spec(fq.Dtype.fp8_e4m3)])
def test_folding_moves_layout_pooling_and_relu_onto_codes_and_changes_nothing(spec):
    def forward(m, x):
        y = F.max_pool2d(m.conv(x), 2).relu().transpose(2, 3)
        return m.a(y.flatten(1)) + m.b(y.reshape(-1, 64))

    model = Function(forward, conv=conv(), a=nn.Linear(64, 4), b=nn.Linear(64, 4))
    config = kit.config(
        Spec(fq.Dtype.int8), spec, layer_type_quant_config={nn.Conv2d: fq.QuantizationConfig(spec, spec)}
    )
    unfolded, folded = (kit.after(step, model, config, IMAGES) for step in ("insert_qdq", "fold_qdq"))
    assert torch.equal(unfolded(IMAGES[0] * 2), folded(IMAGES[0] * 2))
    assert kit.operators(unfolded).count("quantize") == 4
    assert kit.operators(folded).count("quantize") == (2 if spec.dtype.format.is_integer else 4)


def test_layers_that_read_one_value_share_one_quantizer():
    assert kit.operators(kit.quantize("llama", W8A8)).count("quantize") == 2 * 4


def test_exclude_beats_name_beats_type_beats_global():
    model = nn.Sequential(conv(), conv(), conv(), nn.Linear(8, 8))
    rules = {name: fq.QuantizationConfig(weight=Spec(fq.Dtype[name])) for name in ("int4", "int8", "int16")}
    config = fq.Config(rules["int16"], {nn.Conv2d: rules["int8"]}, {"[01]": rules["int4"]}, exclude=["0"])
    found = kit.weights(fq.quantize(model, config, example_inputs=IMAGES[0]))
    assert {name: codes.grid.element.name for name, codes in found.items()} == {
        "1": "int4",
        "2": "int8",
        "3": "int16",
    }


@pytest.mark.parametrize("pattern", ["lm_haed", "lm_head"])
@pytest.mark.parametrize("mode", [lambda config: config, kit.eager])
def test_a_pattern_that_matches_nothing_names_the_near_matches(pattern, mode):
    inner = Function(lambda m, x: m.lm_head(m.body(x)), body=nn.Linear(8, 8), lm_head=nn.Linear(8, 4))
    model = Function(lambda m, x: m.language_model(x), language_model=inner)
    with pytest.raises(fq.ConfigError, match=f"'{pattern}'.*nearest are 'language_model.lm_head'"):
        fq.prepare(model, mode(fq.preset("w8a8", exclude=[pattern])), torch.randn(2, 8))


@pytest.mark.parametrize(("size", "groups"), [(64, 2), (128, 1)])
def test_a_short_last_group_is_settled_in_prepare(size, groups, tmp_path):
    model, x = nn.Linear(96, 8), torch.randn(3, 96)
    prepared = fq.prepare(model, kit.plain("w4a16", group_size=size), x)
    assert "last group" in kit.events(prepared, "annotate", "note")[0].detail
    fq.save(fq.convert(prepared), tmp_path)
    assert kit.weights(fq.load(tmp_path))["weight"].params.scale.shape == (8, groups)
    assert zoo.error(fq.load(tmp_path), model, x) < 0.15


@pytest.mark.parametrize(
    ("exclude", "tables"),
    [
        ([], ["int8"]),
        (["head"], ["float32", "int8"]),
        (["table"], ["float32", "int8"]),
        (["head", "table"], ["float32"]),
    ],
)
def test_a_tied_table_is_stored_once_when_its_users_agree(exclude, tables):
    parts = {"table": nn.Embedding(64, 32), "body": nn.Linear(32, 32), "head": nn.Linear(32, 64, bias=False)}
    model = Function(lambda m, ids: m.head(m.body(m.table(ids))), **parts)
    model.head.weight = model.table.weight
    quantized = fq.quantize(model, kit.plain("w4a16", exclude=exclude), example_inputs=zoo.tokens() % 64)
    stored = [tensor for tensor in quantized.state_dict().values() if tensor.shape == (64, 32)]
    assert sorted(str(tensor.dtype).removeprefix("torch.") for tensor in stored) == tables


def test_the_result_does_not_follow_later_changes_to_the_model():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(2, 8)
    quantized = fq.quantize(model, W8, example_inputs=x)
    before = quantized(x)
    for parameter in model.parameters():
        parameter.data.mul_(3)
    assert torch.equal(quantized(x), before)


def test_non_finite_weights_name_their_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(fq.FxQuantError, match="weights of 1 hold NaN"):
        fq.quantize(model, "w4a16", example_inputs=torch.randn(2, 8))


def test_module_names_stay_text():
    name = "a\"); raise SystemExit('x') #"
    model, x = nn.Sequential(), torch.randn(2, 8)
    model.add_module(name, nn.Linear(8, 4))
    quantized = fq.quantize(model, W8A8, [x])
    assert list(kit.weights(quantized)) == [name] and zoo.error(quantized, model, x) < 0.05


class SwapActivation(fq.Pass):
    name = "swap"

    def __init__(self, build):
        self.build = build

    def run(self, program, context):
        self.record(
            program, "changed", f"{rewrite(program, [(Op(aten.relu.default, 'x'), self.build)])} activations"
        )


@dataclasses.dataclass
class Edit(fq.Pass):
    edit: object
    name = "edit"
    preserves_outputs = True

    def run(self, program, context):
        self.edit(program)


def with_pass(step):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    return fq.prepare(
        model, W8, torch.randn(2, 8), pipeline=fq.pipeline(W8).insert(step, after="canonicalize")
    )


def test_a_users_pass_runs_where_it_is_put():
    prepared = with_pass(
        SwapActivation(lambda program, node, x: program.insert_before(node, aten.tanh.default, x))
    )
    assert list(fq.graph(prepared).to_networkx().successors("linear")) == ["tanh_default"]
    assert (
        kit.operators(prepared) == ["linear", "tanh"]
        and kit.events(prepared, "swap")[0].subject == "1 activations"
    )


def test_the_runner_catches_a_broken_graph_and_undoes_a_wrong_rewrite():
    def bias(program):
        return next(program.calls(aten.linear.default)).args[2]

    with pytest.raises(fq.PassError, match="'edit' left a broken graph"):
        with_pass(Edit(lambda program: program.set_weight(bias(program), torch.ones(3))))
    with pytest.warns(fq.FxQuantWarning, match="undone"):
        prepared = with_pass(Edit(lambda program: program.set_weight(bias(program), torch.ones(8))))
    assert not torch.equal(prepared.program.weight(bias(prepared.program)), torch.ones(8))
