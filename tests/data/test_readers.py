import gzip
import io
import json
import random
import sys
import unicodedata
import warnings

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from PIL import Image

import fxquant as fq
from fxquant import data
from fxquant.data.samples import Chat, Prose, Reading

TEXTS = ["Un café, s'il vous plaît", 'She said "no"; twice', "Two\nlines of text"]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def table(mark=",", header=("id", "text"), before="", between="", after=""):
    rows = [mark.join(header), *(f"{index}{mark}{cell}{between}" for index, cell in enumerate(QUOTED))]
    return before + "\n".join(rows) + "\n" + after


FILES = {
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "declared.csv": table("|", before="sep=|\n"),
    "tabs.TSV": table("\t"),
    "spaces.csv": table(", ", between=" "),
    "title.csv": table(";", before="Text\nReviews, 2024;\n;\n"),
    "blank-rows.csv": table(between="\n,\n"),
    "header-case.csv": table(header=("ID", " Téxt ")),
    "notes.csv": table(header=("no", "text"), after="\nSource: a shop\n"),
    "totals.csv": table(after="Total,3"),
    "fenced.csv": table(before="```csv\n", after="```\n"),
    "other-name.csv": table(";", ("no", "avis"), before="Avis des clients\n\n"),
    "no-header.csv": table().partition("\n")[2],
    "one-column.csv": "\n".join(["text", TEXTS[0], *QUOTED[1:]]),
    "lines.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in [*RECORDS, {"text": None}]),
    "lines.json": "\n".join(map(json.dumps, [*RECORDS[:2], {"Text": TEXTS[2]}])),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "by-column.json": json.dumps({"id": {"0": 0}, "text": dict(enumerate(TEXTS))}),
}
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "marked": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.encode("cp1252"),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).replace("\n", "\r").encode(),
}


def read(path, content=None, modality="text", **reading):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FxQuantWarning)
        return data.read_samples([path], modality, Reading(**reading))


def texts(*args, **reading):
    return [sample.text for sample in read(*args, **reading)]


@pytest.mark.parametrize("name", FILES)
def test_tables_as_people_save_them(name, tmp_path):
    for saving, save in SAVINGS.items():
        assert texts(tmp_path / name, save(FILES[name])) == TEXTS, saving


