"""Files that others exported: imported and written back in float, then quantized.

python benchmarks/onnx_input.py DATA distilbert|minilm|piper|resnet
"""

from __future__ import annotations

import argparse
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_common
import torch
import yardstick
from huggingface_hub import hf_hub_download
from onnx_common import Arrays, distance, first_outputs
from onnxruntime import quantization
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import fxquant as fq
from fxquant.frontends import capture
from fxquant.models import as_module

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOKENS, WINDOWS, ROUNDS = 128, 32, 30
# Model-written sentences, in the phonemes that the voice reads. The first four calibrate.
SPEECH = [
    "ðə wˈɛðɚ wʌz kˈoʊld ænd klˈɪɹ ðæt mˈɔːɹnɪŋ.",
    "plˈiːz bɹˈɪŋ ðə jˈɛloʊ fˈoʊldɚ tə maɪ ˈɑːfɪs.",
    "hˌaʊ mˈɛni pˈiːpəl ɑːɹ kˈʌmɪŋ tə dˈɪnɚ tənˈaɪt?",
    "ʃiː ɹˈɛd ðə lˈɛɾɚ twˈaɪs, ænd pˈʊt ɪt ɐwˈeɪ.",
    "ðə tɹˈeɪn lˈiːvz æt sˈɛvən θˈɜːɾi.",
    "wiː wˈɔːkt ɐlˈɔŋ ðə ɹˈɪvɚ ʌntˈɪl ɪt ɡɹˈuː dˈɑːɹk.",
    "kæn juː hˈɪɹ mˌiː nˈaʊ?",
]


def round_trip(source: Path, batches: Sequence[Arrays], folder: Path) -> None:
    module = as_module(capture(source))
    fq.export(module, folder / "again.onnx")
    expected = first_outputs(source, batches)
    imported = max(map(distance, (module(arrays)[0].numpy() for arrays in batches), expected))
    exported = max(map(distance, first_outputs(folder / "again.onnx", batches), expected))
    print(
        f"from ONNX Runtime on the original (relative L2): imported {imported:.1e}, exported {exported:.1e}"
    )


def quantized(source: Path, scheme: str, batches: Sequence[Arrays] | None, folder: Path) -> Path:
    path, start = folder / f"{scheme}.onnx", time.process_time()
    fq.export(fq.quantize(source, scheme, batches), path)
    print(f"{scheme} took {time.process_time() - start:.0f} CPU seconds", flush=True)
    return path


def baseline_source(source: Path, folder: Path) -> Path:
    """onnxruntime.quantization stumbles over the shapes that torch.onnx records for weights."""
    model = onnx.load(source)
    del model.graph.value_info[:]
    onnx.save(model, folder / "bare.onnx")
    return folder / "bare.onnx"


def dynamic_baseline(source: Path, folder: Path) -> Path:
    quantization.quantize_dynamic(source, folder / "dynamic.onnx", per_channel=True, reduce_range=True)
    return folder / "dynamic.onnx"


def encode(tokenizer: Any, texts: Any, names: Sequence[str], **options: Any) -> Arrays:
    encoded = tokenizer(texts, return_tensors="np", return_token_type_ids=True, padding=True, **options)
    return {name: encoded[name].astype("int64") for name in names}


