"""fxquant inspect."""

from __future__ import annotations

from pathlib import Path

import click

import fxquant as fq
from fxquant.cli import options


@click.command("inspect")
@click.argument("model", type=click.Path(path_type=Path))
@options.reported
def inspect_model(model: Path) -> None:
    """Show what is quantized in the saved MODEL, and what was left alone and why."""
    click.echo(fq.inspect(fq.load(model)))


COMMANDS = (inspect_model,)
