"""A program's graph at one moment, as text, DOT, SVG or a networkx graph."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, fx

from fxquant.compat.torch_api import operator_name
from fxquant.inspection import text
from fxquant.inspection.writing import write_text
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.layers import LAYER, grid_of, params_of
from fxquant.ir.observer import Watcher
from fxquant.ir.program import Program
from fxquant.ir.signature import TensorType
from fxquant.ir.types import SAMPLES, shape_of

if TYPE_CHECKING:
    import networkx

ROUNDING_OPS = {
    ops.quantize: "Q",
    ops.dequantize: "DQ",
    ops.fake_quantize: "Q·DQ",
    ops.dequantize_weight: "DQ",
    ops.cache_encode: "Q",
    ops.cache_decode: "DQ",
}
_STYLES = {
    "layer": 'fillcolor="#dbe7fb"',
    "rounding": 'fillcolor="#d3f2e3"',
    "observer": 'fillcolor="#fdeec9"',
    "weight": 'fillcolor="#f3f4f6", style=filled',
    "port": 'fillcolor="#e5e7eb"',
    "operator": 'fillcolor="#ffffff"',
}


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    arguments: str
    inputs: tuple[str, ...]
    type: str  # such as float32[?, 64], with ? for a size that varies
    role: str  # a key of _STYLES
    module: str
    layer: str | None
    detail: str = ""  # a quantizer's scale and zero point, or what a native call holds

    def __str__(self) -> str:
        call = f"{self.operator}({self.arguments})" if self.arguments else self.operator
        place = "; ".join(filter(None, (self.layer or self.module, self.detail)))
        return text.printable(
            f"{self.name}{f': {self.type}' if self.type else ''} = {call}{f'  # {place}' if place else ''}"
        )


def operator_of(node: fx.Node) -> str:
    if node.op == "call_function":
        return operator_name(node.target) or str(node.target)
    return {"placeholder": "input", "get_attr": "weight", "call_module": "observer"}.get(node.op, node.op)


def type_of(node: fx.Node) -> str:
    sample = SAMPLES.get(node, (None,))[0]
    if not isinstance(sample, TensorType):
        return ""
    sizes = ", ".join("?" if size is None else str(size) for size in shape_of(node))
    return f"{str(sample.dtype).removeprefix('torch.')}[{sizes}]"


def _role(node: fx.Node) -> str:
    if node.op == "call_function":
        return "layer" if LAYER.has(node) else "rounding" if node.target in ROUNDING_OPS else "operator"
    return {"get_attr": "weight", "call_module": "observer"}.get(node.op, "port")


def _span(values: Tensor) -> str:
    low, high = (f"{float(bound):.6g}" for bound in torch.aminmax(values.detach().float()))
    return low if low == high else f"{low} to {high}"


def _detail(program: Program, node: fx.Node) -> str:
    if node.op == "call_module":
        module = program.modules[str(node.target)]
        return getattr(module, "contents", "") or module.extra_repr()
    if node.target not in (ops.quantize, ops.dequantize, ops.dequantize_weight):
        return ""
    params = params_of(program, node)
    if params.scale is None or params.scale.is_meta or not params.scale.numel():
        return ""
    affine = params.affine(grid_of(node))._asdict()
    return ", ".join(f"{name.replace('_', ' ')} {_span(x)}" for name, x in affine.items() if x is not None)


def _node(program: Program, node: fx.Node) -> Node:
    is_native = node.op == "call_module" and not isinstance(program.modules[str(node.target)], Watcher)
    arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    return Node(
        node.name,
        "native" if is_native else operator_of(node),
        ", ".join(arguments),
        tuple(source.name for source in node.all_input_nodes),
        type_of(node),
        "layer" if is_native else _role(node),
        module_of(node),
        getattr(LAYER.get(node), "name", None),
        _detail(program, node),
    )


@dataclass(frozen=True, repr=False)
class GraphView:
    """A graph at one moment, which prints as text. It holds no tensors, and does not follow later changes."""

    nodes: tuple[Node, ...]

    @staticmethod
    def of(program: Program) -> GraphView:
        return GraphView(tuple(_node(program, node) for node in program.graph.nodes))

    def under(self, module: str) -> GraphView:
        """Picks out one module's part.

        Args:
            module: The module's path in the float model.

        Returns:
            The operators that it made, with the weights that they read.
        """
        own = [node for node in self.nodes if f"{node.layer or node.module}.".startswith(f"{module}.")]
        constants = {node.name for node in self.nodes if node.role == "weight"}
        read = {node.name for node in own} | {
            name for node in own for name in node.inputs if name in constants
        }
        return GraphView(tuple(node for node in self.nodes if node.name in read))

    def __str__(self) -> str:
        return "\n".join(map(str, self.nodes))

    __repr__ = __str__

    def _edges(self) -> list[tuple[str, str]]:
        names = {node.name for node in self.nodes}
        return [(source, node.name) for node in self.nodes for source in node.inputs if source in names]

    def to_networkx(self) -> networkx.DiGraph:
        """Returns a `networkx.DiGraph` of node names, with each node's fields as attributes."""
        import networkx  # slow to import

        graph = networkx.DiGraph()
        graph.add_nodes_from((node.name, vars(node).copy()) for node in self.nodes)
        graph.add_edges_from(self._edges())
        return graph

    def to_dot(self, path: str | os.PathLike[str] | None = None) -> str:
        """Gives the graph in Graphviz's DOT language.

        Args:
            path: A file to write it to, or None.

        Returns:
            The DOT text.

        Raises:
            ExportError: The file cannot be written.
        """
        lines = [
            "digraph fxquant {",
            "  graph [nslimit=2, mclimit=0.3, ranksep=0.3];",
            '  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=10, color="#9ca3af"];',
            '  edge [color="#6b7280", arrowsize=0.6];',
        ]
        for node in self.nodes:
            title = node.name if node.role in ("weight", "port") else node.operator
            detail = textwrap.shorten(node.detail, 60, placeholder=" ...")
            label = "\\n".join(_escaped(line) for line in (title, node.layer, node.type, detail) if line)
            lines.append(f'  "{_escaped(node.name)}" [label="{label}", {_STYLES[node.role]}];')
        lines += [f'  "{_escaped(source)}" -> "{_escaped(user)}";' for source, user in self._edges()]
        return write_text(path, "\n".join([*lines, "}", ""]))

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """Draws the graph with Graphviz. That is slow beyond a thousand nodes, so pick a part with `under`.

        Args:
            path: A file to write it to, or None.

        Returns:
            The SVG text.

        Raises:
            ExportError: The file cannot be written.
        """
        return write_text(path, laid_out(self.to_dot(), "svg"))


def laid_out(dot: str, format: str) -> str:
    import pygraphviz  # loads Graphviz

    return pygraphviz.AGraph(string=dot).draw(format=format, prog="dot").decode("utf-8")


def _escaped(label: str) -> str:
    """Graphviz reads backslashes and entities even in a quoted label."""
    return text.printable(label).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
