"""A model that is on the device is quantized there, and its result stays there."""

import copy

import hybrids
import kit
import pytest
import speech_kit
import torch
import zoo
from device_kit import (
    CPU,
    ROWS,
    TEXT,
    Gated,
    assert_as_good,
    build_llama,
    llama,
    on,
    output,
    quantize,
    thorough,
)
from torch import nn
from triton_kit import HAS_GPU, needs_gpu

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
GPTQ = fq.preset("w4a16", algorithms=["gptq"])


def check(build, config, data, place, data_on=None, **options):
    """Returns the result, which is as good as the CPU's."""
    ours = fq.quantize(build().to(place), config, on(data_on or place, data), **options)
    theirs = fq.quantize(build(), config, data, **options)
    assert_as_good(output(ours, data[0], place), output(theirs, data[0]), output(build(), data[0]))
    return ours


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (torch.float32, fq.preset("w8a8", kv_cache="fp8")),
        (torch.bfloat16, fq.preset("w4a16")),
        (torch.float16, fq.preset("w4a4", kv_cache="int8")),
        (torch.bfloat16, fq.preset("w4a8", algorithms=["smoothquant", "rotation", "gptq"], eager=True)),
        (torch.float32, kit.plain("fp8", kv_cache="fp8", eager=True)),
    ],
)
def test_a_language_model(device, dtype, config):
    if config.quant_mode is fq.QuantizationMode.eager_mode:
        quantized = check(lambda: build_llama(dtype=dtype), config, TEXT, device, data_on=CPU)
    else:
        quantized, on_cpu = (quantize(llama(64, dtype, place), config) for place in (device, CPU))
        exact = output(llama(64, dtype), TEXT[0])
        assert_as_good(output(quantized, TEXT[0], device), output(on_cpu, TEXT[0]), exact)
    ids = TEXT[0]["input_ids"].to(device)
    mask = torch.ones_like(ids).triu()  # padding on the left
    for options in ({}, {"num_beams": 2}, {"do_sample": True}, {"attention_mask": mask}):
        assert quantized.generate(ids, **GREEDY | options).shape == (4, 27)
    assert quantized(ids, labels=ids).loss.isfinite()
    by_parts = quantized.lm_head(quantized.model(ids).last_hidden_state)
    assert zoo.distance(by_parts.detach().cpu(), output(quantized, ids, device)) < 0.3


@pytest.mark.parametrize("name", ["gemma", "gpt2", "mixtral", "t5", "bert", "vit", "resnet"])
def test_the_zoo(device, name):
    data = zoo.data(name, 2)
    quantized = check(lambda: zoo.build(name), kit.plain("w8a8"), data, device)
    if quantized.can_generate():
        ids = data[0]["input_ids"]
        tokens = quantized.generate(ids.to(device), **GREEDY)
        assert tokens.device == device and tokens.shape == zoo.model(name).generate(ids, **GREEDY).shape


@pytest.mark.parametrize("name", ["mamba2"])
def test_a_hybrid(device, name):
    quantized = fq.quantize(hybrids.build(name).to(device), kit.plain("w8a16"))
    ids = zoo.tokens(2, 5)
    assert zoo.distance(output(quantized, ids, device), output(hybrids.model(name), ids)) < 0.1
    assert quantized.generate(ids.to(device), **GREEDY).shape == (2, 8)


def test_experts_in_eager_mode(device):
    check(lambda: zoo.build("mixtral"), kit.plain("w8a8", eager=True), zoo.data("mixtral", 2), device)


def test_regions(device):
    check(Gated, "w8a8", ROWS, device, data_on=CPU)
    quantized = check(build_llama, GPTQ, TEXT, device, regions=True)
    assert quantized.generate(zoo.tokens().to(device), **GREEDY).shape == (2, 15)


def test_a_table_of_positions_is_never_read_past_its_end(device):
    """Capture looks for the table's end, and the steps of `generate` are prepared ahead."""
    model = zoo.build("gpt2").to(device)
    quantized = fq.quantize(model, kit.plain("w8a16"))
    ids = zoo.tokens(1, model.config.n_positions - 3).to(device)
    first = int(quantized.generate(ids, max_new_tokens=1, do_sample=False)[0, -1])
    fast = fq.lower(quantized) if HAS_GPU else quantized
    tokens = fast.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=first)
    assert tokens[0, ids.shape[1] :].tolist() == [first]


def test_padded_batches(device):
    data = [batch | {"attention_mask": torch.ones_like(batch["input_ids"]).tril(20)} for batch in TEXT]
    check(lambda: zoo.build("bert"), kit.plain("w8a8"), data, device, data_on=CPU)


