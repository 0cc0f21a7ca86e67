import kit
import pytest
import zoo

import fxquant as fq
from fxquant.frontends import capture


@pytest.fixture(autouse=True)
def traced_once():
    """The zoo's shared models are traced only once, as tracing takes most of these tests' time."""

    def cached(model, example=None):
        name = next(
            (name for name in ("llama", "bert", "resnet", "depthwise") if zoo.model(name) is model), None
        )
        return capture(model, example) if name is None else kit._captured(name)

    with kit.tracing_gives(cached):
        yield


@pytest.fixture
def divergence():
    """KL(reference || model) for each prediction, from the models' own calls."""

    def measure(model, reference, data):
        pairs = [
            [zoo.logits(m, batch).double().log_softmax(-1) for m in (model, reference)] for batch in data
        ]
        return float(sum((want.exp() * (want - got)).sum(-1).mean() for got, want in pairs) / len(pairs))

    return measure


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "inspection":
            item.add_marker(pytest.mark.filterwarnings(f"ignore::fxquant.{fq.FxQuantWarning.__name__}"))
