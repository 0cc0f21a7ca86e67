"""The options of `fq.export` that only some formats have."""

from __future__ import annotations

import dataclasses
import re

import click

from fxquant.cli import options
from fxquant.config.targets import export_formats, options_of


@dataclasses.dataclass(frozen=True)
class FormatOptions:
    custom_mode: str | None
    pack_method: str | None
    min_kv_scale: float | None
    opset: int | None
    input_shapes: dict[str, tuple[int | None, ...]]
    integer_io: bool

    def of(self, format: str | None) -> dict[str, object]:
        """Those that were given, all of which the format must take."""
        given = {name: value for name, value in dataclasses.asdict(self).items() if value}
        for name in given:
            takers = [own for own, target in export_formats().items() if name in options_of(target.write)]
            if format not in takers:
                flag = name.replace("_", "-").removesuffix("s")
                raise click.UsageError(f"--{flag} needs --format {' or '.join(takers)}.")
        return given


def _shapes(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[int | None, ...]]:
    shapes = {}
    for text in texts:
        if (
            not (match := re.fullmatch(r"(.+)=((?:[0-9]{1,18}|_)(?:,(?:[0-9]{1,18}|_))*)", text))
            or match[1] in shapes
        ):
            raise click.BadParameter(
                f"{text!r} must be an input's one shape, such as pixel_values=1,3,224,224."
            )
        shapes[match[1]] = tuple(None if size == "_" else int(size) for size in match[2].split(","))
    return shapes


format_options = options.grouped(
    "extras",
    FormatOptions,
    click.option(
        "--custom-mode", type=click.Choice(["quark", "fp8", "awq"]), help="The flavour of a Quark checkpoint."
    ),
    click.option("--pack-method", type=click.Choice(["reorder", "order"]), help="Of its 4-bit codes."),
    click.option("--min-kv-scale", type=click.FloatRange(0), help="A floor for its KV cache's scales."),
    click.option(
        "--opset",
        type=click.IntRange(1),
        help="Of an ONNX file.  [default: 21; 20 for tensorrt; from 17 for npu]",
    ),
    click.option(
        "--input-shape",
        "input_shapes",
        multiple=True,
        callback=_shapes,
        help="Fixes an ONNX file's input, as NAME=1,3,224,224, with _ for a free size. May be repeated.",
    ),
    click.option(
        "--integer-io", is_flag=True, help="Let an ONNX file take and return codes in place of floats."
    ),
)
