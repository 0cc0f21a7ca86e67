"""A graph is right at every size that it takes, and takes the sizes at which it is right."""

import json
import random
import warnings

import kit
import pytest
import torch
import zoo
from kit import Function
from torch import nn
from torch.nn import functional

import fxquant as fq
from fxquant.backends.saved import description, schema, version_1
from fxquant.frontends import capture
from fxquant.ir.types import shape_of
from fxquant.models import as_module

W8 = kit.plain("w8a16")
pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def two_arms(test):
    torch.manual_seed(0)
    return Function(
        lambda m, x: m.a(x) if test(x.shape[0], x.shape[1]) else m.b(x), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
    )


def random_test(generator):
    """A condition on the batch and the length, and sizes at its edges."""
    b, n, k = generator.choice([1, 4, 9]), generator.choice([7, 40, 700, 1024]), generator.choice([3, 4, 16])
    atoms = [
        lambda x, y: y == n,
        lambda x, y: y > n,
        lambda x, y: x == b,
        lambda x, y: x > b,
        lambda x, y: x == y,
        lambda x, y: x * y > n,
        lambda x, y: x + y == n,
        lambda x, y: (x * y) % k == 0,
        lambda x, y: y // 700 == x,
        lambda x, y: y / x > n / 2,
    ]
    p, q = generator.sample(atoms, 2)
    tests = [p, lambda x, y: p(x, y) and q(x, y), lambda x, y: p(x, y) or q(x, y)]
    batches = {1, 2, 3, b, b + 1, k}
    return generator.choice(tests), [
        (x, y) for x in batches for y in {1, x, 10, k, n - 1, n, n + 1, abs(n - x), 700 * x}
    ]


@pytest.mark.parametrize("seed", range(30))
def test_no_random_branch_on_sizes_takes_the_wrong_arm(seed, tmp_path):
    test, shapes = random_test(random.Random(seed))
    model = two_arms(test)
    try:
        fq.save(fq.quantize(model, W8, example_inputs=torch.randn(3, 10, 8), regions=False), tmp_path)
    except fq.CaptureError as error:
        assert "branches on a size" in str(error) and len({test(*shape) for shape in shapes}) == 2
        return
    loaded, taken = fq.load(tmp_path), []
    for shape in [(3, 10), *shapes]:
        try:
            assert zoo.error(loaded, model, torch.randn(*shape, 8)) < 0.05
            taken.append(shape)
        except fq.InputError:
            pass
    assert (3, 10) in taken and len(taken) > 2


@pytest.mark.parametrize(
    ("test", "good", "bad"),
    [
        (lambda b, n: n == 1024, [(1, 1), (2, 1023), (1, 1025)], (1, 1024)),
        (lambda b, n: b == n, [(1, 5), (7, 2)], (4, 4)),
        (lambda b, n: b > 4 and n > 100, [(1, 900), (4, 101), (9, 100)], (5, 101)),
        (lambda b, n: b == 1 and n > 700, [(1, 700), (2, 701)], (1, 701)),
        (lambda b, n: b * n == 1, [(1, 2), (2, 1)], (1, 1)),
    ],
)
def test_only_the_other_arm_is_refused(test, good, bad):
    model = two_arms(test)
    quantized = fq.quantize(model, W8, example_inputs=torch.randn(3, 10, 8))
    assert all(zoo.error(quantized, model, torch.randn(*shape, 8)) < 0.05 for shape in good)
    with pytest.raises(fq.InputError, match="holds only where"):
        kit.graph_of(quantized)(torch.randn(*bad, 8))
    assert zoo.error(quantized, model, torch.randn(*bad, 8)) < 0.05  # in its own Python


def test_a_test_that_changes_nothing_refuses_nothing():
    def forward(m, x):
        if x.shape[1] > 20:
            warnings.warn("a long input", stacklevel=1)
        return m.fc(functional.pad(x, (0, 0, 0, -x.shape[1] % 4)) if x.shape[1] % 4 else x)

    model = Function(forward, fc=nn.Linear(8, 8))
    with warnings.catch_warnings(action="ignore"):
        module = as_module(capture(model, torch.randn(2, 10, 8)))
        assert all(zoo.error(module, model, torch.randn(2, n, 8)) < 1e-6 for n in (1, 8, 21, 24, 1000))


def test_a_decoders_guard_is_enforced_at_each_step():
    model = zoo.build("llama")
    model.model.norm.register_forward_hook(lambda m, x, y: y * 2 if y.shape[1] == 700 else y)
    quantized = fq.quantize(model, W8)
    assert zoo.error(quantized, model, zoo.tokens(1, 699)) < 0.05
    for module in (quantized, fq.lower(quantized)):
        with pytest.raises(fq.InputError, match="length != 700"):
            kit.graph_of(module)(zoo.tokens(1, 700))


def strided():
    return Function(lambda m, x: m.conv(x).roll(3, -1), conv=nn.Conv1d(1, 4, 400, 320))


