"""Small ONNX models in the variants of real exporters, and ONNX Runtime as the reference for every result."""

import collections
import itertools
import re
import types

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import fxquant as fq

WIDTH = 32


def build(text, opset=17, **weights):
    """A model from ONNX's text form. A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]> {text}'
    )
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            spread = (value[0] if len(value) == 2 else np.prod(value[1:]) if len(value) > 2 else 16) ** -0.5
            value = (random.normal(size=value) * spread + name.startswith("gamma")).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = f"/{node.output[0].replace('_', '/')}/{node.op_type}"
    return model


def _norm(name, x):
    return re.sub(
        "@",
        name,
        f"""@_mean = ReduceMean<axes=[-1]>({x}) @_c = Sub({x}, @_mean) @_sq = Pow(@_c, two)
        @_var = ReduceMean<axes=[-1]>(@_sq) @_e = Add(@_var, eps) @_sd = Sqrt(@_e) @_n = Div(@_c, @_sd)
        @_g = Mul(@_n, gamma@) @ = Add(@_g, bias@)
        """,
    )


def _linear(name, x):
    return f"{name}_p = MatMul({x}, w{name}) {name} = Add(bias{name}, {name}_p)\n"


def _sizes(name, x, tail):
    picks = " ".join(
        f"{name}_{i} = Gather({name}_all, index{i}) {name}_u{i} = Unsqueeze<axes=[0]>({name}_{i})"
        for i in (0, 1)
    )
    return f"{name}_all = Shape({x}) {picks} {name} = Concat<axis=0>({name}_u0, {name}_u1, {tail})\n"


def transformer():
    """A pre-norm encoder block as PyTorch's old exporter writes it at opset 11."""
    body = """e = Gather(table, ids)
        m_1 = Unsqueeze<axes=[1, 2]>(attention_mask) m_2 = Cast<to=1>(m_1) m_3 = Sub(one, m_2) m = Mul(m_3, least)
        """ + _norm("n1", "e")
    for name, order in (("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")):
        body += _linear(name, "n1") + _sizes(f"{name}_s", name, "heads")
        body += f"{name}_r = Reshape({name}, {name}_s) {name}_t = Transpose<perm=[{order}]>({name}_r)\n"
    body += """a_s = MatMul(q_t, k_t) a_d = Div(a_s, two) a_m = Add(a_d, m) a_w = Softmax<axis=3>(a_m)
        a_v = MatMul(a_w, v_t) a_t = Transpose<perm=[0, 2, 1, 3]>(a_v)
        """ + _sizes("a_z", "a_t", "width")
    body += "a = Reshape(a_t, a_z)\n" + _linear("o", "a") + "r1 = Add(o, e)\n" + _norm("n2", "r1")
    body += _linear("up", "n2") + "g_d = Div(up, root) g_e = Erf(g_d) g_a = Add(g_e, one) g_m = Mul(up, g_a)"
    body += " g = Mul(g_m, half)\n" + _linear("down", "g") + "r2 = Add(down, r1)\n" + _norm("n3", "r2")
    body += _linear("y", "n3")
    layers = ("q", "k", "v", "o", "up", "down", "y")
    numbers = {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "eps": 1e-5, "least": np.finfo("float32").min}
    return build(
        f"g (int64[batch, length] ids, int64[batch, length] attention_mask) => (float[batch, length, {WIDTH}] y) "
        f"{{ {body} }}",
        11,
        table=np.random.default_rng(1).normal(size=(50, WIDTH)).astype("float32"),
        index0=np.int64(0),
        index1=np.int64(1),
        heads=np.array([2, WIDTH // 2]),
        width=np.array([WIDTH]),
        **{name: np.float32(value) for name, value in numbers.items()},
        **{f"w{name}": (WIDTH, WIDTH) for name in layers},
        **{f"bias{name}": (WIDTH,) for name in (*layers, "n1", "n2", "n3")},
        **{f"gamma{name}": (WIDTH,) for name in ("n1", "n2", "n3")},
    )


def text(batch=4, length=12, seed=0):
    ids = np.random.default_rng(seed).integers(50, size=(batch, length))
    return {"ids": ids, "attention_mask": np.ones_like(ids)}


def cnn():
    """With TensorFlow's uneven padding, a BatchNorm, a skip over an upsampling and a classifier."""
    return build(
        """g (float[batch, 3, height, width] x) => (float[batch, 10] y) {
        c1 = Conv<strides=[2, 2], pads=[0, 0, 1, 1]>(x, w1) b = BatchNormalization(c1, gamma, b1, b2, gammavar)
        r1 = Relu(b) c2 = Conv<pads=[1, 1, 1, 1]>(r1, w2, b2) r2 = Relu(c2)
        c3 = Conv<strides=[2, 2], pads=[0, 0, 1, 1]>(r2, w3, b1) s = Sigmoid(c3) t = Mul(c3, s)
        u = Resize(t, , scales) j = Add(u, r1) c4 = Conv(j, w4, b1) r4 = Relu(c4)
        p = GlobalAveragePool(r4) f = Flatten(p) y = Gemm<transB=1>(f, w5, b5) }""",
        13,
        w1=(16, 3, 3, 3),
        w2=(16, 16, 3, 3),
        w3=(16, 16, 3, 3),
        w4=(16, 16, 1, 1),
        w5=(10, 16),
        b5=(10,),
        scales=np.float32([1, 1, 2, 2]),
        **dict.fromkeys(("gamma", "gammavar", "b1", "b2"), (16,)),
    )


def images(batch=4, height=16, width=16, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(batch, 3, height, width)).astype("float32")}


def session(model, optimized=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(optimized or "")
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def run(model, arrays):
    return session(model).run(None, arrays)


def error(got, want):
    got, want = np.asarray(got, "float64"), np.asarray(want, "float64")
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


@pytest.fixture
def kit(tmp_path):
    numbers = itertools.count()

    def export(module, **options):
        path = tmp_path / f"exported{next(numbers)}.onnx"
        fq.export(module, path, **options)
        onnx.checker.check_model(path, full_check=True)
        return path

    def kernels(path):
        session(path, tmp_path / "optimized.onnx")
        return collections.Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)

    tools = build, transformer, text, cnn, images, session, run, error, export, kernels
    return types.SimpleNamespace(**{tool.__name__: tool for tool in tools})
