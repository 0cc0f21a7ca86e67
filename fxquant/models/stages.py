"""An encoder-decoder's program, cut into what runs once and what runs for each new token.

The program computes every decoder position at once. Each of its nodes is one of:

- *encoded*: it depends on the encoder's inputs and not on the decoder's. These run once, and those that the
  rest reads (the keys and values of cross-attention, usually) are the *memory*;
- *per token*: it depends on the decoder's token ids. With a cache these run on the new tokens alone;
- anything else: weights, sizes, masks, positions and position biases. These are cheap, so each step makes
  them for the whole length, and cuts out the rows of the new tokens.

A cache is sound if attention is the only operator that looks from one position to another. Where that cannot
be shown, each step recomputes the decoder, but not the encoder.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import fx

from fxquant.compat import torch_api
from fxquant.errors import InputError
from fxquant.ir import ops
from fxquant.ir.annotations import module_of
from fxquant.ir.dataflow import ATTENTION, LAYOUT_OPS, SPLITS, reach, value_inputs, value_users
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument, set_argument
from fxquant.ir.signature import KV_AXIS, Input, Signature, State, StateKind
from fxquant.ir.types import SAMPLES, axis_sizes, dtype_of, infer_types, is_tensor, rank_of, samples_of

IDS, MASK = "decoder_input_ids", "decoder_attention_mask"
_CACHED: tuple[StateKind, ...] = ("key", "value")  # these name attention's arguments too
Sizes = tuple[int, ...]  # one dimension at each probe

# These treat the positions of a [batch, tokens, width] tensor alike and apart. So do pointwise operators.
_PER_POSITION = {
    *LAYOUT_OPS,
    *SPLITS,
    operator.getitem,
    *(aten.linear.default, aten.embedding.default, aten.layer_norm.default, aten.rms_norm.default),
    *(aten.to.dtype, aten.contiguous.default, aten.cat.default, aten.mean.dim, aten.sum.dim_IntList),
    *(aten.gelu.default, aten.softmax.int, aten.log_softmax.int, aten.sym_size.int),
    *(aten.dropout.default, aten.view.default, aten.to.device, aten.to.dtype_layout, aten.type_as.default),
    *(aten.alias.default, aten.detach.default, aten._to_copy.default, aten.swapdims.default),
    *(ops.quantize, ops.dequantize, ops.fake_quantize, ops.hadamard, ops.kronecker),
}


class CannotGenerateError(InputError):
    """The program can run only as a whole."""


@dataclass(frozen=True)
class Stages:
    """encoder: its inputs -> (*memory, *the model's other results). step: (ids, mask, *memory, *past) ->
    (logits, *present), where the mask covers the cached tokens too."""

    encoder: Program
    step: Program
    results: tuple[int, ...]  # the places of those other results among the whole program's outputs
    why_no_cache: str | None

    @property
    def memory_size(self) -> int:
        return len(self.encoder.outputs) - len(self.results)


def _after(starts: Iterable[fx.Node]) -> set[fx.Node]:
    starts = list(starts)
    return {*starts, *(node for node in reach(starts, value_users) if node.op != "output")}


def split(program: Program) -> Stages:
    """The stages share the program's weights."""
    if any(not SAMPLES.has(node) for node in program.graph.nodes if node.op != "output"):
        infer_types(program)
    return _Splitter(program).stages()


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.program, signature = program, program.signature
        self.inputs = dict(zip((entry.name for entry in signature.inputs), program.placeholders, strict=True))
        self.ids, self.mask = self.inputs[IDS], self.inputs.get(MASK)
        self.batch, self.length = axis_sizes(self.ids, 0), axis_sizes(self.ids, 1)
        self.sources = [node for name, node in self.inputs.items() if name not in (IDS, MASK)]
        if len(set(self.length)) == 1 or any(self.length_axes(node) for node in self.sources):
            raise CannotGenerateError(
                "The decoder's length is fixed in this graph, so it cannot generate. Use QuantizationMode.eager_mode."
            )
        self.per_token = _after([self.ids])
        lengths = [node for node in program.calls(aten.sym_size.int) if samples_of(node) == self.length]
        self.encoded = _after(self.sources) - self.per_token - _after(filter(None, [self.mask, *lengths]))
        self.logits = program.outputs[signature.output["fields"]["logits"]["leaf"]]
        self.joins, self.joined = self.joined_keys()

    def joined_keys(self) -> tuple[dict[fx.Node, StateKind], set[fx.Node]]:
        """Where one attention reads the decoder's keys or values and then the encoder's: each place at which the two
        are joined, and the nodes from there to that attention. Those are of all tokens."""
        joins, joined = dict[fx.Node, StateKind](), set[fx.Node]()
        for call in self.program.calls(ATTENTION):
            paths = {kind: [argument(call, kind)] for kind in _CACHED}
            for path in paths.values():
                while path[-1].target in LAYOUT_OPS and len(value_users(path[-1])) == 1:
                    path.append(path[-1].args[0])
            if all(self.is_join(path[-1]) for path in paths.values()):
                joins |= {path[-1]: kind for kind, path in paths.items()}
                joined.update(*paths.values())
        return joins, joined

    def is_join(self, node: fx.Node) -> bool:
        if node.target is not aten.cat.default or rank_of(node) != 4 or len(value_users(node)) != 1:
            return False
        own, *others = argument(node, "tensors")
        is_own = own in self.per_token and self.length_axes(own) == [KV_AXIS]
        return is_own and argument(node, "dim") % 4 == KV_AXIS and self.encoded.issuperset(others)

    def length_axes(self, node: fx.Node) -> list[int]:
        if not is_tensor(node):
            return []
        return [axis for axis in range(rank_of(node)) if axis_sizes(node, axis) == self.length]

    def is_memory(self, node: fx.Node) -> bool:
        """Beam search repeats the memory along its first axis, so that must be the batch."""
        return (
            node in self.encoded
            and is_tensor(node)
            and rank_of(node) > 0
            and axis_sizes(node, 0) == self.batch
        )

    def size_source(self, node: fx.Node, among: Iterable[fx.Node]) -> tuple[fx.Node, int] | None:
        """For a size, an input and axis that have it too. Tracing takes equal sizes from any one input."""
        if node.target is not aten.sym_size.int:
            return None
        places = ((source, axis) for source in among for axis in range(rank_of(source)))
        return next((place for place in places if axis_sizes(*place) == samples_of(node)), None)

    def needed(
        self, wanted: list[fx.Node], inputs: list[fx.Node], is_given: Callable[[fx.Node], bool]
    ) -> list[fx.Node]:
        """What `wanted` depends on, in order, down to the nodes that are given."""

        def sources(node: fx.Node) -> list[fx.Node]:
            place = self.size_source(node, inputs)
            return [] if is_given(node) else [place[0]] if place else node.all_input_nodes

        found = {*wanted, *reach(wanted, sources)}
        return [node for node in self.program.graph.nodes if node in found]

    def stages(self) -> Stages:
        decoding = self.needed([self.logits], [self.ids, *self.sources], self.is_memory)
        memory = [node for node in decoding if self.is_memory(node)]
        results = [
            i
            for i, node in enumerate(self.program.outputs)
            if isinstance(node, fx.Node) and self.is_memory(node)
        ]
        encoder = self.encoder([*memory, *(self.program.outputs[index] for index in results)])
        if any(node in self.sources and node not in memory for node in decoding):
            raise CannotGenerateError(
                "An input of this model has no batch axis, so it cannot generate. Use eager mode."
            )
        why_no_cache = next(filter(None, map(self.obstacle, decoding)), None)
        step = _Step(self, memory, caches=why_no_cache is None).build(decoding)
        return Stages(encoder, step, tuple(results), why_no_cache)

    def part(self, graph: fx.Graph, signature: Signature) -> Program:
        program = self.program
        part = Program(graph, dict(program.weights), signature, dict(program.origins), dict(program.modules))
        part.prune()
        infer_types(part)
        return part

    def encoder(self, wanted: list[fx.Node]) -> Program:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.needed(wanted, self.sources, lambda node: False):
            if place := self.size_source(node, self.sources):
                copies[node] = graph.call_function(aten.sym_size.int, (copies[place[0]], place[1]))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in wanted])
        signature = self.program.signature
        inputs = tuple(entry for entry in signature.inputs if self.inputs[entry.name] in copies)
        return self.part(graph, Signature(inputs, signature.probes))

    def is_self_attention(self, node: fx.Node) -> bool:
        return node.target is ATTENTION and node.args[1] in self.per_token and node.args[1] not in self.joined

    def obstacle(self, node: fx.Node) -> str | None:
        """Why this node rules a cache out, if it does."""
        if node not in self.per_token or node in self.joined or node.op != "call_function":
            return None
        tensors = [x for x in (node, *value_inputs(node)) if x in self.per_token and is_tensor(x)]
        tensors = [x for x in tensors if x not in self.joined]
        fits = all(len(self.length_axes(tensor)) == 1 for tensor in tensors)
        if node.target is ATTENTION:
            query, key, value = (x in self.per_token for x in node.args[:3])
            mask = argument(node, "attn_mask")
            fits = fits and query and key == value and mask not in self.per_token and rank_of(node) == 4
            fits = fits and all(self.length_axes(tensor) == [KV_AXIS] for tensor in tensors)
            fits = fits and not argument(node, "is_causal") and (mask is not None or not key)
        elif node.target in _PER_POSITION:
            fits = fits and not self.works_along_length(node, tensors)
        elif node.target is aten.index_put.default:
            fits = fits and self.fills_by_mask(node)
        else:
            fits = fits and _is_pointwise(node)
        return None if fits else f"{node.target} in {module_of(node) or 'the decoder'} may mix positions"

    def fills_by_mask(self, node: fx.Node) -> bool:
        """`x[is_special] = row`, where the row is the same for every token."""
        (mask, *others), row = argument(node, "indices"), argument(node, "values")
        is_mask = not others and mask in self.per_token and dtype_of(mask) is torch.bool
        return is_mask and row not in self.per_token and rank_of(row) <= rank_of(node) - rank_of(mask)

    def works_along_length(self, node: fx.Node, tensors: list[fx.Node]) -> bool:
        names = torch_api.parameter_names(node.target)
        source = next((tensor for tensor in tensors if tensor is not node), None)
        if "dim" not in names or source is None or node.target is aten.unsqueeze.default:
            return False
        axes = argument(node, "dim")
        axes = axes if isinstance(axes, (list, tuple)) else [axes]
        return any(axis is None or axis % rank_of(source) in self.length_axes(source) for axis in axes)


