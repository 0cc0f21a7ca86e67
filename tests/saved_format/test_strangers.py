"""A saved model that somebody else made, or damaged, is refused or runs; it never does anything else."""

import dataclasses
import json
import random
import shutil
import time
import warnings
from pathlib import Path

import kit
import pytest
import safetensors.torch
import torch
from fuzzing import mutate
from torch import nn

import fxquant as fq
from fxquant.backends.saved import limits, operators, weights_file
from fxquant.backends.saved.folder import sealed
from fxquant.runs.checksums import checksum_of

SAMPLE = Path(__file__).parent.parent / "saved_samples" / "version-1"
ORIGINAL = json.loads((SAMPLE / "fxquant.json").read_text())
LATEST_SAMPLE = SAMPLE.with_name("version-2")
LATEST = json.loads((LATEST_SAMPLE / "fxquant.json").read_text())


class Acts(dataclasses.make_dataclass("Plain", ["path"])):
    def __init__(self, path):
        Path(path).touch()


@pytest.fixture
def load(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "model")
    shutil.copy(LATEST_SAMPLE / LATEST["weights"], folder)

    def load(edit, original=ORIGINAL):
        description = json.loads(json.dumps(original))
        edit(description)
        (folder / "fxquant.json").write_text(json.dumps(sealed(description)))
        return fq.load(folder)

    load.folder = folder
    return load


def first(description, op):
    return next(node for node in description["graph"] if node["op"].startswith(op))


def weight(description):
    return next(n for n in description["graph"] if "dequantize_weight" in n["op"] and "group" in n["args"][1])


def calling(*calls):
    """An edit that makes a graph of these calls, each (operator, *arguments), on one input."""

    def edit(description):
        entries = [{"op": op, "args": list(args)} for op, *args in calls]
        description["graph"] = [
            {"op": "placeholder"},
            *entries,
            {"op": "output", "args": [[{"node": len(calls)}]]},
        ]
        description["metadata"] = {}
        description["signature"] |= {
            "inputs": [{"name": "x", "dtype": {"torch": "float32"}, "dims": [2, 3], "default": None}],
            "positional": ["x"],
            "arguments": {"x": {"leaf": 0}},
            "output": {"leaf": 0},
            "is_causal_lm": False,
            "cache_size": 0,
        }

    return edit


def nested(depth):
    return [nested(depth - 1)] if depth else []


X = {"node": 0}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["metadata"].update(deep=nested(limits.NESTING)), "nested over"),
        (lambda d: d["graph"].extend([{"op": "placeholder"}] * limits.NODES), "nodes"),
        (lambda d: d["metadata"]["hf_config"].update(num_labels=10**10), "num_labels"),
        (lambda d: d["metadata"]["hf_config"].update(__class__="x"), "__class__"),
        (lambda d: d["signature"]["probes"][0].update(length=2**40), "elements"),
        (lambda d: d["signature"].update(cache_size=1), "no language model"),
        (lambda d: weight(d)["args"][2].__setitem__(1, 4096), "no packed"),
        (lambda d: weight(d)["args"].__setitem__(1, weight(d)["args"][1].replace("=16", "=8")), "its scale"),
        (lambda d: weight(d)["args"].__setitem__(1, "int4 scope=group axes=5 group_size=16"), "grid"),
        (lambda d: weight(d)["args"].__setitem__(4, weight(d)["args"][0]), "its scale"),
        (calling(("operator.pow", 10, 10**10)), "sizes and tensors only"),
        (calling(("operator.mul", "x", 10**11)), "sizes and tensors only"),
        (calling(("aten.zeros.default", [2**21, 2**21])), "elements"),
        (calling(("aten.zeros.default", [2**30]), ("aten.unbind.int", {"node": 1})), "pieces"),
        (calling(("aten.zeros.default", [2**30]), ("aten.nonzero.default", {"node": 1})), "must be run"),
        (calling(("aten.mm.default", X, X)), "mm"),
        (calling(("aten.gelu.default", X, "'); print(1); ('")), "no operator takes"),
        (calling(("aten.add_.Tensor", X, X)), "not an allowed"),
        (calling(("aten._reshape_alias.default", X, [10**6], [1])), "not an allowed"),
        (calling(("aten.add.str", "a", "b")), "not an allowed"),
        (calling(("aten.relu.default", {"node": 1})), "unknown value"),
    ],
)
def test_refusals_are_quick_and_name_the_cause(load, edit, message):
    start = time.process_time()
    with pytest.raises(fq.LoadError, match=message):
        load(edit)
    assert time.process_time() - start < 20  # doing what these ask would take far longer


def state(description, index):
    return description["signature"]["states"][index]


