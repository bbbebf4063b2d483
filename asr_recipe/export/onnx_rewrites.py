"""Changes to a traced ONNX graph, each made in place and in one pass over its nodes."""

from collections.abc import Collection

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array


def drop_outputs(graph: GraphProto, names: Collection[str]) -> None:
    """Remove these outputs, and all that only they needed."""
    outputs = [output for output in graph.output if output.name not in names]
    del graph.output[:]
    graph.output.extend(outputs)
    _set_nodes(graph, list(graph.node))


def expand_softplus(graph: GraphProto) -> None:
    """Write it as relu(x) - log(sigmoid(|x|)). onnxruntime's Softplus is so slow as to outweigh all the rest."""

    def expand(x: str, y: str) -> list[NodeProto]:
        return [
            make_node("Abs", [x], [f"{y}.abs"]),
            make_node("Sigmoid", [f"{y}.abs"], [f"{y}.sigmoid"]),
            make_node("Log", [f"{y}.sigmoid"], [f"{y}.log"]),
            make_node("Relu", [x], [f"{y}.relu"]),
            make_node("Sub", [f"{y}.relu", f"{y}.log"], [y]),
        ]

    groups = [expand(*node.input, *node.output) if node.op_type == "Softplus" else [node] for node in graph.node]
    _set_nodes(graph, [node for group in groups for node in group])


def quantise(graph: GraphProto) -> None:
    """Store linear layers in int8, with a scale for each output channel, and run the encoder's layers in int8 too.

    The heads still run in float32: they take little time, and in int8 they would add most of the error.
    """
    weights = {weight.name: weight for weight in graph.initializer}
    nodes: list[NodeProto] = []
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            nodes.append(node)
            continue
        weight, x, y = to_array(weights[node.input[1]]), node.input[0], node.output[0]
        in_encoder = node.name.startswith("/encoder/")
        # x86 processors without VNNI add pairs of 8-bit products in 16 bits, which weights above 64 would overflow.
        scale = np.abs(weight).max(axis=0).clip(min=1e-20) / (64 if in_encoder else 127)
        graph.initializer.append(from_array(np.rint(weight / scale).astype(np.int8), f"{y}.w"))
        graph.initializer.append(from_array(scale.astype(np.float32), f"{y}.w_scale"))
        nodes += _integer_product(x, y) if in_encoder else _float_product(x, y)
    _set_nodes(graph, nodes)


def _integer_product(x: str, y: str) -> list[NodeProto]:
    """The pattern that onnxruntime fuses into one operator."""
    return [
        make_node("DynamicQuantizeLinear", [x], [f"{y}.x", f"{y}.x_scale", f"{y}.x_zero"]),
        make_node("MatMulInteger", [f"{y}.x", f"{y}.w", f"{y}.x_zero"], [f"{y}.int32"]),
        make_node("Cast", [f"{y}.int32"], [f"{y}.float"], to=TensorProto.FLOAT),
        make_node("Mul", [f"{y}.x_scale", f"{y}.w_scale"], [f"{y}.scale"]),
        make_node("Mul", [f"{y}.float", f"{y}.scale"], [y]),
    ]


def _float_product(x: str, y: str) -> list[NodeProto]:
    """The runtime restores the weights once, as it loads them."""
    return [
        make_node("Cast", [f"{y}.w"], [f"{y}.w_float"], to=TensorProto.FLOAT),
        make_node("Mul", [f"{y}.w_float", f"{y}.w_scale"], [f"{y}.w_restored"]),
        make_node("MatMul", [x, f"{y}.w_restored"], [y]),
    ]


def _set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Keep only the nodes and weights that the outputs depend on."""
    needed, live = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            live.append(node)
    del graph.node[:]
    graph.node.extend(reversed(live))
    for i in reversed(range(len(graph.initializer))):
        if graph.initializer[i].name not in needed:
            del graph.initializer[i]
