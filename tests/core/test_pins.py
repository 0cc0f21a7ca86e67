"""A pin that moves changes what users get. If that is meant: python tests/pins.py record tests/core/pins.json"""

import json
from pathlib import Path

import pins
import pytest

PINNED = json.loads(Path(__file__).with_name("pins.json").read_text())
CASES = pins.portable()


@pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
@pytest.mark.parametrize("name", sorted({*CASES, *PINNED}))
def test_plain_rounding_gives_the_pinned_bits(name):
    assert CASES[name]() == PINNED[name]
