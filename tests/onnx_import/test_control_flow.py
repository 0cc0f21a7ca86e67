"""Layers inside If, Loop and Scan. The reference is ONNX Runtime on the source file."""

import copy
import io
import pickle
import warnings

import numpy as np
import onnx
import pytest
import torch

import fxquant as fq
from fxquant.backends.onnx import controls, layers
from fxquant.errors import ExportError
from fxquant.frontends.onnx.loading import all_nodes, held_tensors, subgraphs
from fxquant.ir.control_flow import Trips, joined

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.errors.FxQuantWarning")

W = 64
SQUARE = (W, W)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def branches(kit):
    """The branches share a weight, and have one of their own each: an initializer and a Constant of one name."""
    model = kit.build(
        """g (float[n, 64] x, bool flag) => (float[n, 64] y) { h = MatMul(x, w)
        c = If(flag) <then_branch = a () => (float[n, 64] t) { u = MatMul(h, shared) r = Relu(u) t = MatMul(r, own) },
                      else_branch = b () => (float[n, 64] t) { u = MatMul(x, shared) r = Tanh(u) t = MatMul(r, own) }>
        y = Add(c, h) }""",
        w=SQUARE,
        shared=SQUARE,
    )
    first, second = subgraphs(model.graph.node[1])
    own = [onnx.numpy_helper.from_array(noise(W, W, seed=seed) / 8, "own") for seed in (1, 2)]
    first.initializer.append(own[0])
    second.node.insert(0, onnx.helper.make_node("Constant", [], ["own"], value=own[1]))
    return model, lambda n, seed: {"x": noise(n, W, seed=seed), "flag": np.array(seed % 2 == 0)}


def nested(kit):
    """A branch in a loop in a branch, which reads a value and a weight from three levels up."""
    model = kit.build(
        """g (float[n, 64] x, int64 count) => (float[n, 64] y) { h = Tanh(x) runs = Greater(count, zero)
        y = If(runs) <else_branch = b () => (float[n, 64] e) { e = Identity(x) },
            then_branch = a () => (float[n, 64] t) {
            t = Loop(count, , x) <body = l (int64 i, bool go, float[n, 64] s) => (bool on, float[n, 64] next) {
                on = Identity(go) rest = Mod(i, two) even = Equal(rest, zero)
                next = If(even) <then_branch = c () => (float[n, 64] p) { m = MatMul(s, w) p = Add(m, h) },
                                 else_branch = d () => (float[n, 64] q) { k = MatMul(s, v) q = Tanh(k) }> }> }> }""",
        w=SQUARE,
        v=SQUARE,
        zero=np.int64(0),
        two=np.int64(2),
    )
    return model, lambda n, seed: {"x": noise(n, W, seed=seed), "count": np.array((seed + 3) % 5)}


def growing(kit):
    """A while loop, whose state gains a row on each trip, and which also stacks a result of each."""
    model = kit.build(
        """g (float[n, 64] x, int64 least) => (float[m, 64] y, float[trips, 64] means) {
        start = Less(zero, least)
        y, means = Loop(, start, x) <body = l (int64 i, bool go, float[a, 64] s)
            => (bool on, float[b, 64] next, float[64] mean) {
            p = MatMul(s, w) mean = ReduceMean<axes=[0], keepdims=0>(p) row = Reshape(mean, shape)
            next = Concat<axis=0>(s, row) done = Add(i, one) on = Less(done, least) }> }""",
        w=SQUARE,
        zero=np.int64(0),
        one=np.int64(1),
        shape=[1, -1],
    )
    return model, lambda n, seed: {"x": noise(n, W, seed=seed), "least": np.array((seed + 3) % 5)}


def handed_on(kit):
    """The weight is one of the loop's states."""
    model = kit.build(
        """g (float[n, 64] x) => (float[n, 64] y) {
        unused, y = Loop(three, , w, x) <body = l (int64 i, bool go, float[64, 64] m, float[n, 64] s)
            => (bool on, float[64, 64] same, float[n, 64] next) {
            on = Identity(go) same = Identity(m) p = MatMul(s, m) next = Tanh(p) }> }""",
        w=SQUARE,
        three=np.int64(3),
    )
    return model, lambda n, seed: {"x": noise(n, W, seed=seed)}


