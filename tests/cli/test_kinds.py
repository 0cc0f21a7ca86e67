"""The commands on encoders, vision, speech and encoder-decoder models, each a tiny random one."""

import json
import re

import kit
import numpy as np
import pytest
import soundfile
import speech_kit
import torch
import transformers as hf
import zoo
from command_kit import WORDS, run_command, word_tokenizer
from PIL import Image

import fxquant as fq
from fxquant.api.named_models import open_float
from fxquant.data.dataloader import read_batches
from fxquant.data.samples import Reading
from fxquant.evaluation.cost import weight_bytes

SMALL = {**zoo.ENCODER, "num_hidden_layers": 1}
SENTENCES = [" ".join(WORDS[row * 7 : row * 8 + 5]) for row in range(4)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return run_command


def saved(model, processor):
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return model.eval()


def figure(table, name):
    return float(re.search(rf"{name} +\S+ +(\S+)", table)[1])


def test_an_encoder_from_a_table_and_from_arrays(run, tmp_path):
    tokenizer = word_tokenizer()
    model = saved(zoo.randomize(hf.BertModel(hf.BertConfig(**SMALL, vocab_size=zoo.VOCAB))), tokenizer)
    (tmp_path / "a.csv").write_text("\n".join(["Id;Text", *(f"1;{text}" for text in SENTENCES)]))
    assert "Reloaded and lowered: " in run(
        "quantize model --scheme w4a8 --algorithms gptq --calib a.csv -o out"
    )
    (tmp_path / "model" / "tokenizer.json").unlink()  # the saved model has its own
    table, quantized = run("eval out --data a.csv --no-lower"), fq.load("out")
    batches = [tokenizer(text, return_tensors="pt") for text in SENTENCES]
    cosines = [
        torch.cosine_similarity(*(m(**b)[0].mean(1) for m in (model, quantized))).item() for b in batches
    ]
    assert (
        figure(table, "cosine, worst") == pytest.approx(min(cosines), abs=1e-4) and "one sample, ms" in table
    )
    np.savez("ids.npz", input_ids=zoo.tokens(3, 6).numpy().astype(np.uint16))
    assert 0.9 < figure(run("eval out --data ids.npz --no-lower --no-speed"), "cosine, mean") <= 1
    assert "neither text nor a label" in run("generate out w1 --no-lower", code=1)
    assert "Give --data with text" in run("eval out", code=2)


def test_a_classifier_of_images(run, tmp_path):
    config = hf.ViTConfig(
        **SMALL, image_size=16, patch_size=8, id2label=dict(enumerate(["cat", "dog", "eel"]))
    )
    processor = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    saved(zoo.randomize(hf.ViTForImageClassification(config)), processor)
    (tmp_path / "photos" / "pets").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 20, 30, 3), dtype=np.uint8)
    for index, mode in enumerate(("RGB", "L", "RGBA")):
        Image.fromarray(pixels[index]).convert(mode).save(f"photos/pets/{index}.PNG")
    run("quantize model --scheme w8a8 --algorithms none --calib photos -o out")
    expected = fq.load("out")(**processor(Image.fromarray(pixels[0]), return_tensors="pt")).logits.softmax(
        -1
    )[0]
    best = f"{config.id2label[int(expected.argmax())]} {expected.max():.3f}; "
    assert run("generate out photos/pets/0.PNG --no-lower").startswith(best)
    assert figure(run("eval out --data photos --no-speed"), "output SQNR, dB") > 15
    (tmp_path / "a.txt").write_text("w1")
    assert "takes images" in run("quantize model --calib a.txt -o x", code=1)


