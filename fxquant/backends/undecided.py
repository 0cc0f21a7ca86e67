"""The rules for a model whose config names no target."""

from __future__ import annotations

from fxquant.backends.checkpoints.serving import needs_one_scale, share_scales
from fxquant.config.model import Config
from fxquant.config.targets import Target
from fxquant.ir.table import LayerTable


class Undecided(Target):
    """It holds anything. It may yet be exported, so it keeps to the one rule that no export could make up for."""

    name = "fxquant"
    runs_online_ops = True

    def fit(self, table: LayerTable, config: Config) -> None:
        if table.metadata.hf_config is not None:
            share_scales(table, needs_one_scale)
