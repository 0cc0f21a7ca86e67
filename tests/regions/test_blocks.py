"""Decoders and encoders that do not trace whole keep their blocks, or all of their text decoder, as regions."""

import copy
import functools
import json
import pickle

import export_kit
import kit
import pytest
import torch
import transformers as hf
import zoo
from docs_kit import run_page
from torch import nn
from torch.nn import functional

import fxquant as fq
from fxquant import frontends
from fxquant.compat.transformers_api import cache_in, cache_name
from fxquant.regions.module import runs_of

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
W8 = kit.plain("w8a16")
DECODER = zoo.DECODER | {"num_hidden_layers": 3, "intermediate_size": 256, "initializer_range": 0.08}
TEXTS = [{"input_ids": zoo.tokens(2, 16, seed)} for seed in range(2)]
REWRITES = fq.preset("w8a8-dynamic", algorithms=[fq.RotationConfig(r2=True), fq.SmoothQuantConfig()])


def patch(module):
    """One branch on values before the module's own code, as people patch it in."""
    forward = module.forward

    def guarded(hidden_states, *args, **kwargs):
        if hidden_states.abs().max() > 1e4:
            hidden_states = hidden_states.clamp(-1e4, 1e4)
        return forward(hidden_states, *args, **kwargs)

    module.forward = guarded


class Clipped(nn.Module):
    """Stands among the blocks, and has no weights."""

    def forward(self, x, **_):
        return x.clamp(-1e4, 1e4) if x.abs().max() > 1e4 else x


def build(config, dtype=torch.float32):
    torch.manual_seed(0)
    return zoo.randomize(hf.AutoModelForCausalLM.from_config(config)).to(dtype).eval()


def between_blocks(model):
    model.model.layers[0].register_forward_hook(lambda _, args, y: Clipped().forward(y))
    return model


@functools.cache
def llama():
    return between_blocks(build(hf.LlamaConfig(**DECODER)))


@functools.cache
def rewritten_llama():
    return export_kit.said(fq.quantize, llama(), REWRITES, TEXTS)


def share_in(model, paths):
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    return sum(n for name, n in sizes.items() if name.startswith(tuple(f"{p}." for p in paths))) / sum(
        sizes.values()
    )


def changed(quantized, step):
    return [event.subject for event in kit.events(quantized, step, "changed")]


