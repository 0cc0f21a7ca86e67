"""The main job from end to end, with no warning. CI runs this on the oldest versions too."""

import warnings

import torch
import transformers as hf
import zoo

import fxquant as fq


def test_a_decoder_is_quantized_lowered_and_generates_from_its_cache(tmp_path):
    model, ids = zoo.build("llama"), zoo.tokens(1, 6)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantized = fq.quantize(model, fq.preset("w4a16", group_size=32))
        fq.save(quantized, tmp_path / "saved")
        lowered = fq.lower(fq.load(tmp_path / "saved"), round_activations=False)
        lengths = []
        quantized.register_forward_pre_hook(
            lambda _, __, kwargs: lengths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
        )
        tokens = quantized.generate(ids, **options)
        assert torch.equal(lowered.generate(ids, **options), tokens)
    assert lengths == [6] + [1] * 7
    assert torch.equal(quantized.generate(ids, use_cache=False, **options), tokens)
    assert "simulation" not in {event.outcome for event in fq.inspect(lowered).events}


def test_a_checkpoint_and_an_onnx_file_pass_their_checks(tmp_path):
    config = fq.preset("w8a16", target="compressed-tensors")
    quantized, ids = fq.quantize(zoo.model("llama"), config), zoo.tokens()
    fq.export(quantized, tmp_path / "out", "compressed-tensors")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert zoo.distance(zoo.logits(theirs, ids), zoo.logits(quantized, ids)) < 1e-5
    assert fq.export(quantized, tmp_path / "model.onnx", round_activations=False).check.error < 1e-5
