"""The errors that fxquant raises for a fault in what the user gave, and its warning."""

from __future__ import annotations

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class FxQuantError(Exception):
    """Base of every error that names a cause and a way out."""


class ConfigError(FxQuantError, ValueError):
    """A spec, rule or option that makes no sense, alone or for this model."""


class CaptureError(FxQuantError):
    """A model that cannot be turned into a faithful graph."""


class DataError(FxQuantError, ValueError):
    """Calibration or evaluation data that cannot be used."""


class InputError(FxQuantError, ValueError):
    """A call that a captured model cannot honour."""


class RunError(InputError):
    """A call that fits a graph, but on whose values it fails, as the model's own code would."""


class PassError(FxQuantError):
    """A pass that left the graph broken or changed what it computes."""


class ExportError(FxQuantError):
    """A model that the chosen format cannot hold, or a destination that cannot be written."""


class LoadError(FxQuantError):
    """A model or saved file that cannot be read."""


class DiskError(FxQuantError):
    """Working files that cannot be written."""


class BusyError(FxQuantError):
    """A folder that another run is writing to."""


class TeamError(FxQuantError):
    """Another process of the run that failed, or does not answer."""


class MissingExtraError(FxQuantError, ImportError):
    """An optional dependency that is not installed."""


class FxQuantWarning(UserWarning):
    """Something happened that the user did not ask for, such as a fallback."""


def warn(message: str) -> None:
    warnings.warn(message, FxQuantWarning, stacklevel=3)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency. `purpose` opens the message, as in "Reading Parquet"."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # OSError: a wrapper whose native library is missing
        package = module.partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] == package
        state = "is not installed" if is_absent else f"does not import ({first_line(error)})"
        raise MissingExtraError(
            f'{purpose} needs {package}, which {state}. In the fxquant clone, run: pip install ".[{extra}]"'
        ) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choices nearest to a misspelt word, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