def _is_pointwise(node: fx.Node) -> bool:
    packet = getattr(node.target, "overloadpacket", None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    is_reduction = packet in (aten.min, aten.max)
    return not is_reduction and any(torch.Tag.pointwise in overload.tags for overload in overloads)


class _Step:
    """Builds the graph of one decoding step."""

    def __init__(self, splitter: _Splitter, memory: list[fx.Node], *, caches: bool) -> None:
        self.splitter, self.caches = splitter, caches
        self.graph = fx.Graph()
        self.entries: list[Input] = []
        self.probes: tuple[dict[str, int], ...] = tuple({} for _ in splitter.length)
        self.present: dict[State, fx.Node] = {}
        # Sizes that no other dimension has, so that types tell new tokens from all tokens.
        fresh, total = splitter.length, splitter.length
        if caches:
            self.past_length = tuple(2 * size + 97 for size in fresh)
            total = tuple(map(sum, zip(fresh, self.past_length, strict=True)))
            for probe, past, size in zip(self.probes, self.past_length, total, strict=True):
                probe |= {"past": past, "total": size}  # the names by which lowering knows what grows
        self.ids = self.placeholder(IDS, torch.int64, [splitter.batch, fresh])
        mask_type = dtype_of(splitter.mask or splitter.ids)
        self.mask = self.placeholder(MASK, mask_type, [splitter.batch, total])
        self.copies = {splitter.ids: self.ids, **({splitter.mask: self.mask} if splitter.mask else {})}
        for index, node in enumerate(memory):
            self.copies[node] = self.placeholder(f"memory_{index}", dtype_of(node), self.dimensions(node))
        self.fresh, self.total = (self.call(aten.sym_size.int, x, 1) for x in (self.ids, self.mask))
        self.start = self.call(operator.sub, self.total, self.fresh)
        self.cuts: dict[tuple[fx.Node, tuple[int, ...]], fx.Node] = {}

    @staticmethod
    def dimensions(node: fx.Node) -> list[Sizes]:
        return [axis_sizes(node, axis) for axis in range(rank_of(node))]

    def placeholder(self, name: str, dtype: torch.dtype, dimensions: list[Sizes]) -> fx.Node:
        dims: list[int | str] = []
        for sizes in dimensions:
            dims.append(sizes[0] if len(set(sizes)) == 1 else "size_" + "_".join(map(str, sizes)))
            for probe, size in zip(self.probes, sizes, strict=True):
                probe[str(dims[-1])] = size
        self.entries.append(Input(name, dtype, tuple(dims)))
        earlier = self.graph.find_nodes(op="placeholder")
        with self.graph.inserting_after(earlier[-1]) if earlier else self.graph.inserting_before():
            return self.graph.placeholder(name)

    def call(self, target: fx.node.Target, *args: fx.node.Argument) -> fx.Node:
        return self.graph.create_node("call_function", target, args)

    def build(self, nodes: list[fx.Node]) -> Program:
        splitter = self.splitter
        for node in nodes:
            if node in self.copies:
                continue
            if place := splitter.size_source(node, [splitter.ids, *splitter.sources]):
                is_length = samples_of(node) == splitter.length
                self.copies[node] = (
                    self.total if is_length else self.call(node.target, self.copies[place[0]], place[1])
                )
            elif self.caches and node in splitter.joins:
                own, *others = argument(node, "tensors")
                parts = [self.append(own, splitter.joins[node]), *map(self.copies.__getitem__, others)]
                self.copies[node] = self.call(aten.cat.default, parts, KV_AXIS)
            elif self.caches and node in splitter.per_token and node not in splitter.joined:
                self.copies[node] = self.on_new_tokens(node)
            else:
                self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        self.graph.output([self.copies[splitter.logits], *self.present.values()])
        signature = Signature(tuple(self.entries), self.probes, states=tuple(self.present))
        return splitter.part(self.graph, signature)

    def on_new_tokens(self, node: fx.Node) -> fx.Node:
        splitter = self.splitter
        is_cached = splitter.is_self_attention(node)

        def operand(source: fx.Node) -> fx.Node:
            if source in splitter.per_token:
                return self.copies[source]
            if samples_of(source) == splitter.length:
                return self.fresh
            axes = splitter.length_axes(source)  # a mask keeps its last axis, that of the keys
            return self.cut(source, tuple(a for a in axes if not (is_cached and a == rank_of(source) - 1)))

        appended = {kind: self.append(argument(node, kind), kind) for kind in _CACHED if is_cached}
        operands = {source: operand(source) for source in node.all_input_nodes}
        copy = self.graph.node_copy(node, operands.__getitem__)
        for name, present in appended.items():
            set_argument(copy, name, present)
        return copy

    def cut(self, source: fx.Node, axes: tuple[int, ...]) -> fx.Node:
        if (source, axes) not in self.cuts:
            rows = self.copies[source]
            for axis in axes:
                rows = self.call(aten.slice.Tensor, rows, axis, self.start, self.total)
            self.cuts[source, axes] = rows
        return self.cuts[source, axes]

    def append(self, fresh: fx.Node, kind: StateKind) -> fx.Node:
        layer = len(self.present) // len(_CACHED)
        state, dimensions = State(f"past_{layer}_{kind}", layer, kind, KV_AXIS), self.dimensions(fresh)
        dimensions[KV_AXIS] = self.past_length
        past = self.placeholder(state.name, dtype_of(fresh), dimensions)
        self.present[state] = self.call(aten.cat.default, [past, self.copies[fresh]], KV_AXIS)
        return self.present[state]
