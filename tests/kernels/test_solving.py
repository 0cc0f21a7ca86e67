"""The solvers' C kernels against the grid's own rounding."""

import pytest
import torch

from fxquant.kernels import solving
from fxquant.numerics.fitting import fit
from fxquant.numerics.grid import Grid

GRIDS = [
    "uint4 symmetric=False",
    "int2",
    "int8 reduce_range=True",
    "uint3 symmetric=False float_offset=True",
    "int4 signed_scale=True",
    "iq4 signed_scale=True",
    "fp4",
    "fp6_e3m2",
    "fp8_e5m2",
]


def rows_and_affine(grid, count, width):
    grid, x = Grid.parse(f"{grid} scope=channel axes=0"), torch.randn(count, width) + 0.3
    return grid, x, fit(x * 0.8, grid).affine(grid)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("groups, columns, rows", [(1, 256, 300), (3, 9, 1), (2, 40, 37)])
def test_each_column_is_rounded_after_the_errors_before_it(library, grid, groups, columns, rows):
    grid, x, affine = rows_and_affine(grid, groups * rows, columns)
    affine = affine.map(lambda part: part.view(groups, 1, rows))
    start = x.view(groups, rows, columns).mT
    wanted, shares = start + torch.randn(start.shape) / 20, torch.randn(groups, columns, columns) / columns
    elements, errors = solving.round_block(library, wanted, start, shares, grid, affine)
    assert torch.allclose(errors, start - affine.value(elements), atol=1e-5)
    aimed = wanted + shares.tril(-1) @ errors
    nearly = [grid.snap(aimed + slack, affine) for slack in (-1e-5, 0, 1e-5)]
    assert (torch.stack(nearly) == elements).any(dim=0).all()


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("power", [2, 3])
@pytest.mark.parametrize("count, width", [(2000, 64), (5, 3), (2, 9001)])
def test_rounding_errors(library, grid, power, count, width):
    grid, x, affine = rows_and_affine(grid, count, width)
    costs, units = torch.rand(width), torch.rand(count, 1) + 1
    expected = (((grid.nearest(x, affine) - x) / units).abs().double() ** power * costs).sum(
        dim=1, keepdim=True
    )
    found = solving.rounding_errors(library, x, costs, units, grid, affine, power)
    assert torch.allclose(found.double(), expected, rtol=1e-3, atol=1e-8)


def test_other_roundings_and_wide_formats_are_left_to_pytorch():
    for grid in ("int4 rounding=floor", "int16", "bfloat16"):
        assert solving.library_for(torch.zeros(2, 2), Grid.parse(grid)) is None
    assert solving.library_for(torch.zeros(2, 2), Grid.parse("int4"), columns=257) is None
