"""The model's own Python, on the layers of a graph that was rewritten."""

import copy
import functools
import warnings

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
FOLDED = [fq.RotationConfig(r2=True, random_r1=True, random_r2=True), fq.SmoothQuantConfig()]
ONLINE = [fq.RotationConfig(r1=False, r3=True, r4=True), fq.SmoothQuantConfig(online_scales=True)]
CASES = [
    *((name, FOLDED) for name in ("llama", "gemma", "phi3", "gpt2", "opt", "mixtral", "bert", "vit", "t5")),
    ("llama", ONLINE),
    ("depthwise", [fq.EqualizationConfig()]),
    ("depthwise", [fq.SmoothQuantConfig()]),
]


def in_python(model):
    """A hook on a child is not in the graph."""
    model = copy.copy(model)
    next(model.children()).register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(("name", "rewrites"), CASES)
def test_python_on_the_layers_is_the_graph_and_their_weights_are_the_models(name, rewrites, tmp_path):
    model, batch = zoo.model(name), zoo.batch(name, 3, 9, seed=5)
    quantized = kit.quantize(name, fq.preset("w8a16", algorithms=rewrites))
    assert quantized.program.transforms
    fq.save(quantized, tmp_path)
    with torch.device("meta"):
        shell = None if hasattr(model, "config") else zoo.DepthwiseNet()
    for result in (quantized, fq.load(tmp_path, model=shell)):
        assert zoo.error(in_python(result), quantized, batch) < 1e-4 < zoo.error(quantized, model, batch)
        for path, weight in model.state_dict().items():
            owner, _, attribute = path.rpartition(".")
            own = getattr(result.get_submodule(owner), attribute) + 0
            # Smoothing leaves a dead channel's weights no precision.
            errors = (own - weight).abs().float()
            assert (
                errors.quantile(0.8) < 0.08 * weight.abs().mean() if weight.dim() > 1 else own.equal(weight)
            ), path


@pytest.mark.parametrize(("name", "scheme"), [("llama", "w4a4"), ("llama", "w8a8"), ("resnet", "w8a8")])
def test_activations_are_rounded_and_kernels_run_there_too(name, scheme):
    quantized, batch = kit.quantize(name, scheme), zoo.batch(name)
    loss = zoo.error(quantized, zoo.model(name), batch)
    for result in (quantized, fq.lower(quantized)):
        assert zoo.error(in_python(result), quantized, batch) < (0.9 if name == "resnet" else 0.3) * loss


@pytest.mark.parametrize("name", ["llama", "gpt2", "depthwise"])
@pytest.mark.parametrize("lowers", [False, True])
def test_gradients_are_those_of_the_dequantized_model(name, lowers):
    quantized = kit.quantize(name, fq.preset("w8a16", algorithms=[] if name == "depthwise" else FOLDED))
    reference = zoo.build(name)
    for child, _ in reference.named_children():
        setattr(reference, child, copy.deepcopy(getattr(quantized, child)))
    assert type(next(reference.children())) is type(next(zoo.model(name).children()))
    quantized = fq.lower(quantized, round_activations=False) if lowers else quantized
    x = (zoo.images()[0] if name == "depthwise" else torch.randn(2, 5, 64)).requires_grad_()

    def gradient(model):
        y = model(x) if name == "depthwise" else model(inputs_embeds=x).logits
        return torch.autograd.grad(y.sin().sum(), x)[0]

    assert zoo.distance(gradient(quantized), gradient(reference)) < 0.01


def test_calls_that_the_graph_cannot_serve():
    model, ids = zoo.model("llama"), zoo.tokens()
    fast = fq.lower(kit.quantize("llama", fq.preset("w8a16", algorithms=FOLDED)))
    before = fast(ids).logits
    with pytest.warns(fq.FxQuantWarning, match="own Python.*output_hidden_states"):
        states = fast(ids, output_hidden_states=True).hidden_states
    expected = copy.deepcopy(model)(ids, output_hidden_states=True).hidden_states
    assert all(zoo.distance(a, b.detach()) < 0.03 for a, b in zip(states, expected, strict=True))
    assert fast(ids).logits.equal(before)  # the graph again
    embeds, options = fast.get_input_embeddings()(ids), {"max_new_tokens": 4, "do_sample": False}
    assert fast.generate(inputs_embeds=embeds, **options).equal(model.generate(ids, **options)[:, 12:])
    with pytest.raises(fq.InputError, match="out of range"):
        fast(ids + 1000)


