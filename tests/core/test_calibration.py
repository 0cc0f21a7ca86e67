import copy
import dataclasses
import gc
import weakref

import kit
import pytest
import torch
import zoo
from kit import Function
from torch import nn
from torch.nn import functional as F

import fxquant as fq
from fxquant.analysis.blocks import find_blocks
from fxquant.calibration import im2col
from fxquant.calibration.storage import Store
from fxquant.calibration.streams import Stream
from fxquant.ir.layers import kind_of

W8A8 = kit.plain("w8a8")
SOLVERS = [
    fq.GPTQConfig(),
    fq.GPTQConfig(true_sequential=False),
    fq.QronosConfig(),
    fq.RefitConfig(),
    fq.AdaRoundConfig(iterations=60),
    fq.AdaQuantConfig(iterations=60),
]
pytestmark = pytest.mark.filterwarnings("ignore:(gptq|qronos|refit|adaround|adaquant)")


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))


def correlated(*shape):
    return torch.randn(shape) + 2 * torch.randn(*shape[:-1], 1)


def padded(side, pad):
    rows = [zoo.tokens(1, 3, seed=1), zoo.tokens(1, 16, seed=2)]
    gap = (13, 0) if side == "left" else (0, 13)
    ids = torch.cat([F.pad(rows[0], gap, value=pad), rows[1]])
    return rows, {"input_ids": ids, "attention_mask": (ids != pad).long()}


@pytest.fixture(scope="module", params=["gpt2", "bert"])
def huge_padding(request):
    model = zoo.build(request.param)
    model.config.pad_token_id = model.config.eos_token_id = 2
    model.get_input_embeddings().weight.data[2] *= 1000
    return model


@pytest.mark.parametrize(
    ("side", "mode"), [("left", lambda c: c), ("right", lambda c: c), ("left", kit.eager)]
)
def test_ranges_and_hessians_are_blind_to_padding(huge_padding, side, mode):
    rows, batch = padded(side, 2)
    config = mode(fq.preset("w8a8", algorithms=["gptq"]))
    expected = fq.quantize(copy.deepcopy(huge_padding), config, rows)
    if side == "right" and huge_padding.can_generate():  # an encoder reads padding that no mask hides
        with pytest.warns(fq.FxQuantWarning, match="pad id 2"):
            quantized = fq.quantize(copy.deepcopy(huge_padding), config, [batch["input_ids"]])
    else:
        quantized = fq.quantize(
            copy.deepcopy(huge_padding), config, [{**batch, "labels": batch["input_ids"]}]
        )
    assert torch.equal(kit.activation_scales(quantized), kit.activation_scales(expected))
    assert kit.same_codes(quantized, expected)


def test_calling_the_prepared_model_calibrates_it_and_convert_leaves_it_usable():
    model, small, large = mlp(), torch.randn(4, 32), 10 * torch.randn(4, 32)
    prepared = fq.prepare(model, W8A8, small)
    assert torch.allclose(prepared(small), model(small))
    first = fq.convert(prepared)
    prepared(large)
    assert kit.activation_scales(first)[0].item() == pytest.approx((small.max() - small.min()).item() / 255)
    assert torch.equal(
        *map(kit.activation_scales, (fq.convert(prepared), fq.quantize(model, W8A8, [small, large])))
    )


def test_a_one_shot_generator_of_many_lengths_serves_algorithms_that_need_several_passes():
    data = [zoo.tokens(1, length, seed=length) for length in (5, 9, 2)]
    config = fq.preset("w8a8", algorithms=["smoothquant", "gptq"])
    assert kit.same_codes(kit.quantize("llama", config, iter(data)), kit.quantize("llama", config, data))


@pytest.mark.parametrize("config", [W8A8, fq.preset("w8a8", algorithms=["gptq"])])
def test_a_thousand_batches_are_not_kept_in_memory(config, monkeypatch):
    monkeypatch.setenv("FXQUANT_MEMORY_BUDGET_MB", "1")
    prepared, alive = fq.prepare(mlp(), config, torch.randn(2, 32)), []

    def batches():
        for _ in range(1000):
            alive.append(weakref.ref(batch := torch.randn(8, 32)))
            yield batch

    fq.calibrate(prepared, batches())
    gc.collect()
    assert (
        not any(reference() is not None for reference in alive)
        and prepared.batches._store.used["host"] <= 2**20 // 64
    )


def test_spilling_to_disk_changes_nothing(monkeypatch):
    expected = kit.quantize("llama", "w4a16")
    monkeypatch.setenv("FXQUANT_MEMORY_BUDGET_MB", "0")
    assert kit.same_codes(kit.quantize("llama", "w4a16"), expected)


