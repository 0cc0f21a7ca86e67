"""What compilers for NPUs ask of a file, read off it. It shares nothing with fxquant."""

import collections

import onnx
import onnxruntime
from onnx import TensorProto as Type

Q, DQ = "QuantizeLinear", "DequantizeLinear"
# In both Ryzen AI's table of operators and that of ONNX Runtime's QNN provider, but for the last line: QNN's only.
OPERATORS = {
    *(
        Q,
        DQ,
        "Conv",
        "ConvTranspose",
        "Gemm",
        "MatMul",
        "Add",
        "Sub",
        "Mul",
        "Neg",
        "Concat",
        "Pad",
        "Resize",
        "Cast",
    ),
    *("Relu", "Clip", "LeakyRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Softmax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMax", "ReduceMean", "DepthToSpace"),
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Expand"),
    *("InstanceNormalization", "LayerNormalization"),
    "PRelu",
}


def findings(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    graph, found = model.graph, []
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for value in (*graph.input, *graph.output, *graph.value_info):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim):
            types[value.name] = tensor.elem_type
    maker = {name: node for node in graph.node for name in node.output}
    readers = collections.defaultdict(list, {value.name: [None] for value in graph.output})
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def rounds(node):
        return node and (
            node.op_type == Q or (node.op_type == "Cast" and types[node.output[0]] == Type.BFLOAT16)
        )

    def widens(node):
        return node and (
            node.op_type == DQ or (node.op_type == "Cast" and types[node.input[0]] == Type.BFLOAT16)
        )

    for node in graph.node:
        if node.domain or node.op_type not in OPERATORS:
            found.append(f"{node.op_type} is no operator of an NPU")
        if any(name and name not in types for name in (*node.input, *node.output)):
            found.append(f"{node.op_type} has a value of no fixed shape")
        elif not (rounds(node) or widens(node)):
            data = node.input[:1] if node.op_type in ("Clip", "Pad", "Resize") else node.input
            if any(types[name] == Type.FLOAT and not widens(maker.get(name)) for name in filter(None, data)):
                found.append(f"{node.op_type} reads a float")
            if any(types[name] == Type.FLOAT and not all(map(rounds, readers[name])) for name in node.output):
                found.append(f"{node.op_type} writes a float")
    return found


def run_unoptimized(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(
        None, {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    )
