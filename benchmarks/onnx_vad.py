"""Silero VAD, whose layers lie in an If with a branch for each sample rate, quantized and compared with float.

pip download --no-deps silero-vad
apt-get download codec2-examples pocketsphinx-testdata && for deb in *.deb; do dpkg -x $deb audio; done
python benchmarks/onnx_vad.py silero_vad-*.whl audio
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_common
from onnx_common import Arrays, onnxruntime

import fxquant as fq

MODEL = "silero_vad/data/silero_vad.onnx"
RATES, THRESHOLD = (16000, 8000), 0.5
NOISE_LEVELS = (0.003, 0.3, 1.0)  # beside the speech's: 50, 10 and 0 dB below it
WAV_HEADER, BATCH = 44, 256
Recording = tuple[np.ndarray, int]  # with its sample rate


def read(path: Path, rate: int) -> Recording:
    return np.fromfile(path, "<i2", offset=WAV_HEADER if path.suffix == ".wav" else 0) / 2**15, rate


def calibration_speech(audio: Path) -> list[Recording]:
    folder = audio / "usr/share/codec2"
    narrow = [folder / "wav" / f"{name}.wav" for name in ("big_dog", "forig", "hts1a", "hts2a", "morig")]
    return [read(folder / "raw/speech_orig_16k.wav", 16000), *(read(path, 8000) for path in narrow)]


def held_out_speech(audio: Path) -> list[Recording]:
    folder = audio / "usr/share/pocketsphinx/test/data"
    return [read(path, 16000) for path in sorted([*folder.glob("*/*.wav"), *folder.glob("*.raw")])]


def tracks(recordings: Sequence[Recording], rate: int, seed: int) -> np.ndarray:
    """The recordings, with a second's pause after each. There is a row for each level of white noise."""
    parts = [np.fft.irfft(np.fft.rfft(x), len(x) * rate // own) * rate / own for x, own in recordings]
    track = np.concatenate([np.pad(part, (0, rate)) for part in parts])
    noise = np.random.default_rng(seed).normal(0, np.concatenate(parts).std(), len(track))
    return np.float32([(track + level * noise).clip(-1, 1) for level in NOISE_LEVELS])


def stream(
    session: onnxruntime.InferenceSession, rows: np.ndarray, rate: int
) -> Iterator[tuple[Arrays, np.ndarray]]:
    """The inputs and the chance of speech for each 32 ms. The model keeps its own state, so errors can add up."""
    step, context = rate * 32 // 1000, rate * 4 // 1000
    rows, state = np.pad(rows, ((0, 0), (context, 0))), np.zeros((2, len(rows), 128), "float32")
    for end in range(context + step, rows.shape[1], step):
        arrays = {"input": rows[:, end - step - context : end], "state": state, "sr": np.array(rate)}
        chance, state = session.run(None, arrays)
        yield arrays, chance


def calibration_batches(source: Path, recordings: Sequence[Recording]) -> list[Arrays]:
    """Steps with the float model's states, at both rates, so that both branches are reached."""
    session, batches = onnx_common.open_session(source), []
    for rate in RATES:
        steps = [arrays for arrays, _ in stream(session, tracks(recordings, rate, seed=0), rate)]
        count = len(steps) * len(NOISE_LEVELS) // BATCH
        for part in (steps[start::count] for start in range(count)):
            inputs, states = ([arrays[name] for arrays in part] for name in ("input", "state"))
            batches.append(part[0] | {"input": np.concatenate(inputs), "state": np.concatenate(states, 1)})
    return batches


def chances(path: Path, recordings: Sequence[Recording]) -> np.ndarray:
    """[rate and level of noise, step]"""
    session = onnx_common.open_session(path)
    runs = (stream(session, tracks(recordings, rate, seed=1), rate) for rate in RATES)
    return np.concatenate([np.hstack([chance for _, chance in run]) for run in runs])


def compare(files: dict[str, Path], recordings: Sequence[Recording]) -> None:
    """Prints a row for each file. The first is the float model."""
    found = {name: chances(path, recordings) for name, path in files.items()}
    exact, session = found["float"], onnx_common.open_session(files["float"])
    timed, _ = next(
        itertools.islice(stream(session, tracks(recordings, RATES[0], 1)[:1], RATES[0]), 50, None)
    )
    times = onnx_common.latencies(files, timed, rounds=100)
    print(f"{exact.size} decisions, of which float takes {np.mean(exact > THRESHOLD):.0%} for speech")
    print(f"{'':<14}{'MB':>6}{'agree':>9}{'worst track':>13}{'mean change':>13}{'ms':>7}")
    for name, path in files.items():
        agree = ((found[name] > THRESHOLD) == (exact > THRESHOLD)).mean(1)
        print(
            f"{name:<14}{path.stat().st_size / 1e6:>6.2f}{agree.mean():>9.2%}{agree.min():>13.2%}"
            f"{np.abs(found[name] - exact).mean():>13.4f}{times[name]:>7.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("audio", type=Path, help="the folder into which the two packages were unpacked")
    parser.add_argument("--schemes", nargs="+", default=["w8a16", "w8a8", "w4a16"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(options.wheel) as wheel:
        files = {"float": Path(wheel.extract(MODEL, scratch))}
        batches = calibration_batches(files["float"], calibration_speech(options.audio))
        for scheme in options.schemes:
            files[scheme] = Path(scratch) / f"{scheme}.onnx"
            fq.export(fq.quantize(files["float"], scheme, batches), files[scheme])
        compare(files, held_out_speech(options.audio))


if __name__ == "__main__":
    main()