def test_parquet_gzip_plain_text_and_unquoted_tsv(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert (
        texts(tmp_path / "a.parquet")
        == texts(tmp_path / "a.csv.gz", gzip.compress(table().encode()))
        == TEXTS
    )
    assert read(tmp_path / "a", "é\r\nb".encode("utf-16")) == [Prose("é\nb", is_file=True)]
    assert texts(tmp_path / "a.tsv", 'sentence\tlabel\n"a" b\t1\nc "d\t0\n') == ['"a" b', 'c "d']
    assert texts(tmp_path / "a.txt", "привет".encode("cp1251"), encoding="cp1251") == ["привет"]
    assert texts(tmp_path / "a.csv", "a,b,c\n1,2,3", columns=("C", "a")) == ["3\n1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_unicode_is_read_as_it_is_however_odd(encoding, tmp_path):
    for text in (
        "mañana" * 30,
        "é" * 200,
        "😀§¤→" * 50,
        "a[i]=(b<<2)|~c;//é$%^&*" * 30,
        "# coding: cp1252 é",
    ):
        assert texts(tmp_path / "a.txt", text.encode(encoding)) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_texts_in_each_encoding(encoding, tmp_path):
    for text in ("é", "café", "mañana", "été\nx", "£5", "ÀÉÈ", "l'été à Noël", "naïve “quoted” – €5"):
        assert texts(tmp_path / "a.txt", text.encode(encoding)) == [text]


def test_a_guess_is_announced(tmp_path):
    for name, content, message in [
        ("a.txt", "café".encode("cp1252"), "Windows-1252"),
        ("a.csv", FILES["other-name.csv"].encode(), "column 'avis'"),
        ("a.csv", FILES["notes.csv"].encode(), "from line 7"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.warns(fq.FxQuantWarning, match=message):
            data.read_samples([tmp_path / name], "text")


@pytest.mark.parametrize(
    "row",
    [
        CHAT,
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"Conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"Role": "User", "content": [{"type": "text", "text": "Hi"}]}, CHAT[1]]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_chats(row, tmp_path):
    for content, count in ((json.dumps(row), 1), (f"{json.dumps(row)}\n" * 2, 2), (json.dumps([row] * 3), 3)):
        assert read(tmp_path / "a.json", content) == [Chat(tuple(CHAT))] * count


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y\none two three,four five six\n", "Cannot tell which column.*Name the one"),
        ("a.csv", "id,text\n1,a\n2,b, c\n3,d", "Line 3 .* has 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b', "Line 2 .* unclosed quote"),
        ("a.csv", "label\n1\n0", "Cannot tell which column"),
        ("a.csv", "text,text\na,b", "two columns"),
        ("a.csv", "id,text\n", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b",}', "Line 2 .* not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '[{"text": [1, 2]}]', "item 1 .* neither text"),
        ("a.txt", b"\xff" + "Le café était fermé à côté de la forêt. Où êtes-vous ?".encode(), "damaged"),
        ("a.txt", "привет мир, как дела".encode("cp1251"), "another encoding.*name its encoding"),
        ("a.txt", bytes(range(128)), "binary"),
        ("a.xlsx", b"PK\x03\x04", "save its sheet as CSV"),
        ("a.parquet", "text", "no Parquet file"),
        ("a.txt.gz", "text", "Cannot read"),
        ("a.png", "", "takes text"),
        ("absent.txt", None, "no file or folder"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_broken_is_named(name, content, message, tmp_path):
    with pytest.raises(fq.DataError, match=message):
        read(tmp_path / name, content)


def test_damaged_tables_give_samples_or_a_data_error(tmp_path):
    chance, outcomes = random.Random(0), set()
    pieces = ['"', ",", ";", "\n", "{", "}", "[", "]", "\t", "null", '"text"', "[]", "{}", ":", "\\ud800", ""]
    for _ in range(500):
        name, text = chance.choice([*FILES.items(), ("chat.json", json.dumps([{"messages": CHAT}]))])
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(pieces) + text[at + chance.choice([0, 1, 5, 40]) :]
        try:
            outcomes |= {type(sample) for sample in read(tmp_path / name, text)}
        except fq.DataError:
            outcomes.add(fq.DataError)
    assert outcomes == {Prose, Chat, fq.DataError}


def test_folders_and_patterns(tmp_path):
    for name in ("b/10.txt", "b/9.TXT", "a.txt", ".git/x.txt", "__MACOSX/a.txt", "README.md", "c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    with pytest.warns(fq.FxQuantWarning, match="Left out 2 of the 5 files"):
        assert [s.text for s in data.read_samples([tmp_path], "text")] == ["a.txt", "b/9.TXT", "b/10.txt"]
    assert texts(tmp_path / "b" / "1*") == ["b/10.txt"]
    with pytest.raises(fq.DataError, match="takes sound, but .* only files such as"):
        read(tmp_path, modality="sound")


def encoded(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


def test_images_come_upright_and_in_rgb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turned a quarter
    cases = [
        (encoded(Image.new("L", (4, 2), 7), exif=exif), (2, 4), (7, 7, 7)),
        (encoded(Image.new("RGBA", (4, 2), (0, 0, 0, 0))), (4, 2), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((2, 4), 0x8000, np.uint16))), (4, 2), (128, 128, 128)),
    ]
    rows = [{"label": 1, "image": {"bytes": content, "path": None}} for content, _, _ in cases]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    images = [sample.load() for sample in read(tmp_path, modality="images")]
    assert [(image.size, image.getpixel((0, 0))) for image in images] == [case[1:] for case in cases]
    (tmp_path / "x.png").write_bytes(cases[0][0])
    assert read(tmp_path / "a.csv", "file_name,label\nx.png,1", "images")[0].load().size == (2, 4)
    with pytest.raises(fq.DataError, match="image .*bad.jpg"):
        read(tmp_path / "bad.jpg", "text", "images")[0].load()


@pytest.mark.parametrize(("rate", "subtype"), [(16_000, "PCM_16"), (44_100, "PCM_24"), (8_000, "PCM_U8")])
def test_sound_is_mixed_and_resampled(rate, subtype, tmp_path):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.WAV", np.stack([2 * tone(rate), np.zeros(rate)], axis=1), rate, subtype)
    wave = read(tmp_path, modality="sound")[0].load(16_000)
    assert np.abs(wave - tone(16_000))[200:-200].max() < 0.02
    with pytest.raises(fq.DataError, match="sound .*bad.wav"):
        read(tmp_path / "bad.wav", "text", "sound")[0].load(16_000)


def test_a_hub_data_set_by_name(tmp_path, monkeypatch):
    """The real library, on a local folder in the hub's place."""
    import datasets

    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"text": f"from {split}"}))
    asked, load = [], datasets.load_dataset

    def load_locally(name, subset, **options):
        asked.append((name, subset))
        return load(str(tmp_path), cache_dir=str(tmp_path / ".cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert texts("owner/name:small") == ["from train"] and asked == [("owner/name", "small")]
    assert texts("owner/name", held_out=True) == ["from test"]
    with pytest.raises(fq.DataError, match="no split 'dev'; it has train, test"):
        texts("owner/name", split="dev")
    with pytest.raises(fq.DataError, match="no file or folder"):
        texts("owner/name.txt")
    assert len(asked) == 3


@pytest.mark.parametrize(
    ("module", "name", "extra"), [("pyarrow.parquet", "a.parquet", "data"), ("datasets", None, "hub")]
)
def test_a_missing_extra_names_its_pip_command(module, name, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(fq.FxQuantError, match=rf'pip install "\.\[{extra}\]"'):
        read(tmp_path / name, "") if name else read("owner/name")
