"""fxquant's own format. Its schema is slow to import, so that waits until a model is saved or loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fxquant.backends.files.ownership import DESCRIPTION
from fxquant.config.fields import JsonObject
from fxquant.errors import ExportError, LoadError, first_line
from fxquant.ir.program import Program

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

WAY_OUT = "Copy the folder again, or save the model anew."


def is_saved_model(path: str | Path) -> bool:
    return (Path(path) / DESCRIPTION).is_file()


def save_program(
    program: Program,
    folder: Path,
    tokenizer: PreTrainedTokenizerBase | None = None,
    card: str | None = None,
    check: Callable[[Path], object] | None = None,
) -> None:
    """`check` sees the written model before it replaces anything, and may raise."""
    from fxquant.backends.saved.folder import write

    write(program, folder, tokenizer, card, check)


def load_program(folder: Path, *, paged: bool = False) -> Program:
    """`paged` is for a brief look at a model of our own, in little memory."""
    from fxquant.backends.saved.folder import read

    return read(folder, paged)


def describe(program: Program) -> JsonObject:
    """All of the program's description but what it says of files."""
    from fxquant.backends.saved import description

    with refusing_to_save():
        return description.describe(program)


@contextlib.contextmanager
def refusing_to_save() -> Iterator[None]:
    """What could not be loaded is not saved."""
    try:
        yield
    except (TypeError, ValueError, LoadError) as error:
        raise ExportError(f"fxquant's format cannot hold this model: {error}. Use fq.export.") from error


@contextlib.contextmanager
def refusing(folder: Path) -> Iterator[None]:
    """Whatever goes wrong with a folder's content is the folder's fault."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = (str(error) if type(error) is ValueError else first_line(error))[:300]
        raise LoadError(f"{folder} does not hold a consistent model ({cause}). {WAY_OUT}") from error