def test_generate_runs_a_wrapper_around_forward_at_each_step():
    fast, lengths = fq.lower(kit.quantize("llama", kit.plain("w8a16"))), []
    forward, options = fast.forward, {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    expected = fast.generate(zoo.tokens(), **options)

    @functools.wraps(forward)
    def noting(**kwargs):
        lengths.append(kwargs["input_ids"].shape[1])
        return forward(**kwargs)

    fast.forward = noting
    with warnings.catch_warnings():
        warnings.simplefilter("error", fq.FxQuantWarning)
        assert fast.generate(zoo.tokens(), **options).equal(expected) and lengths == [12, 1, 1]


def test_a_cache_is_continued_by_whichever_began_it():
    quantized, ids = kit.quantize("llama", fq.preset("w8a16", algorithms=FOLDED)), zoo.tokens()
    first = quantized(inputs_embeds=quantized.model.embed_tokens(ids[:, :-1]), use_cache=True)
    step = quantized(ids[:, -1:], past_key_values=copy.deepcopy(first.past_key_values))
    assert zoo.distance(step.logits, quantized(ids).logits[:, -1:]) < 1e-4
    step = quantized(ids[:, -1:], past_key_values=quantized.model(ids[:, :-1]).past_key_values)
    assert zoo.distance(step.logits, quantized(ids).logits[:, -1:]) < 1e-4
    cache, last = quantized(ids[:, :-1]).past_key_values, ids[:, -1:]
    with pytest.raises(fq.InputError, match="output_hidden_states"):
        quantized(last, past_key_values=cache, output_hidden_states=True)
    with pytest.raises(fq.InputError, match="began this cache"):
        in_python(quantized)(last, past_key_values=cache)


class Shared(nn.Module):
    """One layer at two scales, a head that is the table, and a weight that is only used in halves."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(50, 64), nn.Linear(64, 64)
        self.halves = nn.Parameter(torch.randn(128, 64) / 8)

    def features(self, ids):
        return self.layer(30 * self.layer(self.table(ids)))

    def scores(self, ids):
        return self.features(ids) @ self.table.weight.T

    def forward(self, ids):
        return self.scores(ids), self.features(ids) @ self.halves[:64].T


def test_reused_tied_and_divided_weights():
    model, ids = Shared().requires_grad_(False), torch.randint(50, (16, 8))
    quantized = fq.quantize(model, kit.plain("w8a8"), [ids])
    assert 0 < zoo.distance(quantized.scores(ids), model.scores(ids)) < 0.03
    with pytest.raises(fq.InputError, match="halves.*only a piece"):
        in_python(quantized)(ids)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_model_that_was_saved_in_eager_mode(name, tmp_path):
    quantized = fq.quantize(zoo.build(name), kit.plain("w8a16", eager=True))
    quantized.save_pretrained(tmp_path)
    assert zoo.error(in_python(fq.load(tmp_path)), quantized, zoo.tokens()) < 1e-5


def test_a_layer_with_weight_norm():
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 32, 3))
    model, x = zoo.randomize(nn.Sequential(conv, nn.ReLU())).eval(), torch.randn(4, 16, 9)
    quantized = fq.quantize(model, kit.plain("w8a16"), [x])
    assert (
        0 < zoo.error(quantized[0], conv, x) < 0.02
        and zoo.distance(quantized[0].weight, conv.weight.data) < 0.02
    )
    assert zoo.error(in_python(quantized), quantized, x) < 1e-5
    folded = fq.quantize(nn.Sequential(conv, nn.BatchNorm1d(32)).eval(), kit.plain("w8a16"), [x])
    with pytest.raises(fq.InputError, match="only a piece or a function"):
        folded[0](x)


def test_a_users_pass_that_moves_weights_closes_the_way_back():
    class Swap(fq.Pass):
        name = "double"

        def run(self, program, context):
            program.weights = {name: 2 * weight for name, weight in program.weights.items()}

    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64)
    steps = fq.pipeline("w8a16").insert(Swap(), after="canonicalize")
    quantized = fq.quantize(model, "w8a16", [x], pipeline=steps)
    assert zoo.distance(quantized(x), 2 * model(x).detach()) < 0.02
    with pytest.raises(fq.InputError, match="a pass of yours"):
        quantized[0](x)
