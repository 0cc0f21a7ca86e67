"""What crosses a region's border other than its arguments and results."""

import threading

import export_kit
import kit
import pytest
import safetensors.torch
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.regions.module import runs_of

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
ROWS = list(torch.randn(4, 24, 32, generator=torch.Generator().manual_seed(0)))
W8 = kit.plain("w8a16")


class Block(nn.Module):
    def __init__(self, keeps=False):
        super().__init__()
        self.fc, self.out = nn.Linear(32, 32), nn.Linear(32, 32)
        self.factor, self.keeps, self.kept = 1.0, keeps, None

    def forward(self, x, count=None, doubles=False):
        x = self.fc(x[:count]) * self.factor
        if self.keeps:
            self.kept = x
        return self.out(x.relu()) * (1 + doubles)


def around(function, **attributes):
    """A model that cannot be traced."""
    return kit.Function(lambda m, x: function(m, x) if x.sum() < 1e6 else x, **attributes).eval()


def sets_an_attribute(m, x):
    m.block.factor = 3.0
    return m.block(x)


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.other(x)
    return m.block(y.float())


def with_a_hook():
    kept = []
    model = around(lambda m, x: m.block(x) + kept[0], block=Block())
    model.block.fc.register_forward_hook(lambda _, args, y: kept.insert(0, y))
    return model


MODELS = {
    "an attribute is set": lambda: around(sets_an_attribute, block=Block()),
    "an attribute is read": lambda: around(lambda m, x: m.block(x) + m.block.kept, block=Block(keeps=True)),
    "a hook keeps a value": with_a_hook,
    "a size is passed": lambda: around(lambda m, x: m.block(x, len(x)), block=Block()),
    "a late call differs": lambda: around(
        lambda m, x: m.block(m.block(m.block(x)), None, True), block=Block()
    ),
    "autocast": lambda: around(under_autocast, block=Block(), other=nn.Linear(32, 32)),
    "weight_norm": lambda: around(lambda m, x: m.fc(x), fc=nn.utils.weight_norm(nn.Linear(32, 32))),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_the_models(name):
    model = MODELS[name]()
    model(ROWS[0])  # which leaves what the example would
    quantized = fq.quantize(model, W8, ROWS)
    assert 0 < zoo.error(quantized, model, torch.randn(40, 32)) < 0.02


def test_a_changed_setting_takes_effect():
    model = around(lambda m, x: m.block(x), block=Block())
    quantized = fq.quantize(model, W8, ROWS)
    expected = quantized(ROWS[0])
    quantized.block.factor = model.block.factor = 3.0
    with pytest.warns(fq.FxQuantWarning, match="block.factor was changed"):
        assert zoo.error(quantized, model, ROWS[0]) < 0.02
    quantized.block.factor = 1.0
    assert torch.equal(quantized(ROWS[0]), expected)


def test_a_model_that_cannot_be_copied_is_refused():
    with pytest.raises(fq.CaptureError) as caught:
        fq.quantize(around(lambda m, x: m.block(x), block=Block(), lock=threading.Lock()), W8, ROWS)
    assert "cannot be copied" in caught.value.__notes__[0]


@pytest.mark.parametrize("build", [around, kit.Function])
def test_the_float_models_lists_are_left_as_they_were(build):
    model = build(lambda m, x: m.log.append(x) or m.block(x), block=Block(), log=[])
    fq.quantize(model, "w8a8", ROWS)
    assert model.log == []


def remembering(m, x):
    m.last.copy_(x[0])
    m.latest = x
    return m.block(x) @ m.mixing


def with_plain_tensors():
    model = around(remembering, block=Block())
    model.register_buffer("last", torch.zeros(32))
    model.mixing, model.latest = torch.randn(32, 32), torch.zeros(1)
    return model


def test_a_saved_model_has_its_plain_tensors_and_none_of_the_data(tmp_path):
    prepared = fq.prepare(with_plain_tensors(), "w8a8", ROWS[0])
    prepared(ROWS[1])
    quantized = fq.convert(prepared)
    fq.save(quantized, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    assert not any(torch.isin(x.float(), ROWS[1]).any() for x in safetensors.torch.load_file(file).values())
    assert torch.equal(fq.load(tmp_path, model=with_plain_tensors())(ROWS[2]), quantized(ROWS[2]))


def test_a_bad_batch_is_named():
    with pytest.raises(fq.DataError, match="batch 4: .*shape"):
        fq.quantize(around(lambda m, x: m.block(x), block=Block()), "w8a8", [*ROWS, torch.zeros(2, 31)])


class Notes(fq.Pass):
    name = "notes"

    def run(self, program, context):
        self.record(program, "note", "seen")


def test_a_users_pass_sees_each_region_once_even_if_no_batch_reaches_it():
    model = around(lambda m, x: m.block(x), block=Block(), rare=nn.Linear(32, 32))
    quantized = fq.quantize(
        model, "w4a4", ROWS, pipeline=fq.pipeline("w4a4").insert(Notes(), after="rotation")
    )
    counts = {path: len(kit.events(run, "notes")) for path, run in runs_of(quantized).items()}
    assert counts == {"block": 1, "rare": 1}


def test_a_prepared_decoder_learns_from_generate_and_leaves_the_users_cache(tmp_path):
    model = export_kit.build("llama")
    model.model.layers[0].register_forward_hook(lambda _, args, y: y if y.sum() < 1e6 else None)
    prepared = fq.prepare(model, "gguf-q4_0")
    prepared.generation_config.repetition_penalty = 1.5
    prepared.generate(zoo.tokens(1, 40), max_new_tokens=2)
    assert prepared.calls == 1
    cache = cache_in(prepared(zoo.tokens(1, 5), use_cache=True))
    prepared(zoo.tokens(1, 1), **{cache_name(): cache})
    quantized = fq.convert(prepared)
    assert cache.get_seq_length() == 6
    assert fq.export(quantized, tmp_path / "model.gguf", tokenizer=export_kit.tokenizer()).check is not None
    quantized.generation_config.max_new_tokens = 3
    fq.save(quantized, tmp_path / "saved")
    defaults = fq.load(tmp_path / "saved", model=model).generation_config
    assert (defaults.max_new_tokens, defaults.repetition_penalty) == (3, 1.5)
