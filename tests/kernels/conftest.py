import pytest
import torch

from fxquant.kernels import build
from fxquant.kernels.function import NativeFunction


@pytest.fixture(params=build.supported())
def library(request):
    """The kernels of each instruction set that this CPU runs."""
    torch.manual_seed(0)
    try:
        build.find_compiler()
    except build.BuildError as error:
        pytest.skip(str(error))
    return build.load(request.param)


@pytest.fixture
def run(library):
    """Runs one operator on tensors."""

    def call(operator, *inputs):
        return NativeFunction.of(library, operator)(*inputs)[0]

    return call
