"""The command line."""

import click

import fxquant as fq
from fxquant.cli import evaluate, generate, inspecting, quantize


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(fq.__version__)
def main() -> None:
    """Quantize language models, run them on fast kernels, and measure what was lost."""


for _command in (quantize.quantize, generate.generate, evaluate.evaluate, *inspecting.COMMANDS):
    main.add_command(_command)
