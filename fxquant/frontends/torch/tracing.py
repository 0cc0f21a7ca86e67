"""torch.export, and the conversion of its result into our graph."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.modules.module import register_module_forward_pre_hook

from fxquant.compat import torch_api
from fxquant.compat.indices import checked_indices, unchecked_indices
from fxquant.errors import CaptureError, FxQuantError, first_line
from fxquant.frontends.torch import blame, branches, budget, lengths, maxima, recurrences, updates
from fxquant.frontends.torch.functional import TRACED_DTYPE, has_autocast, inline_wrappers, remove_mutations
from fxquant.ir.annotations import MODULE
from fxquant.ir.placement import gather_on
from fxquant.ir.program import Origin, Program, attribute_name
from fxquant.ir.signature import Signature
from fxquant.ir.types import infer_types
from fxquant.models.float_model import attributes_kept, evaluating, module_classes, tensor_names
from fxquant.models.hugging_face import device_of
from fxquant.models.module import KEEPS_OUR_OPERATORS
from fxquant.runs.modes import without_logs
from fxquant.runs.progress import progress

_PREFIX = "model."
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)


class FlatModel(nn.Module):
    """A model behind a function from tensors to a list of tensors."""

    def __init__(
        self, model: nn.Module, call: Callable[[nn.Module, Sequence[Tensor]], Sequence[object]]
    ) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, tensors: Sequence[Tensor]) -> list[object]:
        return list(self.call(self.model, tensors))

    def run(self, tensors: Sequence[Tensor]) -> list[object]:
        copies = [tensor.clone() for tensor in tensors]  # a model may write to its inputs
        with shapes_only(any(tensor.is_meta for tensor in copies)):
            return self(copies)

    def trial(self, tensors: Sequence[Tensor]) -> list[object]:
        """A run that the model does not remember."""
        with attributes_kept(self.model):
            return self.run(tensors)


def shapes_only(is_meta: bool) -> contextlib.AbstractContextManager[object]:
    """For calling a model that has no values. Libraries skip their checks of values when they meet fake tensors."""
    if not is_meta:
        return contextlib.nullcontext()
    stack = contextlib.ExitStack()
    stack.enter_context(quiet())
    stack.enter_context(torch_api.as_if_compiling())
    stack.enter_context(torch_api.fake_tensors())
    return stack


@contextlib.contextmanager
def capturing(model: nn.Module) -> Iterator[None]:
    """As `evaluating`, whatever context the caller is in. Attributes that the model sets on itself are put back."""
    off = dict.fromkeys(autocast_dtypes())
    with (
        torch_api.tracing_lock(),
        torch.inference_mode(False),
        autocast(off),
        evaluating(model),
        attributes_kept(model),
        checked_indices(model.parameters()),
    ):
        yield


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which autocast is on."""
    return {
        kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
    }


@contextlib.contextmanager
def autocast(dtypes: Mapping[str, torch.dtype | None]) -> Iterator[None]:
    """None turns it off."""
    with contextlib.ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A failed export logs and prints the partial graph, which would bury our message."""
    with torch_api.tracing_lock(), warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        with without_logs(logging.CRITICAL):
            yield


@contextlib.contextmanager
def lean() -> Iterator[None]:
    """Without stack traces, which nothing reads, and garbage collection, which would walk the graph many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with torch_api.without_stack_traces():
            yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _showing_progress(model: nn.Module) -> Iterator[None]:
    """Counts the modules as they are first called. It comes before `quiet`, which takes the terminal away."""
    waiting = {id(module) for module in model.modules() if not isinstance(module, _NEVER_CALLED)}
    steps = iter(progress(range(len(waiting)), "Tracing"))

    def advance(module: nn.Module, _: object) -> None:
        if id(module) in waiting:
            waiting.remove(id(module))
            with without_logs(logging.NOTSET):
                next(steps)

    with register_module_forward_pre_hook(advance):  # a hook of its own would change some modules' paths
        yield


@contextlib.contextmanager
def _keeping_our_operators() -> Iterator[None]:
    token = KEEPS_OUR_OPERATORS.set(True)
    try:
        yield
    finally:
        KEEPS_OUR_OPERATORS.reset(token)


def export(flat: FlatModel, tensors: Sequence[Tensor], dynamic: Sequence[Sequence[int]]) -> ExportedProgram:
    """Traces with the `dynamic` axes of each tensor left free where the model allows."""
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic]
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    try:
        with (
            unchecked_indices(),
            _showing_progress(flat.model),
            quiet(),
            lean(),
            recurrences.substituted(flat.model),
            branches.all_arms(flat.model),
            maxima.settled(),
            lengths.kept_symbolic(flat.model),
            _keeping_our_operators(),
            budget.charging() if any(map(any, dynamic)) else contextlib.nullcontext(),  # beyond the batch
            torch_api.without_solving_guards(),
            torch_api.without_tensor_metadata(),
            torch_api.quick_batch_norms(),
            torch_api.without_fake_tensor_cache() if any(dynamic) else contextlib.nullcontext(),
        ):
            return torch.export.export(flat, (inputs,), dynamic_shapes=(shapes,), strict=False)
    except FxQuantError:
        raise
    except Exception as error:
        is_branch = depends_on_values(error)
        cause = "its control flow depends on a tensor's values" if is_branch else first_line(error)
        where = blame.failing_line(flat.model, error)
        raise CaptureError(f"Cannot trace {where}: {cause}. {blame.WAY_OUT}") from error


