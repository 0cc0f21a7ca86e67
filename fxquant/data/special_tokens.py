"""What a tokenizer adds to a text."""

from __future__ import annotations

from typing import Any


def starting(tokenizer: Any) -> list[int]:
    """The tokens that it puts before every text, such as BOS. Those that it puts after are not among them."""
    added = tokenizer("")["input_ids"]
    framed, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    places = range(len(added) + 1)
    return next((added[:at] for at in places if framed == [*added[:at], *bare, *added[at:]]), added[:1])
