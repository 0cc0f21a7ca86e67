"""Native code gets no stale or false address, whatever Python does to a model, its inputs or its cache."""

import copy
import functools
import gc
import multiprocessing
import pickle

import kit
import pytest
import torch
import zoo
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.kernels import build

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def native_kernels():
    if build.library() is None:
        pytest.skip("the kernels cannot be built here")


@functools.cache
def mlp():
    model = kit.Function(
        lambda m, x: m.fc(m.norm(x)) * m.table,
        norm=nn.LayerNorm(64),
        fc=nn.Linear(64, 64),
        table=X[:1, :1] + 1,
    )
    return fq.quantize(zoo.randomize(model), kit.plain("w8a16"), [X])


@functools.cache
def decoder():
    quantized = kit.quantize("llama", kit.plain("w8a16"))
    return fq.lower(quantized, round_activations=False), quantized


def litter():
    """Takes over whatever memory was freed."""
    return [torch.full((size,), 7.0) for size in (1, 64, 1024, 2048) for _ in range(200)]


def replace_data(x):
    x.data = torch.zeros_like(x)


EDITS = {
    "share_memory_": torch.Tensor.share_memory_,
    "data": replace_data,
    "set_": lambda x: x.set_(torch.ones_like(x)),
    "zero_": torch.Tensor.zero_,
}


@pytest.mark.parametrize("edit", [*EDITS.values(), lambda x: x.untyped_storage().resize_(0)])
def test_the_converted_models_tensors_are_not_the_kernels(edit):
    quantized = copy.deepcopy(mlp())
    lowered = fq.lower(quantized)
    expected = lowered(X)
    for tensor in [*quantized.parameters(), *lowered.state_dict().values()]:
        edit(tensor)
    junk = litter()
    assert torch.equal(lowered(X), expected) and torch.equal(lowered(X[:2]), expected[:2]) and junk


def test_every_tensor_that_a_lowered_model_reaches_may_move():
    lowered = fq.lower(mlp())
    expected, pending, seen = lowered(X), [lowered.program.modules], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            item.share_memory_()
        elif id(item) not in seen and not isinstance(item, (type, type(gc), type(mlp.__wrapped__))):
            seen.add(id(item))
            pending += gc.get_referents(item)
    junk = litter()
    assert torch.equal(lowered(X), expected) and junk


class Liar(torch.Tensor):
    def data_ptr(self):
        return 8


def test_unusual_tensors_that_have_values_work():
    lowered = fq.lower(mlp())
    negated = torch.complex(X, -X).conj().imag
    for x in (X.as_subclass(Liar), nn.Parameter(X), negated, X.to_sparse(), X.T.contiguous().T):
        with torch.no_grad():  # a gradient would take the model's own Python
            assert torch.equal(lowered(x), lowered(X))


def shrunk(nbytes):
    x = X.clone()
    x.untyped_storage().resize_(nbytes)
    return x


def with_fake_outputs(model):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model(X)


WITHOUT_VALUES = {
    "freed": lambda model: model(shrunk(0)),
    "shrunk": lambda model: model(shrunk(X.nbytes - 4)),
    "meta": lambda model: model(X.to("meta")),
    "zeros": lambda model: model(torch._efficientzerotensor(X.shape)),
    "wrapper": lambda model: model(TwoTensor(X, X)),
    "fake input": lambda model: model(FakeTensorMode().from_tensor(X)),
    "fake outputs": with_fake_outputs,
    "vmap": lambda model: torch.vmap(model)(X[None]),
    "functionalize": lambda model: torch.func.functionalize(model)(X),
    "grad": lambda model: torch.func.grad(lambda x: model(x).sum())(X),
    "jit": lambda model: torch.jit.trace(model, X, check_trace=False),
    "make_fx": lambda model: make_fx(model)(X),
    "pre_dispatch": lambda model: make_fx(model, pre_dispatch=True)(X),
    "export": lambda model: torch.export.export(model, (X,), strict=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", WITHOUT_VALUES)
def test_what_has_no_memory_or_would_miss_the_kernels_is_refused(case):
    lowered = fq.lower(mlp())
    expected = lowered(X)
    with pytest.raises(fq.InputError):
        WITHOUT_VALUES[case](lowered)
    assert torch.equal(lowered(X), expected)


def test_torch_compile_calls_the_kernels():
    lowered = fq.lower(mlp())
    compiled = torch.compile(lowered, backend="aot_eager")
    assert all(torch.equal(compiled(x), lowered(x)) for x in (X, X[:3] * 2))


def _each_tensor(edit):
    def change(cache):
        for layer in cache.layers:
            edit(layer.keys), edit(layer.values)
        return cache

    return change


def _shorten(x):
    x.data = x.data[:, :, :3]


CACHE_EDITS = {
    **{name: _each_tensor(edit) for name, edit in EDITS.items()},
    "shorten": _each_tensor(_shorten),
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])) or cache,
}


@pytest.mark.parametrize("edit", CACHE_EDITS)
def test_an_edited_cache_means_what_it_holds(edit):
    ids, results = zoo.tokens(2, 9), []
    for model in decoder():
        cache = CACHE_EDITS[edit](cache_in(model(ids[:, :6])))
        junk = litter()
        results.append([model(ids[:, at : at + 1], **{cache_name(): cache}).logits for at in (6, 7)])
    assert junk
    torch.testing.assert_close(*results)


def test_earlier_cache_tensors_are_their_holders_own():
    lowered, ids = decoder()[0], zoo.tokens(2, 9)
    cache = cache_in(lowered(ids[:, :6]))
    kept = cache.layers[0].values[:, :, :2]
    lowered(ids[:, 6:7], **{cache_name(): cache})
    kept.zero_()
    torch.testing.assert_close(
        lowered(ids[:, 7:8], **{cache_name(): cache}).logits, lowered(ids[:, :8]).logits[:, 7:]
    )


def test_callbacks_may_move_weights_while_steps_are_prepared():
    lowered, prompt = copy.deepcopy(decoder()[0]), zoo.tokens(2, 4)
    expected, junk = lowered.generate(prompt, max_new_tokens=6), []

    def meddle(ids, scores):
        lowered.graph_module.share_memory()
        lowered(ids.view(1, -1))
        junk.append(litter())
        return scores

    assert torch.equal(lowered.generate(prompt, max_new_tokens=6, logits_processor=[meddle]), expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads(monkeypatch):
    lowered, threads = fq.lower(mlp()), torch.get_num_threads()
    monkeypatch.setattr(build.library(), "most_threads", 2)
    torch.set_num_threads(2)
    try:
        expected = lowered(X)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: torch.testing.assert_close(lowered(X), expected)
        )
        child.start()
        child.join(60)
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0


def test_threads_stay_within_the_containers_share(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(build, "cpu_count", lambda: 3)
    lowered, library, asked = fq.lower(mlp()), build.library(), []
    monkeypatch.setattr(library.native, "fxq_run", lambda *arguments: asked.append(arguments[6]))
    lowered(X)
    assert asked == [3]
