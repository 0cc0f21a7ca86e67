"""diffusers."""

from __future__ import annotations

from fxquant.libraries.base import Library


class Diffusers(Library):
    name = "diffusers"

    def owns(self, model: object) -> bool:
        return False
