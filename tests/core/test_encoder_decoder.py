"""generate() of encoder-decoder models. The reference is transformers' own, on the same weights."""

import copy

import kit
import pytest
import speech_kit
import torch
import transformers as hf
import zoo

import fxquant as fq
from fxquant.frontends import capture
from fxquant.models import as_module

SEARCHES = [
    {},
    {"num_beams": 3, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 5},
    {"use_cache": False},
]


def padded():
    ids, mask = zoo.tokens(3, 9), torch.ones(3, 9, dtype=torch.int64)
    ids[1, 5:] = mask[1, 5:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **options)


def scores(model, inputs, **options):
    output = generate(model, inputs, return_dict_in_generate=True, output_logits=True, **options)
    return output.sequences, torch.stack(output.logits, dim=1)


@pytest.fixture(scope="module")
def t5():
    return as_module(kit._captured("t5").copy())


@pytest.fixture(scope="module")
def whisper():
    model = speech_kit.whisper()
    return model, capture(model, {"input_features": speech_kit.features()})


@pytest.mark.parametrize("search", SEARCHES)
def test_t5_generates_as_transformers_does(t5, search):
    ours, theirs = (scores(m, padded(), max_new_tokens=20, **search) for m in (t5, zoo.model("t5")))
    assert torch.equal(ours[0], theirs[0]) and zoo.distance(ours[1], theirs[1]) < 1e-4


def test_the_encoder_runs_once_and_each_step_reads_one_token(t5, monkeypatch):
    shapes = {"encoder": [], "step": []}
    for name, seen in shapes.items():
        stage = getattr(t5.stages, name)

        def run(inputs, seen=seen, run=stage.run_graph):
            seen.append(tuple(inputs[0].shape))
            return run(inputs)

        monkeypatch.setattr(stage, "run_graph", run)
    t5.generate(**padded(), max_new_tokens=5, min_new_tokens=5)
    assert shapes == {"encoder": [(3, 9)], "step": [(3, 1)] * 5}


def test_labels_give_the_loss_and_unknown_arguments_are_refused(t5):
    labels = zoo.tokens(3, 6, seed=5)
    labels[0, 4:] = -100
    expected = zoo.model("t5")(**padded(), labels=labels).loss.item()
    assert t5(**padded(), labels=labels).loss.item() == pytest.approx(expected, rel=1e-5)
    for extra in ({"output_attentions": True}, {"max_new_token": 3}):
        with pytest.raises(fq.InputError, match=next(iter(extra))):
            t5.generate(**padded(), **extra)


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8"])
def test_saved_and_lowered_t5_steps_agree_with_the_whole_graph(scheme, tmp_path):
    quantized = kit.quantize("t5", kit.plain(scheme), [padded()])  # the decoder's tokens are its own answer
    fq.save(quantized, tmp_path)
    lowered = copy.deepcopy(fq.lower(fq.load(tmp_path), round_activations=False))
    assert not kit.events(lowered, outcome="simulation") and len(kit.events(lowered, outcome="kernel")) > 30
    tolerance = 1e-4 if scheme == "w8a16" else 0.05
    for model in (quantized, lowered):
        ids, logits = scores(model, padded(), max_new_tokens=12, do_sample=True)
        whole = {**padded(), "decoder_input_ids": ids[:, :-1]}
        assert zoo.distance(logits, zoo.logits(quantized, whole)) < tolerance
    assert zoo.error(lowered, quantized, whole) < tolerance
    if scheme == "w8a16":
        assert torch.equal(
            *(generate(m, padded(), num_beams=3, max_new_tokens=8) for m in (lowered, quantized))
        )


@pytest.mark.parametrize(
    ("frames", "options"),
    [
        (100, {}),
        (100, {"language": "french", "task": "translate"}),
        (100, {"language": ["en", "fr"], "num_beams": 2}),
        (100, {"language": "en", "prompt_ids": torch.tensor([86, 3, 4])}),
        (230, {"language": "en", "return_timestamps": True, "attention_mask": torch.ones(2, 230).long()}),
    ],
)
def test_whisper_keeps_its_own_generate(whisper, frames, options):
    model, program = whisper
    inputs = {"input_features": speech_kit.features(2, frames)}
    assert torch.equal(
        generate(as_module(program.copy()), inputs, **options), generate(model, inputs, **options)
    )


def test_whisper_after_saving_and_lowering(whisper, tmp_path):
    model, program = whisper
    with kit.tracing_gives(lambda *_: program):
        quantized = fq.quantize(model, kit.plain("w8a16"), example_inputs=speech_kit.features())
    fq.save(quantized, tmp_path)
    lowered, inputs = (
        fq.lower(fq.load(tmp_path), round_activations=False),
        {"input_features": speech_kit.features(3)},
    )
    ids, logits = scores(lowered, inputs, language="fr", force_unique_generate_call=True)
    assert ids[0, :2].tolist() == [speech_kit.START, speech_kit.TOKENS["<|fr|>"]]
    expected = zoo.logits(quantized, {**inputs, "decoder_input_ids": ids[:, :-1]})[:, 3:]
    assert zoo.distance(logits, expected) < 1e-3


def test_a_decoder_that_mixes_positions_is_recomputed_with_a_warning():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    fields = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=zoo.VOCAB, d_model=16, **fields)).eval()
    model.model.decoder.layernorm_embedding.register_forward_hook(lambda module, args, x: x.cumsum(dim=1))
    with pytest.warns(fq.FxQuantWarning, match="cumsum.* may mix positions"):
        ours = scores(as_module(capture(model)), padded(), max_new_tokens=6)
    theirs = scores(model, padded(), max_new_tokens=6, use_cache=False)
    assert zoo.distance(ours[1], theirs[1]) < 1e-4


def test_a_convolution_over_80_mel_bins_runs_on_a_kernel():
    x = torch.randn(2, 80, 9)
    quantized = fq.quantize(torch.nn.Conv1d(80, 8, 3), kit.plain("w4a16", group_size=64), example_inputs=x)
    lowered = fq.lower(quantized, round_activations=False)
    assert kit.events(lowered, outcome="kernel") and zoo.error(lowered, quantized, x) < 1e-5


def test_generation_without_a_c_compiler(monkeypatch):
    quantized = kit.quantize("t5", kit.plain("w8a16"), [padded()])
    monkeypatch.setattr("fxquant.kernels.build.library", lambda: None)
    lowered = fq.lower(quantized, round_activations=False)
    ours, theirs = (scores(model, padded(), max_new_tokens=4)[1] for model in (lowered, quantized))
    assert zoo.distance(ours, theirs) < 1e-3


def test_a_prepared_model_generates_as_the_float_one():
    prepared = fq.prepare(zoo.model("t5"), kit.plain("w8a8"), padded())
    ours, theirs = (generate(model, padded(), max_new_tokens=6) for model in (prepared, zoo.model("t5")))
    assert torch.equal(ours, theirs)
