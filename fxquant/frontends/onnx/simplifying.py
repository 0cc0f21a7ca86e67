"""Rewrites of the ONNX graph itself, before it is run or imported. None changes what it computes."""

from __future__ import annotations

import onnx
from onnx import helper

from fxquant.frontends.onnx.loading import all_nodes, defined, name_of, subgraphs

# By place among the inputs or outputs, the transpositions between ONNX's two layouts.
_SWAP = [1, 0, 2]
_INTO_TIME_MAJOR, _OUT_OF_TIME_MAJOR = dict.fromkeys((0, 5, 6), _SWAP), {0: [2, 0, 1, 3], 1: _SWAP, 2: _SWAP}


def simplify(graph: onnx.GraphProto) -> None:
    graphs = [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]
    for own in reversed(graphs):  # inner ones first, as inserting a node may move the others
        for index, node in reversed(list(enumerate(own.node))):
            if not node.domain and node.op_type in _REWRITES:
                before, after = _REWRITES[node.op_type](node)
                for place, added in ((index + 1, after), (index, before)):
                    for new in added:
                        own.node.insert(place, new)


Added = tuple[
    list[onnx.NodeProto], list[onnx.NodeProto]
]  # the nodes that go before and after the rewritten one


def _time_major(node: onnx.NodeProto) -> Added:
    """ONNX Runtime runs no recurrence whose batch comes first."""
    layout = next((entry for entry in node.attribute if entry.name == "layout" and entry.i), None)
    if layout is None:
        return [], []
    layout.i, before, after = 0, [], []
    node.name = name_of(node)
    stem = f"{next(filter(None, node.output))}/time_major"
    for index, name in enumerate(node.input):
        if name and index in _INTO_TIME_MAJOR:
            node.input[index] = f"{stem}/input_{index}"
            before.append(
                helper.make_node("Transpose", [name], [node.input[index]], perm=_INTO_TIME_MAJOR[index])
            )
    for index, name in enumerate(node.output):
        if name:
            node.output[index] = f"{stem}/output_{index}"
            after.append(
                helper.make_node(
                    "Transpose",
                    [node.output[index]],
                    [name],
                    node.output[index],
                    perm=_OUT_OF_TIME_MAJOR[index],
                )
            )
    return before, after


def _without_idle_states(node: onnx.NodeProto) -> Added:
    """A state that the body only hands on is read from outside instead. TensorFlow passes a loop its weights so."""
    body, after = subgraphs(node)[0], []
    first = 2 if node.op_type == "Loop" else 0
    end = len(node.input) - next((entry.i for entry in node.attribute if entry.name == "num_scan_inputs"), 0)
    copied = {step.output[0]: step.input[0] for step in body.node if step.op_type == "Identity"}
    for index in reversed(range(first, end)):
        inner, place = body.input[index].name, index - first
        handed = body.output[place + bool(first)].name
        while handed in copied:
            handed = copied[handed]
        if handed == inner and len(node.output) > max(place, 1) and node.input[index] not in defined(body):
            node.name = name_of(node)
            body.node.insert(0, helper.make_node("Identity", [node.input[index]], [inner]))
            if name := node.output[place]:
                after.append(helper.make_node("Identity", [node.input[index]], [name], f"{name}/idle"))
            del node.input[index], node.output[place], body.input[index], body.output[place + bool(first)]
    return [], after


_REWRITES = dict.fromkeys(("LSTM", "GRU", "RNN"), _time_major) | dict.fromkeys(
    ("Loop", "Scan"), _without_idle_states
)
