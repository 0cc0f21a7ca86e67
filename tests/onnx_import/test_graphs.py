"""An imported graph, and the file written from it, compute what the original does at sizes never probed."""

import numpy as np
import onnx
import pytest
import torch

import fxquant as fq
from fxquant.frontends import capture
from fxquant.frontends.onnx.builder import RULES
from fxquant.ir.runner import Context, run_passes
from fxquant.models import as_module
from fxquant.passes.canonicalize import Canonicalize

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def check(kit, model, batches, example=None, tolerance=1e-5):
    program = run_passes(capture(model, example), [Canonicalize()], Context(fq.Config()))
    module = as_module(program)
    original, exported = kit.session(model), kit.session(kit.export(module))
    for arrays in batches:
        for want, ours, theirs in zip(
            original.run(None, arrays), module(arrays), exported.run(None, arrays), strict=True
        ):
            assert kit.error(ours, want) < tolerance and kit.error(theirs, want) < tolerance
    return program


def kept(program):
    return [
        event.subject for event in program.events if (event.step, event.outcome) == ("import", "fallback")
    ]


def operators(program):
    return [
        node.target.__name__.partition(".")[0] for node in program.graph.nodes if node.op == "call_function"
    ]


def test_a_spelled_out_transformer_becomes_the_operators_of_a_traced_one(kit):
    padded = kit.text(3, 7)
    padded["attention_mask"][0, 4:] = 0
    program = check(kit, kit.transformer(), [kit.text(1, 1), kit.text(5, 20), padded])
    names = operators(program)
    assert [names.count(name) for name in ("layer_norm", "gelu", "linear", "embedding")] == [3, 1, 7, 1]
    assert not {"mean", "erf", "cat", "item"} & set(names) and not kept(program)


def test_a_cnn_holds_at_other_sizes(kit):
    assert not kept(check(kit, kit.cnn(), [kit.images(1, 4, 4), kit.images(3, 24, 36)]))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_follows_the_size(kit, mode):
    model = kit.build(
        f"""g (float[n, 2, h, w] x) => (float[n, 4, a, b] y) {{ c = Conv<auto_pad="{mode}", strides=[2, 3]>(x, k)
        y = MaxPool<auto_pad="{mode}", kernel_shape=[3, 3], strides=[2, 2]>(c) }}""",
        k=(4, 2, 3, 4),
    )
    check(kit, model, [{"x": noise(1, 2, size, size + 4)} for size in range(5, 11)])


def test_a_size_that_is_equal_at_both_probes_is_not_fixed(kit):
    model = kit.build(
        """g (float[n, length] x) => (float[n, a] y) { head = Slice(x, zero, four, one) s = Shape(head)
        count = Gather(s, one) f = Cast<to=1>(count) y = Div(head, f) }""",
        zero=[0],
        one=[1],
        four=[4],
    )
    check(kit, model, [{"x": noise(2, 2)}, {"x": noise(2, 30)}])


def test_a_detector_that_finds_nothing_on_the_probes_still_finds_boxes(kit):
    model = kit.build(
        """g (float[1, n, 4] boxes, float[n] scores) => (float[k, 4] y, float[j] all) {
        s = Unsqueeze(scores, both) chosen = NonMaxSuppression(boxes, s, most, overlap, least)
        rows = Gather<axis=1>(chosen, two) flat = Squeeze(boxes, zero) y = Gather(flat, rows)
        high = Greater(scores, least) at = NonZero(high) places = Squeeze(at, zero) best = Gather(scores, places)
        all = Concat<axis=0>(best, scores) }""",
        both=[0, 1],
        zero=[0],
        two=np.int64(2),
        most=[10],
        overlap=np.float32([0.5]),
        least=np.float32(5),
    )
    batches = [{"boxes": noise(1, 9, 4), "scores": noise(9) * factor} for factor in (0.1, 6, 100)]
    program = check(kit, model, batches)
    assert kept(program) == ["/chosen/NonMaxSuppression"] and program.metadata.sizes_follow_data


