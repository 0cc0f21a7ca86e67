"""Scores for models whose users read something other than each top label: an order, or spans of text."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor


class Orders:
    """A reranker's scores, by query. Where no query has two texts, all samples count as one list."""

    def __init__(self) -> None:
        self.lists: dict[Hashable, list[tuple[float, float]]] = collections.defaultdict(list)

    def add(self, ours: Tensor, theirs: Tensor, ids: Tensor | None, real: Tensor | None) -> None:
        """A pair ends in the token that also ends its query."""
        for row, scores in enumerate(zip(theirs.flatten().tolist(), ours.flatten().tolist(), strict=True)):
            tokens = (
                [0]
                if ids is None
                else (ids[row] if real is None else ids[row, real[row].to(ids.device)]).tolist()
            )
            self.lists[tuple(tokens[: tokens.index(tokens[-1])] if tokens else ())].append(scores)

    def figures(self) -> dict[str, float]:
        lists = [own for own in self.lists.values() if len(own) > 1]
        counts = list(map(_pair_counts, lists or [list(itertools.chain(*self.lists.values()))]))
        if not (pairs := sum(total for _, total in counts)):
            return {}
        figures = {"order_agreement": sum(alike for alike, _ in counts) / pairs}
        if lists:
            firsts = (max(own)[0] == max(own, key=lambda pair: (pair[1], -pair[0]))[0] for own in lists)
            figures["top1_agreement"] = sum(firsts) / len(lists)
        return figures


def _pair_counts(scores: Sequence[tuple[float, float]]) -> tuple[int, int]:
    """Of the pairs that the first scores tell apart: (those that the second order alike, all)."""
    lower, alike, total = list[float](), 0, 0
    for _, tied in itertools.groupby(sorted(scores), key=lambda pair: pair[0]):
        ours = [got for _, got in tied]
        alike += sum(bisect.bisect_left(lower, got) for got in ours)
        total += len(lower) * len(ours)
        for got in ours:
            bisect.insort(lower, got)
    return alike, total


class Entities:
    """A token classifier's spans, with the reference's as the truth."""

    def __init__(self, labels: Mapping[int, str]) -> None:
        self.labels, self.common, self.found = labels, 0, 0

    def add(self, ours: Tensor, theirs: Tensor, real: Tensor | None) -> None:
        for row in range(len(ours)):
            choices = (
                x[row].argmax(-1) if real is None else x[row, real[row]].argmax(-1) for x in (ours, theirs)
            )
            got, wanted = (spans([self.labels[index] for index in own.tolist()]) for own in choices)
            self.common += len(got & wanted)
            self.found += len(got) + len(wanted)

    def figures(self) -> dict[str, float]:
        return {"entity_f1": 2 * self.common / self.found} if self.found else {}


def spans(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, start, end) for tags such as B-PER, I-PER and O. A tag with no such prefix counts as an I."""
    found, start, earlier = set(), 0, ("O", "O")
    for index, tag in enumerate([*tags, "O"]):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("I", tag)
        if kind != earlier[1] or prefix in "BSU" or earlier[0] in "ESLU":
            if earlier[1] != "O":
                found.add((earlier[1], start, index))
            start = index
        earlier = prefix, kind
    return found
