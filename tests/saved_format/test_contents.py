"""What a saved model keeps of a program, and what it leaves out."""

import dataclasses
import json

import kit
import pytest
import safetensors.torch
import torch
from torch import fx, nn

import fxquant as fq
from fxquant.backends import saved
from fxquant.backends.saved import limits
from fxquant.backends.saved.folder import sealed
from fxquant.ir.program import Carried, Program
from fxquant.ir.signature import Signature
from fxquant.ir.transforms import Rescalings, Rotations
from fxquant.models import as_module

X = torch.linspace(-1, 1, 16).reshape(2, 8)


@pytest.fixture(scope="module")
def programs():
    """Their weights have the same names, and their biases are one tensor."""
    first, second = (
        fq.quantize(nn.Linear(8, 4), kit.plain("w8a16"), example_inputs=X).program for _ in range(2)
    )
    (bias,) = (name for name in first.weights if "bias" in name)
    second.weights[bias] = first.weights[bias]
    return first, second, bias


def of_regions(regions, **own_weights):
    graph = fx.Graph()
    graph.output([])
    return Program(graph, {}, Signature((), ({}, {})), carried=Carried(own_weights), regions=regions)


def test_regions_share_one_description_and_one_weights_file(programs, tmp_path):
    first, second, bias = programs
    saved.save_program(of_regions({"text": first, "carried": second}, scale=torch.tensor(2.0)), tmp_path)
    loaded = saved.load_program(tmp_path)
    assert list(loaded.regions) == ["text", "carried"] and loaded.carried.weights == {"scale": 2.0}
    for region, original in zip(loaded.regions.values(), (first, second), strict=True):
        assert torch.equal(as_module(region)(X), as_module(original)(X)) and region.events == original.events
    assert len({region.weights[bias].data_ptr() for region in loaded.regions.values()}) == 1
    (file,) = tmp_path.glob("*.safetensors")
    assert len(safetensors.torch.load_file(file)) == len(first.weights) + len(second.weights)


def test_every_region_is_checked_and_the_limits_hold_for_all_together(programs, tmp_path, monkeypatch):
    first, second, _ = programs
    saved.save_program(of_regions({"a": first, "b": second}), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(fq.LoadError, match="nodes"):
        patch.setattr(limits, "NODES", len(first.graph.nodes) + 2)
        saved.load_program(tmp_path)
    description = json.loads((tmp_path / "fxquant.json").read_text())
    description["regions"]["b"]["signature"]["inputs"][0]["dims"][1] = 7
    (tmp_path / "fxquant.json").write_text(json.dumps(sealed(description)))
    with pytest.raises(fq.LoadError, match="in 'b', linear"):
        saved.load_program(tmp_path)


def test_regions_neither_nest_nor_stand_beside_a_graph(programs, tmp_path):
    first, second, _ = programs
    with pytest.raises(fq.ExportError, match="regions of its own"):
        saved.save_program(of_regions({"a": of_regions({"b": first})}), tmp_path)
    with pytest.raises(fq.ExportError, match="a graph of its own"):
        saved.save_program(dataclasses.replace(first, regions={"b": second}), tmp_path)


def test_transforms_are_kept_in_order_and_unknown_ones_stay_unknown(programs, tmp_path):
    def reloaded(transforms):
        saved.save_program(dataclasses.replace(programs[0], transforms=transforms), tmp_path)
        return saved.load_program(tmp_path)

    rotations, scales = Rotations("keys", {"a.b": 16}, seed=2**63, offset=32), torch.rand(8)
    loaded = reloaded((Rescalings({"a.b": scales}), rotations, Rescalings({"a.b": 2 * scales})))
    assert loaded.weights.keys() == programs[0].weights.keys() and loaded.transforms[1] == rotations
    assert [step.scales["a.b"].tolist() for step in loaded.transforms[::2]] == [
        scales.tolist(),
        (2 * scales).tolist(),
    ]
    assert reloaded(()).transforms == () and reloaded(None).transforms is None


def test_a_new_field_of_the_ir_does_not_reach_the_file(programs):
    program = programs[0]
    wider = dataclasses.make_dataclass("Wider", [("extra", int, 3)], bases=(Signature,), frozen=True)
    changed = dataclasses.replace(program, signature=wider(**vars(program.signature)))
    assert saved.describe(changed) == saved.describe(program)
