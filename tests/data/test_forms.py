"""Each form of data gives the batches that the model's own processor makes of the plain samples."""

import base64
import io
import itertools

import data_kit
import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers as hf
import zoo
from command_kit import word_tokenizer
from data_kit import PICTURES, PIXELS, TEXTS, assert_same, batches, chat, through_template
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("error::fxquant.FxQuantWarning")
LABELS = list(range(6))


class Counted(Dataset):
    def __init__(self, size, item):
        self.size, self.item, self.read = size, item, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return self.item(index)


def listed(items):
    return Counted(len(items), items.__getitem__)


def table(**columns):
    return datasets.Dataset.from_dict({"id": LABELS, "label": LABELS, **columns})


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


TEXT_FORMS = {
    "list": lambda: TEXTS,
    "generator": lambda: iter(TEXTS),
    "one string": lambda: "\n".join(TEXTS),
    "array": lambda: np.array(TEXTS),
    "with gaps": lambda: [TEXTS[0], None, "", *TEXTS[1:]],
    "labelled": lambda: list(zip(TEXTS, LABELS, strict=True)),
    "batches": lambda: [TEXTS[:3], TEXTS[3:]],
    "rows": lambda: [{"text": text, "label": 1} for text in TEXTS],
    "Dataset": lambda: table(text=TEXTS),
    "torch format": lambda: table(text=TEXTS).with_format("torch"),
    "column": lambda: table(text=TEXTS)["text"],
    "slice": lambda: table(text=TEXTS)[:6],
    "IterableDataset": lambda: table(text=TEXTS).to_iterable_dataset(),
    "DatasetDict": lambda: datasets.DatasetDict(test=table(text=["w1"] * 6), train=table(text=TEXTS)),
    "DataFrame": lambda: pd.DataFrame({"Text": TEXTS, "label": LABELS}),
    "torch Dataset": lambda: listed(TEXTS),
    "loader": lambda: DataLoader(TEXTS, batch_size=2, shuffle=True),
    "loader of pairs": lambda: DataLoader(list(zip(TEXTS, LABELS, strict=True)), batch_size=4),
    "loader of rows": lambda: DataLoader(table(text=TEXTS), batch_size=4),
    "own collation": lambda: DataLoader(TEXTS, batch_size=2, collate_fn=lambda texts: (texts, torch.ones(2))),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_texts(form):
    model, tokenizer = data_kit.bert()
    expected = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    assert_same(batches(model, TEXT_FORMS[form](), tokenizer), expected)
    ids = torch.tensor(tokenizer(" ".join(TEXTS))["input_ids"]).view(3, 1, 15)
    windows = batches(zoo.model("llama"), TEXT_FORMS[form](), tokenizer, seq_len=15)
    assert_same(windows, [{"input_ids": row} for row in ids])


def test_pairs_of_texts():
    model, tokenizer = data_kit.bert()
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    expected = [tokenizer(*pair, return_tensors="pt") for pair in pairs]
    rows = table(premise=TEXTS, hypothesis=TEXTS[::-1])
    for data in (
        pairs,
        map(list, pairs),
        [(*pair, 0.5) for pair in pairs],
        rows,
        DataLoader(pairs, batch_size=4),
    ):
        assert_same(batches(model, data, tokenizer), expected)


def test_tokenized_rows():
    model, tokenizer = zoo.model("llama"), word_tokenizer()
    ids = tokenizer(TEXTS)["input_ids"]
    rows = table(text=TEXTS, input_ids=ids, labels=ids, special_tokens_mask=ids)
    for data in (rows, rows.with_format("torch"), rows.to_iterable_dataset(), DataLoader(rows, batch_size=1)):
        assert_same(batches(model, data, seq_len=6), [{"input_ids": torch.tensor([row[:6]])} for row in ids])
    for data in (ids, map(torch.tensor, ids), [(row, 1) for row in ids], DataLoader(ids, batch_size=4)):
        assert_same(batches(model, data), [(torch.tensor([row]),) for row in ids])
    for data in (tokenizer(TEXTS), [tokenizer(TEXTS)]):
        assert_same(batches(model, data), [tokenizer(text, return_tensors="pt") for text in TEXTS])


def test_ready_batches_lose_only_what_the_model_cannot_take():
    model, tokenizer = data_kit.bert()
    batch, labels = tokenizer(TEXTS, padding=True, return_tensors="pt"), torch.tensor(LABELS)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    for same in (batch, (ids, mask), ids, {**batch, "labels": labels, "output_hidden_states": True}):
        assert batches(model, [same], tokenizer)[0] is same
    for data in ([(batch, labels)], [{**batch, "label": labels, "idx": labels, "text": TEXTS}]):
        assert_same(batches(model, data), [batch])
    assert_same(batches(model, DataLoader(TensorDataset(ids, mask, labels), batch_size=6)), [(ids, mask)])
    assert_same(batches(zoo.model("llama"), [(ids, ids.roll(-1))]), [(ids,)])
    assert (
        "attn_mask" in batches(model, [{"input_ids": ids, "attn_mask": mask}])[0]
    )  # for the model to refuse


def test_a_plain_modules_labels_and_batch_axis():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    x, y, layer = torch.randn(6, 4), torch.tensor(LABELS), nn.Linear(4, 2)
    assert_same(batches(layer, DataLoader(TensorDataset(x, y), batch_size=6)), [(x,)])
    assert_same(batches(layer, [{"features": x, "label": y}]), [(x,)])
    assert_same(batches(Masked(4, 2), [(x, y)]), [(x, y)])
    with pytest.warns(fq.FxQuantWarning, match="no input named 'maks'"):
        assert_same(batches(Masked(4, 2), [{"x": x, "maks": x, "label": y}]), [{"x": x}])
    for data in (TensorDataset(x, y), table(features=x.tolist())):
        assert_same(batches(layer, data), [(row[None],) for row in x])
    stack = torch.randn(2, 6, 4)  # a data set of batches
    assert_same(batches(layer, TensorDataset(stack)), [(batch,) for batch in stack])
    images = torch.randn(6, 3, 4, 4)
    for model in (nn.Conv2d(3, 2, 1), nn.Sequential(nn.Flatten(), nn.Linear(48, 2))):
        assert_same(batches(model, TensorDataset(images, y)), [(image[None],) for image in images])


PICTURE_FORMS = {
    "PIL": lambda _: PICTURES,
    "generator": lambda _: iter(PICTURES),
    "batches": lambda _: [PICTURES[:4], PICTURES[4:]],
    "arrays": lambda _: list(PIXELS),
    "stack": lambda _: PIXELS,
    "channels first": lambda _: list(torch.tensor(PIXELS).permute(0, 3, 1, 2)),
    "floats": lambda _: list(PIXELS / 255),
    "labelled": lambda _: listed(list(zip(PICTURES, LABELS, strict=True))),
    "Dataset": lambda _: table(image=PICTURES),
    "undecoded": lambda _: table(img=[{"bytes": png(picture), "path": None} for picture in PICTURES]),
    "loader": lambda _: DataLoader(table(image=PICTURES), batch_size=4),
    "loader of bytes": lambda _: DataLoader(TensorDataset(torch.tensor(PIXELS), torch.ones(6)), batch_size=4),
    "folder": lambda folder: folder,
    "paths": lambda folder: sorted(map(str, folder.iterdir())),
    "labelled paths": lambda folder: [(str(path), "cat") for path in sorted(folder.iterdir())],
}


@pytest.mark.parametrize("form", PICTURE_FORMS)
def test_pictures(form, tmp_path):
    model, processor = data_kit.vit()
    for index, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"{index}.png")
    expected = [processor(picture, return_tensors="pt") for picture in PICTURES]
    assert_same(batches(model, PICTURE_FORMS[form](tmp_path), processor), expected)
    positional = [(batch["pixel_values"],) for batch in expected]
    assert_same(batches(nn.Conv2d(3, 2, 1), PICTURE_FORMS[form](tmp_path), processor), positional)


