import collections
import copy
import dataclasses

import kit
import pytest
import torch
import zoo
from kit import Function
from torch import nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_in
from fxquant.frontends import capture
from fxquant.models import as_module

W8 = kit.plain("w8a16")


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_prepared_graph_is_the_model_at_other_sizes(name):
    prepared = kit.prepare(name, "w8a8")
    for size, length in ((1, 1), (3, 9), (7, 2)):
        assert zoo.error(prepared, zoo.model(name), zoo.batch(name, size, length)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "gemma", "gpt2", "t5", "resnet"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models(name, dtype):
    model, data = zoo.build(name, dtype), zoo.data(name)
    data = [b if isinstance(b, dict) else (b[0].to(dtype),) for b in data]
    quantized = fq.quantize(model, "w8a8", data)
    assert zoo.error(quantized, model, data[0]) < 0.12 and fq.inspect(quantized).quantized_fraction > 0.95
    assert not [event for event in kit.events(quantized, outcome="fallback") if "undone" in event.detail]


@pytest.mark.parametrize("name", zoo.DECODERS)
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 9}, {"num_beams": 3}, {"use_cache": False}]
)
def test_generate_gives_the_models_logits_on_a_left_padded_batch(name, options):
    ids, mask = zoo.tokens(2, 9), torch.ones(2, 9, dtype=torch.int64)
    ids[0, :4], mask[0, :4] = 0, 0
    outputs = []
    for model in (kit.prepare(name, W8).float_model, zoo.model(name)):
        torch.manual_seed(1)
        settings = {
            "max_new_tokens": 6,
            "output_logits": True,
            "return_dict_in_generate": True,
            "pad_token_id": 0,
        }
        outputs.append(model.generate(ids, attention_mask=mask, **settings, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert zoo.distance(*(torch.stack(output.logits) for output in outputs)) < 1e-5


def test_a_language_model_keeps_its_interface_and_refuses_the_rest():
    model, ids = zoo.model("llama"), zoo.tokens()
    quantized = fq.quantize(model, W8)
    assert quantized(ids, labels=ids).loss.item() == pytest.approx(
        model(ids, labels=ids).loss.item(), rel=1e-2
    )
    assert quantized.config.hidden_size == 64 and isinstance(quantized.graph_module, torch.fx.GraphModule)
    first = quantized(ids[:, :5])
    rest = quantized(ids[:, 5:], past_key_values=cache_in(first), output_attentions=False, logits_to_keep=2)
    assert zoo.distance(rest.logits, quantized(ids, return_dict=False)[0][:, -2:]) < 1e-5
    for bad in (
        {"output_hidden_states": True},
        {"inputs_embeds": torch.ones(1)},
        {"attention_mask": ids[:, :3]},
    ):
        with pytest.raises(fq.InputError, match=next(iter(bad))):
            kit.graph_of(quantized)(ids, **bad)
    with pytest.raises(fq.InputError, match="range of any ids"):
        quantized(ids + 1000)
    with pytest.raises(fq.InputError, match="before you quantize"):
        quantized.half()


def test_an_encoder_takes_the_optional_inputs_that_its_example_lacked():
    ids = zoo.tokens(3, 8)
    inputs = {"input_ids": ids, "attention_mask": ids > 30, "token_type_ids": ids % 2}
    prepared = kit.prepare("bert", W8)
    assert zoo.error(prepared, zoo.model("bert"), inputs) < 1e-5
    assert type(prepared(ids)) is type(zoo.model("bert")(ids))
    with pytest.raises(fq.InputError, match="at most 512"):
        prepared(zoo.tokens(1, 513))


@pytest.mark.parametrize("example", [(1, 8), (1, 1, 8), (5, 1, 8)])
def test_sizes_of_one_in_the_example_stay_free(example):
    model = nn.Linear(8, 4)
    quantized = fq.quantize(model, W8, example_inputs=torch.randn(example))
    for size in (1, 2, 7):
        assert zoo.error(quantized, model, torch.randn(*[size] * (len(example) - 1), 8)) < 0.01


def test_a_dimension_that_had_to_stay_fixed_is_reported():
    model = Function(lambda m, x: sum(m.fc(x[:, i]) for i in range(x.shape[1])), fc=nn.Linear(8, 4))
    with pytest.warns(fq.FxQuantWarning, match="axis 1 of .* only size 3"):
        quantized = fq.quantize(model, W8, example_inputs=torch.randn(2, 3, 8))
    assert zoo.error(quantized, model, torch.randn(5, 3, 8)) < 0.01
    with pytest.raises(fq.InputError, match=r"takes \(batch, 3, 8\)"):
        kit.graph_of(quantized)(torch.randn(2, 4, 8))


class Branching(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.test, self.fc = test, nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(x) * 2 if self.test(x) else self.fc(x) * 3


@pytest.mark.parametrize(
    "test",
    [
        lambda x: x.sum() > 0,
        lambda x: x.shape[1] > 1,
        lambda x: x.shape[1] < 40,
        lambda x: x.shape[0] % 2,
        lambda x: x.shape[1] != 9,
    ],
)
def test_a_branch_is_never_taken_silently(test):
    model = nn.Sequential(collections.OrderedDict(inner=Branching(test)))
    with pytest.raises(
        fq.CaptureError, match=r"'inner' \(Branching\).*test_capture.py, line \d+.*eager_mode"
    ):
        fq.prepare(model, W8, torch.randn(2, 5, 8), regions=False)
    with pytest.warns(fq.FxQuantWarning, match=r"traced regions.*test_capture.py, line \d+"):
        prepared = fq.prepare(model, W8, torch.randn(2, 5, 8))
    for x in (torch.ones(2, 5, 8), -torch.ones(1, 1, 8), torch.ones(3, 9, 8), torch.ones(2, 41, 8)):
        assert torch.allclose(prepared(x), model(x), atol=1e-6)


@pytest.mark.parametrize(
    ("test", "good", "bad"),
    [
        (lambda x: x.shape[2] < 40, 39, 40),
        (lambda x: x.shape[2] % 2, 9, 4),
        (lambda x: x.shape[2] != 9, 10, 9),
    ],
)
def test_a_branch_on_a_pictures_size_is_announced_and_its_other_arm_refused(test, good, bad):
    model = Branching(test)
    with pytest.warns(fq.FxQuantWarning, match=r"test_capture.py, line \d+.*branches on a size"):
        quantized = fq.quantize(model, W8, example_inputs=torch.randn(2, 3, 5, 8))
    assert all(zoo.error(quantized, model, torch.randn(3, 3, height, 8)) < 0.01 for height in (5, good))
    with pytest.raises(fq.InputError, match=r"holds only where.*test_capture\.py"):
        kit.graph_of(quantized)(torch.randn(2, 3, bad, 8))
    assert zoo.error(quantized, model, torch.randn(2, 3, bad, 8)) < 0.01  # in its own Python


def test_a_branch_beyond_the_sizes_tried_is_enforced_on_each_call():
    quantized = fq.quantize(Branching(lambda x: x.shape[1] < 5000), W8, example_inputs=torch.randn(2, 5, 8))
    with pytest.raises(fq.InputError, match="at most 4999"):
        kit.graph_of(quantized)(torch.randn(1, 5000, 8))


def test_torch_cond_is_right_on_both_arms(tmp_path):
    model = Function(
        lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.fc(x),)), fc=nn.Linear(8, 8)
    )
    fq.save(fq.quantize(model, W8, example_inputs=torch.randn(2, 8)), tmp_path)
    for x in (torch.rand(3, 8), -torch.rand(3, 8)):
        assert zoo.error(fq.load(tmp_path), model, x) < 0.01


def test_writes_through_views_and_to_inputs():
    def forward(m, x):
        y = m.fc(x.relu_())
        y[:, :2] *= 3
        y[:, 3] = 1
        return y

    model, x = Function(forward, fc=nn.Linear(8, 4)), torch.randn(3, 8)
    before = x.clone()
    output = as_module(capture(model, x))(x)
    assert torch.equal(x, before.relu()) and torch.allclose(output, model(before), atol=1e-6)


def test_a_model_with_state_keeps_it_in_python_and_is_left_as_it_was():
    model = Function(lambda m, x: m.fc(x) + m.steps.add_(1), fc=nn.Linear(8, 4))
    model.register_buffer("steps", torch.zeros(()))
    with pytest.raises(fq.CaptureError, match="'steps'"):
        fq.prepare(model, W8, torch.randn(2, 8), regions=False)
    with pytest.warns(fq.FxQuantWarning, match="'steps'"):
        quantized = fq.quantize(model, "w8a8", [torch.randn(2, 8)] * 2)
    quantized(torch.randn(2, 8))
    assert model.steps == 0 and model.training and quantized.steps == 1


def test_state_in_a_plain_attribute_is_refused_or_not_disturbed():
    def counting(m, x):
        m.number += 1
        return m.fc(x) * m.number

    def adapting(m, x):
        m.number = min(m.number, int(x.shape[1] > 1) + 1)
        return m.fc(x) * m.number

    x = torch.randn(2, 5, 8)
    with pytest.raises(fq.CaptureError, match="state between calls"):
        capture(Function(counting, fc=nn.Linear(8, 4), number=0), x)
    model = Function(adapting, fc=nn.Linear(8, 4), number=2)
    with pytest.warns(fq.FxQuantWarning, match="length != 1"):
        module = as_module(capture(model, x))
    assert model.number == 2 and zoo.error(module, model, torch.randn(3, 9, 8)) < 1e-6


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extra: dict


def test_structured_arguments_and_results():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 4)

        def forward(self, pair, scale=2.0, *, shift):
            return Result(self.fc(pair["a"] + pair["b"][0]) * scale, {"shift": [shift, None]})

    model, x = Model(), torch.randn(3, 8)
    module = as_module(capture(model, {"pair": {"a": x, "b": (x,)}, "shift": x}))
    result = copy.deepcopy(module)({"b": [x[:1]], "a": x[:1]}, 2.0, shift=x[:1])
    assert isinstance(result, Result) and result.extra["shift"][1] is None
    assert torch.allclose(result.scores, model.fc(2 * x[:1]) * 2)
    with pytest.raises(fq.InputError, match="'scale'"):
        module({"a": x, "b": (x,)}, 3.0, shift=x)
    with pytest.raises(fq.InputError, match="'shift' is missing"):
        module({"a": x, "b": (x,)})


