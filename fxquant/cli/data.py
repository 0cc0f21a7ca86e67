"""The options that choose data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import click

from fxquant.api.data import written_batches
from fxquant.api.named_models import NamedModel, onnx_batches
from fxquant.cli import options
from fxquant.data import dataloader, own_text
from fxquant.data.amounts import Amount
from fxquant.data.answers import with_answer
from fxquant.data.preprocessing import Inputs
from fxquant.data.samples import Reading
from fxquant.data.text import LENGTH
from fxquant.runs.progress import progress

_SOURCES_HELP = "Text, a table, chats, images, sound, .npy/.npz, a folder of these, a hub data set, or self."
_MOST_SAMPLES, _LONGEST, _MOST_TOKENS = 100_000, 1 << 20, 100_000_000
_OPTIONS = (
    click.option(
        "--samples",
        type=click.IntRange(1, _MOST_SAMPLES),
        help="How many windows, texts, images or clips to use.  [default: what suits the model]",
    ),
    click.option(
        "--seq-len",
        type=click.IntRange(2, _LONGEST),
        help=f"The most tokens in a sample.  [default: {LENGTH}]",
    ),
    click.option(
        "--column",
        multiple=True,
        help="The table's column to read. Several are joined, or are a classifier's pair.",
    ),
    click.option("--split", help="The hub data set's split.  [default: train, or for eval validation]"),
    click.option("--encoding", help="Of text that is not Unicode, such as gbk."),
)


@dataclass(frozen=True)
class DataOptions:
    sources: tuple[str, ...]
    samples: int | None
    seq_len: int | None
    column: tuple[str, ...]
    split: str | None
    encoding: str | None
    held_out: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if (tokens := (self.samples or 1) * (self.seq_len or LENGTH)) > _MOST_TOKENS:
            raise click.UsageError(
                f"--samples times --seq-len is {tokens:,} tokens, and the limit is {_MOST_TOKENS:,}. "
                "A few hundred thousand are plenty."
            )

    @property
    def amount(self) -> Amount:
        return Amount(self.samples, self.seq_len, self.held_out)

    def count(self, kind: str) -> int:
        return self.amount.of(kind)

    @property
    def asks_for_own_text(self) -> bool:
        return own_text.SELF in self.sources

    def batches(self, named: NamedModel, *, may_mix: bool = False) -> list[Inputs]:
        """Those of all sources but the model's own text. It reads no weights."""
        if self.asks_for_own_text:
            own_text.check_writer(named.traits)
        if not (read := [source for source in self.sources if source != own_text.SELF]):
            return []
        if self.asks_for_own_text and not may_mix:
            raise click.UsageError("Only the --calib of `fxquant quantize` takes self beside other sources.")
        reading = Reading(self.column, self.split, self.encoding, self.held_out)
        return dataloader.read_batches(read, named.preprocessor, self.samples, self.seq_len, reading)

    def onnx_batches(self, path: str) -> list[Inputs]:
        return onnx_batches(path, self.sources, self.count("arrays")) if self.sources else []

    def own_text(self, original: NamedModel, seed: int) -> list[Inputs]:
        note_own_text(self.count("windows"), original.preprocessor.fitting_length(self.amount.tokens))
        return written_batches(original.model, original.preprocessor, self.amount, seed)


class HeldOutOptions(DataOptions):
    held_out = True

    def batches_to_compare(self, named: NamedModel, original: NamedModel) -> list[Inputs]:
        """Only a language model can do with none."""
        if not self.sources and not named.traits.is_causal_lm:
            raise click.UsageError(
                f"Give --data with {named.preprocessor.modality} to compare the models on."
            )
        return answered(original, self.batches(named))


def data_options(kind: type[DataOptions], *flags: str) -> options.Decorator:
    """The command gets them as `data`. `flags` are those of the sources."""
    sources = click.option(*flags, "sources", multiple=True, metavar="SOURCE", help=_SOURCES_HELP)
    return options.grouped("data", kind, sources, *_OPTIONS)


def answered(original: NamedModel, batches: Sequence[Inputs]) -> list[Inputs]:
    """For an encoder-decoder model, the batches with the float model's answers."""
    if not original.traits.is_seq2seq:
        return list(batches)
    return [with_answer(original.model, batch) for batch in progress(batches, "Answering")]


def note_own_text(count: int, length: int) -> None:
    options.note(f"No data was given, so the float model writes {count} windows of {length} tokens.")
