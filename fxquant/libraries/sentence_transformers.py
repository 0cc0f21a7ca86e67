"""sentence-transformers."""

from __future__ import annotations

from fxquant.libraries.base import Library


class SentenceTransformers(Library):
    name = "sentence-transformers"

    def owns(self, model: object) -> bool:
        return False