def test_a_function_gets_the_item_or_the_sample_in_it(tmp_path):
    def transform(picture):
        return torch.tensor(np.asarray(picture.resize((4, 4)))).permute(2, 0, 1) / 255

    for index, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"{index}.png")
    expected = [(transform(picture)[None],) for picture in PICTURES]
    for model in (nn.Conv2d(3, 2, 1), data_kit.vit()[0]):
        for form in ("PIL", "labelled", "Dataset", "loader", "folder", "paths"):
            assert_same(batches(model, PICTURE_FORMS[form](tmp_path), transform), expected)
        assert_same(batches(model, table(photo=PICTURES), lambda row: transform(row["photo"])), expected)
    found = batches(nn.Embedding(99, 2), table(text=TEXTS), lambda text: [len(word) for word in text.split()])
    assert_same(found, [(torch.tensor([[len(word) for word in text.split()]]),) for text in TEXTS])


def test_sound(tmp_path):
    model, processor = data_kit.whisper()

    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate).astype(np.float32)

    wave, path = tone(16_000), tmp_path / "a.wav"
    soundfile.write(path, wave, 16_000, "FLOAT")
    files = datasets.Dataset.from_dict(
        {"audio": [{"bytes": path.read_bytes(), "path": None}], "text": ["w1"]}
    )
    files = files.cast_column("audio", datasets.Audio())
    recording, other = {"array": wave, "sampling_rate": 16_000}, tone(44_100)
    expected = [processor(wave, sampling_rate=16_000, return_tensors="pt")]
    exact = [
        [wave],
        [wave.tolist()],
        [(torch.tensor(wave), 3)],
        [np.stack([wave, wave], 1)],
        [recording],
        path,
    ]
    exact += [[{"audio": recording, "text": "w1"}], files, files.to_iterable_dataset(), DataLoader([wave])]
    for data in exact:
        assert_same(batches(model, data, processor), expected)
    for near in ({"array": other, "sampling_rate": 44_100}, (torch.tensor(other)[None], 44_100, "w1")):
        (found,) = batches(model, [near], processor.feature_extractor)
        torch.testing.assert_close(dict(found), dict(expected[0]), atol=0.05, rtol=0)
    (found,) = batches(model, [(16_000, (wave * 32768).astype(np.int16))], processor)
    torch.testing.assert_close(dict(found), dict(expected[0]), atol=0.05, rtol=0)
    assert len(batches(model, [np.tile(wave, 5)], processor)) == 3  # its clips


