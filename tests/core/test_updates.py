"""Modules that update their own tensors at each call go on doing so."""

import copy

import kit
import pytest
import torch
import transformers as hf
import zoo
from torch import nn

import fxquant as fq

# Each takes the module and the mean of its input. Most change nothing when a call is repeated.
UPDATES = {
    "in place": lambda m, mean: m.seen.lerp_(mean, 0.5),
    "the latest": lambda m, mean: setattr(m, "seen", mean),
    "the largest": lambda m, mean: setattr(m, "seen", m.seen.maximum(mean)),
    "through .data": lambda m, mean: setattr(m.seen, "data", m.seen.maximum(mean)),
}


class Remembering(nn.Module):
    def __init__(self, update, width=32, *, is_buffer=True):
        super().__init__()
        self.update, self.fc, self.seen = update, nn.Linear(width, width), torch.zeros(width)
        if is_buffer:
            self.register_buffer("seen", vars(self).pop("seen"))

    def forward(self, x):
        y = self.fc(x) - self.seen
        UPDATES[self.update](self, x.flatten(0, -2).mean(0))
        return y


def build(update, **options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), Remembering(update, **options)).eval().requires_grad_(False)


def batches():
    return [torch.randn(4, 32, generator=torch.Generator().manual_seed(i)) + i for i in range(4)]


def quantized(model, data=None):
    with pytest.warns(fq.FxQuantWarning, match="seen"):
        return fq.quantize(model, kit.plain("w8a16"), data)


@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_is_updated_through_lower_save_and_load(update, tmp_path):
    model, (*first, last) = build(update), batches()
    converted = quantized(model, first)
    assert not model[1].seen.any() and not converted[1].seen.any()
    lowered = fq.lower(converted, round_activations=False)
    for x in first:
        expected = model(x)
        assert zoo.distance(converted(x), expected) < 0.02 and zoo.distance(lowered(x), expected) < 0.02
    fq.save(converted, tmp_path / "saved")
    assert zoo.distance(fq.load(tmp_path / "saved", model=build(update))(last), model(last)) < 0.02
    with pytest.raises(fq.ExportError, match="seen"):
        fq.export(converted, tmp_path / "model.onnx")


def test_so_is_a_plain_attribute():
    model = build("the latest", is_buffer=False)
    converted = quantized(model, batches())
    assert all(zoo.distance(converted(x), model(x)) < 0.02 for x in batches())


def test_a_table_for_each_size_and_a_kept_result_are_no_state():
    def forward(m, x):
        if len(m.table) < 32:
            m.register_buffer("table", torch.arange(32.0))
        m.result = m.fc(x) + m.table
        return m.result

    model = kit.Function(forward, fc=nn.Linear(32, 32))
    model.register_buffer("table", torch.zeros(1))
    prepared = fq.prepare(model, kit.plain("w8a16"), batches()[0], regions=False)
    assert zoo.distance(prepared(batches()[1]), model(batches()[1])) < 1e-6


def test_a_decoder_updates_its_buffer_at_each_cached_step():
    torch.manual_seed(0)
    sizes = zoo.DECODER | {"num_hidden_layers": 1, "initializer_range": 0.15, "eos_token_id": None}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).eval()
    model.model.layers[0].mlp = Remembering("the largest", sizes["hidden_size"])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    converted, reference = quantized(model), copy.deepcopy(model)
    ours, theirs = (m.generate(zoo.tokens(1, 5), **options).logits for m in (converted, reference))
    assert zoo.distance(torch.stack(ours), torch.stack(theirs)) < 0.03