def test_speech_from_sound_files(run, tmp_path):
    vocabulary = {word: index for index, word in enumerate([*speech_kit.WORDS, *speech_kit.TOKENS])}
    tokenizer = hf.WhisperTokenizer(vocabulary, [], extra_special_tokens=list(speech_kit.TOKENS))
    processor = hf.WhisperProcessor(
        hf.WhisperFeatureExtractor(speech_kit.MEL_BINS, chunk_length=1), tokenizer
    )
    saved(speech_kit.whisper(), processor)
    wave = np.random.default_rng(0).normal(0, 0.1, 12_000).astype(np.float32)
    soundfile.write("short.wav", wave, 16_000, "FLOAT")
    soundfile.write("long.wav", np.tile(wave[:, None], (5, 2)), 44_100)
    run("quantize model --scheme w8a8 --algorithms none --calib *.wav -o out")
    features = processor(wave, sampling_rate=16_000, return_tensors="pt")
    expected = fq.load("out").generate(**features, language="fr", max_new_tokens=5)
    output = run("generate out short.wav --language fr --max-new-tokens 5 --no-lower")
    assert output.strip() == tokenizer.decode(expected[0], skip_special_tokens=True) != ""
    table = run("eval out --data long.wav")
    assert all(row in table for row in ("KL divergence", "words unlike float", "tokens, ms"))


def test_a_decoder_that_does_not_trace_whole(run, tmp_path):
    def refuse(*_):
        raise fq.CaptureError("It does not trace.")

    config = hf.LlamaConfig(**{**zoo.DECODER, "num_hidden_layers": 1, "vocab_size": zoo.VOCAB})
    saved(zoo.randomize(hf.LlamaForCausalLM(config)), word_tokenizer())
    (tmp_path / "a.txt").write_text("\n".join(SENTENCES))
    with kit.tracing_gives(refuse):
        output = run("quantize model --scheme w8a16 --algorithms none -o out")
    loaded = fq.load("out")
    kernels = [layer for layer in fq.inspect(fq.lower(loaded)).layers if layer.runs_on == "kernel"]
    assert isinstance(loaded, hf.LlamaForCausalLM) and f"lowered: {len(kernels)} layers" in output
    assert weight_bytes(loaded) == pytest.approx(fq.inspect(loaded).nbytes, rel=0.01)
    expected = word_tokenizer().decode(loaded.generate(torch.tensor([[8]]), max_new_tokens=3)[0])
    assert run("generate out w5 --max-new-tokens 3 --no-lower").strip() == expected
    data = "--data a.txt --samples 2 --seq-len 8"
    assert figure(run(f"eval out {data}"), "KL divergence") < 0.01
    assert "KL divergence" in run(f"inspect out {data}")


def test_two_towers_take_arrays(run):
    towers = {"text_config": {**SMALL, "vocab_size": zoo.VOCAB, "eos_token_id": 2}}
    towers["vision_config"] = {**SMALL, "image_size": 32, "patch_size": 16}
    model = saved(zoo.randomize(hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=32))), word_tokenizer())
    np.savez("a.npz", input_ids=zoo.tokens(3, 6), pixel_values=zoo.images(3)[0])
    assert "Reloaded and lowered" in run(
        "quantize model --scheme w8a16 --algorithms none --calib a.npz -o out"
    )
    assert figure(run("eval out --data a.npz"), "weights, MB") < 0.6 * weight_bytes(model) / 1e6
    ranking = run("inspect out --data a.npz --all-layers")
    assert "text_model" in ranking and "vision_model" in ranking


def test_chats_go_through_the_template_and_start_their_windows(run, tmp_path):
    template = (
        "{% for m in messages %}{{ 'w90' if m.role == 'user' else 'w91' }} {{ m.content }} </s> {% endfor %}"
    )
    saved(zoo.model("llama"), word_tokenizer(chat_template=template))
    chats = [[{"from": "human", "value": f"w{i}"}, {"from": "gpt", "value": "w7 w8"}] for i in range(4)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"conversations": chat}) for chat in chats))
    named = open_float("model")
    batches = read_batches(["a.jsonl"], named.preprocessor, 2, 9)
    assert [named.preprocessor.tokenizer.decode(batch["input_ids"][0]) for batch in batches] == [
        "w90 w0 </s> w91 w7 w8 </s> w90 w1",
        "w90 w2 </s> w91 w7 w8 </s> w90 w3",
    ]
    assert "model" not in vars(named)  # no weights were read