@pytest.mark.parametrize("kind", ["graph module", "exported program"])
def test_models_that_are_graphs_already(kind):
    model, x = zoo.model("depthwise"), zoo.images()[0]
    if kind == "graph module":
        quantized = fq.quantize(
            torch.fx.symbolic_trace(model), kit.plain("w8a16", exclude=["stem"]), example_inputs=x
        )
    else:
        exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        quantized = fq.quantize(exported, kit.plain("w8a16", exclude=["stem"]))
    assert zoo.error(quantized, model, zoo.images(5)) < 0.01
    assert "classifier" in kit.weights(quantized) and "stem.0" not in kit.weights(quantized)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.Linear(8, 4), None, "needs example_inputs"),
        (nn.Linear(8, 4), torch.ones(2, 5), "itself fails on the example"),
        (nn.Linear(8, 4), "some text", "Tokenize"),
        (len, None, "nn.Module"),
        (nn.ReLU(), torch.ones(2, 5), "Nothing in this model would be quantized"),
    ],
)
def test_bad_models_and_examples(model, example, message):
    with pytest.raises(fq.FxQuantError, match=message):
        fq.prepare(model, W8, example)


def test_the_hooks_that_a_call_installs_do_not_stay_on_the_model():
    model, batch = zoo.build("vit"), {"pixel_values": zoo.images()[0], "output_hidden_states": True}
    expected = zoo.build("vit")(**batch).hidden_states
    for tried in (as_module(capture(model, batch)), model):
        torch.testing.assert_close(tried(**batch).hidden_states, expected)
