"""All that fxquant uses of PyTorch's internals, but for `nn.Module`'s tables of children and tensors."""

from __future__ import annotations

import bisect
import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from fxquant.compat.indices import IndexCheck

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

Function = TypeVar("Function", bound=Callable[..., Any])

# Operators


def is_overload(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def has_kernel(overload: Any) -> bool:
    """False for those that only TorchScript can run."""
    return torch._C._dispatch_has_kernel(overload.name())


def operator_name(function: object) -> str:
    """The same for an ATen overload, a function of torch and a tensor's method, such as "matmul"."""
    return getattr(function, "__name__", "").partition(".")[0].removeprefix("__").removesuffix("__")


def schema_of(target: object) -> Any:
    """None for what is no operator."""
    return getattr(target, "_schema", None)


def parameters_of(target: object) -> list[torch.Argument]:
    return list(getattr(schema_of(target), "arguments", ()))


def parameter_names(target: object) -> list[str]:
    return [parameter.name for parameter in parameters_of(target)]


def returns_view(target: object) -> bool:
    return any(result.alias_info for result in getattr(schema_of(target), "returns", ()))


def quantized_decomposed() -> Any:
    """The operators in which PT2E writes a quantized graph. Importing their module defines them."""
    import torch.ao.quantization.fx._decomposed

    return torch.ops.quantized_decomposed


sym_sqrt = torch._sym_sqrt  # type: ignore[attr-defined]

# Kernels

int_mm, scaled_mm, int8_weight_mm = torch._int_mm, torch._scaled_mm, torch._weight_int8pack_mm
int4_weight_mm_on_gpu, pack_int4_for_gpu = torch._weight_int4pack_mm, torch._convert_weight_to_int4pack
int4_weight_mm_on_cpu = torch._weight_int4pack_mm_for_cpu
pack_int4_for_cpu = torch._convert_weight_to_int4pack_for_cpu
HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for that. Where they are emulated, float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# Tensors, modules and graphs


# Contexts in which a subclass's tensor is a plain one, and in which a tracer makes no fake tensors.
without_subclasses = torch._C.DisableTorchFunctionSubclass
real_tensors = _disable_current_modes


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Operators compute real values meanwhile, and torch.export records none of them."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def write_count(tensor: Tensor) -> int:
    """Of the writes that autograd sees. It sees none to a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def storage_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory, as tied weights are."""
    if tensor.is_meta:  # it has no address
        place: Hashable = tensor.untyped_storage()._cdata, tensor.storage_offset()
    else:
        place = tensor.device, tensor.data_ptr() or id(tensor)
    return place, tensor.dtype, tensor.shape, tensor.stride()


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def call_settings(module: nn.Module) -> dict[str, object]:
    """The attributes by which a call runs its hooks."""
    return {
        name: table
        for name, table in vars(module).items()
        if name.startswith("_forward_") and "hooks" in name
    }


def state_dict_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    saving = module._state_dict_pre_hooks, module._state_dict_hooks
    return *saving, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it runs anything but its class's `forward`."""
    return has_hooks(module) or "forward" in vars(module)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def hook_count(module: nn.Module) -> int:
    """transformers hooks its layers for good at the first call for hidden states, and those hooks are then idle."""
    hooks = (hook for table in forward_hooks(module) for hook in table.values())
    return sum(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def is_patched(module: nn.Module) -> bool:
    """Whether it computes anything that a new module of its class would not."""
    return hook_count(module) > 0 or "forward" in vars(module)


def drop_hooks(module: nn.Module) -> None:
    """The tables are replaced, so a module that this one is a shallow copy of keeps its hooks."""
    vars(module).update(
        {name: table for name, table in vars(nn.Module()).items() if name.startswith("_forward_")}
    )


# The method that runs a module's hooks and its `forward`.
CALL_WITH_HOOKS = "_call_impl"


def is_compiled(module: nn.Module) -> bool:
    """Whether calling it enters torch.compile."""
    wrappers = (module._compiled_call_impl, module.forward)
    return any(hasattr(wrapper, "_torchdynamo_orig_callable") for wrapper in wrappers)


def is_erased(node: fx.Node) -> bool:
    return node._erased


# Tracing

RNN_FUNCTIONS = torch._VF  # where `nn.LSTM` and `nn.GRU` look up "lstm" and "gru" at each call


@contextlib.contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def as_if_compiling() -> contextlib.AbstractContextManager[None]:
    """Makes `torch.compiler.is_compiling()` true."""
    return _setting(torch.compiler, "_is_compiling_flag", True)


def without_stack_traces() -> contextlib.AbstractContextManager[None]:
    """Tracing is quicker without them. torch 2.11 always records them."""
    name = "do_not_emit_stack_traces"
    return _setting(fx.config, name, True) if hasattr(fx.config, name) else contextlib.nullcontext()


def without_fake_tensor_cache() -> contextlib.AbstractContextManager[None]:
    """With symbolic sizes, making and checking its entries takes longer than its hits save, even in a deep model."""
    from torch._dynamo import config

    return config.patch(fake_tensor_cache_enabled=False)


def without_tensor_metadata() -> contextlib.AbstractContextManager[None]:
    """Nothing reads a node's "tensor_meta", and its memory format takes a fifth of a trace with symbolic sizes."""
    from torch.fx.experimental import proxy_tensor

    return _setting(proxy_tensor, "_extract_tensor_metadata", lambda value: None)


@contextlib.contextmanager
def quick_batch_norms() -> Iterator[None]:
    """With symbolic sizes, tracing finds a batch norm's shape from a dozen operators. It is that of the input."""
    from torch._decomp import decomposition_table
    from torch._subclasses.fake_impls import get_fast_op_impls

    operator = torch.ops.aten.native_batch_norm.default

    def result(mode: FakeTensorMode, x: Tensor, *args: Any) -> object:
        is_training = args[-3]
        with mode:
            # Where the channels are symbolic, it is the decomposition that fixes them.
            if is_training or not x.is_cpu or not isinstance(x.shape[1], int):
                return decomposition_table[operator](x, *args)
            return torch.empty_like(x), x.new_empty(0), x.new_empty(0)

    get_fast_op_impls()[operator] = result
    try:
        yield
    finally:
        get_fast_op_impls().pop(operator, None)


def without_solving_guards() -> contextlib.AbstractContextManager[None]:
    """Export solves its guards only to word advice, and sympy fails on many, such as a U-Net's."""
    from torch.fx.experimental.symbolic_shapes import DimConstraints

    return _setting(DimConstraints, "solve", lambda self: None)


def watching_formulas(watch: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """`watch` sees each sympy formula that tracing tries to decide, which is where its time on sizes goes."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    decide = ShapeEnv._maybe_evaluate_static

    @functools.wraps(decide)
    def watched(self: Any, formula: Any, *args: Any, **kwargs: Any) -> Any:
        watch(formula)
        return decide(self, formula, *args, **kwargs)

    return _setting(ShapeEnv, "_maybe_evaluate_static", watched)


def fake_tensors() -> contextlib.AbstractContextManager[object]:
    return FakeTensorMode(allow_non_fake_inputs=True)


def tracing_lock() -> contextlib.AbstractContextManager[object]:
    """Tracing patches classes and sets flags for the whole process. So does Dynamo, whose lock this is."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def is_under_make_fx() -> bool:
    return get_proxy_mode() is not None


def is_transformed() -> bool:
    """Whether a tracer, fake tensors or a transform of `torch.func` see the operators that run now."""
    return (
        any(not isinstance(mode, IndexCheck) for mode in _get_current_dispatch_mode_stack())
        or torch._C._are_functorch_transforms_active()
        or is_under_make_fx()
        or torch.jit.is_tracing()
    )


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def recorded_guards(fake: Any) -> list[tuple[Any, Any]]:
    """What the trace that made this fake tensor assumed: each sympy condition, with the frame that tested it."""
    return [(guard.expr, guard.sloc.framework_loc) for guard in fake.fake_mode.shape_env.guards]


def simplified(fake: Any, expression: Any) -> Any:
    """With the symbols replaced that the trace found equal to something."""
    return fake.fake_mode.shape_env.replace(expression)


def has_opaque_calls(graph: torch.fx.Graph) -> bool:
    """Whether a trace calls a Python function as a whole, as for the masks that transformers makes with vmap."""
    return any(getattr(node.target, "__name__", "") == "flat_apply" for node in graph.nodes)


def flip_of(test: torch.SymBool, least: int, most: int) -> tuple[bool, int] | None:
    """If an inequality changes as its sizes from `least` on grow to `most`: its answer there, and from what size."""
    expression, shapes = test.node.expr, test.node.shape_env
    if getattr(expression, "rel_op", None) not in ("<", "<=", ">", ">=") or test.node.hint is None:
        return None
    traced = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val

    def is_flipped(size: int) -> bool:
        sizes = {x: size if traced[x] >= least else traced[x] for x in expression.free_symbols}
        return bool(expression.xreplace(sizes)) != bool(test.node.hint)

    if not is_flipped(most):
        return None
    return not test.node.hint, bisect.bisect_left(range(most), True, least, key=is_flipped)


def floor_division(numerator: Any, denominator: Any) -> Any:
    """Of sympy's expressions, as a trace writes it."""
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(numerator, denominator)


def is_dynamo_frame(frame: FrameType) -> bool:
    from torch._dynamo import eval_frame

    return frame.f_code.co_filename == eval_frame.__file__


def frame_owner(frame: FrameType) -> object:
    """The object whose method runs in a frame. For `torch.compile`'s wrappers, it is what they wrap."""
    from torch._dynamo import eval_frame

    owner = frame.f_locals.get("self")
    if is_dynamo_frame(frame) and frame.f_code.co_name == "compile_wrapper":
        function = inspect.unwrap(frame.f_locals["fn"])
        owner = getattr(function, "__self__", function)
    return owner._orig_mod if isinstance(owner, eval_frame.OptimizedModule) else owner


def at_trace_time(function: Callable[[], None]) -> Callable[[], None]:
    """Dynamo calls it while it traces, and leaves it out of the graph. Its own decorator would import it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def tracing_inductor() -> object | None:
    """The object that stands for one call of torch.compile, if Dynamo is tracing for the default backend."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = InstructionTranslator.current_tx().output.compiler_fn
    return backend if getattr(backend, "_compiler_name", None) == "inductor" else None
