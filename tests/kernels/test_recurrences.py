"""The recurrences against their definitions, a token at a time in float64."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fxquant.errors import InputError
from fxquant.kernels.elementwise import Curve, Map, Repeat
from fxquant.kernels.function import NativeFunction
from fxquant.kernels.layout import C
from fxquant.kernels.recurrences import Recurrence, Slide

# Tokens, heads, groups, and the widths of keys and of values.
SIZES = [(1, 4, 2, 32, 64), (9, 3, 3, 13, 70), (40, 6, 1, 16, 1), (2, 1, 1, 1, 5)]


def defined(query, key, value, log_decay, beta, state):
    query, key = (x.double().repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    state, outputs = (state.mT if beta is None else state).double(), []
    for token in range(value.shape[1]):
        state = state * log_decay[:, token, :, :, None].exp()
        written = value[:, token, :, None]
        if beta is not None:
            written = beta[:, token, :, None] * (written - key[:, token, :, None] @ state)
        state = state + key[:, token, :, :, None] * written
        outputs.append((query[:, token, :, None] @ state)[:, :, 0])
    return torch.stack(outputs, 1).float(), (state.mT if beta is None else state).float()


def arguments(is_delta, tokens, heads, groups, keys, values, decays=1):
    query, key = functional.normalize(torch.randn(2, 2, tokens, groups, keys), dim=-1)
    value = torch.randn(2, heads, tokens, values + 1).transpose(1, 2)[..., 1:]
    log_decay = -torch.rand(2, tokens, heads, decays)
    log_decay[0, tokens // 2, 0] = -torch.inf
    beta = torch.rand(2, tokens, heads, 1) if is_delta else None
    return (
        query,
        key,
        value,
        log_decay,
        beta,
        torch.randn(2, heads, *(keys, values)[:: 1 if is_delta else -1]),
    )


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("is_delta", [True, False])
def test_a_recurrence_follows_its_definition(run_all, is_delta, sizes):
    for decays in (1, sizes[3]):
        *rows, state = arguments(is_delta, *sizes, decays)
        for past in (state, state.mT.contiguous().mT, state.bfloat16()):
            before = past.clone()
            assert_close(tuple(run_all(Recurrence(), *rows, past)), defined(*rows, past), atol=2e-5, rtol=0)
            assert torch.equal(past, before)


@pytest.mark.parametrize("is_delta", [True, False])
def test_a_state_can_be_updated_where_it_lies(library, is_delta):
    *rows, state = arguments(is_delta, *SIZES[1])
    function = NativeFunction(library, Recurrence().plan)
    first = function.prepare([*rows, state])
    present = first.run()[1]
    expected = defined(*rows, present)
    plan = first.results.plan
    assert plan.may_overwrite(5, 1) and not plan.may_overwrite(2, 0) and not plan.may_overwrite(5, 0)
    output, again = function.prepare([*rows, present], first.results).run()
    assert again is present
    assert_close((output, again), expected, atol=2e-5, rtol=0)


def test_a_state_of_another_shape_is_refused(run_all):
    *rows, state = arguments(True, *SIZES[0])
    with pytest.raises(InputError, match="state"):
        run_all(Recurrence(), *rows, state.mT)
    with pytest.raises(InputError, match="state"):
        run_all(Slide(3), torch.zeros(2, 8, 2), torch.zeros(2, 8, 1))


@pytest.mark.parametrize("fresh", [1, 3, 11])
def test_a_convolutions_state_slides(run_all, fresh):
    past, x = torch.randn(2, 21, 4), torch.randn(2, fresh, 21).mT
    whole = torch.cat([past, x], 2)
    assert_close(run_all(Slide(3), past, x), [whole[..., 1:], whole[..., -4:]], atol=0, rtol=0)


def test_the_small_operators_around_a_recurrence(run):
    x = torch.cat([torch.linspace(-80, 80, 997), torch.tensor([torch.inf, -torch.inf, torch.nan])])
    softplus, other = Curve(C.CURVE_SOFTPLUS), torch.randn(3, 1)
    assert_close(run(Map(curve=softplus), x), functional.softplus(x), atol=0, rtol=1e-6, equal_nan=True)
    assert_close(run(Map(combine=C.COMBINE_DIV), x, other), x / other, equal_nan=True)
    gated = run(Map(2, 1, C.COMBINE_MUL, first=Curve(C.CURVE_SILU)), x[:997], other)
    assert_close(gated, functional.silu(2 * x[:997] + 1) * other)
    heads = torch.randn(2, 5, 3, 7).transpose(0, 1)
    for axis in (0, 2, -1):
        assert torch.equal(run(Repeat(3, axis), heads), heads.repeat_interleave(3, axis))
