"""Classes as people write them, and changes that no `__setattr__` sees."""

import collections
import copy
import dataclasses
import pickle
import threading
from unittest import mock

import kit
import pytest
import torch
import transformers
import zoo
from torch import nn

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
only_the_graph = pytest.mark.filterwarnings("error:.*own Python")
X = torch.randn(4, 6, 32, generator=torch.Generator().manual_seed(0))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.b(self.a(x))


def quantize(model, example=X):
    return fq.quantize(model.eval(), kit.plain("w8a16"), [example])


def close(a, b):
    return 0 < zoo.distance(a.detach(), b.detach()) < 0.03


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


class Tunable(Pair):
    def __init__(self):
        super().__init__()
        self.config, self.scales, self.mask = Settings(), {"all": [1.0]}, torch.ones(32)
        self.history = []
        self.register_buffer("table", torch.ones(32))
        self.register_buffer("unset", torch.full((2,), torch.nan))

    def scale(self):
        return self.config.scale * self.scales["all"][0] * getattr(self, "boost", 1.0)

    def forward(self, x):
        return super().forward(x) * self.scale() * self.mask * self.table * (2 if self.training else 1)


CHANGES = {
    "field": lambda model: setattr(model.config, "scale", 2.0),
    "config": lambda model: setattr(model, "config", Settings(2.0)),
    "item": lambda model: model.scales["all"].insert(0, 2.0),
    "tensor": lambda model: model.mask.data.mul_(2),
    "new": lambda model: setattr(model, "boost", 2.0),
    "buffer": lambda model: model.register_buffer("table", torch.full((32,), 2.0)),
    "mode": lambda model: model.train(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_place_is_followed(change):
    quantized = quantize(model := Tunable())
    for own in (model, quantized):
        change(own)
    for result in (quantized, quantized, pickle.loads(pickle.dumps(quantized))):
        assert close(result(X), model(X))


@only_the_graph
def test_what_forward_does_not_read_leaves_the_graph_running():
    quantized = quantize(model := Tunable())
    quantized.history.append(quantized.get_buffer("unset"))
    assert close(pickle.loads(pickle.dumps(quantized))(X), model(X)) and close(quantized(X), model(X))


def test_a_transformers_config_is_followed():
    config = copy.deepcopy(zoo.model("llama").config)
    config.pad_token_id = 0
    model, ids = transformers.AutoModelForSequenceClassification.from_config(config), zoo.tokens()
    quantized = quantize(model, {"input_ids": ids})
    ids[:, -3:] = quantized.config.pad_token_id = config.pad_token_id = 5
    assert zoo.error(quantized, model, {"input_ids": ids}) < 0.1


@only_the_graph
def test_a_weight_that_was_read_before_converting_is_quantized():
    prepared = fq.prepare(model := Pair().eval(), kit.plain("w8a16"), X)
    assert prepared.a.weight.equal(model.a.weight)
    assert fq.convert(prepared)(X).equal(quantize(model)(X))


class Private(Pair):
    def __init__(self):
        super().__init__()
        self._state = collections.defaultdict(list, locks=[threading.Lock()])
        self.first = lambda x: self.a(x)

    def _forward(self, x):
        return self.a(x)

    def forward(self, x):
        return self.b(self._forward(x))


def test_private_names_and_closures_are_the_models():
    quantized = quantize(model := Private())
    assert close(quantized._forward(X), model._forward(X)) and quantized.first(X).equal(quantized.a(X))
    assert quantized._state["other"] == [] and "other" not in model._state


class Doubled(Pair):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.norm() > 0 else x


def test_a_class_with_its_own_call():
    model = Doubled()
    for outer in (model, Branching(model)):
        assert close(quantize(outer)(X), outer(X))
    quantized = quantize(model)
    assert close(quantized.forward(X), model.forward(X))
    for own in (model, quantized):
        own.register_forward_hook(lambda *call: call[2] + 1)
    assert close(quantized(X), model(X))


class Keeping(Pair):
    mask = None

    def masked(self, x):
        if self.mask is None:
            self.mask = torch.ones(32)
        return x * self.mask

    def forward(self, x):
        self.features = self.a(self.masked(x)).detach()
        return self.b(self.features)


def test_an_attribute_that_forward_sets_is_never_an_earlier_calls():
    (model := Keeping())(X)
    quantized = quantize(model)
    assert close(quantized(2 * X), model(2 * X)) and quantized.masked(X).equal(X)
    with pytest.raises(AttributeError, match="ran the graph"):
        quantized.features.sum()
    quantized((2 * X).requires_grad_())
    assert close(quantized.features, model.features)


@only_the_graph
def test_a_large_weight_that_no_call_reached_is_not_the_float_models():
    model = Pair()
    model.tower = nn.Linear(1100, 1100)
    quantized = quantize(model)
    quantized.tower.weight.data.zero_()
    assert model.tower.weight.any() and not quantized.tower.weight.any() and close(quantized(X), model(X))


def test_an_rnn_is_pickled_after_its_python_ran():
    quantized = quantize(nn.Sequential(nn.LSTM(32, 32, batch_first=True)))
    before = quantized[0](X)[0]
    assert pickle.loads(pickle.dumps(quantized))[0](X)[0].equal(before)


def test_tying_again_and_streaming_from_python():
    quantized, ids, streamer = kit.quantize("llama", kit.plain("w8a16")), zoo.tokens(1), mock.Mock()
    quantized.tie_weights()
    embeds = quantized.get_input_embeddings()(ids)
    tokens = quantized.generate(inputs_embeds=embeds, streamer=streamer, max_new_tokens=3, do_sample=False)
    prompt, *steps = (call.args[0] for call in streamer.put.call_args_list)
    assert not prompt.numel() and torch.cat(steps).equal(tokens[0]) and streamer.end.call_count == 1


def test_a_lowered_model_knows_its_size():
    model, quantized = zoo.model("llama"), kit.quantize("llama", kit.plain("w8a16"))
    for result in (quantized, fq.lower(quantized)):
        for options in ({}, {"exclude_embeddings": True}):
            assert result.num_parameters(**options) == model.num_parameters(**options)
        assert 0.25 < result.get_memory_footprint() / model.get_memory_footprint() < 0.5
