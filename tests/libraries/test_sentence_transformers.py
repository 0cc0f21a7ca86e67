import copy
import functools
import importlib
import shutil
import string

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from docs_kit import run_page
from kit import activation_scales, eager, plain
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, StaticEmbedding
from torch import nn

import fxquant as fq

TEXTS = [
    "a",
    "",
    "the cat sat",
    "Quite A Different Text",
    "one two three four " * 9,
    "zebra",
    "more words here",
]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *string.ascii_letters,
    *(f"##{c}" for c in string.ascii_letters),
]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,  # so that different texts get different vectors
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Writes a tiny random model of a transformers class, with a tokenizer."""

    @functools.cache
    def folder(name, **fields):
        torch.manual_seed(0)
        cls, path = getattr(transformers, name), tmp_path_factory.mktemp("private")
        cls(cls.config_class(**SIZES, **fields)).save_pretrained(path)
        is_decoder = name.startswith("Qwen")
        transformers.BertTokenizer(
            vocab={word: index for index, word in enumerate(WORDS)},
            do_lower_case=False,
            model_max_length=48,
            padding_side="left" if is_decoder else "right",
            model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * name.startswith("Bert")],
        ).save_pretrained(path)
        return str(path)

    return folder


def embedder(folder, pooling="mean", activation=None, **options):
    torch.manual_seed(0)
    head = [Dense(64, 32, activation_function=activation)] if activation else []
    modules = [Transformer(folder), Pooling(64, pooling, include_prompt=False), *head, Normalize()]
    return SentenceTransformer(modules=modules, prompts={"query": "find ", "document": "doc "}, **options)


def assert_near(got, expected, share=0.1):
    """The error is small beside the differences between the texts."""
    got, expected = (torch.as_tensor(x).to_dense().float() for x in (got, expected))
    assert got.shape == expected.shape
    assert (got - expected).norm() < share * (expected - expected.mean(dim=0)).norm()


@pytest.fixture(scope="module")
def model(source):
    return embedder(source("BertModel"), activation=nn.GELU())


@pytest.fixture(scope="module")
def quantized(model):
    return fq.quantize(model, "w8a8-dynamic", TEXTS)


@pytest.fixture(scope="module")
def saved(quantized, tmp_path_factory):
    fq.save(quantized, folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.mark.parametrize("step", [copy.deepcopy, fq.lower])
def test_the_result_is_a_sentence_transformer(model, quantized, step):
    result = step(quantized)
    assert isinstance(result, SentenceTransformer) and result.get_embedding_dimension() == 32
    assert not np.array_equal(result.encode(TEXTS), model.encode(TEXTS))
    for options in (
        {},
        {"batch_size": 1},
        {"batch_size": 3, "convert_to_tensor": True},
        {"prompt": "some prompt "},
        {"truncate_dim": 8, "normalize_embeddings": True},
    ):
        assert_near(result.encode(TEXTS, **options), model.encode(TEXTS, **options))
    assert_near(result.encode_query(TEXTS), model.encode_query(TEXTS))
    assert_near(*(torch.cat(m.encode(TEXTS, output_value="token_embeddings")) for m in (result, model)))
    assert result.encode("one text").shape == (32,)
    assert_near(*(m.similarity(m.encode(TEXTS), m.encode(TEXTS)) for m in (result, model)))
    scores = model.similarity_pairwise(model.encode(TEXTS), model.encode(TEXTS[::-1])).tolist()
    assert EmbeddingSimilarityEvaluator(TEXTS, TEXTS[::-1], scores)(result)["pearson_cosine"] > 0.99
    result.max_seq_length = 5
    assert len(result.encode(TEXTS[4], output_value="token_embeddings")) == 5 < model.max_seq_length


def test_the_transformer_is_one_region_and_the_head_is_quantized(quantized):
    report = fq.inspect(quantized)
    assert [event.subject for event in report.events if "traced as a region" in event.detail] == ["0.model"]
    assert "2.linear" in [layer.name for layer in report.layers]


@pytest.mark.parametrize(
    ("name", "fields", "pooling"),
    [("MPNetModel", {}, "cls"), ("Qwen3Model", {"num_key_value_heads": 1, "head_dim": 32}, "lasttoken")],
)
def test_other_transformers_need_no_data(source, tmp_path, name, fields, pooling):
    model = embedder(source(name, **fields), pooling)
    quantized = fq.quantize(model, "w8a16")
    assert_near(fq.lower(quantized).encode(TEXTS), model.encode(TEXTS))
    quantized.save(tmp_path)
    assert np.array_equal(fq.load(tmp_path).encode(TEXTS), quantized.encode(TEXTS))


def test_four_bits_are_solved_on_text(model):
    assert_near(fq.lower(fq.quantize(model, "w4a16", TEXTS * 2)).encode(TEXTS), model.encode(TEXTS), 0.4)


def test_padding_stays_out_of_calibration(model):
    model = copy.deepcopy(model)
    model[0].model.embeddings.word_embeddings.weight.data[0, 0] = 1e3  # the pad token
    alone = fq.quantize(model, plain("w8a8"), TEXTS[2:])
    assert_near(alone.encode(TEXTS[2:]), model.encode(TEXTS[2:]), 0.2)
    prepared = fq.prepare(model, plain("w8a8"))
    prepared.encode(TEXTS[2:])
    torch.testing.assert_close(activation_scales(fq.convert(prepared)), activation_scales(alone))


def test_eager_mode(model, tmp_path):
    result = fq.quantize(copy.deepcopy(model), eager(plain("w8a8-dynamic")), TEXTS)
    assert_near(fq.lower(result).encode(TEXTS), model.encode(TEXTS))
    result.save(tmp_path)
    assert_near(fq.load(tmp_path).encode(TEXTS), result.encode(TEXTS), 0.02)


def test_a_cross_encoder(source, tmp_path):
    model = CrossEncoder(source("BertForSequenceClassification", num_labels=1), activation_fn=nn.Tanh())
    quantized = fq.quantize(model, "w8a16", PAIRS)
    quantized.save_pretrained(tmp_path)
    loaded = fq.lower(fq.load(tmp_path))
    assert isinstance(loaded, CrossEncoder)
    assert np.array_equal(loaded.predict(PAIRS), fq.lower(quantized).predict(PAIRS))
    assert_near(loaded.predict(PAIRS), model.predict(PAIRS), 0.3)
    assert loaded.rank("cat", TEXTS)[0]["corpus_id"] == model.rank("cat", TEXTS)[0]["corpus_id"]


def test_a_sparse_encoder(source, tmp_path):
    model = SparseEncoder(source("BertForMaskedLM"))
    fq.save(fq.quantize(model, "w8a16", TEXTS), tmp_path)
    loaded = fq.lower(fq.load(tmp_path))
    assert isinstance(loaded, SparseEncoder)
    assert_near(loaded.encode(TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("method", ["save", "save_pretrained"])
def test_settings_are_saved_as_they_are_then(source, quantized, tmp_path, method):
    changed = copy.deepcopy(quantized)
    changed.max_seq_length, changed.truncate_dim, changed.similarity_fn_name = 12, 16, "dot"
    changed.prompts["query"], changed.default_prompt_name = "other ", "query"
    getattr(changed, method)(str(tmp_path))
    loaded = fq.load(tmp_path)
    assert isinstance(loaded, SentenceTransformer)
    assert (loaded.max_seq_length, loaded.similarity_fn_name) == (12, "dot")
    assert np.array_equal(loaded.encode(TEXTS), changed.encode(TEXTS))
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(source("BertModel").encode() in content for content in files)


def test_a_saved_model_needs_no_source(source, tmp_path):
    folder = shutil.copytree(source("BertModel"), tmp_path / "source")
    model = SentenceTransformer(modules=[Transformer(str(folder), do_lower_case=True), Pooling(64)])
    quantized = fq.quantize(model.bfloat16(), "w8a16")
    shutil.rmtree(folder)
    fq.save(quantized, tmp_path / "first")
    fq.save(fq.load(tmp_path / "first"), tmp_path / "second")
    loaded = fq.load(tmp_path / "second")
    assert loaded.dtype is torch.bfloat16 and np.array_equal(loaded.encode(TEXTS), quantized.encode(TEXTS))


@pytest.mark.filterwarnings("ignore:.*was changed or removed")
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("modules.json", "sentence_transformers.base.modules.normalize.Normalize", "other.Normalize"),
        ("modules.json", "base.modules.normalize.Normalize", "modules.WordEmbeddings"),
        ("2_Dense/config.json", "torch.nn.modules.activation.GELU", "torch.hub.get_dir"),
        ("sentence_bert_config.json", '"forward"', '"save_pretrained"'),
    ],
)
def test_a_folder_names_no_code_to_run(saved, tmp_path, name, old, new):
    path = shutil.copytree(saved, tmp_path / "copy") / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(fq.LoadError, match=new.strip('"').rpartition(".")[2]):
        fq.load(tmp_path / "copy")


@pytest.mark.parametrize("kind", ["activation", "static"])
def test_what_its_files_cannot_say_needs_the_float_model(source, tmp_path, kind):
    model = embedder(source("BertModel"), activation=nn.LeakyReLU(0.5))
    if kind == "static":
        model = SentenceTransformer(modules=[StaticEmbedding(model.tokenizer, embedding_dim=32)])
    quantized = fq.quantize(model, "w8a16")
    assert_near(quantized.encode(TEXTS), model.encode(TEXTS))
    fq.save(quantized, tmp_path)
    with pytest.raises(fq.LoadError, match="model="):
        fq.load(tmp_path)
    assert np.array_equal(fq.load(tmp_path, model=model).encode(TEXTS), quantized.encode(TEXTS))


def test_the_library_loads_the_folder_only_through_our_format(source, tmp_path, monkeypatch):
    importlib.import_module("fxquant.hf")
    quantized = fq.quantize(embedder(source("BertModel")), "w8a8-dynamic")
    quantized.save(tmp_path)
    loaded = SentenceTransformer(str(tmp_path))
    assert np.array_equal(loaded.encode_query(TEXTS), fq.lower(quantized).encode_query(TEXTS))
    without_the_import = classmethod(transformers.PreTrainedModel.from_pretrained.__wrapped__)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", without_the_import)
    with pytest.raises((OSError, ValueError)):
        SentenceTransformer(str(tmp_path))


@pytest.mark.filterwarnings("ignore:The ONNX file lacks")
def test_exports(model, quantized, tmp_path):
    fq.export(quantized, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feed = dict(model.tokenizer(TEXTS, padding=True, truncation=True, return_tensors="np"))
    assert_near(session.run(["sentence_embedding"], feed)[0], model.encode(TEXTS))
    with pytest.raises(fq.ExportError, match="hub name or folder"):
        fq.export(quantized, tmp_path / "checkpoint", "compressed-tensors")


def test_the_page_and_the_shortest_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/sentence-transformers.md")
    model, texts = names["model"], ["", "?", "ok", "yes", "今日は"]  # without rotation these fall under 0.99
    assert model.similarity_pairwise(names["loaded"].encode(texts), model.encode(texts)).min() > 0.995
