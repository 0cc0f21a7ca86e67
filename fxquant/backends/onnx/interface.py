"""The names, types and shapes of the file's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections import Counter

import onnx
import torch
from onnx import helper
from torch import fx

from fxquant.backends.onnx import conditions
from fxquant.backends.onnx.builder import FLOAT, UINT8, Value
from fxquant.backends.onnx.input_names import leaf_paths
from fxquant.backends.onnx.single_token import pick_early
from fxquant.backends.onnx.tidying import tidy
from fxquant.backends.onnx.translation import Translation, computed_type
from fxquant.frontends.onnx.loading import STORED_TYPES
from fxquant.ir.ops import aten
from fxquant.ir.program import Program, argument, replaced_states
from fxquant.ir.signature import DecoderInputs, Signature
from fxquant.ir.types import dtype_of, infer_types, is_tensor, samples_of

_DECODER_DIMS = {
    "batch": "batch_size",
    "length": "sequence_length",
    "kept": "sequence_length",
    "past": "past_sequence_length",
    "total": "total_sequence_length",
}


def without_writes(program: Program) -> Program:
    """A file cannot write to its caller's inputs, so the outputs that hold their new values go."""
    if not (count := len(program.signature.writes)):
        return program
    program = program.copy()
    program.output_node.args = (program.outputs[:-count],)
    program.signature = dataclasses.replace(program.signature, writes=())
    program.prune()
    return program


def without_echoes(program: Program) -> Program:
    """A model may add its results to the dictionary that it took. Its inputs there are no outputs."""
    signature, outputs = program.signature, program.outputs
    fields = (signature.output or {}).get("dict", ())
    if not fields or any(tree.keys() - {"leaf", "value"} for _, tree in fields):
        return program
    nodes = {key: outputs[tree["leaf"]] for key, tree in fields if "leaf" in tree}
    taken = {key for tree in signature.arguments.values() for key, _ in tree.get("dict", ())}
    echoes = {node: key for key, node in nodes.items() if key in taken and node in program.placeholders}
    kept = {key: outputs.index(node) for key, node in nodes.items() if node not in echoes}
    if not (echoes and kept):
        return program
    program = program.copy()
    program.output_node.args = ([program.outputs[index] for index in kept.values()],)
    output = {"dict": [[key, {"leaf": index}] for index, key in enumerate(kept)]}
    program.signature = dataclasses.replace(signature, output=output, layouts=())
    return program


def exportable(program: Program, *, reads_codes: bool) -> Program:
    """A typed copy in which a decoder returns the logits of every token. Any operator `reads_codes`, or only DQ."""
    program = program.copy()
    if program.signature.is_causal_lm:
        keep = DecoderInputs.of(program.placeholders).logits_to_keep
        for user in list(keep.users):
            if user.target is aten.index.Tensor and list(filter(None, argument(user, "indices"))) == [keep]:
                program.replace(user, argument(user, "self"))
        probes = tuple({**probe, "kept": probe["length"]} for probe in program.signature.probes)
        program.signature = dataclasses.replace(program.signature, probes=probes)
    program.prune()
    infer_types(program)
    if program.signature.is_file and reads_codes:
        pick_early(program)
    tidy(program, reads_codes=reads_codes)
    return program


def state_names(signature: Signature) -> list[tuple[str, str]]:
    """(input, output) of each state, by the names that programs which run ONNX decoders look for."""
    names, seen = [], Counter[str]()
    for state in signature.states:
        if state.kind in ("key", "value"):
            place = f"{state.layer}.{state.kind}"
            names.append((f"past_key_values.{place}", f"present.{place}"))
        else:
            place = f"{state.kind}.{state.layer}"
            suffix = f".{seen[place]}" if seen[place] else ""
            seen[place] += 1
            names.append((f"past_{place}{suffix}", f"present_{place}{suffix}"))
    return names


def input_names(signature: Signature) -> list[str | None]:
    """For each placeholder; None for one that is no input of the file."""
    names: list[str | None] = [entry.name for entry in signature.inputs]
    if not signature.is_causal_lm:
        return names
    return [*DecoderInputs.of(names)._replace(logits_to_keep=None), *(n for n, _ in state_names(signature))]


def output_names(program: Program) -> list[str]:
    signature = program.signature
    if signature.is_causal_lm:
        return ["logits", *(name for _, name in state_names(signature))]
    if signature.is_file:
        return list(signature.output["outputs"])
    paths = dict(leaf_paths(signature.output or {}))
    names = []
    for index in range(len(program.outputs)):
        path = paths.get(index, (index,))
        is_named = path and isinstance(path[0], str)
        names.append("_".join(map(str, path if is_named else ("output", *path))))
    return names


def _dims(signature: Signature, node: fx.Node) -> list[int | str | None]:
    renamed = _DECODER_DIMS if signature.is_causal_lm else {}
    named = {
        tuple(p[name] for p in signature.probes): renamed.get(name, name) for name in signature.probes[0]
    }
    shapes = [sample.shape for sample in samples_of(node)] if is_tensor(node) else []
    return [sizes[0] if len(set(sizes)) == 1 else named.get(sizes) for sizes in zip(*shapes, strict=True)]


def _edge_type(node: fx.Node, inner: int) -> int:
    """float16 is kept at the edges. bfloat16 is not, as ONNX Runtime's callers have no arrays for it."""
    is_half = is_tensor(node) and dtype_of(node) is torch.float16 and inner == FLOAT
    return STORED_TYPES[torch.float16] if is_half else inner


def declare_inputs(translation: Translation) -> list[onnx.ValueInfoProto]:
    program, graph, inputs = translation.program, translation.graph, []
    caches = {nodes.past for nodes in program.states}
    names = [name and graph.name(name) for name in input_names(program.signature)]
    for node, name in zip(program.placeholders, names, strict=True):
        if name is None:
            ids = DecoderInputs.of(program.placeholders).input_ids
            translation.bind(node, graph.range(translation.values[ids].size(1)))
            continue
        inner = computed_type(samples_of(node)[0])
        if node in caches and dtype_of(node) is torch.int8 and not translation.options.keep_int8:
            inner = UINT8
        edge = STORED_TYPES[dtype_of(node)] if program.signature.is_file else _edge_type(node, inner)
        value, dims = Value(graph, name, edge).to(inner), _dims(program.signature, node)
        if node in caches and (loose := translation.options.loose_axes):
            value = value.reshape(*(d if isinstance(d, int) else value.size(a) for a, d in enumerate(dims)))
            dims = [None if axis in loose else dim for axis, dim in enumerate(dims)]
        translation.bind(node, value)
        inputs.append(helper.make_tensor_value_info(name, edge, dims))
    return inputs


def declare_outputs(translation: Translation, names: list[str]) -> list[onnx.ValueInfoProto]:
    program, outputs = translation.program, []
    replaced = {nodes.present for nodes in replaced_states(program)}
    for node, name in zip(program.outputs, names, strict=True):
        if isinstance(node, fx.Node):
            value = translation.read(node)
            value, dims = value.to(_edge_type(node, value.dtype)), _dims(program.signature, node)
        else:
            value, dims = translation.graph.constant(node, computed_type(node)), []
        # onnxruntime-genai has such a state written over its past, so all that reads the past must have run.
        if node in replaced:
            translation.checks.append(translation.read(program.outputs[0]).then("Size") * 0)
        value = conditions.after_checks(translation, value)
        translation.graph.nodes.append(helper.make_node("Identity", [value.name], [name], name))
        outputs.append(helper.make_tensor_value_info(name, value.dtype, dims))
    return outputs