def test_sequences_other_domains_and_subgraphs_without_weights_are_kept(kit):
    model = kit.build(
        """g (float[n, 8] x, bool flag) => (float[n, 8] y) {
        h = MatMul(x, w) f = com.microsoft.FastGelu(h)
        c = If(flag) <then_branch = a () => (float[n, 8] t) { u = Unsqueeze<axes=[0]>(f) v = Softmax<axis=2>(u)
                                                              t = Squeeze<axes=[0]>(v) },
                      else_branch = b () => (float[n, 8] e) { e = Neg(x) }>
        parts = SplitToSequence<axis=1>(c, four) last = SequenceAt(parts, one) hard = Hardmax(last)
        y = Concat<axis=1>(last, hard) }""",
        11,
        w=(8, 8),
        four=np.int64(4),
        one=np.int64(1),
    )
    program = check(kit, model, [{"x": noise(5, 8), "flag": np.array(flag)} for flag in (True, False)])
    assert [name.rpartition("/")[2] for name in kept(program)] == [
        "FastGelu",
        "If",
        "SplitToSequence",
        "SequenceAt",
        "Hardmax",
    ]


def test_a_decoder_with_a_cache_needs_no_example(kit):
    model = kit.build(
        """g (float[b, sequence_length, 8] x, float[b, past_length, 8] past, float[b, total_length] mask)
        => (float[b, total_length, 8] y) { k = MatMul(x, w) present = Concat<axis=1>(past, k)
        m = Unsqueeze(mask, two) y = Mul(present, m) }""",
        w=(8, 8),
        two=[2],
    )
    batches = [
        {"x": noise(1, new, 8), "past": noise(1, old, 8), "mask": noise(1, new + old)}
        for new, old in [(3, 0), (1, 9)]
    ]
    check(kit, model, batches)
    check(kit, model, batches, example=batches[0])


def test_sizes_are_tied_by_what_runs_not_by_their_names(kit):
    model = kit.build("g (float[a, b] x, float[c, d] z) => (float[a, b] y) { y = Add(x, z) }")
    program = check(kit, model, [{"x": noise(4, 7), "z": noise(4, 7)}])
    assert program.signature.inputs[0].dims == program.signature.inputs[1].dims
    model = kit.build("g (float[2, n] x, float[2, n] z) => (float[2, m] y) { y = Concat<axis=1>(x, z) }")
    arrays = {"x": noise(2, 3), "z": noise(2, 5)}
    check(kit, model, [arrays], example=arrays)


def test_half_precision_files_keep_their_types(kit):
    model = kit.build(
        "g (float16[n, 8] x) => (float16[n, 8] y) { h = MatMul(x, w) y = LpNormalization(h) }",
        22,
        w=noise(8, 8).astype("float16"),
    )
    check(kit, model, [{"x": noise(3, 8).astype("float16")}], tolerance=3e-3)


