"""ONNX's LSTM and GRU. The reference is ONNX Runtime on the source file."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.errors.FxQuantWarning")

IN, WIDTH = 48, 32
KINDS = {"LSTM": ("LSTM", ""), "GRU": ("GRU", ""), "GRU-linear": ("GRU", ", linear_before_reset=1")}


def recurrence(kit, kind, direction="forward", *, is_full=True, layout=0, extra="", peepholes=False):
    """`is_full` gives it biases, lengths and initial states."""
    (op_type, options), count = KINDS[kind], 1 + (direction == "bidirectional")
    gates, states = (4, ["h", "c"]) if op_type == "LSTM" else (3, ["h"])
    x, state = ("n, t", f"n, {count}") if layout else ("t, n", f"{count}, n")
    y = f"n, t, {count}" if layout else f"t, {count}, n"
    inputs = ["int32[n] lengths", *(f"float[{state}, {WIDTH}] {name}" for name in states)] * is_full
    outputs = [f"float[{y}, {WIDTH}] y", *(f"float[{state}, {WIDTH}] y{name}" for name in states)]
    given = ", ".join(["x, w, r", *["b", "lengths", *states] * is_full, *["p"] * peepholes])
    random = np.random.default_rng(0)
    shapes = {"w": (gates * WIDTH, IN), "r": (gates * WIDTH, WIDTH)}
    shapes |= {"b": (2 * gates * WIDTH,)} if is_full else {}
    shapes |= {"p": (3 * WIDTH,)} if peepholes else {}
    model = kit.build(
        f"""g ({", ".join([f"float[{x}, {IN}] x", *inputs])}) => ({", ".join(outputs)}) {{
        y, {", ".join(f"y{name}" for name in states)} = {op_type}<hidden_size={WIDTH}, direction="{direction}",
            layout={layout} {options} {extra}>({given}) }}""",
        **{name: random.normal(0, 0.15, (count, *shape)).astype("float32") for name, shape in shapes.items()},
    )

    def batch(lengths):
        rows, order = len(lengths), slice(None, None, -1 if layout else 1)
        arrays = {"x": random.normal(size=(*(max(lengths), rows)[order], IN)).astype("float32")}
        if is_full:
            arrays |= {
                s: random.normal(size=(*(count, rows)[order], WIDTH)).astype("float32") for s in states
            }
            arrays["lengths"] = np.int32(lengths)
        return arrays

    return model, batch


def worst(kit, got, want):
    return max(kit.error(a, b) for a, b in zip(got, want, strict=True))


def kept(module):
    return [
        event.detail
        for event in module.program.events
        if (event.step, event.outcome) == ("import", "fallback")
    ]


@pytest.mark.parametrize(
    ("kind", "direction", "is_full"),
    list(itertools.product(KINDS, ("forward", "reverse", "bidirectional"), (False, True))),
)
def test_each_form_is_imported_exactly_and_written_in_codes(kit, kind, direction, is_full):
    model, batch = recurrence(kit, kind, direction, is_full=is_full)
    prepared = fq.prepare(model, "w8a16")
    batches = [batch(lengths) for lengths in ([1], [5, 2, 0, 7], [30, 30])]
    assert not kept(prepared)
    assert all(worst(kit, prepared(arrays), kit.run(model, arrays)) < 1e-5 for arrays in batches)
    path = kit.export(fq.convert(prepared))
    assert all(worst(kit, kit.run(path, arrays), kit.run(model, arrays)) < 0.02 for arrays in batches)
    large = [t for t in onnx.load(path).graph.initializer if np.prod(t.dims) >= WIDTH * WIDTH]
    assert large and all(tensor.data_type != onnx.TensorProto.FLOAT for tensor in large)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_batch_may_come_first(kit, kind):
    """ONNX Runtime refuses that layout, so onnx's own evaluator is the reference. It ignores lengths."""
    model, batch = recurrence(kit, kind, layout=1, is_full=False)
    path, arrays = kit.export(fq.quantize(model, "w8a16")), batch([5, 5, 5])
    assert worst(kit, kit.run(path, arrays)[:2], ReferenceEvaluator(model).run(None, arrays)[:2]) < 0.02
    (first, batch), (usual, _) = (recurrence(kit, kind, "bidirectional", layout=layout) for layout in (1, 0))
    arrays = batch([4, 1, 3])
    y, *states = kit.run(usual, {name: x.swapaxes(0, 1) if x.ndim > 1 else x for name, x in arrays.items()})
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert worst(kit, fq.prepare(first, "w8a16")(arrays), expected) < 1e-5


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic", "w4a16"])
def test_projections_are_layers_like_any_other(kit, scheme, tmp_path):
    model, batch = recurrence(kit, "LSTM", "bidirectional")
    quantized = fq.quantize(
        model, fq.preset(scheme, exclude=["/y/LSTM.weight_hh_reverse"]), [batch([40, 9, 31])] * 2
    )
    frozen = {event.subject for event in quantized.program.events if event.step == "freeze"}
    assert frozen == {f"/y/LSTM.weight_{name}" for name in ("ih", "hh", "ih_reverse")}
    arrays = batch([6, 11])
    assert worst(kit, kit.run(kit.export(quantized), arrays), kit.run(model, arrays)) < 0.15
    fq.save(quantized, tmp_path / "saved")
    assert worst(kit, fq.load(tmp_path / "saved")(arrays), quantized(arrays)) == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"extra": ", clip=0.5"}, "a clip"),
        ({"extra": ", input_forget=1"}, "coupled"),
        ({"extra": ', activations=["Sigmoid", "Relu", "Tanh"]'}, "other activations"),
        ({"peepholes": True}, "peepholes"),
    ],
)
def test_other_cells_stay_as_they_are_and_are_reported(kit, options, reason):
    model, batch = recurrence(kit, "LSTM", **options)
    model.graph.node[0].input[0] = "same"  # from a layer, so that there is something to quantize
    model.graph.node.insert(0, onnx.helper.make_node("MatMul", ["x", "eye"], ["same"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(IN, dtype="float32"), "eye"))
    quantized, arrays = fq.convert(fq.prepare(model, "w8a16")), batch([4, 2])
    assert reason in kept(quantized)[0]
    assert worst(kit, kit.run(kit.export(quantized), arrays), kit.run(model, arrays)) < 0.02
