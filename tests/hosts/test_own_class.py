"""A model that traces whole keeps its class, its methods and its attributes."""

import abc
import copy
import io
import pickle
import threading
import warnings

import kit
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq


class Classifier(nn.Module):
    KIND = "tiny"

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.5))
        self.head, self.other = nn.Linear(128, 4), nn.Linear(128, 2)
        self.labels, self.temperature, self.source = ["a", "b", "c", "d"], 2.0, "mine"

    @property
    def width(self):
        return self.head.weight.shape[1]

    def forward(self, x):
        return self.head(self.encoder(x)) / self.temperature

    def predict(self, x):
        return [self.labels[index] for index in self(x).argmax(-1)]

    def embed(self, x):
        return self.other(self.encoder(x.to(next(self.encoder.parameters()))))


def close(a, b):
    return 0 < zoo.distance(a.detach(), b.detach()) < 0.03


@pytest.fixture
def x():
    return torch.randn(16, 64)


@pytest.fixture
def model():
    return zoo.randomize(Classifier()).eval()


@pytest.fixture
def quantized(model, x):
    return quietly(fq.quantize, model, kit.plain("w8a8-dynamic"), [x])


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FxQuantWarning)
        return function(*args, **kwargs)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("lowers", [False, True])
@pytest.mark.parametrize("again", [lambda model: model, copy.copy, copy.deepcopy, saved_and_loaded])
def test_methods_and_attributes(model, quantized, x, lowers, again):
    quantized.embed(x)
    result = again(fq.lower(quantized) if lowers else quantized)
    assert isinstance(result, Classifier) and isinstance(result.head, nn.Linear)
    assert (result.KIND, result.width, result.source) == ("tiny", 128, "mine")
    assert result.predict(x) == [model.labels[index] for index in quantized(x).argmax(-1)]
    assert close(result.embed(x), model.embed(x)) and close(result(x), model(x))
    assert result.state_dict().keys() == quantized.state_dict().keys()
    result.labels.append("e")
    assert len(model.labels) == 4


def test_a_loaded_model_gets_its_class_from_a_float_one(model, quantized, x, tmp_path):
    fq.save(quantized, tmp_path)
    with torch.device("meta"):
        shell = Classifier()
    assert fq.load(tmp_path, model=shell).embed(x).equal(quantized.embed(x))
    assert fq.load(tmp_path)(x).equal(quantized(x))
    with pytest.raises(fq.LoadError, match="has Classifier at ''.*Linear"):
        fq.load(tmp_path, model=nn.Linear(2, 2))


def test_a_prepared_model_learns_from_its_methods(model, x):
    prepared = quietly(fq.prepare, model, kit.plain("w8a8"), x)
    assert prepared.labels == model.labels and prepared.predict(x) == model.predict(x)
    with pytest.raises(fq.InputError, match="new temperature"):
        prepared.temperature = 1.0
    assert fq.convert(prepared)(x).equal(quietly(fq.quantize, model, kit.plain("w8a8"), [x])(x))


def test_a_sequential_is_still_its_layers(x):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    quantized = fq.quantize(model, "w8a16", [x])
    assert len(quantized) == 3 and close(quantized[:2](x), model[:2](x))
    assert close(quietly(quantized.append(nn.Tanh()), x), model(x).tanh())


