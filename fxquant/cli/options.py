"""What the commands share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import torch

import fxquant as fq
from fxquant.config.targets import export_formats
from fxquant.data.samples import ColumnError, EncodingError
from fxquant.errors import first_line
from fxquant.models import hub
from fxquant.runs.limits import cpu_count

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
OWN_FORMAT = "fxquant"
FORMATS = click.Choice([OWN_FORMAT, *export_formats()])
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# transformers imports torchao where it is installed, and these then log about GPU libraries and enums.
_CHATTY_LOGGERS = ("torchao", "torch.utils._pytree")
_FLAGS_FOR_ERRORS: dict[type, str] = {ColumnError: "--column", EncodingError: "--encoding"}

verbose = click.option("--verbose", is_flag=True, help="Show the traceback of an error.")
trust = click.option("--trust-remote-code", is_flag=True, help="Let a model's own Python code run.")
seed = click.option("--seed", type=click.IntRange(0, 2**62), help="Seeds every random choice.  [default: 0]")
dtype = click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16", "auto"]),
    help="auto is the checkpoint's own.  [default: float32 under 500M parameters, else auto]",
)
lowered = click.option("--lower/--no-lower", default=True, help="Run on kernels, or on the frozen graph.")


def grouped(name: str, kind: type[DataclassInstance], *members: Decorator) -> Decorator:
    """Adds options, in this order. The command gets them as `name`: a `kind`, with a field for each."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: object) -> None:
            group = kind(**{field.name: values.pop(field.name) for field in dataclasses.fields(kind)})
            command(**values, **{name: group})

        decorated: Command = run
        for option in reversed(members):
            decorated = option(decorated)
        return decorated

    return decorate


def model(command: Command) -> Command:
    """Adds the argument MODEL and --revision. The command gets the two as one name."""

    @click.argument("model")
    @click.option(
        "--revision", help="A branch, tag or commit of MODEL on the hub. NAME@REVISION says the same."
    )
    @functools.wraps(command)
    def run(model: str, revision: str | None, **values: object) -> None:
        try:
            name = hub.at(model, revision)
        except fq.ConfigError as error:
            raise click.UsageError(str(error)) from None
        command(model=name, **values)

    return run


def export_format(format: str | None) -> str | None:
    """None for fxquant's own, as Python's functions take it."""
    return None if format == OWN_FORMAT else format


def one_line(message: object) -> str:
    """Messages quote files, whose control characters must not reach the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", re.sub(r"\s*[\n\t]\s*", " ", str(message).strip()))


class Commands(click.Group):
    """Reports a misused option in two lines, without the usage text."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _brief_usage():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> object:
        for stream in (sys.stdout, sys.stderr):  # a console's code page may lack what a model writes
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with _brief_usage():
            return super().invoke(ctx)


@contextlib.contextmanager
def _brief_usage() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f"\nSee '{error.ctx.command_path} --help'." if error.ctx else ""
        raise _MisuseError(one_line(error.format_message()) + hint) from None


class _MisuseError(click.ClickException):
    exit_code = click.UsageError.exit_code


def reported(command: Command) -> Command:
    """Shows errors and warnings as a line of text each."""

    @verbose
    @functools.wraps(command)
    def run(verbose: bool, **values: object) -> None:
        verbose = verbose or click.get_current_context().find_root().params.get("verbose", False)
        if not verbose:
            for name in _CHATTY_LOGGERS:
                logging.getLogger(name).addFilter(_is_error)
        if "OMP_NUM_THREADS" not in os.environ and cpu_count() < torch.get_num_threads():
            torch.set_num_threads(cpu_count())  # PyTorch counts the host's cores, and not a container's
        with warnings.catch_warnings():
            shown: set[str] = set()
            warnings.showwarning = lambda message, *_, **__: _warn_once(one_line(message), shown)
            try:
                command(**values)
            except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
                raise
            except Exception as error:
                if verbose:
                    raise
                raise click.ClickException(one_line(_explained(error))) from None

    return run


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _warn_once(message: str, shown: set[str]) -> None:
    if message not in shown:
        shown.add(message)
        click.echo(f"Warning: {message}", err=True)


def _explained(error: Exception) -> str:
    if flag := _FLAGS_FOR_ERRORS.get(type(error)):
        return f"{error} The option for that is {flag}."
    if isinstance(error, fq.FxQuantError):
        return str(error)
    if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
        return "Out of memory. Try fewer --samples, a shorter --seq-len, or --dtype bfloat16."
    return f"{first_line(error).rstrip('.')}. Run again with --verbose to see where."


def note(message: str) -> None:
    """Says what the command chose, apart from its results."""
    click.echo(message, err=True)
