"""What the exports of transformers models share: their options and their report."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fxquant.backends.verification import Check
from fxquant.errors import ExportError, warn

# With "consumer", the format's own loader must run too, whatever memory and time it takes.
Verify = bool | Literal["consumer"]


@dataclass(frozen=True)
class Exported:
    """What `fq.export` returns for a checkpoint or a GGUF file."""

    path: Path
    format: str
    nbytes: int
    notices: tuple[str, ...] = ()
    check: Check | None = None

    def __str__(self) -> str:
        return f"Wrote {self.path} ({self.format}, {self.nbytes / 1e6:,.1f} MB)."


def report(path: Path, format: str, nbytes: int, notices: list[str], check: Check | None) -> Exported:
    distinct = tuple(dict.fromkeys(notices))
    for notice in distinct:
        warn(notice)
    if check is not None:
        print(check)
    return Exported(path, format, nbytes, distinct, check)


def check_options(format: str, verify: Verify, unknown: dict[str, Any], allowed: tuple[str, ...]) -> None:
    if unknown:
        raise ExportError(f"{format} has no option {next(iter(unknown))!r}; it takes {', '.join(allowed)}.")
    if verify not in (True, False, "consumer"):
        raise ExportError(f"verify is {verify!r}; allowed values are True, False and 'consumer'.")


def some(names: list[str]) -> str:
    """A list of names that fits in a sentence."""
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
