from torch import nn

from fxquant.eager.installation import EagerState
from fxquant.eager.listing import listing
from fxquant.workflow import catalogue


class Catalogue(catalogue.Catalogue):
    def __init__(
        self, model: nn.Module, state: EagerState, *, stacks_experts: bool, example: object = None
    ) -> None:
        super().__init__(
            model,
            listing(model, state, as_graph=stacks_experts),
            state.example if example is None else example,
        )
