"""One plan for the whole model, whether its table comes from graphs, from a watched run or from its modules."""

import dataclasses
import functools
import json

import export_kit
import kit
import pytest
import torch
import zoo
from kit import Function
from safetensors.torch import load_file
from torch import nn

import fxquant as fq
from fxquant.analysis.layer_table import table_of
from fxquant.analysis.planning import settle
from fxquant.eager.layers import settle_eagerly
from fxquant.frontends import capture
from fxquant.recipes.pipeline import canonical
from fxquant.workflow.survey import survey

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.FxQuantWarning")


def program_of(model, example=None):
    return canonical(capture(model, example), fq.Config())


@functools.cache
def tables(name):
    """(from the graph, from a run), unsettled."""
    return table_of([kit.after("canonicalize", name, kit.plain("w8a16"), None).program]), survey(
        zoo.model(name)
    )


def plan_or_refusal(settling, table):
    try:
        settling()
    except fq.ConfigError as error:
        return str(error)
    layers = {entry.name: (entry.layer, entry.plan, entry.scale_group) for entry in table.layers}
    return layers | {cache.name: cache.quantizer for cache in table.caches}


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "mixtral"])
def test_both_modes_settle_every_preset_alike(name):
    graph, found = tables(name)
    configs = [fq.preset(preset) for preset in fq.PRESETS if preset.startswith("gguf")]
    others = [x for x in fq.PRESETS if not (x.startswith("gguf") or fq.preset(x).all_operators)]
    for target in (None, "cpu", "compressed-tensors", "quark"):
        configs += [fq.preset(preset, target=target) for preset in others]
        configs += [
            fq.preset("fp8", target=target, kv_cache="fp8"),
            fq.preset("w4a16", target=target, exclude=["*.1.*"]),
        ]
    planned = 0
    for config in configs:
        expected = plan_or_refusal(functools.partial(settle, graph, config), graph)
        actual = plan_or_refusal(functools.partial(settle_eagerly, found, config), found.table)
        planned += isinstance(expected, dict)
        if name == "gpt2" and isinstance(expected, dict):  # a Conv1D adds its own bias, in float
            for key in (key for key in expected if ".c_" in key):
                layer, plan, group = expected[key]
                expected[key] = layer, dataclasses.replace(plan, bias=None), group
        assert actual == expected
        graph.group_size = found.table.group_size = None
    assert planned >= 30


def checkpoint(quantized, folder, format):
    fq.export(quantized, folder, format, verify=False)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("format", ["compressed-tensors", "quark"])
@pytest.mark.parametrize("algorithms", [[], ["range_search"], ["gptq"], ["qronos"]], ids=str)
def test_both_modes_write_the_same_nvfp4_checkpoint(tmp_path, format, algorithms):
    config, data = fq.preset("nvfp4", algorithms=algorithms, target=format), [zoo.text_batch(4, 48)]
    graph = fq.convert(fq.calibrate(export_kit.prepare("two-layers", config), data))
    eager = fq.quantize(export_kit.build("two-layers"), kit.eager(config), data)
    (expected, expected_config), (tensors, own_config) = (
        checkpoint(model, tmp_path / name, format) for name, model in (("graph", graph), ("eager", eager))
    )
    assert own_config == expected_config and tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        assert torch.equal(tensor.flatten().view(torch.uint8), expected[name].flatten().view(torch.uint8)), (
            name
        )
    outer = "weight_global_scale" if format == "compressed-tensors" else "weight_scale_2"
    scales = {
        name.split(".")[-2]: float(x) for name, x in tensors.items() if name.endswith(outer) and ".1." in name
    }
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] != scales["o_proj"]
    assert scales["gate_proj"] == scales["up_proj"] != scales["down_proj"]