def described(program):
    files = {"format": "fxquant", "version": 2, "aliases": {}, "files": {}, "weights": ""}
    return json.loads(json.dumps(description.describe(program))) | files


def as_version_1(program):
    fields = described(program)
    signature = fields["signature"]
    kept = {name: value for name, value in signature.items() if name not in ("guards", "layouts", "writes")}
    fields["signature"] = kept | {"limits": {}, "cache_size": 0, "probes": signature["probes"][:2]}
    return fields


def loaded(fields, program):
    result = description.program_of(schema.Description.of(version_1.upgraded(fields)), program.weights)
    version_1.complete(result)
    return result


def test_a_size_that_two_probes_share_is_not_taken_as_fixed():
    program = capture(strided(), torch.randn(2, 1, 16000))
    assert shape_of(program.outputs[0]) == (None, 4, None)
    assert shape_of(loaded(as_version_1(program), program).outputs[0]) == (None, 4, None)


def test_a_size_that_follows_values_is_not_taken_as_fixed():
    model = Function(lambda m, x, lengths: m.fc(x[:, : lengths.max().item()]), fc=nn.Linear(8, 8))
    program = capture(model, (torch.randn(2, 6, 8), torch.tensor([3, 4])))
    assert shape_of(program.outputs[0]) == (None, None, 8)


def test_sizes_that_agree_only_on_short_inputs_are_not_merged():
    model = Function(lambda m, x: m.fc(x).reshape(-1, torch.sym_min(x.shape[1], 256), 8), fc=nn.Linear(8, 8))
    assert (
        zoo.error(fq.quantize(model, W8, example_inputs=torch.randn(2, 10, 8)), model, torch.randn(2, 512, 8))
        < 0.05
    )


def test_inputs_that_only_happen_to_be_as_long_stay_apart():
    model = Function(
        lambda m, q, k, v: functional.scaled_dot_product_attention(m.fc(q), k, v), fc=nn.Linear(8, 8)
    )
    program = capture(model, tuple(torch.randn(3, 2, 5, 8)))
    fields = as_version_1(program)
    for entry in fields["signature"]["inputs"]:
        entry["dims"] = ["batch", "length", 8]
    fields["signature"]["probes"] = [{"batch": 2, "length": 5}, {"batch": 3, "length": 11}]
    for module in map(as_module, (loaded(fields, program), program)):
        for batches in ((3, 3, 3), (3, 1, 1)):
            call = tuple(torch.randn(b, n, 8) for b, n in zip(batches, (4, 9, 9), strict=True))
            assert zoo.error(module, model, call) < 1e-6
        with pytest.raises(fq.InputError, match="If the two may differ"):
            module(torch.randn(3, 4, 8), torch.randn(3, 9, 8), torch.randn(3, 8, 8))


def test_an_input_is_broadcast_only_where_the_model_would_give_the_same():
    model = Function(lambda m, x, y: (m.fc(x) + y) / y.shape[0], fc=nn.Linear(8, 8))
    quantized = fq.quantize(model, W8, example_inputs=tuple(torch.randn(2, 3, 8)))
    assert zoo.error(quantized, model, (torch.randn(1, 8), torch.randn(5, 8))) < 0.05
    with pytest.raises(fq.InputError, match="a batch of 1"):
        kit.graph_of(quantized)(torch.randn(5, 8), torch.randn(1, 8))


def test_a_u_net_takes_the_sizes_that_its_skips_allow():
    def forward(m, x):
        x = m.stem(x)
        return m.out(torch.cat([functional.interpolate(functional.max_pool2d(x, 2), scale_factor=2.0), x], 1))

    model = Function(forward, stem=nn.Conv2d(3, 4, 3, 2, 1), out=nn.Conv2d(8, 2, 1))
    quantized = fq.quantize(model, W8, example_inputs=torch.randn(2, 3, 16, 16))
    assert all(zoo.error(quantized, model, torch.randn(1, 3, *size)) < 0.05 for size in ((4, 4), (23, 40)))
    with pytest.raises(fq.InputError):
        quantized(torch.randn(1, 3, 18, 16))


def test_code_that_cannot_take_symbolic_sizes_is_traced_at_the_examples():
    model = Function(lambda m, x: m.fc(x) * {5: 2.0}[x.shape[1]], fc=nn.Linear(8, 8))
    quantized = fq.quantize(model, W8, example_inputs=torch.randn(2, 5, 8))
    assert zoo.error(quantized, model, torch.randn(7, 5, 8)) < 0.05


@pytest.mark.parametrize(
    "condition",
    [["__import__", "os"], ["<=", "nobody", 3], ["+", 1], ["<=", {"a": 1}, 2], ["<=", 1 << 70, "batch"], []],
)
def test_a_strangers_guard_is_only_arithmetic(condition):
    program = capture(nn.Linear(8, 4), torch.randn(2, 8))
    fields = described(program)
    fields["signature"]["guards"] = [{"condition": condition, "where": ""}]
    with pytest.raises(ValueError, match="no formula"):
        description.program_of(schema.Description.of(fields), program.weights)
