"""What leads back from a rewritten graph's weights to the model's own, so that its Python can run on them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, fx, nn

from fxquant.ir.annotations import Annotation

Side = Literal["input", "output"]
_MOST_UNREAD_VALUES = 1 << 16  # RoPE's frequencies are kept, and a mask for the longest input is not


@dataclass(frozen=True, eq=False)
class Change:
    """What one rewrite did to the channels on one side of a layer's weight.

    It multiplied them by `factors`, and moved `shift` across the layer. With a `block`, the factors are the signs of a
    rotation in such blocks, which turns each run of as many channels, or each row of `channels`. With `left` and
    `right`, it only multiplied the inputs by their Kronecker product.
    """

    side: Side
    factors: Tensor
    shift: Tensor | None = None
    block: int = 0
    keeps_ones: bool = False
    channels: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None

    @property
    def holds_bias(self) -> bool:
        """Whether the layer's bias is the shift, as it is after a batch norm was folded."""
        return self.side == "output" and self.shift is not None


@dataclass(frozen=True, eq=False)
class Originals:
    # By the model's names. At first all its tensors, and once frozen only those that the graph changed or folded away,
    # but for the layers' weights.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    # Once frozen: those of each layer's weight, in order on each side, by its name in the graph.
    changes: Mapping[str, tuple[Change, ...]] = field(default_factory=dict)

    @staticmethod
    def of(model: nn.Module, read: Collection[str]) -> Originals:
        """The tensors that a graph has `read`, and the buffers that no state dict would bring along."""
        named = (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        )
        stored = model.state_dict().keys()
        return Originals(
            {
                name: x.detach()
                for name, x in named
                if name in read or (name not in stored and x.numel() <= _MOST_UNREAD_VALUES)
            }
        )

    def renamed(self, prefix: str) -> Originals:
        """For a module's program, before it is frozen, with the names that its tensors have in the whole model."""
        return Originals({f"{prefix}.{name}": x for name, x in self.tensors.items()})


CHANGES = Annotation[tuple[Change, ...]]("changes")  # of a layer, until freezing


def add_change(layer: fx.Node, change: Change, *, before_last: bool = False) -> None:
    """`before_last` is for an input that changes in front of the layer's online rotation."""
    earlier = CHANGES.get(layer, ())
    same, other = ([old for old in earlier if (old.side == change.side) is on] for on in (True, False))
    after = [same.pop()] if before_last and same else []
    if same and _is_scaling(same[-1]) and _is_scaling(change):  # equalization scales in many rounds
        change = Change(change.side, same.pop().factors * change.factors)
    CHANGES.set(layer, (*other, *same, change, *after))


def _is_scaling(change: Change) -> bool:
    return not change.block and change.shift is None and change.left is None
