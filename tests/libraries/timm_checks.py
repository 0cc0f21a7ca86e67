"""What `test_timm.py` runs, in a process that has timm and torchvision on its path."""

import itertools
from pathlib import Path

import kit
import onnxruntime
import pytest
import torch
import zoo
from docs_kit import run_page
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images

import fxquant as fq
from fxquant import libraries

try:
    import torchvision  # noqa: F401
except RuntimeError:  # its extension is built for CUDA, and its import wants two of that one's operators
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
        )
import timm

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def crops(corners):
    photos = map(Image.fromarray, load_sample_images().images)
    return [photo.crop((x, y, x + 320, y + 320)) for photo, (x, y) in itertools.product(photos, corners)]


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@torch.no_grad()
def test_the_manuals_resnet_agrees_with_float_in_onnx_runtime(tmp_path, monkeypatch):
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as failure:
        pytest.skip(f"resnet18 cannot be downloaded: {failure}")
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index, image in enumerate(crops([(0, 0), (160, 100), (320, 50)])):
        image.save(f"photos/{index}.jpg")
    names = run_page("docs/timm.md", [('"w8a8"', 'fq.preset("w8a8", algorithms=[])')])
    model, quantized, loaded = names["model"].eval(), names["quantized"], names["loaded"]
    x = torch.stack([names["transform"](image) for image in crops([(80, 30), (240, 90)])])
    session = onnxruntime.InferenceSession("resnet18.onnx")
    scores, expected = torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x)
    assert error(scores, expected) < 0.1
    assert (expected.topk(2).indices == scores.argmax(1, keepdim=True)).any(1).all()
    assert Path("resnet18.onnx").stat().st_size < 1.1 * sum(weight.numel() for weight in model.parameters())
    assert isinstance(loaded, timm.models.ResNet) and torch.equal(loaded(x), quantized(x))
    assert timm.data.resolve_model_data_config(loaded) == timm.data.resolve_model_data_config(model)
    assert error(loaded.forward_head(loaded.forward_features(x)), expected) < 0.1


@torch.no_grad()
def test_a_model_made_with_other_arguments_needs_no_example(tmp_path):
    arguments = {"img_size": 32, "in_chans": 1, "num_classes": 7, "depth": 1}
    model = timm.create_model(
        "vit_tiny_patch16_224", pretrained_cfg_overlay={"file": "/private"}, **arguments
    ).eval()
    fq.save(fq.quantize(model, kit.plain("w8a8"), crops([(0, 0)])), tmp_path)
    assert "private" not in (tmp_path / "fxquant.json").read_text()
    loaded, x = fq.load(tmp_path), torch.rand(3, 1, 32, 32) - 0.5
    assert zoo.error(fq.lower(loaded), model, x) < 0.1
    assert error(loaded.forward_features(x), model.forward_features(x)) < 0.1
    assert zoo.error(fq.quantize(model, "w8a16"), model, x) < 0.03

    program = kit.program_of(loaded).copy()
    blueprint = program.metadata.blueprint
    for change in (
        {"architecture": f"local-dir:{tmp_path}"},
        {"arguments": {"checkpoint_path": str(tmp_path / "weights.pth")}},
        {"arguments": {"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.pth")}}},
    ):
        program.metadata.blueprint = blueprint | change
        with pytest.raises(TypeError, match="names a file"):
            libraries.built_from(program)