ROTATIONS = {"kind": "rotations", "site": "stream", "blocks": {"a": 32}}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["signature"].pop("inputs"), "signature.inputs: field required"),
        (lambda d: d["signature"]["inputs"][1].update(name=3), "signature.inputs.1.name: .* string"),
        (lambda d: d["signature"]["inputs"][1].update(dtype={"torch": "strided"}), "no dtype"),
        (lambda d: d["signature"]["probes"].pop(), "signature.probes: .* at least 2"),
        (lambda d: d["signature"]["probes"][0].update(batch=-1), "probes.0.batch"),
        (lambda d: d["metadata"].update(is_lowered=True), "metadata.is_lowered: extra"),
        (lambda d: d["metadata"].update(dict.fromkeys(map(str, range(2000)))), "2000 faults"),
        (lambda d: d["events"].append(["a", "b", "c", "d"]), "events"),
        (lambda d: state(d, 0).update(layer=2**40), "states.0.layer"),
        (lambda d: state(d, 0).update(kind="value"), "no language model"),
        (lambda d: state(d, 0).update(axis=3), "no language model"),
        (lambda d: state(d, 0).update(kind="conv", axis=None), "no language model"),
        (lambda d: state(d, 1).update(name="input_ids"), "no language model"),
        (lambda d: d["signature"].update(is_causal_lm=False), "its state is no KV cache"),
        (lambda d: d["signature"].update(guards=[{"condition": ["<=", "nobody", 3]}]), "no formula"),
        (lambda d: d.update(transforms=[ROTATIONS | {"offset": 2**40}]), "offset"),
        (lambda d: d.update(transforms=[{"kind": "rescalings", "scales": ["a"]}]), "transforms.0.a"),
        (
            lambda d: d.update(regions={"a": {"regions": {}, "signature": d["signature"], "graph": []}}),
            "extra",
        ),
    ],
)
def test_a_description_must_fit_the_schema(load, edit, message):
    with pytest.raises(fq.LoadError, match=message):
        load(edit, LATEST)


def test_a_huge_description_is_not_read(load):
    with (load.folder / "fxquant.json").open("r+b") as file:
        file.truncate(limits.DESCRIPTION_BYTES + 1)
    with pytest.raises(fq.LoadError, match="larger than 128 MiB"):
        fq.load(load.folder)


def test_names_from_the_file_stay_out_of_generated_code(load):
    def edit(description):
        for entry in description["graph"]:
            entry |= {"name": "marker = print(1)", "module": "marker\n"}

    assert "marker" not in load(edit).graph_module.code


def test_a_file_cannot_have_a_class_with_code_called(load, tmp_path):
    def edit(description):
        calling(("aten.relu.default", X))(description)
        fields = {"path": {"value": str(tmp_path / "ran")}}
        description["signature"]["output"] = {"record": f"{__name__}.Acts", "fields": fields}

    assert load(edit)(torch.zeros(2, 3))._asdict() == {
        "path": str(tmp_path / "ran")
    }  # a named tuple stands in
    assert not (tmp_path / "ran").exists()


def test_both_arms_of_a_branch_are_saved_and_checked(load):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda y: y.relu(), lambda y: y.neg(), (self.layer(x),))

    x = torch.ones(2, 4)
    quantized = fq.quantize(
        kit.Function(forward, layer=nn.Linear(4, 4)), kit.plain("w8a16"), example_inputs=x
    )
    fq.save(quantized, load.folder)
    assert all(torch.equal(fq.load(load.folder)(sign * x), quantized(sign * x)) for sign in (1, -1))

    def edit(description):
        arm = [entry for entry in description["graph"] if "graph" in entry][1]
        first(arm, "aten").update(op="aten.mm.default", args=[X, X])

    with pytest.raises(fq.LoadError, match="mm"):
        load(edit, json.loads((load.folder / "fxquant.json").read_text()))


def test_every_listed_operator_exists():
    assert [name for name in operators.ATEN if not hasattr(torch.ops.aten, name)] == []


def survives(load, seed, original=ORIGINAL, inputs=None):
    """Whether a model with one change loads, lowers and runs. Any error must be one of ours."""
    chance = random.Random(seed)
    part = chance.choice(["graph"] * 6 + ["signature"] * 2 + ["metadata", "events", "origins"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = load(lambda description: mutate(description[part] or description, chance), original)
            str(fq.inspect(model))
            for module in (model, fq.lower(model)):
                module(torch.tensor([[5, 6, 7]]) if inputs is None else inputs)
        except fq.FxQuantError:
            return False
    return True


@pytest.mark.parametrize(("original", "seeds"), [(ORIGINAL, range(20)), (LATEST, range(20, 40))])
def test_random_changes_to_the_description(load, original, seeds):
    assert {survives(load, seed, original) for seed in seeds} == {True, False}


def test_random_changes_to_the_weights_header(load):
    path = next(load.folder.glob("*.safetensors"))
    content, chance, refused = path.read_bytes(), random.Random(0), 0
    size = int.from_bytes(content[:8], "little")
    for _ in range(20):
        header = json.loads(content[8 : 8 + size])
        mutate(header, chance)
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + content[8 + size :])
        path = path.rename(path.with_name(f"weights-{checksum_of(path)}.safetensors"))
        try:
            load(lambda description, name=path.name: description.update(weights=name))
        except fq.LoadError:
            refused += 1
    assert refused > 15


def test_weights_are_written_in_pieces_that_the_library_reads(tmp_path, monkeypatch):
    base = torch.randn(6, 50, 7)
    tensors = {
        "strided": base.permute(2, 0, 1),
        "view": base[1:3],
        "scalar": torch.tensor(3),
        "empty": base[:0],
    }
    tensors |= {str(dtype): (base[0] * 9).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int8)}
    monkeypatch.setattr(weights_file, "_PIECE_BYTES", 100)
    assert max(len(piece) for piece in weights_file._pieces(tensors["strided"])) <= 100
    assert weights_file.write(tensors, tmp_path / "w") == checksum_of(tmp_path / "w")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "w"), tensors, rtol=0, atol=0)
