"""Windows of tokens, from text and from the model itself."""

import copy

import pytest
import tokenizers
import torch
import zoo
from command_kit import WORDS, word_tokenizer

import fxquant as fq
from fxquant.data import self_written_windows, token_windows


def framing(frame):
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        frame, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


@pytest.mark.parametrize(("frame", "start"), [("<s> $A", [1]), ("<s> $A </s>", [1]), ("$A </s>", [])])
def test_every_window_starts_as_the_tokenizer_starts_a_text(frame, start):
    size = 6 - len(start)
    windows = token_windows(" ".join(WORDS[: 3 * size]), framing(frame), 3, 6)
    assert [w[0].tolist() for w in windows] == [
        [*start, *range(3 + i * size, 3 + (i + 1) * size)] for i in range(3)
    ]


def test_windows_are_spread_and_as_many_as_fit():
    def starts(count):
        return [int(window[0, 0]) - 3 for window in token_windows(WORDS[:14], word_tokenizer(), count, 4)]

    assert (starts(None), starts(2)) == ([0, 5, 10], [0, 10])
    with pytest.warns(fq.FxQuantWarning, match="3 windows of 4, not 9"):
        assert starts(9) == [0, 5, 10]
    with pytest.raises(fq.ConfigError, match="count is 0"):
        starts(0)


def test_chats_beside_prose():
    tokenizer = word_tokenizer(chat_template="{% for m in messages %}w90 {{ m.content }} {% endfor %}")
    texts = [[{"role": "user", "content": "w1"}], "w5 w6 w7 w8", [{"role": "user", "content": "w2"}]]

    def decoded(count):
        return [tokenizer.decode(window[0]) for window in token_windows(texts, tokenizer, count, 4)]

    assert decoded(None) == ["w90 w1", "w90 w2", "w5 w6 w7 w8"]
    assert decoded(2) == ["w90 w1 w90 w2", "w5 w6 w7 w8"]


def test_a_model_writes_the_same_for_a_seed_and_keeps_its_mode():
    model, tokenizer = copy.deepcopy(zoo.model("llama")).train(), framing("<s> $A")
    first, again, other = (
        torch.cat(self_written_windows(model, tokenizer, 3, 8, seed)) for seed in (1, 1, 2)
    )
    assert first.shape == (3, 8) and torch.equal(first, again) and not torch.equal(first, other)
    assert (first[:, 0] == 1).all() and not torch.isin(first[:, 1:], torch.tensor([0, 2])).any()
    assert model.training
    with pytest.raises(fq.InputError, match="cannot write text"):
        self_written_windows(zoo.model("bert"))
