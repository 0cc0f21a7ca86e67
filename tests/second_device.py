"""A second device for tests: the GPU if there is one, and else a simulated one whose memory is the host's.

A test in tests/gpu asks for the fixture `device`, or for `simulated` if it counts or limits memory. A script calls
`install()`. The simulated device is a backend of PyTorch's, so its tensors are plain ones. Each kernel is the CPU's,
after a check that raises for what CUDA or MPS would refuse. A backend cannot be taken out of a process again, so
tests/gpu/conftest.py runs these tests in a process of their own.
"""

import contextlib
import functools
import importlib.util
import re
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.utils import backend_registration

import fxquant

aten = torch.ops.aten
NAME = "gpu"
TOTAL_MEMORY = 16 * 2**30

_PRODUCT = tuple(str(Path(fxquant.__file__).parents[1] / folder) for folder in ("fxquant", "passes"))
_HOST = torch.device("cpu")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ALLOCATIONS = {aten.empty, aten.empty_strided, aten.resize_}
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten.convolution}
_NEED_FLOATS = {*_PRODUCTS, aten.max_pool2d_with_indices}
_BAD_INDEX = re.compile("index out of range|out of bounds|out of DATA bounds")
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Usage:
    """Counts by the product's innermost line, such as "numerics/gptq.py:80". `.total()` sums one."""

    launches: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)  # the host waits for a value or a size
    bytes_to_device: Counter = field(default_factory=Counter)
    bytes_to_host: Counter = field(default_factory=Counter)
    float64: Counter = field(default_factory=Counter)  # results of that type, which MPS lacks
    assertions: Counter = field(default_factory=Counter)  # bad indices, which leave a GPU unusable
    peak_bytes: int = 0


class _Backend(backend_registration._DummyBackendModule):
    """`torch.gpu`, with the functions of `torch.cuda` that make sense here."""

    usage = Usage()
    allocated = 0
    limit = TOTAL_MEMORY

    def mem_get_info(self, device=None):
        return self.limit - self.allocated, self.limit

    def memory_allocated(self, device=None):
        return self.allocated

    memory_reserved = memory_allocated

    def synchronize(self, device=None):
        self.usage.syncs[_site()] += 1

    def empty_cache(self):
        pass

    def device(self, device):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def take(self, size):
        if self.allocated + size > self.limit:
            raise torch.OutOfMemoryError(f"Out of memory: {size} bytes more, with {self.allocated} in use.")
        self.allocated += size
        self.usage.peak_bytes = max(self.usage.peak_bytes, self.allocated)

    def release(self, size):
        self.allocated -= size


_backend = _Backend()


@contextlib.contextmanager
def watch(memory=None):
    """Gives the `Usage` of the simulated device within the context, in which it has `memory` more bytes to give."""
    limit = _backend.limit if memory is None else _backend.allocated + memory
    with mock.patch.multiple(_backend, usage=Usage(), limit=limit):
        yield _backend.usage


def _site(unless=()):
    """What the libraries in `unless` do in a model's own code is not the product's."""
    frame = sys._getframe()
    while frame and not (file := _product_file(frame.f_code.co_filename)):
        if unless and frame.f_globals.get("__name__", "").startswith(unless):
            return "elsewhere"
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}" if frame else "elsewhere"


@functools.cache
def _product_file(path):
    return path.startswith(_PRODUCT) and "/".join(Path(path).parts[-2:])


def _is_there(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _on_host(value):
    """A tensor of the CPU's on the same memory."""
    if _is_there(value):
        view = torch.empty(0, dtype=value.dtype, device=_HOST)
        return view.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, (list, tuple)):
        return type(value)(map(_on_host, value))
    return _HOST if isinstance(value, torch.device) else value


