"""Memory follows what is used, not the file. The limits are made small here, so that the files can be."""

import json
import random
import tracemalloc

import numpy as np
import pytest
import soundfile

import fxquant as fq
from fxquant import data
from fxquant.data import arrays, files, json_reader, reading
from fxquant.data.samples import Quota, Reading, Sound

ROWS = [f'número {index}, "quoted"\nand more' for index in range(12_000)]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(ROWS)]
TABLES = {
    "a.csv": lambda: "id,text\n" + "".join('1,"' + text.replace('"', '""') + '"\n' for text in ROWS),
    "a.jsonl": lambda: "\n".join(map(json.dumps, RECORDS)),
    "list.json": lambda: json.dumps(RECORDS, ensure_ascii=False),
    "wrapped.json": lambda: json.dumps({"data": RECORDS, "version": 1}),
    "columns.json": lambda: json.dumps({"id": dict(enumerate(ROWS)), "text": dict(enumerate(ROWS))}),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setitem(reading._QUOTAS, "text", Quota(100, 1 << 14))
    monkeypatch.setattr(files, "_HEAD_BYTES", 1 << 14)
    monkeypatch.setattr(arrays, "_LARGEST_UNMAPPED", 1 << 10)
    for module in (files, json_reader):
        monkeypatch.setattr(module, "BLOCK", 1 << 12)


def within(most_bytes, work):
    work()  # libraries fill their caches
    tracemalloc.start()
    try:
        result = work()
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
    return result


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_only_as_far_as_it_is_used(name, tmp_path):
    (path := tmp_path / name).write_text(TABLES[name](), "utf-16" if name == "list.json" else "utf-8")
    samples = within(path.stat().st_size, lambda: data.read_samples([path], "text"))
    assert [sample.text for sample in samples] == ROWS[:100]
    assert [s.text for s in data.read_samples([path], "text", Reading(samples=900))] == ROWS[:900]


def test_a_long_text_is_sampled_from_end_to_end(tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"línea {n}\n" for n in range(100_000)), "utf-8")
    (prose,) = within(path.stat().st_size // 3, lambda: data.read_samples([path], "text"))
    numbers = [int(line.removeprefix("línea ")) for line in prose.text.split("\n")]
    assert numbers == sorted(numbers) and numbers[0] < 100 and numbers[-1] > 95_000


def test_json_in_blocks_is_what_the_library_reads(monkeypatch):
    monkeypatch.setattr(json_reader, "BLOCK", 16)
    chance = random.Random(0)

    def value(depth):
        items = [value(depth - 1) for _ in range(chance.randrange(4) if depth else 0)]
        leaves = [None, True, -1.5e10, 'é"\\😀' * chance.randrange(9)]
        return chance.choice([*leaves, *[items, {f"k{i}": x for i, x in enumerate(items)}] * 4])

    def read(text):
        blocks = (text[at : at + 7] for at in range(0, len(text), 7))
        return [found for _, found in json_reader.JsonReader(blocks, "it", Quota(99, 1 << 20)).documents()]

    for _ in range(200):
        documents = [value(3), value(3)]
        assert read("\n".join(json.dumps(x, indent=chance.choice([None, 1])) for x in documents)) == documents
    with pytest.raises(fq.DataError, match="Line 31 of it"):
        read("[" + "1,\n" * 30 + "oops,\n" + "1,\n" * 30 + "1]")


def test_damage_beyond_the_head_names_its_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a line\n" * 5000 + b"caf\xe9\n")
    with pytest.raises(fq.DataError, match="line 5001.*name its encoding"):
        data.read_samples([path], "text")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_only_the_chosen_rows_of_an_archive_are_held(save, tmp_path):
    save(path := tmp_path / "a.npz", x=np.asfortranarray(np.arange(1 << 20).reshape(-1, 4)))
    batches = within(1 << 20, lambda: data.array_batches(path, samples=2))
    assert [batch["x"][0, 1].item() for batch in batches] == [1, (1 << 19) + 1]


def test_only_the_chosen_part_of_a_sound_is_read(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", wave := np.linspace(0, 1, 800_000), 8000, "FLOAT")
    clip = within(1 << 18, lambda: Sound("a", path).load(8000, 50, 1))
    assert np.allclose(clip, wave[400_000:408_000])
