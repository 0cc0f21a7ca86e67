"""timm."""

from __future__ import annotations

from fxquant.libraries.base import Library


class Timm(Library):
    name = "timm"

    def owns(self, model: object) -> bool:
        return False
