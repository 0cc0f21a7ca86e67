"""peft."""

from __future__ import annotations

from fxquant.libraries.base import Library


class Peft(Library):
    name = "peft"

    def owns(self, model: object) -> bool:
        return False
