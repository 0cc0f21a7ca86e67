"""How much of the data is used."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fxquant.data import containers, text
from fxquant.data.reading import quota_for
from fxquant.data.samples import Modality, Reading, check_count, spread
from fxquant.errors import warn

Found = TypeVar("Found")
Numbered = Iterable[tuple[int, object]]  # items, with their places in the data

# How many samples suit each kind of data: (to calibrate, to evaluate).
_COUNTS = {"windows": (32, 8), "text": (128, 64), "images": (32, 32), "sound": (16, 8), "arrays": (128, 64)}
_CHARACTERS_A_TOKEN = 16  # to read; real text has about four
# Data up to this size was picked by its owner, and is used whole.
_MOST_ITEMS, MOST_CHARACTERS = 1024, 1 << 20


@dataclass(frozen=True)
class Amount:
    """What the user asked for: `count` samples of up to `length` tokens."""

    count: int | None = None
    length: int | None = None
    held_out: bool = False
    is_data_set: bool = False  # and so not expected to be used whole

    def __post_init__(self) -> None:
        check_count("samples", self.count, 1)
        check_count("seq_len", self.length, 2)

    @property
    def tokens(self) -> int:
        return self.length or text.LENGTH

    @property
    def characters(self) -> int:
        """To read for one sample."""
        return _CHARACTERS_A_TOKEN * self.tokens

    def of(self, kind: str) -> int:
        """`kind` is a modality, "windows" or "arrays"."""
        return self.count or _COUNTS[kind][self.held_out]

    def held(
        self, items: Iterable[object], kind: str, modality: Modality | None
    ) -> tuple[Sequence[object], int | None]:
        """The items to pick from, and how many samples to pick. None is all."""
        if not isinstance(items, Sequence):
            reading = Reading(samples=self.of(kind), characters=self.of(kind) * self.characters)
            items, is_whole = containers.head(items, quota_for(modality or "images", reading))
            if not is_whole:
                return items, self._part(kind, f"its first {len(items)} items")
        return items, self.of_large(kind) if len(items) > _MOST_ITEMS else self.count

    def of_large(self, kind: str) -> int | None:
        """A list is scored whole, however long: a figure should cover all that it was asked for."""
        return self.count if self.held_out and not self.is_data_set else self._part(kind, "it")

    def _part(self, kind: str, part: str) -> int:
        if not (self.count or self.is_data_set):
            warn(
                f"The data is large, so {self.of(kind)} samples are spread over {part}. Pass samples= for more."
            )
        return self.of(kind)

    def counted(self, found: list[Found]) -> list[Found]:
        if self.count and 0 < len(found) < self.count:
            warn(f"The data has only {len(found)} samples, not {self.count}.")
        return found


def read_enough(
    items: Sequence[object],
    rows: int | None,
    read: Callable[[Numbered], list[Found]],
    is_enough: Callable[[list[Found]], bool],
) -> list[Found]:
    """What `rows` evenly spaced items hold, or more of them if some are empty or short. None is all."""
    while True:
        found = read((place, items[place]) for place in spread(range(len(items)), rows))
        if rows is None or rows >= len(items) or is_enough(found):
            return found
        rows *= 4