def paragraphs(tokenizer: Any, data: Path, names: Sequence[str]) -> list[Arrays]:
    lines = (data / "wikitext2" / "calibration.txt").read_text(encoding="utf-8").splitlines()
    long = [line for line in lines if len(line.split()) > TOKENS]
    chosen = long[:: len(long) // WINDOWS][:WINDOWS]
    return [encode(tokenizer, line, names, truncation=True, max_length=TOKENS) for line in chosen]


def distilbert(data: Path, folder: Path) -> None:
    names, source = ("input_ids", "attention_mask"), folder / "float.onnx"
    tokenizer, (texts, labels) = AutoTokenizer.from_pretrained(yardstick.ENCODER), yardstick.sentences(data)
    model = AutoModelForSequenceClassification.from_pretrained(yardstick.ENCODER).eval()
    example = {
        name: torch.from_numpy(x)
        for name, x in encode(tokenizer, ["A film.", "Not a good film."], names).items()
    }
    shapes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(model, (), kwargs=example, dynamic_shapes=shapes, verbose=False).save(source)
    batches, calibration = (
        [encode(tokenizer, text, names) for text in texts],
        paragraphs(tokenizer, data, names),
    )
    round_trip(source, [batches[0], encode(tokenizer, texts[:5], names)], folder)
    bare = baseline_source(source, folder)
    onnx_common.quantize_statically(bare, folder / "static.onnx", calibration)
    files = {
        "float": source,
        "onnxruntime.quantization, dynamic": dynamic_baseline(bare, folder),
        "fxquant w8a8-dynamic": quantized(source, "w8a8-dynamic", None, folder),
        "onnxruntime.quantization, static": folder / "static.onnx",
        "fxquant w8a8": quantized(source, "w8a8", calibration, folder),
    }
    onnx_common.compare_classifiers(files, batches, labels.numpy(), calibration[0], ROUNDS)


def minilm(data: Path, folder: Path) -> None:
    names, source = (
        ("input_ids", "attention_mask", "token_type_ids"),
        Path(hf_hub_download(MINILM, "onnx/model.onnx")),
    )
    tokenizer, texts = AutoTokenizer.from_pretrained(MINILM), yardstick.sentences(data)[0]
    batches = [encode(tokenizer, text, names) for text in texts]
    round_trip(source, [batches[0], encode(tokenizer, texts[:5], names)], folder)
    files = {
        "float": source,
        "onnxruntime.quantization, dynamic": dynamic_baseline(source, folder),
        "fxquant w8a8-dynamic": quantized(source, "w8a8-dynamic", None, folder),
    }
    means = {
        name: np.stack([y[0].mean(0) for y in first_outputs(path, batches)]) for name, path in files.items()
    }
    times = onnx_common.latencies(files, paragraphs(tokenizer, data, names)[0], ROUNDS)
    for name, path in files.items():
        cosines = torch.cosine_similarity(torch.from_numpy(means[name]), torch.from_numpy(means["float"]))
        print(
            f"{name:<36}least cosine {cosines.min():.4f}, mean {cosines.mean():.4f}, {times[name]:.1f} ms, "
            f"{path.stat().st_size / 1e6:.1f} MB"
        )


def spectrum(wave: np.ndarray) -> np.ndarray:
    """Decibels in 32 bands over the whole utterance. Waves whose phonemes last differently do not line up."""
    frames = torch.stft(
        torch.from_numpy(wave).flatten(), 1024, window=torch.hann_window(1024), return_complex=True
    )
    return 10 * frames.abs().square().mean(1)[:512].view(32, -1).mean(1).log10().numpy()


def piper(data: Path, folder: Path) -> None:
    source = Path(hf_hub_download(*VOICE))
    table = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_text("utf-8"))[
        "phoneme_id_map"
    ]

    def spoken(text: str, noise: float) -> Arrays:
        ids = [number for phoneme in f"^{text}" for number in (*table[phoneme], *table["_"])] + table["$"]
        scales = np.float32([0.667 * noise, 1, 0.8 * noise])
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}

    calibration, batches = [spoken(text, 1) for text in SPEECH[:4]], [spoken(text, 0) for text in SPEECH[4:]]
    round_trip(source, batches, folder)
    files = {"float": source, "w8a16": quantized(source, "w8a16", None, folder)}
    files["w8a8"] = quantized(source, "w8a8", calibration, folder)
    expected, times = first_outputs(source, batches), onnx_common.latencies(files, batches[0], 2)
    for name, path in files.items():
        pairs = list(zip(first_outputs(path, batches), expected, strict=True))
        length = max(abs(got.size / want.size - 1) for got, want in pairs)
        decibels = max(np.abs(spectrum(got) - spectrum(want)).mean() for got, want in pairs)
        print(
            f"{name:<8}length off by {length:.1%}, spectrum by {decibels:.2f} dB, {times[name]:.0f} ms, "
            f"{path.stat().st_size / 1e6:.1f} MB"
        )


def resnet(data: Path, folder: Path) -> None:
    """Only the round trip; onnx_resnet.py quantizes it."""
    model = AutoModelForImageClassification.from_pretrained(yardstick.CNN).eval()
    images, source = yardstick.images(data / "imagenet" / "calibration.tar")[0], folder / "float.onnx"
    torch.onnx.export(model, (images[:2],), dynamic_shapes=({0: "batch"},), verbose=False).save(source)
    round_trip(source, [{"pixel_values": batch.numpy()} for batch in (images[:1], images[1:6])], folder)


def main() -> None:
    models = {run.__name__: run for run in (distilbert, minilm, piper, resnet)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the yardstick's data folder")
    parser.add_argument("models", nargs="+", choices=list(models))
    parser.add_argument("--keep", type=Path, help="a folder for the ONNX files")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the baselines' advice
    warnings.simplefilter("ignore")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, flush=True)
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            models[name](options.data, folder)


if __name__ == "__main__":
    main()
