"""The type of what `quantize`, `convert`, `lower` and `load` return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn


class QuantizedModel(nn.Module):
    """It is called like the float model. Eager mode works in place, so its result keeps its own class."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The methods and attributes that it has from the float model, such as `generate` and `config`."""
