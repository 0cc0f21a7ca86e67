"""The command line."""

import click

import fxquant as fq
from fxquant.cli import evaluate, generate, inspecting, options, quantize


@click.group(
    cls=options.Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(fq.__version__)
@options.verbose
def main(verbose: bool) -> None:
    """Quantize text, vision and speech models, run them on fast kernels, and measure what was lost.

    \b
    Examples:
      fxquant quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme w4a16 -o smol
      fxquant generate smol "What is a compiler?"
      fxquant eval smol --data held-out.txt
      fxquant quantize --help
    """


for _command in (quantize.quantize, generate.generate, evaluate.evaluate, *inspecting.COMMANDS):
    main.add_command(_command)
