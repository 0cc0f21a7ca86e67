"""The command line."""

from fxquant.cli.commands import main

__all__ = ["main"]
