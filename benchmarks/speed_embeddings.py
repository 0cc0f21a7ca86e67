"""A sentence-transformers model at w8a8-dynamic, lowered: `encode` on strings against float, in speed and cosine.

    python benchmarks/speed_embeddings.py DATA

Each round has texts of its own, so that lengths are new as they are in use. Tokenizing is timed too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import speed_common as common
import yardstick
from sentence_transformers import SentenceTransformer

import fxquant as fq

ODD_TEXTS = [
    *("", " ", "a", "?", "42", "!!!!!!!!!!!!", "the " * 300, "x" * 2000, "3.14159 2.71828 1.41421"),
    *(
        "https://example.com/a?b=c&d=e#f",
        "for (int i = 0; i < n; i++) { s += a[i]; }",
        "[CLS] [SEP] [MASK] [PAD]",
    ),
    *("Wie spät ist es?", "¿Dónde está la estación?", "Где находится вокзал?", "今日は良い天気ですね。"),
    *("这是一个测试句子。", "مرحبا بالعالم", "नमस्ते दुनिया", "🙂🙂🚀", "\t\n\x00", "ALL CAPS AND SHOUTING"),
]


def encoder(
    model: SentenceTransformer, texts: Sequence[str], count: int, batch: int, vectors: list[np.ndarray]
) -> Callable[[], float]:
    """A contender that encodes the next `count` texts, and keeps their vectors."""
    endless = itertools.cycle(texts)

    def encode() -> None:
        chosen = list(itertools.islice(endless, count))
        # One at a time is how queries come, each with a call of its own.
        vectors.extend(map(model.encode, chosen) if batch == 1 else model.encode(chosen, batch_size=batch))

    return common.timed(encode)


def cosines(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> np.ndarray:
    a, b = np.asarray(ours), np.asarray(theirs)
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("data", help="the data folder that yardstick.py describes")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L12-v2")
    options = parser.parse_args()
    common.start(options)
    model = SentenceTransformer(options.model, device="cpu")
    quantized = fq.quantize(model, "w8a8-dynamic")
    fast = fq.lower(quantized)
    sentences = yardstick.sentences(options.data)[0]
    lines = Path(options.data, "wikitext2", "eval.txt").read_text(encoding="utf-8").splitlines()
    paragraphs = [line.strip() for line in lines if len(line) > 400]

    common.row(
        ["Texts", "Batch", "Float, texts/s", "Lowered, texts/s", "Speed-up", "Least cosine"], header=True
    )
    for kind, texts, batch, count in (
        ("Sentences", sentences, 1, 32),
        ("Sentences", sentences, 32, 128),
        ("Paragraphs", paragraphs, 1, 16),
        ("Paragraphs", paragraphs, 32, 32),
    ):
        ours, theirs = [], []
        contenders = {
            "float": encoder(model, texts, count, batch, theirs),
            "lowered": encoder(fast, texts, count, batch, ours),
        }
        times = common.interleave(contenders, options.rounds)
        rates = [f"{count / common.median(times, name):.0f}" for name in contenders]
        ratio = common.speedup(times, "lowered", "float")
        common.row([kind, batch, *rates, f"{ratio:.2f}x", f"{cosines(ours, theirs).min():.4f}"])

    vectors = fast.encode(ODD_TEXTS)
    least = cosines(vectors, model.encode(ODD_TEXTS)).min()
    print(f"Least cosine on {len(ODD_TEXTS)} empty, repetitive or foreign texts: {least:.4f}")
    fq.save(quantized, options.work / "embeddings")
    again = fq.lower(fq.load(options.work / "embeddings")).encode(ODD_TEXTS)
    print(f"Largest change after saving and loading: {np.abs(again - vectors).max():g}")


if __name__ == "__main__":
    main()