@torch.no_grad()
def decoding_error(quantized, model, length=9, new=5, cache_implementation=None, **inputs):
    """Between the scores of `generate` on a padded batch, and the float model's with no cache."""
    ids = inputs.pop("input_ids", zoo.tokens(2, length))
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    options["cache_implementation"] = cache_implementation
    answer = quantized.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=new, min_new_tokens=new, **options, **inputs
    )
    mask = functional.pad(mask, (0, new - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    whole = model(
        answer.sequences[:, :-1], attention_mask=mask, position_ids=positions, use_cache=False, **inputs
    )
    return zoo.distance(torch.stack(answer.logits, 1), whole.logits[:, -new:])


def test_a_branch_between_blocks_leaves_each_block_a_region_with_its_rewrites():
    quantized, _ = rewritten_llama()
    blocks = [f"model.layers.{n}" for n in range(3)]
    assert list(runs_of(quantized)) == ["model.embed_tokens", *blocks, "lm_head"]
    assert share_in(llama(), blocks) > 0.9
    for block in blocks:
        assert f"{block}.self_attn.v_proj -> {block}.self_attn.o_proj" in changed(quantized, "rotation")
        assert sum(subject.startswith(block) for subject in changed(quantized, "smoothquant")) == 4
    for model in (quantized, fq.lower(quantized)):
        assert 1e-4 < decoding_error(model, llama()) < 0.05


@torch.no_grad()
def test_blocks_share_the_models_own_cache():
    quantized, ids = rewritten_llama()[0], zoo.tokens(1, 12)
    expected = quantized(ids, use_cache=False).logits
    for model in (quantized, fq.lower(quantized)):
        cache = cache_in(model(ids[:, :5]))
        steps = [model(ids[:, a:b], **{cache_name(): cache}).logits for a, b in ((5, 6), (6, 12))]
        assert zoo.distance(torch.cat(steps, 1), expected[:, 5:]) < 0.03 and cache.get_seq_length() == 12
    beams = [
        m.generate(ids, num_beams=3, max_new_tokens=4, do_sample=False, use_cache=c)
        for m, c in ((quantized, True), (quantized, False))
    ]
    assert torch.equal(*beams)


@torch.no_grad()
def test_a_call_that_no_graph_serves_runs_the_blocks_own_python():
    quantized, model, ids = copy.deepcopy(rewritten_llama()[0]), copy.deepcopy(llama()), zoo.tokens(2, 9)
    with pytest.warns(fq.FxQuantWarning, match="runs its own Python"):
        got, expected = (m(ids, output_hidden_states=True).hidden_states for m in (quantized, model))
    assert len(got) == 4 and 0 < zoo.distance(got[2], expected[2]) < 0.05
    assert decoding_error(quantized, model, cache_implementation="static") < 0.05
    x, (ours, theirs) = torch.randn(3, 64), (m.model.layers[1].mlp for m in (quantized, model))
    assert 0 < zoo.distance(ours(x), theirs(x)) < 0.05


def test_an_adapter_is_trained_on_regions():
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj", "lm_head"])
    adapted, ids = peft.get_peft_model(copy.deepcopy(rewritten_llama()[0]), config).train(), zoo.tokens(2, 9)
    optimizer, losses = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=0.02), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(adapted(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert adapted.get_base_model().model.layers[0].mlp.down_proj.lora_B.default.weight.any()


def test_the_user_is_told_what_stays_python_and_what_that_costs(tmp_path):
    quantized, said = rewritten_llama()
    (warning,) = said.splitlines()
    fq.save(quantized, tmp_path)
    loaded = fq.load(tmp_path, model=llama())
    for text in (warning, str(fq.inspect(quantized)), str(fq.inspect(fq.lower(loaded)))):
        assert "in 5 traced regions" in text and "residual stream's rotation" in text and "(r2)" not in text
        assert "test_blocks.py, line" in text and "x.abs().max() > 1e4" in text
    assert {e.subject for e in kit.events(loaded, "regions") if "Python:" in e.detail} == {
        "the model",
        "model",
    }
    assert "/regions/" not in json.dumps(json.loads((tmp_path / "fxquant.json").read_text()))
    assert decoding_error(loaded, llama()) == decoding_error(quantized, llama())


def test_a_branch_inside_one_block_costs_only_that_block(monkeypatch):
    model = build(hf.LlamaConfig(**DECODER))
    patch(model.model.layers[1])
    traced, capture = [], frontends.capture_part
    monkeypatch.setattr(
        frontends, "capture_part", lambda m, calls, **how: traced.append(type(m)) or capture(m, calls, **how)
    )
    quantized, said = export_kit.said(fq.quantize, model, "w8a8-dynamic", TEXTS)
    paths = ["model.layers.0", "model.layers.1.self_attn", "model.layers.1.mlp", "model.layers.2"]
    assert list(runs_of(quantized))[1:-1] == paths and share_in(model, paths) > 0.9
    assert (
        traced.count(type(model.model.layers[0])) == 2
    )  # one for both plain blocks, and the attempt at the other
    assert "smoothing (autosmoothquant) of model.layers.1.self_attn.q_proj" in said and "rotation" not in said
    assert 1e-4 < decoding_error(fq.lower(quantized), model) < 0.05


@pytest.mark.parametrize(
    "config",
    [
        hf.Gemma2Config(**DECODER, head_dim=16, sliding_window=6),
        hf.GPT2Config(
            n_embd=32,
            n_layer=2,
            n_head=2,
            vocab_size=zoo.VOCAB,
            bos_token_id=1,
            eos_token_id=2,
            scale_attn_by_inverse_layer_idx=True,
        ),
    ],
    ids=["windows", "a layer's index in its arithmetic"],
)
def test_blocks_that_only_look_alike(config):
    model = build(config)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    blocks[0].register_forward_hook(lambda _, args, y: Clipped().forward(y))
    quantized = fq.quantize(model, W8)
    assert len(runs_of(quantized)) == len(blocks) + (3 if config.model_type == "gpt2" else 2)
    for other in (quantized, fq.lower(quantized, round_activations=False)):
        assert max(decoding_error(other, model, length) for length in (4, 11)) < 0.03


def test_a_block_that_gets_positions_only_for_a_prompt():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = DECODER | {"num_hidden_layers": 1, "rope_parameters": rope}
    config = hf.Qwen2VLConfig(
        vision_config={"depth": 0, "embed_dim": 32, "hidden_size": 64}, text_config=text
    )
    model = hf.Qwen2VLForConditionalGeneration(config).eval()
    between_blocks(kit.Function(None, model=model.model.language_model))
    quantized = fq.quantize(model, W8)
    assert "model.language_model.layers.0" in runs_of(quantized) and decoding_error(quantized, model) < 0.03


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (part.view(batch, length, 4, 16).transpose(1, 2) for part in self.c_attn(x).split(width, 2))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(64), Attention(), nn.LayerNorm(64)
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class NanoGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(zoo.VOCAB, 64), nn.Embedding(32, 64)
        self.h, self.ln_f = nn.ModuleList(Block() for _ in range(3)), nn.LayerNorm(64)
        self.lm_head = nn.Linear(64, zoo.VOCAB, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))
        for number, block in enumerate(self.h):
            if number == 1 and x.std() > 100:
                x = x / 100
            x = block(x)
        return self.lm_head(self.ln_f(x))


def test_a_decoder_that_is_written_by_hand():
    torch.manual_seed(0)
    model, blocks = NanoGPT().eval(), ["h.0", "h.1", "h.2"]
    quantized, said = export_kit.said(fq.quantize, model, REWRITES, [text["input_ids"] for text in TEXTS])
    assert set(blocks) <= runs_of(quantized).keys() and share_in(model, blocks) > 0.9
    assert changed(quantized, "rotation") == [f"{b}.attn.c_attn -> {b}.attn.c_proj" for b in blocks]
    assert all(
        f"{block}.ln_1 -> {block}.attn.c_attn" in changed(quantized, "smoothquant") for block in blocks
    )
    assert "x.std() > 100" in said and "residual stream" in said
    for ids in (zoo.tokens(1, 1), zoo.tokens(3, 20)):
        assert 0 < zoo.error(fq.lower(quantized), model, ids) < 0.03


def test_plan_and_search_take_a_model_that_does_not_trace(tmp_path):
    torch.manual_seed(0)
    model, data = NanoGPT().eval(), [text["input_ids"] for text in TEXTS]
    forecast, quantized = (
        fq.plan(model, kit.plain("w4a16"), data[0]),
        fq.quantize(model, kit.plain("w4a16"), data),
    )
    report = fq.inspect(quantized)
    assert {(x.name, x.weight) for x in forecast.layers} == {(x.name, x.weight) for x in report.layers}
    assert forecast.nbytes == report.summary.nbytes and "x.std() > 100" in str(forecast)
    config, said = export_kit.said(fq.search, model, [kit.plain("w4a16"), W8], data, bits=6)
    widths = [
        layer.weight[:4] for layer in fq.plan(model, config, data[0]).layers if layer.name.startswith("h.")
    ]
    assert len(set(widths)) == 2
    assert "first one's arms" in said


def test_plan_lists_the_modules_of_such_a_model_without_its_weights():
    with torch.device("meta"):
        model = between_blocks(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)))
    forecast = fq.plan(model, "w4a16")
    assert forecast.quantized_fraction > 0.9 and "need its weights" in str(forecast)


