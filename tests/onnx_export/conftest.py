import collections
import functools
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import zoo

import fxquant as fq

NUMPY_TYPES = {"float": np.float32, "double": np.float64, "bool": np.bool_}


class Exported:
    """An ONNX file, as ONNX Runtime sees it."""

    def __init__(self, path):
        self.path = path
        onnx.checker.check_model(path, full_check=True)
        self.model = onnx.load(path)

    def _session(self, **entries):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(self.path.with_suffix(".optimized"))
        for key, value in entries.items():
            options.add_session_config_entry(f"session.{key}", value)
        return onnxruntime.InferenceSession(self.path, options)

    @functools.cached_property
    def session(self):
        return self._session()

    @functools.cached_property
    def exact_session(self):
        """By default MatMulNBits rounds its input to 8 bits."""
        return self._session(qdq_matmulnbits_accuracy_level="1")

    @functools.cached_property
    def kernels(self):
        """The operators that a default session runs."""
        self._session()
        optimized = onnx.load(self.path.with_suffix(".optimized"), format="protobuf")
        return collections.Counter(node.op_type for node in optimized.graph.node)

    def stored(self, least=1):
        """How many values of each type the initializers with at least `least` values hold."""
        counts = collections.Counter()
        for tensor in self.model.graph.initializer:
            if (count := int(np.prod(tensor.dims))) >= least:
                counts[onnx.TensorProto.DataType.Name(tensor.data_type)] += count
        return counts

    def arrays(self, inputs):
        """A batch of the zoo as the file's inputs, with what a call may leave out filled in."""
        entries = self.session.get_inputs()
        named = (
            inputs if isinstance(inputs, dict) else {e.name: x for e, x in zip(entries, inputs, strict=False)}
        )
        arrays = {}
        for entry in entries:
            name = entry.type.removeprefix("tensor(").removesuffix(")")
            if entry.name in named:
                value = named[entry.name]
                value = value.float() if value.is_floating_point() else value
            else:
                ids = named["decoder_input_ids" if entry.name.startswith("decoder") else "input_ids"]
                if entry.name.startswith("past_key_values"):
                    value = torch.zeros(len(ids), entry.shape[1], 0, entry.shape[3])
                elif entry.name == "position_ids":
                    value = torch.arange(ids.shape[1]).expand(ids.shape)
                else:
                    value = torch.full_like(ids, "mask" in entry.name)
            arrays[entry.name] = value.numpy().astype(NUMPY_TYPES.get(name, name))
        return arrays

    def logits(self, inputs, *, exact=False):
        session = self.exact_session if exact else self.session
        return torch.from_numpy(session.run(None, self.arrays(inputs))[0]).float()

    def error(self, module, inputs, *, exact=False):
        return zoo.distance(self.logits(inputs, exact=exact), zoo.logits(module, inputs))


@pytest.fixture
def export(tmp_path):
    numbers = itertools.count()

    def run(quantized, **options):
        path = tmp_path / f"model{next(numbers)}.onnx"
        fq.export(quantized, path, **options)
        return Exported(path)

    return run


@pytest.fixture(scope="session")
def quantized():
    """Models of the zoo under plain rounding, each made once."""

    @functools.cache
    def make(name, preset, dtype=torch.float32, **options):
        model = zoo.model(name) if dtype is torch.float32 else zoo.build(name, dtype)
        data = zoo.data(name, count=2)
        if isinstance(data[0], tuple):
            data = [tuple(x.to(dtype) for x in batch) for batch in data]
        return fq.quantize(model, fq.preset(preset, algorithms=[], **options), data)

    return make
