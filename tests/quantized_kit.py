"""Folders of tiny models that are quantized already, written by naive code or by the formats' own libraries."""

import itertools

import source_kit as sources
import torch
from safetensors.torch import load_file

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def is_layer(name, tensor):
    return tensor.dim() == 2 and ".layers." in name and not name.endswith(".gate.weight")


def fp8_blocks(weight, block, powers_of_two=False):
    """(codes, scales, their values), a block at a time."""
    rows, columns = (range(0, size, step) for size, step in zip(weight.shape, block, strict=True))
    codes, values = weight.to(torch.float8_e4m3fn), weight.float().clone()
    scales = torch.empty(len(rows), len(columns))
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        where = slice(row, row + block[0]), slice(column, column + block[1])
        scale = values[where].abs().max() / 448
        scales[i, j] = scale = scale.log2().ceil().exp2() if powers_of_two else scale
        codes[where] = (values[where] / scale).to(codes.dtype)
        values[where] = codes[where].float() * scale
    return codes, scales, values


def in_fp8(folder, block=(32, 48), suffix="weight_scale_inv", store=lambda x: x, exact=False, **fields):
    """Rewrites a float folder, and returns the float tensors that it then stands for."""
    floats = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}

    def change(tensors):
        for name in [name for name, x in tensors.items() if is_layer(name, x)]:
            tensors[name], scales, values = fp8_blocks(floats[name], block, exact)
            tensors[name.removesuffix("weight") + suffix] = store(scales)
            floats[name] = values.to(floats[name].dtype)
        return tensors

    sources.edit_tensors(folder, change)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    sources.edit_config(folder, quantization_config=settings | fields)
    return floats


def in_mxfp4(folder):
    """Gives the stacks of experts random blocks."""

    def change(tensors):
        for name in [name for name, x in tensors.items() if x.dim() == 3]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(117, 122, shape, dtype=torch.uint8)
        return tensors

    sources.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return sources.edit_tensors(folder, change)


def in_compressed_tensors(folder, weights, inputs=None):
    """The same by the compressed-tensors library, with random scales. The floats are those that it decompresses."""
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import QuantizationScheme, initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    floats = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}

    def change(tensors):
        for name in [name for name, x in tensors.items() if is_layer(name, x)]:
            weight = tensors.pop(name)
            layer = torch.nn.Linear(*weight.T.shape, bias=False, dtype=weight.dtype).requires_grad_(False)
            layer.weight.copy_(weight)
            initialize_module_for_quantization(layer, scheme)
            low, high = (sign * (0.03 + 0.03 * torch.rand(layer.weight_scale.shape)) for sign in (-1, 1))
            outer = (
                layer.weight_global_scale.fill_(30000.0) if hasattr(layer, "weight_global_scale") else None
            )
            layer.weight_scale.data, layer.weight_zero_point.data = calculate_qparams(
                low, high, scheme.weights, outer
            )
            compress_module(layer)
            tensors |= {
                name.removesuffix("weight") + part: x.contiguous() for part, x in layer.state_dict().items()
            }
            decompress_module(layer)
            floats[name] = layer.weight.data
        return tensors

    sources.edit_tensors(folder, change)
    group = scheme.model_dump(mode="json")
    settings = {"quant_method": "compressed-tensors", "format": group["format"], "ignore": ["lm_head"]}
    settings |= {"config_groups": {"group_0": group}, "quantization_status": "compressed"}
    sources.edit_config(folder, quantization_config=settings)
    return floats