def scan(kit):
    model = kit.build(
        """g (float[n, t, 64] x, float[n, 64] first) => (float[n, 64] last, float[n, 64, t] y, float[t, n, 64] z) {
        last, y, z = Scan(first, x, x) <num_scan_inputs=2, scan_input_axes=[1, -2], scan_input_directions=[0, 1],
            scan_output_axes=[-1, 0], scan_output_directions=[1, 0],
            body = l (float[n, 64] s, float[n, 64] a, float[n, 64] b)
            => (float[n, 64] next, float[n, 64] p, float[n, 64] q) {
            p = Gemm<transB=1>(a, w, bias) m = MatMul(s, v) q = Add(m, b) sum = Add(p, m) next = Tanh(sum) }> }""",
        w=SQUARE,
        v=SQUARE,
        bias=(W,),
    )
    return model, lambda n, seed: {"x": noise(n, seed % 4 + 2, W, seed=seed), "first": noise(n, W)}


def widths(kit):
    """Each branch takes inputs of a width at which the other fails."""
    model = kit.build(
        """g (float[n, width] x) => (float[n, 64] y) { s = Shape<start=1>(x) wide = Equal(s, most)
        y = If(wide) <then_branch = a () => (float[n, 64] t) { t = MatMul(x, w) },
                      else_branch = b () => (float[n, 64] e) { e = MatMul(x, v) }> }""",
        w=(96, W),
        v=(80, W),
        most=[96],
    )
    return model, lambda n, seed: {"x": noise(n, (96, 80)[seed % 2], seed=seed)}


def cached(kit):
    """As optimum merges a decoder: one branch ignores the past, and the other takes one token."""
    model = kit.build(
        """g (float[b, sequence_length, 64] x, float[b, past_length, 64] past, float[b, total_length] mask,
              bool[1] use_cache_branch) => (float[b, sequence_length, 64] y, float[b, total_length, 64] present) {
        m = Unsqueeze(mask, two) shape = Shape(x)
        y, present = If(use_cache_branch) <
            else_branch = a () => (float[b, s, 64] t, float[b, s, 64] k) {
                k = MatMul(x, w) seen = Mul(k, m) t = MatMul(seen, v) },
            then_branch = b () => (float[b, 1, 64] e, float[b, total, 64] all) {
                k = MatMul(x, w) all = Concat<axis=1>(past, k) seen = Mul(all, m) mean = ReduceMean<axes=[1]>(seen)
                one = Reshape(mean, shape) e = MatMul(one, v) }> }""",
        w=SQUARE,
        v=SQUARE,
        two=[2],
    )

    def batch(n, seed):
        new, past = (1, seed + 2) if seed % 2 else (seed + 5, 0)
        sizes = {"x": (n, new, W), "past": (n, past, W)}
        arrays = {name: noise(*shape, seed=seed) for name, shape in sizes.items()}
        return arrays | {
            "mask": np.ones((n, new + past), "float32"),
            "use_cache_branch": np.array([past > 0]),
        }

    return model, batch


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.own = torch.nn.Conv1d(W, W, 3, padding=1), torch.nn.Linear(W, W)

    def forward(self, x):
        state, outputs = torch.zeros(x.shape[0], x.shape[2]), []
        for index in range(x.shape[1]):
            state = torch.tanh(self.own(state) + self.conv(x[:, : index + 1].transpose(1, 2)).mean(2))
            outputs.append(state)
        return torch.stack(outputs, 1)


