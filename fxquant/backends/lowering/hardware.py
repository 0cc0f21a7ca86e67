"""Which of PyTorch's low-precision products a device has."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Products(NamedTuple):
    int4: bool = False  # with 16-bit inputs
    int8: bool = False
    fp8: torch.dtype | None = None  # the device's own E4M3
    mxfp4: bool = False
    nvfp4: bool = False


# ROCm reports an architecture's number as a capability, and a Radeon's is higher than that of any of these.
_ROCM = {
    "gfx90a": Products(int4=True, int8=True),
    "gfx942": Products(int4=True, int8=True, fp8=torch.float8_e4m3fnuz),
    "gfx950": Products(int4=True, int8=True, fp8=torch.float8_e4m3fn, mxfp4=True),
    "gfx1200": Products(int8=True, fp8=torch.float8_e4m3fn),
    "gfx1201": Products(int8=True, fp8=torch.float8_e4m3fn),
}


def products_of(device: torch.device) -> Products:
    if device.type != "cuda":
        return Products(int4=True, int8=bool(torch.cpu.get_capabilities().get("avx512_vnni")))
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return _ROCM.get(gpu.gcnArchName.partition(":")[0], Products())
    fp8 = torch.float8_e4m3fn if (gpu.major, gpu.minor) >= (8, 9) else None
    return Products(
        int4=gpu.major >= 8, int8=gpu.major >= 8, fp8=fp8, mxfp4=gpu.major >= 10, nvfp4=gpu.major >= 10
    )