def test_an_encoders_layers_take_a_mask_or_none():
    model = zoo.randomize(hf.BertModel(hf.BertConfig(**zoo.ENCODER, vocab_size=zoo.VOCAB))).eval()
    model.encoder.layer[0].register_forward_hook(lambda _, args, y: Clipped().forward(y))
    quantized, ids = fq.quantize(model, W8), zoo.tokens(3, 11)
    assert {"encoder.layer.0", "encoder.layer.1"} <= runs_of(quantized).keys()
    padded = (torch.arange(11) < torch.tensor([[11], [4], [8]])).long()
    with torch.no_grad():
        for mask in (None, padded):
            got, expected = (m(ids, mask).last_hidden_state for m in (fq.lower(quantized), model))
            assert 0 < zoo.distance(got, expected) < 0.03


def test_a_vision_language_model_is_a_tower_a_projector_and_a_decoder(tmp_path):
    vision = hf.CLIPVisionConfig(**zoo.ENCODER, image_size=32, patch_size=8)
    text = hf.LlamaConfig(**export_kit.SMALL | {"num_hidden_layers": 2})
    torch.manual_seed(0)
    model = hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=vision, text_config=text, image_token_id=600)
    ).eval()
    chat = {"input_ids": zoo.tokens(2, 24), "pixel_values": zoo.images(2)[0]}
    chat["input_ids"][:, 2:18] = 600
    quantized = fq.quantize(model, fq.preset("w8a8-dynamic", tower="same"), [chat, TEXTS[0]])
    parts = ["language_model.embed_tokens", "vision_tower", "multi_modal_projector", "language_model"]
    assert list(runs_of(quantized)) == [*(f"model.{part}" for part in parts), "lm_head"]
    fq.save(quantized, tmp_path)
    for other in (quantized, fq.lower(fq.load(tmp_path)), pickle.loads(pickle.dumps(quantized))):
        assert 0 < decoding_error(other, model, **chat) < 0.06
    assert 0 < zoo.error(quantized, model, zoo.tokens(1, 7)) < 0.06
    assert fq.inspect(quantized, model, [chat]).kl < 0.01


def test_torchs_encoder_with_a_padding_mask_is_one_graph():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = zoo.randomize(nn.TransformerEncoder(layer, 2, nn.LayerNorm(32))).eval()

    def batch(*lengths):
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        return {"src": torch.randn(*padding.shape, 32), "src_key_padding_mask": padding}

    quantized = fq.quantize(model, "w8a8-dynamic", [batch(9, 5, 7)], regions=False)
    at_the_end = batch(4, 12)
    at_the_start = at_the_end | {"src_key_padding_mask": at_the_end["src_key_padding_mask"].flip(1)}
    with torch.no_grad():
        for call in (at_the_end, at_the_start):
            assert 0 < zoo.distance(fq.lower(quantized)(**call), model(**call)) < 0.04


def test_the_page_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/regions.md")
    assert list(runs_of(names["loaded"])) == ["encode", "small", "large"]
