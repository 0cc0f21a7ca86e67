"""The command line that stands for a config."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Sequence
from typing import Any

from fxquant.config import quark_names
from fxquant.config.dtypes import QuantizationMode
from fxquant.config.model import Config
from fxquant.config.presets import PRESETS, preset
from fxquant.config.targets import get_target
from fxquant.errors import ConfigError

# They stand in a command for what only the user knows.
MODEL, DATA = "MODEL", "YOUR_DATA"


@dataclasses.dataclass(frozen=True)
class Request:
    """A preset with its options, as `fq.preset` and `fxquant quantize` both take it."""

    scheme: str
    target: str | None = None
    group_size: int | None = None
    algorithms: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    kv_cache: str | None = None
    all_operators: bool = False
    eager: bool = False
    effort: str = "default"

    def config(self) -> Config:
        options: dict[str, Any] = dataclasses.asdict(self)
        return preset(options.pop("scheme"), **options)

    def command(self, model: str, *others: str, suffix: str = "") -> str:
        """`suffix` tells its output from that of the scheme's plain command."""
        words = ["fxquant", "quantize", _no_option(model), "--scheme", self.scheme]
        target = get_target(self.target)
        is_file = target.suffix is not None and not target.may_be_folder
        if target.is_format and not is_file:
            words += ["--format", target.name]
        if self.group_size:
            words += ["--group-size", str(self.group_size)]
        if self.algorithms is not None:
            words += ["--algorithms", ",".join(self.algorithms) or "none"]
        if self.effort != "default":
            words += ["--effort", self.effort]
        if self.kv_cache:
            words += ["--kv-cache", self.kv_cache]
        words += [f"--exclude={pattern}" for pattern in self.exclude]
        words += [
            flag
            for flag, is_set in (("--all-operators", self.all_operators), ("--eager", self.eager))
            if is_set
        ]
        stem = re.sub(r"[^\w.-]", "_", re.split(r"[/\\]", model.rstrip("/\\"))[-1].partition("@")[0])
        name = f"{stem.strip('.-') or 'model'}-{self.scheme.removeprefix(f'{target.name}-')}{suffix}"
        ending = target.suffix if is_file else f"-{target.name}" if target.is_format else ""
        return shlex.join([*words, *others, "-o", f"{name}{ending}"])


def _no_option(model: str) -> str:
    return f"./{model}" if model.startswith("-") else model


def request_for(config: Config) -> Request | None:
    """None for a config that has rules of its own."""
    weight = config.global_quant_config.weight
    size = weight.group_size if weight and isinstance(weight.group_size, int) else None
    caches = (name for name, spec in quark_names.KV_CACHES.items() if spec == config.kv_cache_quant_config)
    general = Request(
        "",
        config.target,
        algorithms=None if config.algo_config == "auto" else tuple(a.name for a in config.algorithms),
        effort=config.effort,
        exclude=tuple(config.exclude),
        kv_cache=next(caches, None),
        all_operators=config.all_operators,
        eager=config.quant_mode is QuantizationMode.eager_mode,
    )
    sizes: Sequence[int | None] = [None, size] if size else [None]
    requests = (
        dataclasses.replace(general, scheme=name, group_size=own) for own in sizes for name in PRESETS
    )
    return next((request for request in requests if _gives(request, config)), None)


def _gives(request: Request, config: Config) -> bool:
    try:
        return dataclasses.replace(request.config(), seed=config.seed) == config
    except ConfigError:
        return False
