from click.testing import CliRunner

from fxquant.cli import main


def run_command(line, code=0):
    """The output of a command line, which must end with this exit code."""
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output
