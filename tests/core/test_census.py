"""Types that each need something of their own from the capture, through the steps of benchmarks/census.py."""

import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf

import fxquant as fq

HOLDING = {
    "roberta": "positions that count from the padding's id",
    "moshi": "a window that only its cache applies",
    "doge": "a choice of tokens that short texts skip",
    "deepseek_v4": "indexes with several sizes of groups, and positions that skip padding",
    "qwen4": "blocks with an index, and a mask that counts tokens",
    "qwen3_5": "blocks with a recurrence",
    "gemma4": "a text model that takes logits_to_keep",
    "nemotron_h_omni": "layers with no state before those with one",
    "blip-2": "a decoder inside a model that needs a picture",
    "kosmos-2.5": "a decoder that takes only dense positions",
    "granite4_vision": "a decoder that starts no cache by itself",
    "t5gemma2": "one attention over the decoder's tokens and the encoder's",
}
IN_PYTHON = {
    "rwkv": "a flag that says that its weights are rescaled",
    "xlnet": "a generate() that adds tokens",
    "recurrent_gemma": "a mask that is sized by the first layer with a window",
}


@pytest.fixture
def census(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    with mock.patch.dict(os.environ):
        return importlib.import_module("census")


@pytest.mark.parametrize("name", HOLDING | IN_PYTHON)
def test_a_type_gives_the_float_models_logits(census, name):
    if name not in census.TYPES:
        pytest.skip("this transformers lacks it")
    trial = census.Trial(name, lambda _: None, is_strict=name in HOLDING)
    trial.run()
    assert trial.result.step == census.HOLDS and trial.result.quantized > 0


def test_a_wrong_step_does_not_hold(census, monkeypatch):
    load = fq.load

    def wrong(folder):
        model = load(folder)
        model.register_forward_hook(lambda _, args, output: setattr(output, "logits", output.logits * 1.01))
        return model

    monkeypatch.setattr(fq, "load", wrong)
    trial = census.Trial("llama", lambda _: None)
    with pytest.raises(AssertionError, match="differ from the float model's by 0.01"):
        trial.run()
    assert trial.result.step == "save and load"


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_that_rescales_its_weights_at_its_first_call_does_so_once(mode):
    def build():
        torch.manual_seed(0)
        config = hf.RwkvConfig(vocab_size=100, hidden_size=32, num_hidden_layers=3, rescale_every=1)
        model = hf.RwkvForCausalLM(config).eval()
        for weight in model.parameters():
            weight.normal_(0, 0.2)
        return model

    with mode():
        model, ids = build(), torch.randint(100, (2, 7))
        expected = build()(ids).logits
        quantized = fq.quantize(model, fq.preset("w8a16", algorithms=[]), example_inputs={"input_ids": ids})
        assert torch.equal(model(ids).logits, expected)
        assert (quantized(ids).logits - expected).norm() < 0.02 * expected.norm()
