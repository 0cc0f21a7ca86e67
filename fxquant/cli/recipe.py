"""The options that choose a Config."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import click

import fxquant as fq
from fxquant.cli import options
from fxquant.cli.options import with_options
from fxquant.config.presets import adjusted

_OPTIONS = (
    click.option("--scheme", help=f"{', '.join(fq.PRESETS)}, or one of Quark's names.  [default: w4a16]"),
    click.option(
        "--config", "config_file", type=options.FILE, help="A Config as JSON, in place of --scheme."
    ),
    click.option("--group-size", type=click.IntRange(1), help="[default: what suits the model]"),
    click.option(
        "--exclude", multiple=True, help="A pattern of module paths to leave in float. May be repeated."
    ),
    click.option("--kv-cache", help="fp8, int8, fp8_dynamic, int8_dynamic, or one of Quark's names."),
    click.option(
        "--algorithms",
        help='Names or Quark JSON files, joined by commas, or "none".  [default: the best recipe]',
    ),
    click.option(
        "--all-operators", is_flag=True, help="Quantize around every operator that can take it, for NPUs."
    ),
    click.option("--eager", is_flag=True, help="Replace modules in place of tracing the model."),
    options.seed,
)


def recipe_options(command: Any) -> Any:
    """Adds the options whose values `config_from` takes."""
    return with_options(command, _OPTIONS)


def config_from(
    target: str | None,
    scheme: str | None,
    config_file: Path | None,
    algorithms: str | None,
    eager: bool,
    seed: int | None,
    **changes: Any,
) -> fq.Config:
    if scheme and config_file:
        raise click.UsageError("Give --scheme or --config, not both.")
    named: Any = None
    if algorithms is not None:
        words = [] if algorithms.strip() == "none" else [word.strip() for word in algorithms.split(",")]
        named = [fq.load_quant_algo_config_from_file(w) if w.lower().endswith(".json") else w for w in words]
        named = "auto" if named == ["auto"] else named
    changes |= {"algorithms": named, "target": target}
    default = "gguf-q4_1" if target == "gguf" else "w4a16"
    config = (
        adjusted(fq.Config.from_file(config_file), **changes)
        if config_file
        else fq.preset(scheme or default, **changes)
    )
    mode = fq.QuantizationMode.eager_mode if eager else config.quant_mode
    return dataclasses.replace(config, quant_mode=mode, seed=config.seed if seed is None else seed)
