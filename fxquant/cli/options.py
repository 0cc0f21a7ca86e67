"""What the commands share."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import fxquant as fq

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """Shows errors and warnings as a line of text each."""

    @click.option("--verbose", is_flag=True, help="Show the traceback of an error.")
    @functools.wraps(command)
    def run(verbose: bool, **values: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            try:
                command(**values)
            except fq.FxQuantError as error:
                if verbose:
                    raise
                raise click.ClickException(str(error)) from None

    return run


trust = click.option("--trust-remote-code", is_flag=True, help="Let a model's own Python code run.")
seed = click.option("--seed", type=click.IntRange(0), help="Seeds every random choice.  [default: 0]")
lowered = click.option("--lower/--no-lower", default=True, help="Run on kernels, or on the frozen graph.")