def test_chats_with_pictures(tmp_path):
    model, processor = data_kit.llava()
    picture, path = PICTURES[0], tmp_path / "a.png"
    picture.save(path)
    expected = [through_template(processor, chat("w1 w2", {"type": "image", "image": picture}))]
    inline = f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"
    parts = [
        picture,
        {"image": PIXELS[0]},
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
    ]
    parts += [{"type": "image_url", "image_url": {"url": inline}}]
    marked = [{"from": "human", "value": "<image>\nw1 w2"}, {"from": "gpt", "value": "w7 w8"}]
    slotted = {"messages": chat("w1 w2", {"type": "image", "text": None}), "images": [picture]}
    rows = [
        slotted,
        {"messages": chat("w1 w2"), "image": picture},
        {"conversations": marked, "image": str(path)},
    ]
    rows += [{"question": "w1 w2", "answer": "w7 w8", "image": picture}]
    for item in (*(chat("w1 w2", part) for part in parts), *rows):
        assert_same(batches(model, [item], processor), expected)
    for data in (
        rows := datasets.Dataset.from_list([slotted]),
        DataLoader(rows),
        DataLoader(rows, collate_fn=list),
    ):
        assert_same(batches(model, data, processor), expected)
    assert "image" not in slotted["messages"][0]["content"][0]
    alone = [
        through_template(processor, [{"role": "user", "content": [{"type": "image", "image": picture}]}])
    ]
    for data in ([picture], tmp_path, [{"image": picture, "label": 3}]):
        assert_same(batches(model, data, processor), alone)
    # As `datasets.map(processor)` leaves them.
    assert_same(batches(model, [{name: x.tolist() for name, x in expected[0].items()}]), expected)


