"""A Quark checkpoint restated for vLLM's own "fp8" and "awq" loaders."""

from __future__ import annotations

from torch import Tensor

from fxquant.backends.checkpoints.contents import Contents
from fxquant.backends.checkpoints.folder import Encoded
from fxquant.config.dtypes import Dtype
from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError

_AWQ_NAMES = {"weight": "qweight", "weight_scale": "scales", "weight_zero_point": "qzeros"}
# Turns eight two's-complement nibbles into the same values plus 8.
_SIGN_BITS = 0x88888888 - (1 << 32)


def _refuse(mode: str, needs: str, contents: Contents) -> ExportError:
    schemes = "; ".join(dict.fromkeys(str(matrix.scheme) for matrix in contents.projections))
    return ExportError(
        f"custom_mode={mode!r} needs {needs} in every quantized layer, and this model has: {schemes}. "
        "Quantize it so, with target='quark', or leave custom_mode unset."
    )


def _as_fp8(contents: Contents, config: JsonObject, tensors: dict[str, Tensor]) -> Encoded:
    schemes = {matrix.scheme for matrix in contents.projections}
    weight, inputs, outputs = schemes.pop() if len(schemes) == 1 else (None, None, None)
    cached = [cache.activation.quantizer.grid for cache in contents.caches]
    is_fp8 = weight and inputs and all(g.element is Dtype.fp8_e4m3 for g in (weight, inputs.grid, *cached))
    if (
        not (weight and inputs and is_fp8 and weight.scope == "tensor" and inputs.grid.scope != "group")
        or outputs
    ):
        raise _refuse("fp8", "the same per-tensor FP8 weights and FP8 inputs (preset 'fp8')", contents)
    cache_scales = [name for name in tensors if name.endswith(".output_scale")]
    renamed = {
        name: f"{cache.module}.{'k' if cache.is_key else 'v'}_scale"
        for name, cache in zip(cache_scales, contents.caches, strict=True)
    }
    contents.notices.append(
        "Serve custom_mode='fp8' with vLLM's quantization='fp8'. transformers will not load it, as its FP8 "
        "loader does not read such scales."
    )
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if inputs.is_dynamic else "static",
        "kv_cache_scheme": "static" if cached else None,
        "ignored_layers": contents.float_layers,
        "export": config["export"],
        # transformers would drop the scales in silence. It raises on this value, which vLLM ignores.
        "scale_fmt": "per tensor, which only vLLM reads",
    }
    return config, {renamed.get(name, name): tensor for name, tensor in tensors.items()}


def _as_awq(contents: Contents, config: JsonObject, tensors: dict[str, Tensor]) -> Encoded:
    rules = [config["global_quant_config"], *config["layer_quant_config"].values()]
    weight = rules[0]["weight"]
    is_uniform = len(rules) == 1 and not contents.quantizes_activations and isinstance(weight, dict)
    if not (is_uniform and weight["dtype"] in ("int4", "uint4") and weight["qscheme"] == "per_group"):
        raise _refuse("awq", "the same 4-bit groups and no quantized activations (preset 'w4a16')", contents)
    if config["export"]["pack_method"] != "reorder":
        raise ExportError("custom_mode='awq' has one order of nibbles. Leave pack_method unset.")
    restated = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        is_signed = weight["dtype"] == "int4" and part != "weight_scale"
        restated[f"{module}.{_AWQ_NAMES[part]}"] = (
            contents.paged(tensor ^ _SIGN_BITS) if is_signed else tensor
        )
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": weight["group_size"],
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": contents.float_layers,
        "pack_method": "reorder",
    }
    return config, restated


CUSTOM_MODES = {"fp8": _as_fp8, "awq": _as_awq}
