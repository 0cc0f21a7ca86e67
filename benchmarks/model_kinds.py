"""Five kinds of model, each from its hub name to a saved, reloaded and lowered model, beside its float model.

    python benchmarks/model_kinds.py DATA [--scheme w4a16] [--models whisper vit minilm flan-t5 gpt2]

DATA holds wikitext2/{calibration,eval}.txt, sst2/dev.tsv and imagenet/{calibration,eval}.tar. SST-2's even rows
calibrate and its odd rows evaluate. The speech is synthetic: espeak-ng, which must be installed, reads those rows.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from torch import nn

import fxquant as fq
from fxquant.api.named_models import open_model, open_reference
from fxquant.cli import main, tables
from fxquant.data.answers import answer
from fxquant.data.dataloader import read_batches
from fxquant.data.preprocessing import Inputs, Preprocessor
from fxquant.data.reading import read_samples
from fxquant.data.samples import spread
from fxquant.evaluation.cost import weight_bytes
from fxquant.evaluation.metrics import word_error_rate


class Case(NamedTuple):
    name: str
    calibration: int  # samples
    evaluation: int


CASES = {
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", 128, 200),
    "whisper": Case("openai/whisper-tiny", 8, 16),
    "flan-t5": Case("google/flan-t5-small", 32, 24),
    "vit": Case("google/vit-base-patch16-224", 16, 64),
    "gpt2": Case("openai-community/gpt2", 16, 8),
}
WINDOW = 256


def sentences(folder: Path, held_out: bool, count: int) -> list[str]:
    rows = read_samples([folder / "sst2" / "dev.tsv"], "text")
    texts = [re.sub(r" (?=n't|['.,;:!?])", "", row.text) for row in rows[held_out::2]]
    return spread([text for text in texts if re.fullmatch(r"[a-z ,.']{30,150}", text)], count)


def write_source(key: str, folder: Path, place: Path, held_out: bool, count: int) -> Path:
    """The file or folder that a user would pass."""
    part = "eval" if held_out else "calibration"
    if key == "gpt2":
        return folder / "wikitext2" / f"{part}.txt"
    place.mkdir()
    if key == "vit":
        with tarfile.open(folder / "imagenet" / f"{part}.tar") as archive:
            archive.extractall(place, spread(archive.getmembers(), count), filter="data")
    elif key == "whisper":
        for index, text in enumerate(sentences(folder, held_out, count)):
            command = ["espeak-ng", "-v", "en-us", "-s", "150", "-w", str(place / f"{index}.wav"), "--stdin"]
            subprocess.run(command, input=text, text=True, check=True)
    else:
        prompt = "translate English to German: " if key == "flan-t5" else ""
        (place / "lines.txt").write_text(
            "\n".join(prompt + text for text in sentences(folder, held_out, count))
        )
    return place


def spoken_error(
    model: nn.Module, preprocessor: Preprocessor, batches: list[Inputs], spoken: list[str]
) -> float:
    def plain(text: str) -> str:
        return re.sub(r"[^a-z' ]", " ", text.lower())

    tokens = [answer(model, batch, language="en")[0] for batch in batches]
    heard = preprocessor.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return 100 * word_error_rate(list(map(plain, heard)), list(map(plain, spoken)))


def measure(key: str, folder: Path, scheme: str, work: Path) -> None:
    case, output = CASES[key], str(work / "saved")
    calibration = write_source(key, folder, work / "calibration", False, case.calibration)
    command = ["quantize", case.name, "--scheme", scheme, "--calib", str(calibration), "-o", output]
    command += ["--samples", str(case.calibration), "--seq-len", str(WINDOW)]
    print("fxquant", *command, flush=True)
    start = time.process_time()
    main(command, standalone_mode=False)
    print(f"That took {time.process_time() - start:.0f} CPU seconds.")

    named = open_model(output)
    original, lowered, preprocessor = (
        open_reference(named, None).model,
        fq.lower(named.model),
        named.preprocessor,
    )
    source = write_source(key, folder, work / "eval", True, case.evaluation)
    batches = read_batches([source], preprocessor, case.evaluation, WINDOW)
    rows = [tables.size_row(weight_bytes(original), weight_bytes(named.model))]
    rows += tables.quality_rows(fq.evaluate(lowered, batches, original, preprocessor.processor))
    if key == "whisper":
        spoken = sentences(folder, True, case.evaluation)
        errors = [spoken_error(model, preprocessor, batches, spoken) for model in (original, lowered)]
        rows.append(tables.Row("word error rate, %", *errors))
    print(tables.comparison(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", type=Path, help="A new folder in which to leave the saved models.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for key in arguments.models:
            work = (arguments.keep or Path(scratch)) / key
            work.mkdir(parents=True)
            measure(key, arguments.data, arguments.scheme, work)