def test_pictures_keep_their_places_and_text_alone_gets_the_same_template():
    model, processor = data_kit.llava()
    first, second = ({"type": "image", "image": picture} for picture in PICTURES[:2])
    row = {"messages": chat("w1 <image> w2", {"type": "image"}), "images": PICTURES[:2]}
    whole = chat("w2", first, {"type": "text", "text": "w1"}, second)
    plain = [{"role": "user", "content": "w3"}, {"role": "assistant", "content": "w7 w8"}]
    text = {"input_ids": through_template(processor, chat("w3"))["input_ids"]}
    assert_same(batches(model, [plain, row], processor), [through_template(processor, whole), text])
    found = batches(model, [plain] * 20 + [row], processor, samples=4)
    assert ["pixel_values" in batch for batch in found] == [True, False, False, False]


def test_chats_with_sound():
    model, processor = data_kit.listening_model()
    wave = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    expected = [through_template(processor, chat("w1", {"type": "audio", "audio": wave}))]
    recording = {"array": wave, "sampling_rate": 16_000}
    for item in (chat("w1", {"type": "audio", "audio": wave}), {"messages": chat("w1"), "audio": recording}):
        assert_same(batches(model, [item], processor), expected)


def test_captions_for_two_towers():
    towers = {"text_config": {**data_kit.SMALL, "vocab_size": zoo.VOCAB}}
    model = hf.CLIPModel(
        hf.CLIPConfig(**towers, vision_config={**data_kit.SMALL, "image_size": 16, "patch_size": 8})
    )
    processor = hf.CLIPProcessor(data_kit.llava()[1].image_processor, word_tokenizer())
    pairs = list(zip(PICTURES, TEXTS, strict=True))
    expected = [processor(text=[text], images=[picture], return_tensors="pt") for picture, text in pairs]
    for data in (pairs, table(image=PICTURES, caption=TEXTS)):
        assert_same(batches(model, data, processor), expected)


def test_a_model_of_text_says_that_it_leaves_pictures_out():
    tokenizer = word_tokenizer(chat_template="{{ messages[0].content }} </s>")
    with pytest.warns(fq.FxQuantWarning, match="image parts are left out"):
        (batch,) = batches(
            zoo.model("llama"), [chat("w1", {"type": "image", "url": "https://a.invalid/b"})], tokenizer
        )
    assert batch["input_ids"].tolist() == [[4, 2]]


def test_a_large_data_set_is_sampled_evenly_and_little_of_it_is_read():
    model, processor = data_kit.vit()
    pictures = Counted(10**9, lambda index: (PICTURES[0], index))
    assert len(batches(model, pictures, processor)) == 32
    assert sorted(set(pictures.read)) == list(range(0, 10**9, 10**9 // 32))
    texts = Counted(10**9, lambda index: f"w{index * 8 // 10**9} " * 20)
    windows = batches(zoo.model("llama"), texts, word_tokenizer(), samples=8, seq_len=16)
    assert [int(window["input_ids"][0, 8]) - 3 for window in windows] == list(range(8)) and len(
        texts.read
    ) < 600
    sparse = Counted(10**6, lambda index: "w1" if index % 7 == 0 else "")
    assert len(batches(zoo.model("bert"), sparse, word_tokenizer())) == 128 and len(sparse.read) < 3000


def test_a_large_list_is_scored_whole_and_sampled_to_calibrate():
    model, tokenizer = data_kit.bert()
    assert len(batches(model, ["w1"] * 1025, tokenizer, held_out=True)) == 1025
    for data in (["w1"] * 1025, itertools.repeat("w1 " * 1000)):
        with pytest.warns(fq.FxQuantWarning, match="128 samples are spread"):
            assert len(batches(model, data, tokenizer)) == 128


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        (
            "llava",
            [chat("w1", {"type": "image", "url": "https://a.invalid/b.png"})],
            "is a URL, and fxquant fetches",
        ),
        ("llava", [chat("w1", {"type": "image", "path": "none.png"})], "Cannot read the image none.png"),
        ("llava", [chat("w1", {"type": "image"})], "more image parts than its row has"),
        ("vit", ["https://a.invalid/b.png"], "is a URL"),
        ("vit", TEXTS, "takes images, not text"),
        ("vit", [np.zeros((9, 9, 2), np.uint8)], "1, 3 or 4 channels"),
        ("vit", "self", "cannot write text"),
        ("bert", PICTURES, "takes text, and sample 0 is images"),
        ("bert", ["", " "], "only empty samples"),
        ("bert", [[5, 10**6]], "own tokenizer"),
        ("bert", [{"a": "w1 w2 w3", "b": "w1 w2 w3"}], "Cannot tell which column"),
        ("bert", {"text": TEXTS, "label": [1]}, "different lengths"),
        ("bert", datasets.Dataset.from_dict({"text": []}), "is empty"),
        ("whisper", [np.full(900, np.nan)], "holds NaN"),
        ("whisper", PICTURES, "takes sound, not images"),
    ],
)
def test_bad_data_is_refused_before_tracing(kind, data, message, monkeypatch):
    monkeypatch.setattr("fxquant.api.workflow.prepare", None)
    model, processor = getattr(data_kit, kind)()
    with pytest.raises(fq.FxQuantError, match=message):
        fq.quantize(model, "w8a8", data, processor=processor)


