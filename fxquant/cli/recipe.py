"""The options that choose a Config."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

import click

import fxquant as fq
from fxquant.cli import options
from fxquant.config.algorithms import AlgoConfig
from fxquant.config.model import EFFORTS
from fxquant.config.presets import adjusted
from fxquant.config.targets import get_target


@dataclasses.dataclass(frozen=True)
class RecipeOptions:
    scheme: str | None
    config_file: Path | None
    group_size: int | None
    exclude: tuple[str, ...]
    kv_cache: str | None
    tower: str | None
    algorithms: str | None
    effort: str | None
    all_operators: bool
    eager: bool
    seed: int | None

    def __post_init__(self) -> None:
        if self.scheme and self.config_file:
            raise click.UsageError("Give --scheme or --config, not both.")

    def config(self, target: str | None) -> fq.Config:
        if self.config_file:
            build = functools.partial(adjusted, fq.Config.from_file(self.config_file))
        else:
            build = functools.partial(fq.preset, self.scheme or get_target(target).default_preset)
        config = build(
            group_size=self.group_size,
            exclude=self.exclude,
            kv_cache=self.kv_cache,
            tower=self.tower,
            algorithms=self._algorithms(),
            effort=self.effort,
            all_operators=self.all_operators,
            target=target,
            eager=self.eager,
        )
        return config if self.seed is None else dataclasses.replace(config, seed=self.seed)

    def _algorithms(self) -> str | list[str | AlgoConfig] | None:
        if self.algorithms is None:
            return None
        words = [word.strip() for word in self.algorithms.split(",")]
        if words == ["auto"]:
            return "auto"
        if words == ["none"]:
            return []
        return [fq.load_quant_algo_config_from_file(w) if w.lower().endswith(".json") else w for w in words]


recipe_options = options.grouped(
    "recipe",
    RecipeOptions,
    click.option(
        "--scheme",
        help=f"{', '.join(fq.PRESETS)}, or one of Quark's names.  [default: w4a16, or the format's own]",
    ),
    click.option(
        "--config", "config_file", type=options.FILE, help="A Config as JSON, in place of --scheme."
    ),
    click.option("--group-size", type=click.IntRange(1), help="[default: what suits the model]"),
    click.option(
        "--exclude", multiple=True, help="A pattern of module paths to leave in float. May be repeated."
    ),
    click.option("--kv-cache", help="fp8, int8, fp8_dynamic, int8_dynamic, or one of Quark's names."),
    click.option(
        "--tower",
        help="For a language model's encoders of pictures and sound: float, same, or a scheme.  [default: float]",
    ),
    click.option(
        "--algorithms",
        help='Names or Quark JSON files, joined by commas, or "none".  [default: the best recipe]',
    ),
    click.option(
        "--effort",
        type=click.Choice(EFFORTS, case_sensitive=False),
        help="How much time the best recipe takes for accuracy.  [default: default]",
    ),
    click.option(
        "--all-operators", is_flag=True, help="Quantize around every operator that can take it, for NPUs."
    ),
    click.option("--eager", is_flag=True, help="Replace modules in place of tracing the model."),
    options.seed,
)
