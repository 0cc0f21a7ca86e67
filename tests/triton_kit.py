"""Triton's kernels on the GPU if there is one, and else in its interpreter; and compiling them with no GPU.

The interpreter's bfloat16 products are wrong, and it rounds to bfloat16 and FP8 unlike a GPU. So `HALVES` leaves those
to a real device.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from fxquant import triton_kernels

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16) if HAS_GPU else (torch.float16,)
ARCHITECTURES = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA or ROCm GPU")


@contextlib.contextmanager
def kernels_on(device=DEVICE):
    """In this context the product takes its Triton kernels on `device`, and has checked none yet."""
    pytest.importorskip("triton")
    with (
        mock.patch.object(triton_kernels, "runs_on", lambda other: other.type == device.type),
        mock.patch.dict(triton_kernels._verdicts, clear=True),
    ):
        yield


@contextlib.contextmanager
def launches(run=True):
    """Lists each launch as (module, kernel, arguments, options), with types in place of tensors.

    Without `run`, no kernel runs, and its outputs stay as they were allocated.
    """
    from triton.runtime.jit import KernelInterface

    found, launcher = [], KernelInterface.__getitem__

    def described(value):
        return value.dtype if isinstance(value, torch.Tensor) else value

    def recording(kernel, grid):
        def launch(*arguments, **options):
            named = {name: described(value) for name, value in options.items()}
            found.append((kernel.fn.__module__, kernel.fn.__name__, tuple(map(described, arguments)), named))
            return launcher(kernel, grid)(*arguments, **options) if run else None

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", recording):
        yield found


def compiled(found, architectures=tuple(ARCHITECTURES)):
    """The assembly of each launch, by architecture. It takes a process whose Triton does not interpret."""
    result = subprocess.run(
        [sys.executable, __file__],
        input=pickle.dumps((found, architectures)),
        capture_output=True,
        env={**os.environ, "TRITON_INTERPRET": "0"},
    )
    assert not result.returncode, result.stderr.decode()[-4000:]
    return pickle.loads(result.stdout)


def _assembly(found, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget(*ARCHITECTURES[architecture]),
    )
    triton.runtime.driver.set_active(driver)
    for module, name, arguments, options in found:
        kernel = getattr(importlib.import_module(module), name)
        named = {key: triton.MockTensor.wrap_dtype(value) for key, value in options.items()}
        code = kernel.warmup(*arguments, grid=(1,), **named).asm
        yield code.get("ptx") or code["amdgcn"]


if __name__ == "__main__":
    wanted, names = pickle.load(sys.stdin.buffer)
    with contextlib.redirect_stdout(sys.stderr):
        texts = {name: list(_assembly(wanted, name)) for name in names}
    pickle.dump(texts, sys.stdout.buffer)
