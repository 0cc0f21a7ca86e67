"""Each recurrence is a Scan over the tokens."""

from __future__ import annotations

import dataclasses

import onnx

from fxquant.backends.onnx.builder import INT64, Value
from fxquant.backends.onnx.fallback import splice
from fxquant.backends.onnx.translation import NodeTranslation, rule
from fxquant.ir import ops

Named = dict[str, Value]

# A step makes its `output`, and `next_X` for each state X. In the first two the inputs are [batch, heads, 1, width].
_DELTA_STEP = """
    rows = Transpose<perm = [0, 1, 3, 2]>(decay)
    kept = Mul(state, rows)
    known = MatMul(key, kept)
    error = Sub(value, known)
    written = Mul(beta, error)
    column = Transpose<perm = [0, 1, 3, 2]>(key)
    update = Mul(column, written)
    next_state = Add(kept, update)
    output = MatMul(query, next_state)
"""
_SCAN_STEP = """
    kept = Mul(state, decay)
    column = Transpose<perm = [0, 1, 3, 2]>(value)
    update = Mul(column, key)
    next_state = Add(kept, update)
    transposed = Transpose<perm = [0, 1, 3, 2]>(next_state)
    output = MatMul(query, transposed)
"""
_LSTM_STEP = """
    sums = Gemm<transB = 1>(hidden, weight, gates)
    i, f, g, o = Split<axis = 1, num_outputs = 4>(sums)
    admit = Sigmoid(i)
    keep = Sigmoid(f)
    new = Tanh(g)
    emit = Sigmoid(o)
    kept = Mul(keep, cell)
    update = Mul(admit, new)
    next_cell = Add(kept, update)
    squashed = Tanh(next_cell)
    emitted = Mul(emit, squashed)
"""
_GRU_GATES = """
    share_rz, share_n = Split<axis = 1>(gates, parts)
    own_rz = Gemm<transB = 1>(hidden, weight_rz, bias_rz)
    sums = Add(share_rz, own_rz)
    opened = Sigmoid(sums)
    reset, keep = Split<axis = 1, num_outputs = 2>(opened)
"""
_RESET_FIRST = "left = Mul(reset, hidden) recalled = Gemm<transB = 1>(left, weight_n, bias_n)"
_RESET_LAST = "own_n = Gemm<transB = 1>(hidden, weight_n, bias_n) recalled = Mul(reset, own_n)"
_GRU_UPDATE = """
    n = Add(share_n, recalled)
    new = Tanh(n)
    change = Sub(hidden, new)
    kept = Mul(keep, change)
    next_hidden = Add(new, kept)
    output = Identity(next_hidden)
"""


@rule(ops.delta_rule)
def _delta_rule(
    call: NodeTranslation, query: Value, key: Value, value: Value, log_decay: Value, beta: Value, state: Value
) -> list[Value]:
    return _by_head(
        call, _DELTA_STEP, state, query=query, key=key, value=value, decay=log_decay.then("Exp"), beta=beta
    )


@rule(ops.selective_scan)
def _selective_scan(
    call: NodeTranslation, query: Value, key: Value, value: Value, log_decay: Value, state: Value
) -> list[Value]:
    heads, groups = value.shape[2], key.shape[2]
    assert heads and groups
    if groups not in (1, heads):
        group_of_head = [head * groups // heads for head in range(heads)]
        query, key = (x.then("Gather", group_of_head, axis=2) for x in (query, key))
    return _by_head(call, _SCAN_STEP, state, query=query, key=key, value=value, decay=log_decay.then("Exp"))


@rule(ops.lstm)
def _lstm(
    call: NodeTranslation, gates: Value, weight: Value, hidden: Value, cell: Value, projection: Value | None
) -> list[Value]:
    last, constants = "Identity(emitted)", {"weight": weight}
    if projection is not None:
        last, constants = "Gemm<transB = 1>(emitted, projection)", constants | {"projection": projection}
    step = f"{_LSTM_STEP} next_hidden = {last} output = Identity(next_hidden)"
    outputs, _, cell = _scan(call, step, {"hidden": hidden, "cell": cell}, {"gates": gates}, constants)
    return [outputs, cell]


@rule(ops.gru)
def _gru(
    call: NodeTranslation, gates: Value, weight: Value, hidden: Value, bias: Value | None, resets_first: bool
) -> Value:
    width = weight.shape[1]
    assert width
    constants = {"parts": call.graph.constant([2 * width, width], INT64)}
    for name, rows in (("rz", (0, 2 * width)), ("n", (2 * width, 3 * width))):
        constants[f"weight_{name}"] = weight.slice(0, *rows)
        constants[f"bias_{name}"] = call.cast(0) if bias is None else bias.slice(0, *rows)
    step = f"{_GRU_GATES} {_RESET_FIRST if resets_first else _RESET_LAST} {_GRU_UPDATE}"
    return _scan(call, step, {"hidden": hidden}, {"gates": gates}, constants)[0]


@rule(ops.recurrent_weight)
def _recurrent_weight(call: NodeTranslation, weight: Value) -> Value:
    return weight


def _by_head(call: NodeTranslation, step: str, state: Value, **inputs: Value) -> list[Value]:
    """`inputs` are [batch, tokens, heads, width]."""
    rows = {name: x.permute([1, 0, 2, 3]).then("Unsqueeze", [3]) for name, x in inputs.items()}
    outputs, last = _scan(call, step, {"state": state}, rows, {}, rank=4)
    return [outputs.then("Squeeze", [3]).permute([1, 0, 2, 3]), last]


def _scan(
    call: NodeTranslation, step: str, states: Named, inputs: Named, constants: Named, rank: int = 2
) -> list[Value]:
    """The outputs and the last states, of that `rank` in each step. The tokens are the first axis of `inputs`."""

    def listed(prefix: str, *groups: Named) -> str:
        return ", ".join(prefix + name for group in groups for name in group)

    given = listed("given_", states, inputs)
    part = onnx.parser.parse_graph(f"""
        scan ({", ".join([given, *constants])}) => (outputs, {listed("last_", states)}) {{
            {listed("last_", states)}, outputs = Scan({given}) <
                num_scan_inputs = {len(inputs)},
                body = step ({listed("", states, inputs)}) => ({listed("next_", states)}, output) {{ {step} }}
            >
        }}
    """)
    values = [*states.values(), *inputs.values(), *constants.values()]
    # ONNX Runtime must know the rank of what a step gives, also where it cannot infer that of the Scan's inputs.
    for entry in onnx.helper.get_node_attr_value(part.node[0], "body").output:
        entry.type.CopyFrom(onnx.helper.make_tensor_type_proto(values[0].dtype, [None] * rank))
    return [dataclasses.replace(result, dtype=values[0].dtype) for result in splice(call, part, values)]