def scripted(kit):
    """Its list becomes a sequence among the loop's states."""
    torch.manual_seed(0)
    file, axes = io.BytesIO(), {"x": {0: "n", 1: "t"}}
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(Scripted())
        torch.onnx.export(
            model, (torch.randn(2, 3, W),), file, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    return onnx.load_from_string(file.getvalue()), lambda n, seed: {"x": noise(n, seed % 4 + 2, W, seed=seed)}


MODELS = [branches, nested, growing, handed_on, scan, widths, cached, scripted]


def flow(model):
    return [node.op_type for node in all_nodes(model.graph.node) if subgraphs(node)]


def matrices(model):
    """The types of its weights, each as often as the file holds one."""
    tensors = [*model.graph.initializer, *held_tensors(model.graph.node)]
    return sorted(tensor.data_type for tensor in tensors if np.prod(tensor.dims) >= W * W)


def worst(kit, got, want):
    return max(kit.error(a, b) for a, b in zip(got, want, strict=True))


def fallbacks(module):
    return {event.subject: event.detail for event in module.program.events if event.outcome == "fallback"}


@pytest.mark.parametrize("make", MODELS)
def test_the_float_graph_computes_what_the_source_does(kit, make):
    model, batch = make(kit)
    prepared = fq.prepare(model, "w8a16", batch(2, 0))
    for seed in range(5):
        arrays = batch(seed + 1, seed)
        assert worst(kit, prepared(arrays), kit.run(model, arrays)) < 1e-5


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8"])
@pytest.mark.parametrize("make", MODELS)
def test_the_file_keeps_its_control_flow_and_holds_each_weight_once_in_codes(kit, make, scheme):
    model, batch = make(kit)
    quantized = fq.quantize(
        model, scheme, [batch(32, seed) for seed in range(6)] if scheme == "w8a8" else None
    )
    path = kit.export(quantized)
    written = onnx.load(path)
    assert flow(written) == flow(model)
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert len(matrices(written)) == len(matrices(model)) and onnx.TensorProto.FLOAT not in matrices(written)
    for seed in range(10, 15):
        arrays = batch(seed - 9, seed)
        got = kit.run(path, arrays)
        assert worst(kit, got, kit.run(model, arrays)) < (0.12 if scheme == "w8a8" else 0.03)
        assert worst(kit, got, quantized(arrays)) < 0.03


@pytest.mark.parametrize(
    "config",
    [
        "w4a16",
        "w8a8-dynamic",
        "w4a8",
        fq.preset("w8a8", algorithms=[]),
        fq.preset("w8a8", all_operators=True),
        fq.preset("w4a16", algorithms=[fq.AdaRoundConfig(iterations=4)]),
        fq.preset("w4a16", algorithms=["awq"]),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("make", [branches, nested])
def test_every_kind_of_recipe_reaches_into_bodies(kit, make, config):
    """Of `branches`, the data takes only one."""
    model, batch = make(kit)
    quantized = fq.quantize(model, config, [batch(32, seed) for seed in (0, 2, 4, 6)])
    path = kit.export(quantized)
    assert onnx.TensorProto.FLOAT not in matrices(onnx.load(path))
    for arrays in (batch(8, 10), batch(8, 11)):
        assert worst(kit, kit.run(path, arrays), kit.run(model, arrays)) < 0.25


def test_ranges_come_from_every_trip_and_only_from_the_batches_that_take_the_branch(kit):
    model = kit.build(
        """g (float[n, 64] x, bool flag) => (float[n, 64] y) {
        y = If(flag) <else_branch = b () => (float[n, 64] e) { e = Identity(x) },
            then_branch = a () => (float[n, 64] t) {
            t = Loop(three, , x) <body = l (int64 i, bool go, float[n, 64] s) => (bool on, float[n, 64] next) {
                on = Identity(go) next = MatMul(s, w) }> }> }""",
        w=np.eye(W, dtype="float32") * 2,
        three=np.int64(3),
    )
    taken, other = (
        np.linspace(-1, 1, 4 * W, dtype="float32").reshape(4, W),
        np.linspace(-6, 6, 4 * W, dtype="float32"),
    )
    data = [{"x": taken, "flag": np.array(True)}, {"x": other.reshape(4, W), "flag": np.array(False)}]
    for algorithms in ([], ["gptq"]):  # as the batches stream by, and node by node
        program = fq.quantize(model, fq.preset("w8a8", algorithms=algorithms), data).program
        first = next(program.calls(torch.ops.fxquant.quantize.default))
        assert float(program.weight(first.args[2])) * 255 == pytest.approx(8, rel=0.01)


@pytest.mark.parametrize("algorithms", ["auto", []])
def test_a_branch_that_calibration_never_takes_keeps_float_activations_and_says_so(kit, algorithms):
    model, batch = branches(kit)
    config = fq.preset("w8a8") if algorithms else fq.preset("w8a8", algorithms=[])
    with pytest.warns(fq.FxQuantWarning, match="no calibration batch ran its branch"):
        quantized = fq.quantize(model, config, [batch(32, seed) for seed in (0, 2, 4)])
    assert {"the input of u.1", "the input of t.1"} <= fallbacks(quantized).keys()
    taken, untaken = subgraphs(
        next(n for n in onnx.load(kit.export(quantized)).graph.node if n.op_type == "If")
    )
    assert [any(n.op_type == "QuantizeLinear" for n in graph.node) for graph in (taken, untaken)] == [
        True,
        False,
    ]


def test_bodies_get_onnx_runtimes_integer_kernels(kit, tmp_path):
    model, batch = branches(kit)
    for scheme, wanted in (("w4a16", ["MatMulNBits"]), ("w8a8", ["QLinearMatMul", "MatMulIntegerToFloat"])):
        path = kit.export(fq.quantize(model, scheme, [batch(32, seed) for seed in range(2)]))
        kit.session(path, tmp_path / "optimized.onnx")
        kernels = [node.op_type for node in all_nodes(onnx.load(tmp_path / "optimized.onnx").graph.node)]
        assert sum(map(kernels.count, wanted)) == 5


def test_a_fault_in_a_branch_that_the_example_does_not_take_fails_the_check(kit, tmp_path, monkeypatch):
    model, batch = branches(kit)
    quantized, product = fq.quantize(model, "w8a16", example_inputs=batch(4, 0)), layers._product
    monkeypatch.setattr(
        layers,
        "_product",
        lambda call, weight: product(call, weight) * (1.2 if "t.1/" in call.graph.scope else 1.0),
    )
    with pytest.raises(ExportError, match=r"in t\.1"):
        fq.export(quantized, tmp_path / "wrong.onnx")


def test_a_fault_in_a_scans_wiring_fails_the_check(kit, tmp_path, monkeypatch):
    model, batch = scan(kit)
    quantized, control = fq.quantize(model, "w8a16", example_inputs=batch(4, 1)), controls.control

    def forwards(call, *arguments):
        results = control(call, *arguments)
        next(e for e in call.graph.nodes[-1].attribute if e.name == "scan_output_directions").ints[0] = 0
        return results

    monkeypatch.setattr(controls, "control", forwards)
    with pytest.raises(ExportError, match="computes other values"):
        fq.export(quantized, tmp_path / "wrong.onnx")


def test_a_constant_condition_leaves_only_its_branch(kit):
    model = kit.build(
        """g (float[n, 64] x) => (float[n, 64] y) { s = Shape(x) rank = Size(s) flat = Equal(rank, two)
        y = If(flat) <then_branch = a () => (float[n, 64] t) { t = MatMul(x, w) },
                      else_branch = b () => (float[n, 64] e) { e = MatMul(w, x) }> }""",
        w=SQUARE,
        two=np.int64(2),
    )
    path, arrays = kit.export(fq.quantize(model, "w8a16")), {"x": noise(3, W)}
    assert not flow(onnx.load(path)) and worst(kit, kit.run(path, arrays), kit.run(model, arrays)) < 0.02


def test_a_branch_that_runs_on_nothing_tried_keeps_its_node_in_float_and_says_so(kit):
    model = kit.build(
        """g (float[n, 64] x, int64 row) => (float[n, 64] y) { h = MatMul(x, w) far = Greater(row, many)
        y = If(far) <then_branch = a () => (float[n, 64] t) { i = Sub(row, many) r = Gather(v, i) t = Add(h, r) },
                     else_branch = b () => (float[n, 64] e) { e = Neg(h) }> }""",
        w=SQUARE,
        v=SQUARE,
        many=np.int64(1000),
    )
    quantized, arrays = fq.quantize(model, "w8a16"), {"x": noise(3, W), "row": np.array(1005)}
    assert "ran on none of the inputs" in fallbacks(quantized)["/y/If"]
    assert worst(kit, kit.run(kit.export(quantized), arrays), kit.run(model, arrays)) < 0.02


def test_the_result_can_be_inspected_lowered_copied_and_pickled(kit):
    model, batch = nested(kit)
    data = [batch(8, seed) for seed in range(3)]
    quantized, arrays = fq.quantize(model, fq.preset("w8a8", exclude=["k"]), data), batch(5, 1)
    report = fq.inspect(quantized, model, data)
    assert {"m", "k"} <= {layer.name for layer in report.layers}
    restored = pickle.loads(pickle.dumps(quantized))
    for other in (fq.lower(quantized), copy.deepcopy(quantized), restored):
        assert worst(kit, other(arrays), quantized(arrays)) < 0.02
    assert data[0]["x"][0].tobytes() not in pickle.dumps(quantized)
    assert matrices(onnx.load(kit.export(restored))) == [onnx.TensorProto.FLOAT, onnx.TensorProto.INT8]


def test_saving_is_refused_by_the_nodes_name(kit, tmp_path):
    with pytest.raises(ExportError, match="the ONNX operator If in /y/If"):
        fq.save(fq.quantize(widths(kit)[0], "w8a16"), tmp_path / "saved")


def test_trips_of_unequal_shapes_lose_no_value():
    parts = [torch.full(shape, 1.0) for shape in ((1, 2, 3), (1, 4, 5))]
    whole = joined(Trips([Trips(parts), Trips([])]))
    assert whole.shape == (1, 6, 5) and whole.sum() == 26 and not joined(Trips([])).numel()
