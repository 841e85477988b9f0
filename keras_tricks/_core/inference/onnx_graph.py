"""Builds an ONNX graph, one node at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

OPSET_VERSION, IR_VERSION = 20, 9  # The first with `Gelu`.
RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own fused operators.
INPUT_NAME = "inputs"


class UnsupportedModelError(Exception):
    """The model has a layer, or a layer has an option, without an ONNX translation."""


class OnnxGraph:
    """A value is the name of a node's output. In place of a value, methods also accept a constant."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        name = f"node_{len(self._nodes)}"
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [name], **attributes))
        return name

    def add_channels_first_node(self, operator: str, images: str, *inputs: Any, **attributes: Any) -> str:
        """Apply `operator` to channels-last images. The runtime cancels the transpositions between such nodes."""
        transposed = self.add_node("Transpose", images, perm=(0, 3, 1, 2))
        return self.add_node("Transpose", self.add_node(operator, transposed, *inputs, **attributes), perm=(0, 2, 3, 1))

    def add_linear(self, inputs: str, kernel: np.ndarray, bias: np.ndarray | None) -> str:
        product = self.add_node("MatMul", inputs, kernel)
        return product if bias is None else self.add_node("Add", product, bias)

    def serialize(self, sample_shape: Sequence[int], outputs: Sequence[str]) -> bytes:
        """Return the model whose float32 input, `INPUT_NAME`, is a batch of `sample_shape`."""
        output_names = [self.add_node("Identity", output) for output in outputs]
        opsets = [helper.make_opsetid("", OPSET_VERSION), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        graph = helper.make_graph(
            self._nodes,
            "model",
            [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", *sample_shape])],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        )
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        model.graph.initializer.extend(self._constants)  # Last, since each of the calls above copies its arguments.
        return bytes(model.SerializeToString())

    def _add_constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant_{len(self._constants)}"
        array = array.astype("float32", copy=False) if array.dtype.kind == "f" else array
        self._constants.append(numpy_helper.from_array(array, name))
        return name
