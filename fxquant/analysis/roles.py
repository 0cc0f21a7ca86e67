"""The rule for each role. A graph, a watched run and a model's modules each supply the evidence in their own way."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fxquant.config.dtypes import Role
from fxquant.ir.layers import Kind
from fxquant.ir.ops import aten

SELECTIONS = {aten.topk.default, aten.argmax.default, aten.max.dim, aten.sort.default, aten.argsort.default}
# Narrower tables hold things like attention biases, where a scale for each row would save nothing.
_LEAST_EMBEDDING_WIDTH = 16
# A classifier's two labels and a table's two token types agree only by chance.
_LEAST_VOCABULARY = 16


class Surroundings(NamedTuple):
    """What becomes of a linear layer's output."""

    is_final: bool = False  # it reaches the model's output, and no other layer
    chooses: bool = False  # it reaches one of `SELECTIONS` at its own width, and more layers follow


def role_of(
    kind: Kind,
    shape: Sequence[int],
    surroundings: Surroundings,
    table_rows: Collection[int],
    *,
    is_causal_lm: bool,
) -> Role | None:
    """`shape` is the weight's, and `table_rows` has the number of rows of each of the model's embeddings."""
    if kind == "embedding":
        return Role.embedding if shape[1] >= _LEAST_EMBEDDING_WIDTH else None
    if kind != "linear":
        return None
    if surroundings.is_final:
        is_vocabulary = is_causal_lm or (shape[0] in table_rows and shape[0] >= _LEAST_VOCABULARY)
        return Role.head if is_vocabulary else None
    return Role.router if surroundings.chooses else None