def test_a_wrong_or_missing_processor():
    (vlm, whole), pictured = data_kit.llava(), [chat("w1", PICTURES[0])]
    for model, data, processor, message in (
        (vlm, pictured, whole.tokenizer, "whole processor"),
        (vlm, pictured, None, "needs the model's processor"),
        (vlm, TEXTS, "owner/name", "Load it"),
        (vlm, TEXTS, whole.image_processor, "cannot prepare text"),
        (nn.Linear(2, 2), TEXTS, None, "with processor="),
        (nn.Linear(2, 2), TEXTS, lambda text: 1 / 0, "ZeroDivisionError"),
        (nn.Linear(2, 2), TEXTS, str.upper, "none of the model's inputs"),
    ):
        with pytest.raises(fq.FxQuantError, match=message):
            batches(model, data, processor)


@pytest.mark.parametrize(
    "path", ["my data/calib.txt", "données.jsonl", ["my a.txt", "my b.txt"], "./my texts"]
)
def test_a_mistyped_path_is_no_text(path):
    model, tokenizer = data_kit.bert()
    with pytest.raises(fq.DataError, match="no file or folder"):
        batches(model, path, tokenizer)
    assert len(batches(model, ["w3 is in notes.txt", "w4 and/or w5"], tokenizer)) == 2


def test_batches_of_raw_samples_lose_none():
    model, tokenizer = data_kit.bert()
    expected, rows = batches(model, TEXTS, tokenizer), table(text=TEXTS)
    for form in (rows.iter(4), list(DataLoader(rows, 4))):
        assert_same(batches(model, form, tokenizer), expected)
    words = [{"text": text.split(), "tags": [0] * len(text.split())} for text in TEXTS]
    assert_same(batches(model, words, tokenizer), expected)

    model, processor = data_kit.vit()
    for form in ([{"image": PICTURES, "label": LABELS}], [tuple(PICTURES[:3]), tuple(PICTURES[3:])]):
        assert_same(batches(model, form, processor), batches(model, PICTURES, processor))


def test_a_picture_beside_a_chat_is_kept():
    model, processor = data_kit.llava()
    picture, plain = PICTURES[0], chat("w3")
    expected = [through_template(processor, chat("w3", {"type": "image", "image": picture}))]
    for item in (
        (plain, picture),
        (picture, plain),
        (chat("w3", {"type": "image"}), [picture]),
        {"messages": plain, "photo": picture},
        {"messages": plain, "jpg": {"bytes": png(picture), "path": None}},
    ):
        assert_same(batches(model, [item], processor), expected)
    assert_same(batches(model, [("w3", [picture])], processor), batches(model, [("w3", picture)], processor))