@pytest.mark.parametrize(
    ("name", "preset", "options"),
    [
        ("mixtral", "w4a16", {}),
        ("mixtral", "w8a16", {"exclude": ["*.experts"]}),
        ("llama", "fp8-dynamic", {"exclude": ["*.k_proj"], "kv_cache": "fp8"}),
    ],
)
def test_an_eager_checkpoint_names_the_same_float_layers(tmp_path, name, preset, options):
    options |= {"target": "compressed-tensors"}
    graph = checkpoint(export_kit.quantize(name, preset, **options), tmp_path / "graph", options["target"])
    eager = checkpoint(
        export_kit.quantize_eagerly(name, preset, **options), tmp_path / "eager", options["target"]
    )
    assert eager[1] == graph[1] and eager[0].keys() == graph[0].keys()


def test_eager_mode_refuses_a_rewrite_that_the_target_cannot_hold():
    with pytest.raises(fq.ConfigError, match="awq: in eager mode it adds operators"):
        fq.prepare(zoo.model("llama"), kit.eager(fq.preset("w4a16", algorithms=["awq"], target="quark")))


def test_eager_mode_quantizes_keys_alone():
    rule = fq.QuantizationConfig(output_tensors=kit.Spec(fq.Dtype.int8))
    config, data = fq.Config(kv_cache_quant_config={"*k_proj": rule}), zoo.data("llama")
    eager = fq.quantize(zoo.build("llama"), kit.eager(config), data)
    effect = zoo.error(eager, zoo.model("llama"), data[0])
    assert zoo.error(eager, kit.quantize("llama", config, data), data[0]) < effect / 10


@dataclasses.dataclass
class Opaque:
    logits: torch.Tensor


def routed(m, ids):
    """No graph can hold its choice, and its output is no container that torch knows."""
    x = m.table(ids)
    y = torch.zeros_like(x)
    y[...] = m.a(x) if int(m.router(x).sum(0).argmax()) else m.b(x)
    return Opaque(m.head(y + m.middle(y)))


def test_a_run_finds_roles_and_shared_inputs_through_python():
    widths = {"head": 20, "a": 32, "b": 32, "middle": 32, "router": 2}
    layers = {name: nn.Linear(32, width) for name, width in widths.items()}
    found = survey(Function(routed, table=nn.Embedding(20, 32), **layers), torch.arange(5)).table
    assert {entry.name: entry.layer.role for entry in found.layers if entry.layer.role} == {
        "table": fq.Role.embedding,
        "router": fq.Role.router,
        "head": fq.Role.head,
    }
    assert sum(entry.is_guessed for entry in found.layers) == 1 and not found.fused_sets()


def test_modules_alone_give_the_layers_that_their_classes_show():
    model = zoo.model("mixtral")
    watched, guessed = survey(model).table, survey(model, runs=False)
    assert guessed.other_matrices == [f"model.layers.{index}.mlp.gate" for index in range(2)]
    assert [entry.layer for entry in guessed.table.layers] == [
        entry.layer for entry in watched.layers if entry.name not in guessed.other_matrices
    ]
    assert all(entry.is_guessed for entry in guessed.table.layers)


def test_programs_share_ties_and_take_roles_from_the_whole_model():
    ids, x = torch.randint(20, (2, 3)), torch.randn(2, 3, 32)
    table, head = nn.Embedding(20, 32), nn.Linear(32, 20, bias=False)
    head.weight = table.weight
    first = program_of(Function(lambda m, ids: m.table(ids), table=table), ids)
    last = program_of(Function(lambda m, x: m.head(x), head=head), x)
    assert [entry.is_tied for entry in table_of([first, last]).layers] == [True, True]
    assert [(entry.is_tied, entry.layer.role) for entry in table_of([last]).layers] == [(False, None)]
    whole = survey(Function(lambda m, ids: m.head(m.table(ids)), table=table, head=head), ids).table
    assert [(entry.is_tied, entry.layer.role) for entry in table_of([last], whole).layers] == [
        (True, fq.Role.head)
    ]
