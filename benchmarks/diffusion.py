"""What w8a8 costs a diffusion model at each timestep, with and without its trunk's rule.

python benchmarks/diffusion.py
"""

import dataclasses
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from diffusers import DDIMPipeline

import fxquant as fq


@torch.no_grad()
def main() -> None:
    pipe = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    with fq.record_calls(pipe.unet) as data:
        pipe(num_inference_steps=10, batch_size=2, generator=torch.manual_seed(0))
    with fq.record_calls(pipe.unet, limit=8) as held_out:
        pipe(num_inference_steps=23, batch_size=1, generator=torch.manual_seed(5))
    expected = [pipe.unet(**call).sample for call in held_out]
    preset = fq.preset("w8a8", algorithms=[])
    roles = {role: rule for role, rule in preset.role_quant_config.items() if role is not fq.Role.trunk}
    print("| Timestep |", " | ".join(str(int(call["timestep"])) for call in held_out), "|")
    for name, config, calls in (
        ("The preset", preset, data),
        ("Calibrated on the first step alone", preset, data[:1]),
        ("With no rule for the trunk", dataclasses.replace(preset, role_quant_config=roles), data),
    ):
        unet = fq.lower(fq.quantize(pipe.unet, config, calls))
        errors = (
            (unet(**call).sample - x).norm() / x.norm() for call, x in zip(held_out, expected, strict=True)
        )
        print(f"| {name} |", " | ".join(f"{error:.1%}" for error in errors), "|")


if __name__ == "__main__":
    main()