def test_the_template_gets_the_whole_row(run, tmp_path):
    template = (
        "{{ tools[0].function.name }} {{ mood }} {% for m in messages %}{{ m.reasoning_content }} {{ m.tool_call_id }} "
        "{{ m.name }} {{ m.tool_calls[0].id if m.tool_calls }} {{ m.content }} {% endfor %}{{ eos_token }}"
    )
    saved(zoo.model("llama"), word_tokenizer(chat_template=template))
    messages = [
        {"role": "assistant", "reasoning_content": "w3", "tool_calls": [{"id": "w4"}]},
        {"role": "tool", "tool_call_id": "w5", "name": "w6", "content": "w7"},
    ]
    tools = json.dumps([{"type": "function", "function": {"name": "w1"}}])
    row = {"messages": messages, "tools": tools, "mood": "w2", "chat_template": "w9 w9", "eos_token": "w9"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    named = open_float("model")
    (batch,) = read_batches(["a.jsonl"], named.preprocessor, 1)
    assert named.preprocessor.tokenizer.decode(batch["input_ids"][0]) == "w1 w2 w3 w4 w5 w6 w7 </s>"


def test_two_columns_are_a_classifiers_pair(run, tmp_path):
    tokenizer = word_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    saved(zoo.model("bert"), tokenizer)
    (tmp_path / "a.csv").write_text("query,passage\nw1 w2,w3\n")
    (batch,) = read_batches(
        ["a.csv"], open_float("model").preprocessor, reading=Reading(("query", "passage"))
    )
    assert batch["token_type_ids"].tolist() == [[0, 0, 1]] and batch["input_ids"].tolist() == [[4, 5, 6]]


def test_raw_images_in_arrays_go_through_the_processor(run):
    processor = hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    saved(zoo.model("vit"), processor)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), dtype=np.uint8)
    expected = processor(list(map(Image.fromarray, pixels)), return_tensors="pt").pixel_values
    for array in (pixels, pixels.transpose(0, 3, 1, 2), pixels.astype(np.float32), expected.numpy()):
        np.save("a.npy", array)
        batches = read_batches(["a.npy"], open_float("model").preprocessor)
        assert torch.equal(torch.cat([batch["pixel_values"] for batch in batches]), expected)


def test_a_models_own_code_runs_only_when_trusted(run, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "own.py").write_text("open('ran', 'w').close()")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in run("quantize model -o x", code=1) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "quantise m",
        "quantize",
        "eval m --samples 0",
        "quantize m -o x --samples 1000000000",
        "eval m --seq-len 9999999999",
        "eval m --samples 99999 --seq-len 99999",
        "generate m --tempreature 1",
    ],
)
def test_misuse_takes_two_lines(run, line):
    lines = run(line, code=2).splitlines()
    assert len(lines) == 2 and lines[0].startswith("Error: ") and "--help" in lines[1]


def test_an_unexpected_error_is_one_line_unless_verbose(run, monkeypatch):
    monkeypatch.setattr("fxquant.api.named_models.is_saved_model", lambda *_: {}["\x1b[2Jboom"])
    assert re.fullmatch(r"Error: KeyError: .*boom.*--verbose.*\n", run("generate m hello", code=1))
    for line in ("generate m hello --verbose", "--verbose generate m hello"):
        with pytest.raises(KeyError):
            run(line)


@pytest.mark.parametrize("command", ["", "quantize", "generate", "eval"])
def test_help_has_examples(run, command):
    assert re.search(rf"Examples:\n +fxquant {command}", run(f"{command} --help"))
