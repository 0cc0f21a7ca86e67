import kit
import numpy as np
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.data import array_batches
from fxquant.data.arrays import Expected, holds_arrays

X = np.arange(24.0).reshape(6, 4)
IDS = np.arange(6)[:, None].repeat(3, axis=1)
INPUTS = [Expected("x", torch.float32, ("batch", 4)), Expected("input.ids", torch.int64, ("batch", None))]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joined(batches, key):
    return torch.cat([batch[key] for batch in batches]).numpy()


def test_a_plain_file_calibrates_as_its_tensor_does():
    np.save("a.npy", np.asfortranarray(X).astype(">f8"))
    model, config = nn.Linear(4, 2), kit.plain("w8a8")
    ours, theirs = (
        fq.quantize(model, config, d)
        for d in (array_batches("a.npy", batch_size=4), [torch.tensor(X).float()])
    )
    assert torch.equal(kit.activation_scales(ours), kit.activation_scales(theirs))


def test_arrays_reach_their_inputs_by_name_file_name_or_order(tmp_path):
    np.savez_compressed("named.npz", **{"Input.IDs": IDS.astype(np.uint16), "x": X, "labels": IDS[:, 0]})
    np.savez("ordered.npz", X, IDS)
    (tmp_path / "apart").mkdir()
    np.save("apart/x.npy", X)
    np.save("apart/input_ids.npy", IDS)
    with pytest.warns(fq.FxQuantWarning, match="no input named 'labels'"):
        found = [
            array_batches(source, INPUTS, batch_size=4) for source in ("named.npz", "ordered.npz", "apart")
        ]
    for batches in found:
        assert [(b["x"].dtype, b["input.ids"].dtype, len(b["x"])) for b in batches] == [
            (torch.float32, torch.int64, size) for size in (4, 2)
        ]
        assert (joined(batches, "x") == X).all() and (joined(batches, "input.ids") == IDS).all()
    assert holds_arrays(["apart", "*.npz"]) and not holds_arrays(["absent.npy"])


def test_lone_samples_fixed_batches_and_a_limit():
    for index, row in enumerate(X):
        np.save(f"sample{index * 5}.npy", row)
    assert (joined(array_batches("sample*.npy", INPUTS[:1], samples=3), "x") == X[::2]).all()
    np.save("all.npy", X)
    with pytest.warns(fq.FxQuantWarning, match="last 2"):
        assert [b["x"].shape for b in array_batches("all.npy", [Expected("x", None, (4, 4))])] == [(4, 4)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array for the input 'input.ids'"),
        ({"x": X.T, "input.ids": IDS}, r"shape \(4, 6\), but the model takes \(batch, 4\)"),
        ({"x": X, "input.ids": IDS[:5]}, "same number of samples"),
        ({"x": X, "input.ids": IDS + 0.5}, "do not fit"),
        ({"x": X.astype(str), "input.ids": IDS}, "not plain numbers"),
        ({"x": np.array([print], dtype=object), "input.ids": IDS}, "no array of plain numbers"),
    ],
)
def test_arrays_that_do_not_fit_are_named(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(fq.DataError, match=message):
        array_batches("a.npz", INPUTS)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_truncated_files(name, tmp_path):
    (np.save if name == "a.npy" else np.savez)(name, X)
    content = (tmp_path / name).read_bytes()
    for size in range(0, len(content) - 1, 7):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(fq.DataError, match=name):
            array_batches(name)
