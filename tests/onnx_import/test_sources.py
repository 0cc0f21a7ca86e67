"""Files, their metadata and their external data, and what is said about bad ones."""

import numpy as np
import onnx
import pytest
import torch
from kit import plain

import fxquant as fq


def save_apart(model, folder):
    folder.mkdir()
    onnx.save(
        model, folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    return folder / "model.onnx"


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def test_the_interface_and_metadata_survive_and_the_model_is_untouched(kit):
    model = kit.cnn()
    model.doc_string, model.model_version, model.domain, model.graph.doc_string = (
        "About",
        7,
        "org.example",
        "Graph",
    )
    model.graph.input[0].doc_string = "An image"
    onnx.helper.set_model_props(model, {"labels": "['cat']", "stride": "4"})
    before = model.SerializeToString()
    written = onnx.load(kit.export(fq.quantize(model, "w8a16")))
    assert model.SerializeToString() == before
    for field in ("doc_string", "model_version", "domain", "metadata_props"):
        assert getattr(written, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(written.graph, field) == getattr(model.graph, field)


def test_external_data_is_read_and_written(kit, tmp_path):
    path, arrays = save_apart(kit.cnn(), tmp_path / "in"), kit.images()
    quantized = fq.quantize(str(path), "w8a16")
    assert torch.equal(quantized(arrays)[0], fq.quantize(kit.cnn(), "w8a16")(arrays)[0])
    written = kit.export(quantized, external_data_threshold=0)
    assert len(list(tmp_path.glob("*.data"))) == 1
    assert kit.error(kit.run(written, arrays)[0], kit.run(kit.cnn(), arrays)[0]) < 0.03


def test_a_cache_of_linked_blobs(kit, tmp_path):
    path = save_apart(kit.cnn(), tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    assert fq.inspect(fq.quantize(tmp_path / "snapshot" / "model.onnx", "w8a16")).quantized_fraction > 0.9


def test_saving_keeps_the_interface(kit, tmp_path):
    quantized, arrays = fq.quantize(kit.cnn(), plain("w8a8"), [kit.images()]), kit.images(2, 8, 12)
    fq.save(quantized, tmp_path / "saved")
    loaded = fq.load(tmp_path / "saved")
    assert torch.equal(loaded(arrays)["y"], quantized(arrays)["y"])
    assert onnx.load(kit.export(loaded)).graph.input == kit.cnn().graph.input


def test_plan_and_inspect_take_a_file(kit, tmp_path):
    onnx.save(kit.transformer(), path := tmp_path / "model.onnx")
    assert "/q/p/MatMul" in str(fq.plan(path, "w8a8"))
    quantized = fq.quantize(path, plain("w8a8"), [kit.text()])
    assert "/down/p/MatMul" in str(fq.inspect(quantized, reference=path, data=[kit.text()]))


def test_an_output_that_is_no_tensor(kit, tmp_path):
    model = kit.build(
        "g (float[n, 8] x) => (seq(map(int64, float)) y) { h = MatMul(x, w) "
        "y = ai.onnx.ml.ZipMap<classlabels_int64s=[5, 9]>(h) }",
        w=(8, 2),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    arrays = {"x": np.eye(3, 8, dtype="float32")}
    with pytest.warns(fq.FxQuantWarning, match="ZipMap"):
        quantized = fq.quantize(model, "w8a8", [arrays] * 4)
    fq.export(quantized, path := tmp_path / "map.onnx")
    for got, want in zip(kit.run(path, arrays)[0], kit.run(model, arrays)[0], strict=True):
        assert got == pytest.approx(want, abs=0.02)


def test_lowering(kit):
    for model, arrays in ((kit.cnn(), kit.images()), (kit.transformer(), kit.text())):
        quantized = fq.quantize(model, plain("w8a8"), [arrays])
        assert kit.error(fq.lower(quantized)(arrays)[0], quantized(arrays)[0]) < 0.02


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: b"", lambda data: b"<html>" * 9])
def test_a_corrupt_file(kit, tmp_path, damage):
    (tmp_path / "bad.onnx").write_bytes(damage(kit.cnn().SerializeToString()))
    with pytest.raises(fq.LoadError, match="bad.onnx is corrupt"):
        fq.quantize(tmp_path / "bad.onnx", "w8a16")


def test_a_broken_graph(kit, tmp_path):
    short, dangling, unknown = kit.cnn(), kit.cnn(), kit.cnn()
    short.graph.initializer[0].raw_data = b"1234"
    dangling.graph.node[2].input[0] = "nothing"
    unknown.graph.node[2].op_type = "Novel"
    cases = [(short, "'w1' does not fit"), (dangling, "makes the value 'nothing'"), (unknown, "Novel")]
    for model, message in [*cases, (tmp_path / "absent.onnx", "No such file")]:
        with pytest.raises(fq.LoadError, match=message):
            fq.quantize(model, "w8a16")


def test_missing_external_data(kit, tmp_path):
    path = save_apart(kit.cnn(), tmp_path / "in")
    with pytest.raises(fq.LoadError, match="not loaded with the model"):
        fq.quantize(onnx.load(path, load_external_data=False), "w8a16")
    path.with_name("weights.bin").write_bytes(b"1234")
    with pytest.raises(fq.LoadError, match="weights.bin is truncated"):
        fq.quantize(path, "w8a16")
    path.with_name("weights.bin").unlink()
    with pytest.raises(fq.LoadError, match="weights.bin is missing"):
        fq.quantize(path, "w8a16")


def test_external_data_outside_the_folder(kit, tmp_path):
    path = save_apart(kit.cnn(), tmp_path / "in")
    outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    path.with_name("link.bin").symlink_to(outside)
    for location in ("../weights.bin", "a/../../weights.bin", str(outside), "link.bin"):
        relocate(path, location)
        with pytest.raises(fq.LoadError, match="outside the model's folder"):
            fq.quantize(path, "w8a16")


@pytest.mark.parametrize("scheme", ["w8a8-dynamic", "w4a16"])
def test_a_quantized_model(kit, scheme):
    with pytest.raises(fq.CaptureError, match="quantized already"):
        fq.quantize(kit.export(fq.quantize(kit.transformer(), scheme)), "w8a16")


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": np.ones((4, 12), "int64")}, "no input 'idz'. Did you mean 'ids'"),
        ({"attention_mask": None}, "'attention_mask' is missing"),
        ({"ids": np.ones(12, "int64")}, r"ids has the shape \(12,\)"),
        ({"attention_mask": np.ones((4, 11), "int64")}, r"shape.*\(4, 11\)"),
        ({"ids": np.full((4, 12), 0.5)}, "takes torch.int64"),
        ({"ids": np.full((4, 12), "a")}, "ids must be a tensor"),
    ],
)
def test_wrong_data(kit, place, change, message):
    data = [kit.text(), kit.text()]
    data[place] = {name: value for name, value in (data[place] | change).items() if value is not None}
    with pytest.raises(fq.DataError, match=message):
        fq.quantize(kit.transformer(), plain("w8a8"), data)
