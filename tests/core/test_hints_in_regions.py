"""Quark's hints name modules of the whole model, also where that is several programs."""

import export_kit
import pytest
import zoo

import fxquant as fq

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")
BLOCKS = {"model_decoder_layers": "model.layers"}


def branch(module, args, output):
    return output if output.sum() > -1e30 else -output


def quantize(*algorithms):
    model = export_kit.build("llama")
    model.model.layers[0].register_forward_hook(branch)
    return fq.quantize(model, fq.preset("w8a8", algorithms=list(algorithms)), zoo.data("llama", 2))


def test_hints_narrow_the_layers_and_groups_of_all_regions():
    pairs = [("mlp.up_proj", "mlp.down_proj"), ("input_layernorm", "self_attn.q_proj")]
    stream = {
        "prev_modules": ["model.layers.layer_id.self_attn.o_proj"],
        "norm_module": "model.layers.layer_id.post_attention_layernorm",
        "next_modules": ["model.layers.layer_id.mlp.up_proj"],
    }
    quantized = quantize(
        fq.RotationConfig(scaling_layers={"middle_layers": [stream]}, backbone="model", **BLOCKS),
        fq.SmoothQuantConfig(scaling_layers=[{"prev_op": a, "layers": [b]} for a, b in pairs], **BLOCKS),
        fq.GPTQConfig(inside_layer_modules=["self_attn.k_proj", "mlp.up_proj"], **BLOCKS),
    )
    changes = [event for event in fq.inspect(quantized).events if event.outcome == "changed"]
    solved, scaled = ({e.subject for e in changes if e.step == step} for step in ("gptq", "smoothquant"))
    blocks = range(quantized.config.num_hidden_layers)
    assert solved == {
        f"model.layers.{i}.{name}" for i in blocks for name in ("self_attn.k_proj", "mlp.up_proj")
    }
    assert len(scaled) == len(pairs) * len(blocks)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (fq.GPTQConfig(inside_layer_modules=["mlp.fc1"]), "'mlp.fc1' names no module"),
        (fq.AWQConfig(scaling_layers=[{"prev_op": "gate_proj", "layers": ["down_proj"]}]), "in the graph"),
    ],
)
def test_a_wrong_hint_is_still_refused(algorithm, message):
    with pytest.raises(fq.ConfigError, match=message):
        quantize(algorithm)
