"""Transforms of coarsely rounded inputs that are learned from gradients."""

import functools

import kit
import onnxruntime
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq
from fxquant.ir import ops
from fxquant.numerics.kronecker import factor_sizes, for_weights, kronecker_transform

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
ROTATION = fq.RotationConfig(online_r1_rotation=True, r4=True)


def learned(scheme, **options):
    rotation = [] if options else [ROTATION]
    return fq.preset(scheme, algorithms=[*rotation, fq.LearnedTransformConfig(steps=30)], **options)


def has_matrices(quantized):
    return any(kit.program_of(quantized).calls(ops.kronecker))


def correlated():
    """Most of the inputs' energy lies in a direction that the layer hardly reads."""
    torch.manual_seed(0)
    model, common = nn.Sequential(nn.Linear(128, 64)), torch.full((4, 4), 0.25)
    model[0].weight.data -= 0.9 * kronecker_transform(model[0].weight.data, common, torch.eye(32))
    x = torch.randn(9, 2, 64, 128)
    return model, x + 6 * kronecker_transform(x, common, torch.eye(32))


@functools.cache
def llama():
    quantized = fq.quantize(zoo.build("llama"), learned("w4a4"), zoo.data("llama", 8, size=8))
    assert has_matrices(quantized)
    return quantized


def test_the_product_is_that_with_the_whole_matrix_and_the_weights_undo_it():
    x, weight, left, right = torch.randn(3, 2, 12), torch.randn(5, 12), torch.randn(3, 3), torch.randn(4, 4)
    turned = ops.kronecker(x, left, right)
    torch.testing.assert_close(turned, x @ torch.kron(left.T.contiguous(), right))
    undone = turned @ kronecker_transform(weight, *for_weights(left, right)).T
    torch.testing.assert_close(undone, x @ weight.T, atol=1e-3, rtol=1e-3)
    assert [factor_sizes(n) for n in (576, 4096, 28672, 50, 7, 257)] == [
        *[(18, 32), (64, 64), (224, 128), (10, 5), (1, 7), None]
    ]


@pytest.mark.parametrize("scheme", ["w4a4", "mxfp4", "nvfp4"])
def test_it_loses_less_than_rotation_and_smoothing_on_unseen_data(scheme):
    model, (*data, test) = correlated()
    fixed = fq.quantize(model, fq.preset(scheme, algorithms=[ROTATION, "autosmoothquant"]), data)
    quantized = fq.quantize(model, learned(scheme), data)
    assert zoo.error(quantized, model, test) < 0.7 * zoo.error(fixed, model, test)
    assert zoo.error(fq.lower(quantized), quantized, test) < 0.02


def test_an_input_with_nothing_to_learn_gets_no_matrices():
    quantized = fq.quantize(
        nn.Sequential(nn.Linear(128, 256)), learned("w4a4"), list(torch.randn(8, 128, 128))
    )
    assert not has_matrices(quantized) and kit.events(quantized, "learned_transform")


def test_onnx_runtime_computes_the_same(tmp_path):
    model, (*data, test) = correlated()
    quantized = fq.quantize(model, learned("w8a8-dynamic"), data)
    assert has_matrices(quantized)
    fq.export(quantized, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: test.numpy()})
    assert zoo.distance(torch.from_numpy(output), quantized(test)) < 0.02


def test_it_is_saved_and_made_again_for_inspection(tmp_path):
    fq.save(llama(), tmp_path)
    loaded, batch = fq.load(tmp_path), zoo.batch("llama", size=4, seed=7)
    assert zoo.error(loaded, llama(), batch) == 0
    report = fq.inspect(loaded, reference=zoo.model("llama"), data=[batch])
    assert "could not be rewritten" not in str(report)
    assert max(layer.weight_error for layer in report.summary.layers) < 0.2


def test_the_models_own_python_sees_its_own_channels():
    batch, model = zoo.batch("llama", size=4, seed=7), zoo.model("llama")
    in_python = zoo.logits(llama(), batch | {"output_hidden_states": True})
    assert zoo.distance(in_python, zoo.logits(llama(), batch)) < 0.02
    for name, weight in model.state_dict().items():
        if "proj" in name:
            assert (
                zoo.distance(llama().get_submodule(name.removesuffix(".weight")).weight.detach(), weight)
                < 0.3
            )


def test_a_target_that_runs_the_original_architecture_gets_only_folded_scales(tmp_path):
    with pytest.raises(fq.FxQuantError, match=r"rotation|transform"):
        fq.export(llama(), tmp_path / "refused", format="compressed-tensors")
    model = zoo.build("llama")
    for layer in model.model.layers:
        layer.input_layernorm.weight.data[::7] *= 20
    quantized = fq.quantize(
        model, learned("nvfp4", target="compressed-tensors"), zoo.data("llama", 8, size=8)
    )
    assert kit.events(quantized, "learned_transform", "changed")
    assert not has_matrices(quantized)
    fq.export(quantized, tmp_path / "served", format="compressed-tensors")


def test_it_says_where_it_has_nothing_to_do():
    model, (*data, _) = correlated()
    with pytest.warns(fq.FxQuantWarning, match="dynamically rounded"):
        fq.quantize(model, learned("w4a16", exclude=()), data)
    (event,) = kit.events(fq.quantize(model, learned("w4a4"), data[:1]), "learned_transform")
    assert "too few batches" in event.detail
    with pytest.raises(fq.ConfigError, match="needs a graph"):
        fq.quantize(model, kit.eager(learned("w4a4")), data)
