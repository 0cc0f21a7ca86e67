"""ResNet-50 at w8a8, batch 1: fq.lower against float eager, ONNX Runtime and OpenVINO.

    python benchmarks/speed_cnn.py DATA [--inductor]

torchao's PT2E with Inductor takes a few minutes the first time, and then uses its cache.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import speed_common as common
import speed_onnxruntime
import speed_openvino
import torch
import transformers
import yardstick
from torch import Tensor, nn

import fxquant as fq


def pt2e_inductor(model: nn.Module, x: Tensor, images: Tensor) -> Callable[[], object]:
    """torchao's documented recipe for x86: channels last, freezing and the C++ wrapper."""
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    x = x.contiguous(memory_format=torch.channels_last)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    prepared = prepare_pt2e(
        torch.export.export(speed_onnxruntime.Logits(model).eval(), (x,)).module(), quantizer
    )
    for image in images:
        prepared(image[None])
    converted = move_exported_model_to_eval(convert_pt2e(prepared))
    torch._inductor.config.freezing = torch._inductor.config.cpp_wrapper = True
    compiled = torch.compile(converted)
    return lambda: compiled(x)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("data", type=Path, help="the data folder that yardstick.py describes")
    parser.add_argument("--inductor", action="store_true", help="time torchao's PT2E too")
    options = parser.parse_args()
    common.start(options)
    model = transformers.AutoModelForImageClassification.from_pretrained(yardstick.CNN)
    images = yardstick.images(options.data / "imagenet" / "calibration.tar")[0]
    recipe, x = fq.preset("w8a8", algorithms=[]), images[:1]
    frozen = common.kept(options.work / "cnn", lambda: fq.quantize(model, recipe, images[:16].split(4)))
    lowered = fq.lower(frozen)
    calls = {
        "fq.lower": lambda: lowered(x),
        "float eager": lambda: model(x),
        "ONNX Runtime, static QDQ": speed_onnxruntime.contender(
            model, [x], options.work / "cnn.onnx", options.threads, images[:4]
        ),
        "OpenVINO, static int8": speed_openvino.contender(
            model, [(one,) for one in images[:4].split(1)], options.threads
        ),
    }
    if options.inductor:
        calls["torchao PT2E with Inductor"] = pt2e_inductor(model, x, images[:2])
    times = common.interleave({name: common.timed(call, 9) for name, call in calls.items()}, options.rounds)
    common.row(["Runtime", "ms", "Speed-up of fq.lower"], header=True)
    for name in calls:
        common.row(
            [
                name,
                f"{common.median(times, name) * 1e3:.1f}",
                f"{common.speedup(times, 'fq.lower', name):.2f}",
            ]
        )
    ours, theirs = (m(images[-32:]).logits for m in (lowered, frozen))
    print(f"Its logits are {(ours - theirs).norm() / theirs.norm():.1%} from the frozen graph's (L2).")


if __name__ == "__main__":
    main()