def test_functions_old_opsets_and_unsorted_nodes(kit):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 14, "own": 1]> g (float[n] x) => (float[n] y, float[n] x) {
        y = own.Twice(h) h = Relu(x) }
        <domain: "own", opset_import: ["": 14]> Twice (a) => (b) { b = Add(a, a) }"""
    )
    assert not kept(check(kit, model, [{"x": noise(5)}]))
    old = kit.build("g (float[n] x) => (float[n] y) { y = Clip<min=0.0, max=0.5>(x) }", 9)
    assert not kept(check(kit, old, [{"x": noise(5)}]))


def test_a_sparse_weight(kit):
    model = kit.build("g (float[n, 2] x) => (float[n, 3] y) { y = MatMul(x, w) }")
    values, places = (
        onnx.numpy_helper.from_array(noise(2), "w"),
        onnx.numpy_helper.from_array(np.array([1, 5])),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    assert "linear" in operators(check(kit, model, [{"x": noise(4, 2)}]))


def test_a_rule_that_disagrees_with_onnx_runtime_gives_way(kit, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", RULES["Sigmoid"])
    model = kit.build("g (float[n] x) => (float[n] y) { h = Tanh(x) y = Neg(h) }")
    assert kept(check(kit, model, [{"x": noise(5)}])) == ["/h/Tanh"]


def test_a_very_deep_graph(kit):
    steps = " ".join(f"x{index + 1} = Sin(x{index})" for index in range(1200))
    model = kit.build(f"g (float[n, 4] x0) => (float[n, 4] y) {{ {steps} y = MatMul(x1200, w) }}", w=(4, 4))
    assert "linear" in operators(check(kit, model, [{"x0": noise(3, 4)}], tolerance=1e-3))


@pytest.mark.parametrize("dynamo", [False, True])
def test_what_torch_onnx_writes(kit, tmp_path, dynamo):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv1d(4, 16, 3), torch.nn.GroupNorm(2, 16)
            self.qkv, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 5)

        def forward(self, x):
            x = torch.nn.functional.interpolate(
                self.norm(self.conv(x)), scale_factor=2.0, mode="linear"
            ).transpose(1, 2)
            q, k, v = self.qkv(x).reshape(x.shape[0], -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return self.out(torch.nn.functional.gelu(mixed.transpose(1, 2).flatten(2), approximate="tanh"))

    axes = {0: "batch", 2: "time"}
    options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}, "opset_version": 14}
    path = tmp_path / "torch.onnx"
    torch.onnx.export(
        Model().eval(), (torch.randn(2, 4, 9),), path, input_names=["x"], dynamo=dynamo, **options
    )
    program = check(kit, path, [{"x": noise(1, 4, 3)}, {"x": noise(3, 4, 21)}])
    assert not kept(program) and operators(program).count("linear") == 2 and "gelu" in operators(program)


@pytest.mark.parametrize("last", ["Relu(s)", "MatMul(s, v)", "ReduceMax<axes=[-1]>(s)"])
def test_a_squeeze_with_no_axes_drops_a_batch_of_one(kit, last):
    model = kit.build(
        f"g (float[n, 1, 8] x) => (float[n, a] y) {{ h = MatMul(x, w) s = Squeeze(h) y = {last} }}",
        w=(8, 8),
        v=(8, 4),
    )
    check(kit, model, [{"x": noise(batch, 1, 8)} for batch in (1, 2, 5)])


def test_negative_ids_count_from_the_end_of_a_table(kit):
    model = kit.build("g (int64[n] ids) => (float[n, 8] y) { y = Gather(table, ids) }", table=(9, 8))
    arrays = {"ids": np.array([-1, 0, -9, 8])}
    assert "embedding" in operators(check(kit, model, [arrays]))
    quantized = fq.quantize(
        model, fq.Config(layer_type_quant_config={"Gather": fq.preset("w8a16").global_quant_config})
    )
    assert 0 < kit.error(kit.run(kit.export(quantized), arrays)[0], kit.run(model, arrays)[0]) < 0.01


@pytest.mark.parametrize(
    ("start", "end", "step"), [(-6, -99, -1), (-99, -99, -2), (6, 1, -2), (-1, -6, -1), (0, -99, -1)]
)
def test_a_backward_slice_starts_inside_the_tensor(kit, start, end, step):
    model = kit.build(
        "g (float[n] x) => (float[a] y) { y = Slice(x, start, end, zero, step) }",
        start=[start],
        end=[end],
        zero=[0],
        step=[step],
    )
    check(kit, model, [{"x": noise(size)} for size in (1, 3, 6, 20)])


def test_dropout_in_training_mode_drops(kit):
    model = kit.build(
        "g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = Dropout(h, half, on) }",
        w=(64, 64),
        half=np.float32(0.5),
        on=np.array(True),
    )
    quantized, arrays = fq.quantize(model, "w8a16"), {"x": noise(32, 64)}
    for y in (quantized(arrays)[0].numpy(), kit.run(kit.export(quantized), arrays)[0]):
        assert 0.4 < (y == 0).mean() < 0.6


def test_sizes_after_a_long_stride_stay_free(kit):
    model = kit.build(
        """g (float[n, 1, length] x) => (float[n, 4, a] y) { c = Conv<strides=[320]>(x, k)
        first = ReduceMax<axes=[2]>(c) s = Shape(c) y = Expand(first, s) }""",
        k=(4, 1, 400),
    )
    check(kit, model, [{"x": noise(1, 1, 4000)}], example={"x": noise(2, 1, 416)})


def test_a_mismatch_that_rounding_does_not_explain_is_an_error(kit, monkeypatch):
    """Each node is off by too little to be kept, and together they are off by too much."""
    monkeypatch.setitem(RULES, "Neg", lambda b, x: b.like(torch.ops.aten.mul.Tensor, x, -1.00005))
    chain = " ".join(f"h{index + 1} = Neg(h{index})" for index in range(60))
    with pytest.raises(fq.CaptureError, match="cannot be imported faithfully"):
        capture(kit.build(f"g (float[n, 8] h0) => (float[n, 8] h60) {{ {chain} }}"))
