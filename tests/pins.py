"""Digests of what a change of design must not move: each preset's codes, and each export's bytes.

Plain rounding gives the same bits on every machine, so `core/test_pins.py` holds it to `core/pins.json`.
Solvers and observers follow the processor's arithmetic, so they are compared between two commits on one machine:

    python tests/pins.py record before.json
    python tests/pins.py compare before.json [PATTERN...]
"""

import fnmatch
import functools
import hashlib
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import export_kit
import kit
import onnx
import safetensors.torch
import torch
import zoo

import fxquant as fq

STATIC = ("w8a8", "fp8", "nvfp4")


def digest(parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def tensor_bytes(tensor):
    return f"{tensor.dtype}{tuple(tensor.shape)}".encode() + bytes(tensor.flatten().view(torch.uint8).numpy())


def codes(quantized):
    return digest(
        name.encode() + tensor_bytes(weight.dequantize().contiguous())
        for name, weight in sorted(kit.weights(quantized).items())
    )


def saved_tensors(quantized):
    """Activations' scales too. Their names are left out, as they are the format's own business."""
    with tempfile.TemporaryDirectory() as folder:
        fq.save(quantized, folder)
        (file,) = Path(folder).glob("*.safetensors")
        tensors = safetensors.torch.load_file(file)
        return digest(
            sorted(
                tensor_bytes(x)
                for name, x in tensors.items()
                if not re.search(r"transforms\.|original:", name)
            )
        )


def exported(quantized, format):
    """All but the versions of the libraries that wrote it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"model.{format}"
        options = {"tokenizer": export_kit.tokenizer()} if format == "gguf" else {}
        with mock.patch("fxquant.backends.gguf.writing._add_card", create=True):  # it has measured figures
            fq.export(quantized, path, format, verify=False, **options)
        if format == "onnx":
            return digest([onnx.load(path).graph.SerializeToString()])
        if format == "gguf":
            return digest([path.read_bytes()])
        scheme = json.loads((path / "config.json").read_text())["quantization_config"]
        weights = [file.read_bytes() for file in sorted(path.glob("*.safetensors"))]
        return digest([json.dumps(scheme, sort_keys=True).encode(), *weights])


@functools.cache
def portable_model():
    """Its weights come from integers, as normal samples differ in their last bits between processors."""
    model, generator = export_kit.build("wide"), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        draws = torch.randint(-2048, 2048, (3, *weight.shape), generator=generator)
        weight.data = draws.sum(0) / 2**15 + (weight.dim() == 1)
    return model


def rounded(preset, target=None):
    return export_kit.quantize(portable_model(), preset, target=target)


def portable():
    pins = {f"rounded/{name}": lambda name=name: codes(rounded(name)) for name in fq.PRESETS}
    exports = {
        "gguf": [name for name in fq.PRESETS if name.startswith("gguf-")],
        "compressed-tensors": ["w4a16", "w8a16", "w8a8-dynamic", "fp8-dynamic", "mxfp4"],
        "quark": ["w4a16", "w8a8-dynamic", "fp8-dynamic", "mxfp4"],
    }
    for format, presets in exports.items():
        for name in presets:
            pins[f"{format}/{name}"] = lambda n=name, f=format: exported(rounded(n, f), f)
    return pins


def of_this_machine():
    others = ["w8a8", "w4a16", "w4a4"]
    runs = [("llama", name) for name in fq.PRESETS]
    runs += [(model, name) for model in ("gpt2", "mixtral", "bert", "depthwise") for name in others]
    pins = {f"{m}/{name}": lambda m=m, name=name: saved_tensors(kit.quantize(m, name)) for m, name in runs}
    for name in ("gptq", "qronos", "awq", "smoothquant", "rotation", "bias_correction", "range_search"):
        config = fq.preset("w4a8", algorithms=[name])
        pins[f"algorithm/{name}"] = lambda c=config: saved_tensors(kit.quantize("llama", c))
    for name, kind in (("adaround", fq.AdaRoundConfig), ("adaquant", fq.AdaQuantConfig)):
        config = fq.preset("w4a16", algorithms=[kind(iterations=20)])
        pins[f"algorithm/{name}"] = lambda c=config: saved_tensors(kit.quantize("depthwise", c))
    for name in ("w8a8", "w4a16"):
        config = kit.eager(fq.preset(name))
        pins[f"eager/{name}"] = lambda c=config: codes(fq.quantize(zoo.build("llama"), c, zoo.data("llama")))
    for model, name, options in [
        ("llama", "w4a16", {}),
        ("llama", "w8a8", {"kv_cache": "int8"}),
        ("bert", "w8a8-dynamic", {}),
        ("depthwise", "w8a8", {}),
    ]:
        config = kit.plain(name, **options)
        pins[f"onnx/{model}-{name}"] = lambda m=model, c=config: exported(kit.quantize(m, c), "onnx")
    for format in ("compressed-tensors", "quark"):
        for name in STATIC:
            pins[f"{format}/{name}"] = lambda n=name, f=format: exported(rounded(n, f), f)
    return pins


def main(action, path, *patterns):
    warnings.simplefilter("ignore", fq.FxQuantWarning)
    torch.set_num_threads(1)
    pins = portable() if Path(path).name == "pins.json" else portable() | of_this_machine()
    chosen = [name for name in pins if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    found = {name: pins[name]() for name in chosen}
    if action == "record":
        Path(path).write_text(json.dumps(found, indent=1) + "\n")
        return 0
    before = json.loads(Path(path).read_text())
    moved = [name for name in found if found[name] != before.get(name)]
    print(f"{len(moved)} of {len(found)} moved", *moved, sep="\n")
    return len(moved)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
