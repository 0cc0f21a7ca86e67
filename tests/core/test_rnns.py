"""nn.LSTM and nn.GRU at any length, with all their matrices quantized."""

import copy

import kit
import onnx
import onnxruntime
import pytest
import torch
import zoo
from torch import nn

import fxquant as fq

RNNS = {
    "lstm": lambda: nn.LSTM(32, 32, 2, batch_first=True, bidirectional=True, dropout=0.5),
    "projected": lambda: nn.LSTM(32, 48, bias=False, proj_size=32, bidirectional=True),
    "gru": lambda: nn.GRU(32, 32, 2, bidirectional=True),
    "bare gru": lambda: nn.GRU(32, 64, bias=False, batch_first=True),
}


def tagger(name):
    def forward(self, x):
        y, last = self.rnn(x)
        return self.head(y), *(last if isinstance(last, tuple) else [last])

    torch.manual_seed(0)
    return kit.Function(forward, rnn=RNNS[name](), head=nn.Linear(64, 10)).eval().requires_grad_(False)


def distance(ours, theirs):
    return max(zoo.distance(torch.as_tensor(a), b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RNNS)
def test_each_form_is_the_model_with_rounded_weights(name, tmp_path):
    model = tagger(name)
    quantized = fq.quantize(model, kit.plain("w8a16"), [torch.randn(3, 5, 32)])
    reference, weights = copy.deepcopy(model), kit.weights(quantized)
    for path, matrix in reference.named_parameters():
        if matrix.dim() == 2:
            matrix.copy_(weights[path.removesuffix(".weight")].dequantize())
    fq.save(quantized, tmp_path / "saved")
    loaded = fq.load(tmp_path / "saved")
    lowered = fq.lower(loaded, round_activations=False)
    fq.export(loaded, tmp_path / "model.onnx", round_activations=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    # A Scan fails where these are not declared and an earlier operator hides its inputs' ranks.
    steps = [
        a.g for node in onnx.load(tmp_path / "model.onnx").graph.node for a in node.attribute if a.g.node
    ]
    assert {len(entry.type.tensor_type.shape.dim) for step in steps for entry in step.output} == {2}
    for sizes in [(1, 1), (2, 70), (70, 2)]:
        x = torch.randn(*sizes, 32)
        results = [
            quantized(x),
            loaded(x),
            lowered(x),
            session.run(None, {session.get_inputs()[0].name: x.numpy()}),
        ]
        assert max(distance(result, reference(x)) for result in results) < 1e-4


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-dynamic", "w4a16"])
def test_a_recipe_and_a_state_that_the_caller_passes_on(preset):
    torch.manual_seed(0)
    model = nn.LSTM(32, 32, batch_first=True).eval()
    data = [(torch.randn(4, 9, 32), (torch.randn(1, 4, 32), torch.randn(1, 4, 32))) for _ in range(4)]
    quantized = fq.quantize(model, preset, data)
    assert fq.inspect(quantized).quantized_fraction > 0.95
    lowered, (x, first) = fq.lower(quantized), data[0]
    early, state = lowered(x[:, :1], first)
    late, _ = lowered(x[:, 1:], state)
    assert zoo.distance(torch.cat([early, late], 1), model(x, first)[0]) < (
        0.15 if preset == "w4a16" else 0.02
    )