EDITS = {
    "temperature was changed": lambda model: setattr(model, "temperature", 5.0),
    "head was replaced": lambda model: setattr(model, "head", nn.Identity()),
    "head.bias was changed": lambda model: model.head.bias.data.add_(1),
    "head.weight was changed": lambda model: setattr(model.head, "weight", nn.Parameter(torch.eye(4, 128))),
    "hooks of encoder.2": lambda model: model.encoder[2].register_forward_hook(lambda *call: -call[2]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_means_what_it_means_in_float(model, quantized, x, edit, tmp_path):
    for own in (model, quantized):
        EDITS[edit](own)
    with pytest.warns(fq.FxQuantWarning, match=edit):
        assert close(quantized(x), model(x))
    for other in (fq.lower(quantized), copy.deepcopy(quantized).cpu()):
        assert close(quietly(other, x), model(x))
    is_lost = edit.startswith("head")
    with pytest.raises(fq.InputError, match=edit) if is_lost else pytest.warns(fq.FxQuantWarning, match=edit):
        fq.save(quantized, tmp_path)


def test_the_graph_runs_again_once_a_change_is_undone(quantized, x):
    before, head, keys = quantized(x), quantized.head, list(quantized.state_dict())
    quantized.head, quantized.note = nn.Sequential(head, nn.Linear(4, 4)), "a new attribute is no change"
    assert "head.1.weight" in quantized.state_dict() and "head.0.bias" in dict(quantized.named_parameters())
    quantized.head = head
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert quantized(x).equal(before) and list(quantized.state_dict()) == keys


def test_training_mode_is_the_models(quantized, x):
    before = quantized(x)
    quantized.encoder[3].train()
    assert not quietly(quantized, x).equal(quietly(quantized, x))
    assert quantized.eval()(x).equal(before)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.add_(1),
        lambda weight: setattr(weight, "data", torch.zeros(4, 128)),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: weight.requires_grad_(),
        nn.init.normal_,
    ],
)
def test_a_quantized_weight_refuses_writes(quantized, write):
    with pytest.raises(fq.InputError, match="head.weight is quantized"):
        write(quantized.head.weight)


def test_new_weights_are_never_read_through_an_old_record(quantized, x):
    quantized.load_state_dict(quantized.state_dict())
    quantized.embed(x)
    other = quietly(fq.quantize, zoo.randomize(Classifier(), 1).eval(), kit.plain("w8a8-dynamic"), [x])
    quantized.load_state_dict(other.state_dict())
    assert (
        quantized(x).equal(other(x))
        and other.program.metadata.losses != quantized.program.metadata.losses == {}
    )
    with pytest.raises(fq.InputError, match="load_state_dict"):
        quantized.embed(x)


def test_what_cannot_be_copied_or_pickled(model, x):
    model.lock = threading.Lock()
    quantized = quietly(fq.quantize, model, "w8a16", [x])
    assert copy.deepcopy(fq.lower(quantized)).lock is model.lock
    with pytest.warns(fq.FxQuantWarning, match="only its graph"):
        assert pickle.loads(pickle.dumps(quantized))(x).equal(quantized(x))


def test_the_models_own_hooks_run_once(model, x):
    model.register_forward_hook(lambda *call: 3 * call[2])
    quantized = quietly(fq.quantize, model, "w8a16", [x])
    assert close(quantized(x), model(x))
    quantized.temperature = 1.0
    with pytest.raises(fq.InputError, match="own hooks"):
        quantized(x)


def test_compile_and_export_take_the_graph_until_the_model_is_changed(model, quantized, x):
    quantized.embed(x)
    assert torch.compile(quantized, backend="eager", fullgraph=True)(x).equal(quantized(x))
    assert torch.export.export(quantized, (x,)).module()(x).equal(quantized(x))
    torch.compiler.reset()
    quantized.temperature = model.temperature = 7.0
    assert close(quietly(torch.compile(quantized, backend="eager"), x), model(x))


def test_no_float_weight_is_kept(model, quantized):
    assert len(pickle.dumps(quantized)) < len(pickle.dumps(quantized.program)) + 10_000
    assert sum(x.nbytes for x in quantized.parameters()) < 0.35 * sum(x.nbytes for x in model.parameters())


def test_a_class_whose_first_base_is_no_module(x):
    class Block(abc.ABC, nn.Linear):
        def twice(self, x):
            return 2 * self(x)

    model = nn.Sequential(Block(64, 64), Block(64, 8))
    assert close(fq.quantize(model, "w8a16", [x])[0].twice(x), model[0].twice(x))
