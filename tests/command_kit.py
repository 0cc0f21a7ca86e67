import tokenizers
import transformers
import zoo
from click.testing import CliRunner

from fxquant.cli import main

WORDS = [f"w{index}" for index in range(zoo.VOCAB - 3)]


def word_tokenizer(**options):
    """For the zoo's models: the word wN is the token N + 3."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", **options
    )


def run_command(line, code=0):
    """The output of a command line, which must end with this exit code."""
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output
