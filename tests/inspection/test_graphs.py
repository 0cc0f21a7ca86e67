"""Graph views, read back by Graphviz, an XML parser and networkx."""

from xml.etree import ElementTree

import kit
import networkx
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.api.viewing import graph as graph_of
from fxquant.api.viewing import log_passes

ODD = 'a"b\\N <b>&amp;{x}|'


@pytest.fixture(scope="module")
def log():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    model.add_module(ODD, nn.Conv2d(8, 8, 1))
    return log_passes(model.eval(), fq.preset("w8a8", algorithms=["cle"]), [torch.randn(2, 3, 8, 8)])


def test_what_each_pass_changed(log):
    assert list(log)[:3] == ["capture", "canonicalize", "fold_batch_norm"] and "missing" not in log
    folded = log.changes("fold_batch_norm")
    assert [node.operator for node in folded.removed if node.role != "weight"] == ["batch_norm"]
    assert "folded into 0" in folded.diff() and not log.changes("annotate")
    assert len(log.changes("cle").weights) == 3 and not log.changes("cle").added
    assert "relu" in {node.operator for node in log.changes("fold_qdq").removed}
    assert str(log["freeze"]) == str(graph_of(log.result))
    with pytest.raises(fq.ConfigError, match="Did you mean 'freeze'"):
        log["freze"]


def test_networkx_has_the_graph(log):
    graph = log["freeze"].to_networkx()
    edges = {
        (x.name, node.name) for node in log.result.graph_module.graph.nodes for x in node.all_input_nodes
    }
    assert set(graph.edges) == edges and networkx.is_directed_acyclic_graph(graph)
    assert [layer for _, layer in graph.nodes(data="layer") if layer] == ["0", ODD]


def test_names_stay_text_in_svg(log, tmp_path):
    log["freeze"].under(ODD).to_svg(tmp_path / "part.svg")
    texts = [
        item.text
        for item in ElementTree.parse(tmp_path / "part.svg").iter("{http://www.w3.org/2000/svg}text")
    ]
    assert ODD in texts and texts.count("conv2d") == 1


def test_a_float_model_has_no_graph_yet():
    with pytest.raises(fq.InputError, match="log_passes"):
        graph_of(nn.Linear(2, 2))
    assert "observer" in str(graph_of(fq.prepare(nn.Linear(4, 4), kit.plain("w8a8"), torch.randn(2, 4))))