def test_spilled_values_come_back_with_their_strides_and_files_are_reused(tmp_path):
    store, x = Store(0, tmp_path), torch.randn(4, 5, 6)
    views = [x.mT, x[1:, ::2, 3], x[:1].expand(3, 5, 6), x[:0], x[0, 0, 0], x > 0, x.bfloat16()]
    for _ in range(3):
        *found, number = store.hold([*views, 7]).get()
        assert number == 7
        for back, view in zip(found, views, strict=True):
            assert torch.equal(back, view) and (back.stride(), back.dtype) == (view.stride(), view.dtype)
    assert store.files == 1
    del store
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "data", "message"),
    [
        ("w8a8", [], "empty"),
        ("w8a8", None, "static, but no calibration data"),
        (fq.preset("w4a16", algorithms=["gptq"]), None, "gptq learns from data"),
        ("w8a8", torch.ones(3, 32), r"pass \[batch\]"),
        ("w8a8", [torch.ones(3, 32), torch.ones(3, 5)], "batch 1.*shape"),
        ("w8a8", [torch.ones(3, 32), (torch.ones(3, 32), torch.ones(3))], "batch 1.*labels"),
        (W8A8, [torch.ones(3, 32), torch.full((3, 32), torch.nan)], "batch 1.*NaN"),
        ("w4a16", [torch.ones(3, 32), torch.ones(0, 32)], "batch 1.*empty"),
        (
            fq.preset("w4a16", algorithms=["gptq"]),
            [torch.ones(3, 32), torch.full((3, 32), torch.inf)],
            "batch 1.*reach 0",
        ),
    ],
)
def test_bad_data(config, data, message):
    with pytest.raises(fq.DataError, match=message):
        fq.quantize(mlp(), config, data, example_inputs=torch.ones(2, 32))


@pytest.mark.parametrize(
    "config",
    [W8A8, fq.preset("w4a16", algorithms=["gptq"]), fq.preset("w4a16", algorithms=["awq"], group_size=8)],
)
def test_an_overflow_inside_the_model_names_the_layer_and_the_batch(config):
    model = Function(
        lambda m, x: m.last(m.mid(m.first(x).exp())),
        first=nn.Linear(8, 8),
        mid=nn.Linear(8, 8),
        last=nn.Linear(8, 8),
    )
    with pytest.raises(fq.DataError, match=r"(?s)(?=.*(mid|last))(?=.*batch 1)"):
        fq.quantize(model, config, [torch.randn(40, 8), 1e4 * torch.randn(40, 8)])


@pytest.mark.parametrize("solver", SOLVERS[:4], ids=lambda solver: solver.name)
def test_too_little_data_raises_the_damping_and_says_so(solver):
    model, x = nn.Linear(64, 8), torch.randn(4, 64)
    x[:, 1], x[:, 2] = x[:, 0], 0
    quantized = fq.quantize(model, fq.preset("w4a16", algorithms=[solver]), [x])
    assert "only 4 tokens for 64 inputs" in kit.events(quantized, outcome="fallback")[0].detail
    assert zoo.error(quantized, model, torch.randn(50, 64)) < 0.15


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.name)
@pytest.mark.parametrize("fill", [0.0, 1.0, 1e-20, 1e15])
def test_degenerate_data_and_weights_never_give_nan(solver, fill):
    model = mlp()
    model[2].weight.data[0] = 0
    quantized = fq.quantize(model, fq.preset("w4a8", algorithms=[solver]), [torch.full((64, 32), fill)])
    assert all(codes.dequantize().isfinite().all() for codes in kit.weights(quantized).values())


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.name)
@pytest.mark.parametrize("scheme", ["w3a16", "w4a8", "fp8", "mxfp4", "nvfp4", "gguf-q4_0", "gguf-q4_1"])
def test_every_solver_beats_plain_rounding_on_every_grid(solver, scheme):
    model, data = mlp(), [correlated(256, 32) for _ in range(2)]
    weights_only = kit.config(fq.preset(scheme).global_quant_config.weight, algo_config=[solver])
    errors = [
        zoo.error(fq.quantize(model, c, data), model, data[0])
        for c in (weights_only, kit.config(weights_only.global_quant_config.weight))
    ]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_default_recipe_beats_plain_rounding_on_unseen_data(name):
    data, unseen = zoo.data(name, 6, 8, 24), zoo.batch(name, 16, 24, seed=7)
    errors = [
        zoo.error(kit.quantize(name, c, data), zoo.model(name), unseen) for c in ("w4a8", kit.plain("w4a8"))
    ]
    assert errors[0] < 0.85 * errors[1]


def test_a_layer_keeps_plain_rounding_where_the_solver_does_worse(monkeypatch):
    def harmful(solver, problem):
        return problem.nearest([1.5 * weight for weight in problem.weights])

    monkeypatch.setattr("fxquant.calibration.solvers.refit.Refit.solve", harmful)
    model, data = mlp(), [torch.randn(64, 32) for _ in range(4)]
    quantized = fq.quantize(model, "w4a16", data)
    assert kit.same_codes(quantized, fq.quantize(model, kit.plain("w4a16"), data))
    assert [e.subject for e in kit.events(quantized, "refit", "skipped") if "held-out" in e.detail] == [
        "0",
        "2",
    ]


def test_rewrites_at_run_time_are_dropped_where_they_do_not_pay():
    quantized = kit.quantize("llama", "w4a4", zoo.data("llama", 4, 8, 32))  # random weights have no outliers
    assert kit.events(quantized, "attempt", "skipped")[0].subject == "rotation, autosmoothquant"
    assert "hadamard" not in kit.operators(quantized)


