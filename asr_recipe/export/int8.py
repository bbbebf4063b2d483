"""Dynamic int8 quantisation of an ONNX graph's linear layers.

onnxruntime's own tool writes the same operators, but its time grows with the square of the number of nodes.
"""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

# x86 processors without VNNI add pairs of 8-bit products in 16 bits, which larger weights would overflow.
LARGEST_WEIGHT = 64


def quantise(graph: GraphProto) -> None:
    """In place. Weights get a scale for each output channel; activations get theirs as the graph runs."""
    weights = {weight.name: weight for weight in graph.initializer}
    nodes: list[NodeProto] = []
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            nodes.append(node)
            continue
        weight, y = to_array(weights[node.input[1]]), node.output[0]
        scale = np.abs(weight).max(axis=0).clip(min=1e-20) / LARGEST_WEIGHT
        weights[f"{y}.w"] = from_array(np.rint(weight / scale).astype(np.int8), f"{y}.w")
        weights[f"{y}.w_scale"] = from_array(scale.astype(np.float32), f"{y}.w_scale")
        nodes += [
            make_node("DynamicQuantizeLinear", [node.input[0]], [f"{y}.x", f"{y}.x_scale", f"{y}.x_zero"]),
            make_node("MatMulInteger", [f"{y}.x", f"{y}.w", f"{y}.x_zero"], [f"{y}.int32"]),
            make_node("Cast", [f"{y}.int32"], [f"{y}.float"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{y}.x_scale", f"{y}.w_scale"], [f"{y}.scale"]),
            make_node("Mul", [f"{y}.float", f"{y}.scale"], [y]),
        ]
    used = {name for node in nodes for name in node.input}
    del graph.node[:], graph.initializer[:]
    graph.node.extend(nodes)
    graph.initializer.extend(weight for name, weight in weights.items() if name in used)