def depends_on_values(error: BaseException | None) -> bool:
    return "DataDependent" in type(error).__name__


def traced_inputs(exported: ExportedProgram) -> list[Tensor]:
    """The fake tensors, with symbolic sizes, that stood for the inputs."""
    names = set(exported.graph_signature.user_inputs)
    return [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder") if node.name in names]


def to_program(exported: ExportedProgram, model: nn.Module, signature: Signature) -> Program:
    program = None if torch_api.has_opaque_calls(exported.graph) else _convert(exported, model, signature)
    # A second trace also spells out opaque calls, and the casts of an autocast region.
    if program is None or has_autocast(program) or not remove_mutations(program):
        with quiet(), unchecked_indices():
            program = _convert(exported.run_decompositions({}), model, signature)
    program.prune()
    gather_on(program, device_of(model))
    program.module_classes = module_classes(model)
    return program


def check_types(program: Program) -> None:
    try:
        infer_types(program)
    except Exception as error:
        where = " ".join(getattr(error, "__notes__", ()))
        raise CaptureError(f"Cannot find the shapes {where}: {first_line(error)}. {blame.WAY_OUT}") from error


def _convert(exported: ExportedProgram, model: nn.Module, signature: Signature) -> Program:
    for spec in exported.graph_signature.output_specs:
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise updates.update_error(str(spec.target).removeprefix(_PREFIX))
    program = Program(fx.Graph(), {}, signature)
    graph = program.graph
    inputs = iter(
        [graph.placeholder(attribute_name(entry.name).removeprefix("w_") + "_") for entry in signature.inputs]
    )
    output = graph.output([])
    aliases, tensors = tensor_names(model), {**exported.state_dict, **exported.constants}
    ids = {name: key for key, names in aliases.items() for name in names}
    weights: dict[object, fx.Node] = {}
    copies: dict[fx.Node, Any] = {}
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            copies[node] = next(inputs)
            continue
        tensor = tensors.get(spec.target)
        if not isinstance(tensor, Tensor):
            raise CaptureError(
                f"The model uses the object {spec.target}, which is no tensor. {blame.WAY_OUT}"
            )
        name = str(spec.target).removeprefix(_PREFIX)
        key = ids.get(name, name)
        if key not in weights:
            origin = Origin(tuple(aliases.get(ids.get(name, 0), [name])), spec.kind is InputKind.PARAMETER)
            weights[key] = program.add_weight(origin.names[0], tensor, origin)
        copies[node] = weights[key]
    with graph.inserting_before(output):
        results = _copy_body(exported.graph_module, program, copies)
    specs = exported.graph_signature.output_specs
    output.args = (
        [r for r, spec in zip(results, specs, strict=True) if spec.kind is OutputKind.USER_OUTPUT],
    )
    return program


def _copy_body(source: fx.GraphModule, program: Program, copies: dict[fx.Node, Any]) -> Any:
    for node in source.graph.nodes:
        if node.op == "output":
            return fx.node.map_arg(node.args[0], copies.__getitem__)
        if node.op == "placeholder" or (node.op == "get_attr" and inline_wrappers(next(iter(node.users)))):
            continue
        if wrapped := inline_wrappers(node):
            body = getattr(source, wrapped[0].target)
            operands = fx.node.map_arg(wrapped[1:], copies.__getitem__)
            inner = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
            copies[node] = _copy_body(body, program, inner)
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], (list, tuple)):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node.op == "get_attr":
            target = f"subgraph_{len(program.modules)}"
            if not isinstance(body := getattr(source, node.target), fx.GraphModule):
                raise CaptureError(
                    f"Its trace holds a {type(body).__name__}, which is no tensor. {blame.WAY_OUT}"
                )
            program.modules[target] = _without_metadata(body)
            copies[node] = program.graph.create_node("get_attr", target)
        else:
            copies[node] = program.graph.node_copy(node, copies.__getitem__)
            copies[node].type = None
            # It writes no value, so it needs no second trace.
            if node.target is torch.ops.aten.detach_.default:
                copies[node].target = torch.ops.aten.detach.default
            copies[node].meta = {}
            MODULE.set(copies[node], _module_path(node))
            TRACED_DTYPE.set(copies[node], getattr(node.meta.get("val"), "dtype", None))
    raise AssertionError("a graph ends with its output")


def _without_metadata(subgraph: fx.GraphModule) -> fx.GraphModule:
    """Fake tensors cannot be copied or saved."""
    subgraph.meta = {}
    for node in subgraph.graph.nodes:
        node.meta, node.type = {}, None
    for child in subgraph.children():
        _without_metadata(child)  # type: ignore[arg-type]
    return subgraph


def _module_path(node: fx.Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = stack[-1][0] if stack else ""
    return path.removeprefix(_PREFIX) if path.startswith(_PREFIX) else ""
