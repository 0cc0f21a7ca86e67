"""The command line on chats with pictures and sound."""

import json

import data_kit
import numpy as np
import pytest
import soundfile
import torch
from command_kit import run_command
from docs_kit import run_page
from multimodal_kit import generation_error

import fxquant as fq

WAVE = np.random.default_rng(0).normal(0, 0.1, 9000).astype(np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for index in range(2):
        data_kit.PICTURES[index].save(f"photos/{index}.png")
    soundfile.write("a.wav", WAVE, 16_000, subtype="FLOAT")


def saved(model, processor):
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return model.eval(), processor


@torch.no_grad()
def answer(model, processor, *parts):
    """As transformers' manual does it."""
    chat = [{"role": "user", "content": list(parts)}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True).strip()


def generated(line):
    return run_command(f"generate {line} --max-new-tokens 6").strip()


def test_pictures():
    model, processor = data_kit.llava()
    processor.chat_template += "{% if add_generation_prompt %}w91 {% endif %}"
    saved(model, processor)
    rows = [{"question": text, "answer": "w7 w8", "image": "photos/0.png"} for text in data_kit.TEXTS[:2]]
    with open("chats.jsonl", "w") as file:
        file.write("\n".join(map(json.dumps, rows)))
    assert "a tower, with" in run_command("quantize model --tower w8a16 --calib chats.jsonl -o out")
    loaded, words = fq.load("out"), {"type": "text", "text": "w4"}
    first, second = ({"type": "image", "image": picture} for picture in data_kit.PICTURES[:2])
    answers = [answer(loaded, processor, picture, words) for picture in (first, second)]
    assert answers[0] != answers[1]
    assert generated("out w4 --image photos/0.png --no-lower") == answers[0]
    assert generated("out photos/1.png -p w4 --no-lower") == answers[1]
    assert generated("out w4 --image photos --no-lower").split("\n") == [
        f"photos/{index}.png: {text}" for index, text in enumerate(answers)
    ]
    both = answer(fq.lower(loaded), processor, first, second, words)
    assert generated("out w4 --image photos/0.png --image photos/1.png") == both
    assert "a recording, which model does not take" in run_command("generate model w4 --audio a.wav", 1)
    assert "missing.png" in run_command("generate model w4 --image missing.png", 1)
    assert "prompt once" in run_command("generate model w4 -p w5", 2)


def test_sound():
    _, processor = saved(*data_kit.listening_model())
    with open("chats.jsonl", "w") as file:
        json.dump({"question": "w3 w4", "answer": "w7 w8", "audio": "a.wav"}, file)
    assert "a tower, in float" in run_command("quantize model --calib chats.jsonl -o out")
    parts = {"type": "audio", "audio": WAVE}, {"type": "text", "text": "w4"}
    assert generated("out w4 --audio a.wav") == answer(fq.lower(fq.load("out")), processor, *parts) != ""


def test_a_model_of_images_takes_the_option_too():
    saved(*data_kit.vit())
    assert generated("model --image photos/0.png") == generated("model photos/0.png")


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
def test_the_manuals_example():
    model, _ = saved(*data_kit.llava())
    data_kit.PICTURES[0].save("cat.jpg")
    with open("chats.jsonl", "w") as file:
        json.dump({"question": "w3 w4", "answer": "w7 w8", "image": "cat.jpg"}, file)
    names = run_page("docs/multimodal.md", [("HuggingFaceTB/SmolVLM-256M-Instruct", "model")])
    assert names["tokens"].shape[1] > names["inputs"]["input_ids"].shape[1]
    assert 0 < generation_error(names["fast"], model, names["inputs"]) < 0.15