def _on_device(host, tensor=None):
    """A tensor of the device's, new or given, that takes over the memory of `host`."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    memory = host.untyped_storage()
    _backend.take(memory.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    weakref.finalize(storage, _backend.release, memory.nbytes())
    layout = (host.storage_offset(), host.shape, host.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found


class _Kernel:
    def __init__(self, op):
        self.op, kind = op, op.overloadpacket
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.takes_host_scalars = self.is_pointwise or kind in (
            aten.fill_,
            aten.masked_fill_,
            aten.index_fill_,
        )
        self.indexes, self.needs_floats, self.allocates = (
            kind in _INDEXING,
            kind in _NEED_FLOATS,
            kind in _ALLOCATIONS,
        )
        self.source = {aten.copy_: 1, aten._to_copy: 0}.get(kind)  # the argument that it copies
        self.reads_back = not _READS_BACK.isdisjoint(op.tags)

    def __call__(self, *args, **kwargs):
        given = _tensors((*args, *kwargs.values()))
        self.check(args, kwargs, given)
        stays = _is_there(args[0]) if self.source == 1 else kwargs.get("device") != _HOST
        host_args, host_kwargs = _on_host(args), {name: _on_host(value) for name, value in kwargs.items()}
        host_kwargs.pop("non_blocking", None)  # which would ask for pinned memory
        # A number that PyTorch had wrapped in a tensor arrives bare, and may need another overload.
        is_bare = self.is_pointwise and any(isinstance(value, (int, float)) for value in args[:2])
        run = _histc if self.op is aten.histc.default else self.op.overloadpacket if is_bare else self.op
        try:
            output = run(*host_args, **host_kwargs)
        except (IndexError, RuntimeError) as error:
            if _BAD_INDEX.search(str(error)):
                _backend.usage.assertions[_site()] += 1
            raise
        if not self.allocates:
            self.count(args, _tensors([output]), stays)
        originals = dict(zip(map(id, _tensors((*host_args, *host_kwargs.values()))), given, strict=True))
        return _placed(output, originals, stays)

    def check(self, args, kwargs, tensors):
        """Raises what CUDA would."""
        if self.indexes:  # indices may be the host's, and so may one value to put
            tensors = [args[0], *(values for values in _tensors(args[2:3]) if values.dim())]
        strays = [tensor for tensor in tensors if tensor.is_cpu]
        if strays and self.takes_host_scalars:
            written = kwargs.get("out", args[0] if self.op._schema.is_mutable else None)
            strays = [tensor for tensor in strays if tensor.dim() or tensor is written]
        if strays and self.source is None:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.op} got cpu too.")
        if torch.Generator in map(type, (*args, *kwargs.values())):
            raise RuntimeError(
                f"Expected a '{NAME}' device type for generator but found 'cpu', in {self.op}."
            )
        if self.needs_floats and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
            raise NotImplementedError(f"{self.op} is not implemented for {tensors[0].dtype} on {NAME}.")

    def count(self, args, results, stays):
        usage, site = _backend.usage, _site()
        usage.launches[site] += 1
        if self.source is not None and isinstance(source := args[self.source], torch.Tensor):
            if not stays:
                usage.bytes_to_host[site] += source.nbytes
            elif source.is_cpu:
                usage.bytes_to_device[site] += results[0].nbytes
        has_mask = self.indexes and any(index.dtype is torch.bool for index in _tensors(args[1]))
        if has_mask or not stays or (self.reads_back and not self.indexes):
            usage.syncs[site] += 1
        if stays and any(result.dtype is torch.float64 for result in results):
            usage.float64[_site(unless=("transformers", "diffusers"))] += 1


def _histc(x, *args):
    """CUDA's takes integers too, and transformers counts each expert's tokens with it."""
    return aten.histc.default(x if x.is_floating_point() else x.float(), *args).to(x.dtype)


def _placed(value, originals, stays):
    """A kernel's result as its caller expects it: an argument that was written to is returned itself."""
    if isinstance(value, (list, tuple)):
        return type(value)(_placed(part, originals, stays) for part in value)
    if not isinstance(value, torch.Tensor):
        return value
    if (original := originals.get(id(value))) is None:
        return _on_device(value) if stays else value
    is_resized = original.shape != value.shape or original.stride() != value.stride()
    return _on_device(value, original) if is_resized else original


def _operators():
    """Those with a kernel for the CPU, and those that PyTorch would otherwise take apart or look for elsewhere."""
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if space == "aten" and not torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        ):
            yield getattr(getattr(aten, packet), overload or "default")
    for packet in (aten.copy_, aten._to_copy, aten.convolution, aten.convolution_backward):
        yield packet.default


def _let_triton_through():
    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        there = [_is_there(tensor) for tensor in _tensors((*args, *kwargs.values()))]
        if any(there):
            if not all(there):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            _backend.usage.launches[_site()] += 1
        return run(executor, *_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()})

    GridExecutor.__call__ = launch


def _let_storages_be_copied():
    """`copy.deepcopy` clones storages, for which a backend in Python has no allocator."""
    clone = torch.UntypedStorage.clone

    def cloned(storage):
        if storage.device.type != NAME:
            return clone(storage)
        return _on_device(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()

    torch.UntypedStorage.clone = cloned


def _let_gradients_flow():
    """Autograd may have counted its devices already, and then has no thread for this one."""
    run = torch.autograd._engine_run_backward

    def in_this_thread(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = in_this_thread


def _let_ties_hold():
    """`Module.to` gives each owner of a tied parameter a new one, except among the devices that PyTorch knows."""
    to = torch.nn.Module.to

    def moved(model, *args, **kwargs):
        places = [(m._parameters, name, x) for m in model.modules() for name, x in m._parameters.items()]
        result, new = to(model, *args, **kwargs), {}
        for parameters, name, old in places:
            if old is not None and name in parameters:
                parameters[name] = new.setdefault(id(old), parameters[name])
        return result

    torch.nn.Module.to = moved


@functools.cache
def install():
    """Adds the simulated device to this process for good, and returns it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _backend)
    _backend.library = library = torch.library.Library("aten", "IMPL")
    for op in _operators():
        only_describes = op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to)
        kernel = functools.partial(op.redispatch, _CPU) if only_describes else _Kernel(op)
        library.impl(op, kernel, "PrivateUse1")
    torch.accelerator.empty_cache = _backend.empty_cache  # the real one needs an allocator in C++
    _let_gradients_flow()
    _let_storages_be_copied()
    _let_ties_hold()
    if importlib.util.find_spec("triton"):
        _let_triton_through()
    return torch.device(NAME, 0)