@pytest.mark.parametrize("eager", [False, True])
def test_a_prepared_model_learns_from_calls(device, eager):
    def scales(place):
        prepared = fq.prepare(build_llama().to(place), kit.plain("w8a8", eager=eager))
        prepared(**on(place, TEXT[0]))
        prepared.generate(zoo.tokens().to(place), **GREEDY)
        return kit.activation_scales(fq.convert(prepared)).cpu()

    torch.testing.assert_close(scales(device), scales(CPU), rtol=1e-3, atol=0)


def test_its_own_text(device):
    ours, theirs = (
        fq.quantize(build_llama().to(p), GPTQ, "self", samples=8, seq_len=8) for p in (device, CPU)
    )
    assert_as_good(output(ours, TEXT[0], device), output(theirs, TEXT[0]), output(llama(), TEXT[0]))


def test_data_on_the_device_for_a_model_that_is_not(device):
    assert kit.same_codes(*(fq.quantize(llama(), GPTQ, on(place, TEXT)) for place in (device, CPU)))


@pytest.mark.parametrize("eager", [False, True])
def test_solving_on_the_cpu(device, eager):
    check(build_llama, fq.preset("w8a8", algorithms=["awq", "gptq"], eager=eager), TEXT, device, device="cpu")


@pytest.mark.parametrize("rest", ["device", "cpu", "disk"])
def test_a_device_map(device, rest, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    rest = str(device) if rest == "device" else rest
    places = {"model.layers": rest} | dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), str(device)
    )
    model = accelerate.dispatch_model(build_llama(), places, offload_dir=tmp_path)
    quantized = fq.quantize(model, GPTQ, on(device, TEXT))
    got = output(quantized, TEXT[0], quantized.device)
    assert_as_good(got, output(fq.quantize(llama(), GPTQ, TEXT), TEXT[0]), output(model, TEXT[0], device))
    assert 0 < fq.evaluate(quantized, TEXT, reference=model).kl_divergence < 0.01


def test_speech(device):
    data = [{"input_features": speech_kit.features(), "decoder_input_ids": zoo.tokens(2, 5)}]
    quantized = check(speech_kit.whisper, kit.plain("w8a8"), data, device)
    assert quantized.generate(speech_kit.features().to(device), max_new_tokens=3).device == device


@thorough
def test_a_diffusion_pipeline(device):
    diffusion_kit = pytest.importorskip("diffusion_kit")
    pipe = diffusion_kit.stable_diffusion().to(device)
    quantized = fq.quantize(pipe, kit.plain("w8a8"), [{"prompt": "snow", "num_inference_steps": 2}])
    pictures = (diffusion_kit.picture(own, "snow", num_inference_steps=2) for own in (quantized, pipe))
    assert 0 < zoo.distance(*pictures) < 0.1


class Awkward(nn.Module):
    """It keeps some tensors on the host, as models do: a plain attribute, lengths, and what it makes with no device."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.table = torch.tensor(2.0), torch.linspace(0, 1, 32)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        x = self.gain * x + self.table.to(x.device) + torch.arange(x.shape[1])[:, None].to(x) / 8
        x = self.first(x)[:, :, torch.arange(31, -1, -1)] * torch.tensor([0.5], device=x.device)
        return self.second(x + torch.ones(32).type_as(x))


def test_tensors_that_the_model_keeps_on_the_host(device):
    quantized = check(Awkward, "w8a8", ROWS, device)
    assert hasattr(quantized, "graph_module")
    assert (
        zoo.distance(output(copy.deepcopy(quantized).cpu(), ROWS[0]), output(quantized, ROWS[0], device))
        < 0.02
    )


@needs_gpu  # the simulated device has no fused cells
def test_a_recurrent_network(device):
    def build():
        torch.manual_seed(0)
        parts = {"rnn": nn.LSTM(32, 32, batch_first=True), "head": nn.Linear(32, 8)}
        return kit.Function(lambda self, x: self.head(self.rnn(x)[0]), **parts)

    check(build, kit.plain("w8a8-dynamic"), ROWS, device)


def test_inputs_on_the_host_are_moved(device):
    """As the model's own code did, which is not in the graph."""
    model = kit.Function(lambda self, x: self.layer(x.to(self.layer.weight.device)), layer=nn.Linear(32, 8))
    quantized = fq.quantize(model.to(device), kit.plain("w8a16"), ROWS)
    assert 0 < zoo.distance(quantized(ROWS[0]).cpu(), model(ROWS[0]).detach().cpu()) < 0.02
