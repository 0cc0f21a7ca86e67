"""nn.Module's methods on a model between `prepare` and `convert`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxquant.models.module_state import StateError


class Calibrating(nn.Module):
    def why_weights_are_fixed(self) -> str | None:
        """What has been worked out from the weights, and would not follow new ones."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        """A parent module calls this too, before it loads anything into this one's children."""
        if reason := self.why_weights_are_fixed():
            for key, own in self.state_dict(prefix=prefix).items():
                if key in state_dict and not torch.equal(own, state_dict[key].to(own)):
                    raise StateError(
                        f"Cannot load a new {key}: {reason}. Load the float model's weights, and prepare it again."
                    )
        super()._load_from_state_dict(state_dict, prefix, *arguments)