@pytest.mark.parametrize("name", ["llama", "resnet"])
@pytest.mark.parametrize("kind", [fq.AdaRoundConfig, fq.AdaQuantConfig])
def test_block_learning_is_seeded_and_helps(name, kind):
    config, data = (
        fq.preset("w3a16", algorithms=[kind(iterations=60, granularity="block")]),
        zoo.data(name, 3),
    )
    first, again, other = (
        kit.quantize(name, dataclasses.replace(config, seed=seed), data) for seed in (0, 0, 1)
    )
    assert kit.same_codes(first, again) and not kit.same_codes(first, other)
    plain = kit.quantize(name, kit.plain("w3a16"), data)
    assert zoo.error(first, zoo.model(name), data[0]) < 0.8 * zoo.error(plain, zoo.model(name), data[0])


def test_bias_correction_removes_the_mean_error_even_without_a_bias():
    model, x = nn.Linear(32, 8, bias=False), torch.randn(200, 32) + 3
    quantized = fq.quantize(model, fq.preset("w3a16", algorithms=["bias_correction"]), [x])
    assert (quantized(x) - model(x)).mean(dim=0).abs().max() < 1e-4


def test_a_weight_that_is_called_twice_is_solved_for_both_calls():
    model, x = Function(lambda m, x: m.fc(m.fc(x).tanh()), fc=nn.Linear(32, 32)), correlated(400, 32)
    solved, plain = (fq.quantize(model, fq.preset("w3a16", algorithms=a), [x]) for a in (["gptq"], []))
    assert len(kit.weights(solved)) == 1 and zoo.error(solved, model, x) < 0.9 * zoo.error(plain, model, x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), (2, 4, 11)),
        (nn.Conv2d(4, 6, (2, 3), padding="same", groups=2), (2, 4, 5, 7)),
        (nn.Conv2d(4, 4, 3, stride=(1, 2), groups=4), (2, 4, 6, 9)),
        (nn.Conv3d(2, 3, 2, padding=1), (2, 2, 3, 4, 5)),
    ],
)
def test_unfolded_inputs_reproduce_the_convolution(layer, shape):
    x = torch.randn(shape)
    node = next(n for n in fq.prepare(layer, kit.plain("w8a16"), x).program.graph.nodes if kind_of(n))
    product = im2col.input_rows(node, x) @ im2col.as_stack(node, layer.weight).mT
    bias = layer.bias.view(-1, *[1] * (len(shape) - 2))
    assert torch.allclose(product, im2col.output_rows(node, layer(x) - bias), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("llama", [4, 3, 4, 3, 1]), ("resnet", [1, 4, 3, 4, 1]), ("t5", [4, 2, 4, 2, 4, 4, 2, 4, 3, 1, 2, 1])],
)
def test_blocks_are_found_from_the_graph(name, sizes):
    calls = [
        node
        for node in kit.prepare(name, kit.plain("w8a16")).program.graph.nodes
        if node.op == "call_function"
    ]
    blocks = find_blocks(calls)
    found = [sum(kind_of(n) in ("linear", "conv") for n in block) for block in blocks]
    assert [node for block in blocks for node in block] == calls
    assert found == sizes


def test_each_call_runs_once_a_stream_and_a_replay_with_the_cache_agrees(monkeypatch):
    runs, run_until = [], Stream._run_until

    def counting(stream, stop):
        runs.extend(stream.calls[stream.place : stop] * len(stream))
        run_until(stream, stop)

    monkeypatch.setattr(Stream, "_run_until", counting)
    prepared = fq.calibrate(
        kit.prepare("llama", fq.preset("w4a16", algorithms=["qronos"])), zoo.data("llama", 3)
    )
    first = fq.convert(prepared)
    assert {runs.count(node) for node in set(runs)} == {2 * 3}
    assert kit.same_codes(first, fq.convert(prepared))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "mxfp4"])
def test_solving_on_a_gpu(scheme):
    model, data = zoo.model("llama"), zoo.data("llama", 6, 8, 24)
    on_gpu, on_cpu = (fq.quantize(model, scheme, data, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.device.type == "cpu" and zoo.error(on_gpu, model, data[0]) < 1.2 * zoo.error(
        on_cpu, model, data[0]
    )


def test_a_classifier_keeps_the_large_weights_that_give_each_class_its_score():
    """Each class has one rare feature of its own. The least squared error would clip its weight by half."""
    classes, width = 32, 2048
    model = nn.Sequential(nn.Linear(width, classes, bias=False))
    model[0].weight.data = torch.randn(classes, width) + 16 * torch.eye(classes, width)
    spec = fq.QuantizationSpec(fq.Dtype.int4, qscheme=fq.QSchemeType.per_channel, ch_axis=0)
    config = fq.Config(fq.QuantizationConfig(weight=spec), algo_config=["refit"])
    quantized = fq.quantize(model, config, list(torch.randn(4, 32, width)))
    features = torch.eye(classes, width)
    assert (quantized(features).diagonal() / model(features).diagonal()).mean() > 0.62
