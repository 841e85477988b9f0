"""A model as one flat list of layer calls, so that any intermediate tensor can become an output."""

import contextlib
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_tricks._core.model.forced_training import remove_training_argument
from keras_tricks._core.model.graph import has_graph, is_indivisible, replay_graph


class Node(NamedTuple):
    """One call of a layer or operation."""

    operation: keras.Operation
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]

    @property
    def has_weights(self) -> bool:
        return bool(getattr(self.operation, "weights", None))


class FlatGraph:
    """Inlines nested models. It shares the layers and renames those whose names collide, so pass it a copy.

    Args:
        model: A subclassed model is inlined if its `call` uses only layers and `keras.ops`. A keras-hub backbone that
            can be saved only as a whole stays one node. None gives an empty graph.
        inputs: The symbolic tensor to call `model` on.

    Attributes:
        nodes: All calls, in execution order.
        had_forced_training: Whether a recorded `training=True` argument was removed.
    """

    def __init__(self, model: keras.Model | None, inputs: keras.KerasTensor) -> None:
        self.inputs = inputs
        self.nodes: list[Node] = []
        self.had_forced_training = False
        self._operation_by_name: dict[str, Any] = {inputs.name: None}
        self._producer_by_tensor_id: dict[int, Node] = {}
        self.outputs = inputs if model is None else self.add_call(model, inputs)

    def add_call(self, operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        """Call `operation` and record it, or record the calls inside it if it is a model. Return its outputs."""
        self.had_forced_training |= bool(kwargs.get("training"))
        kwargs = remove_training_argument(kwargs)
        is_plain_call = len(args) == 1 and all(value is None or value is False for value in tree.flatten(kwargs))
        if isinstance(operation, keras.Model) and is_plain_call and not is_indivisible(operation):
            functional = operation if has_graph(operation) else _trace_subclassed_model(operation, args[0])
            if functional is not None and _get_ranks(functional.inputs) == _get_ranks(tree.flatten(args)):
                return replay_graph(functional, args[0], self.add_call)
        while self._operation_by_name.setdefault(operation.name, operation) is not operation:
            operation.name += "_"
        outputs = operation(*args, **kwargs)
        node = Node(operation, _list_tensors((args, kwargs)), _list_tensors(outputs))
        self.nodes.append(node)
        self._producer_by_tensor_id |= {id(tensor): node for tensor in node.outputs}
        return outputs

    def get_producer(self, tensor: keras.KerasTensor) -> Node | None:
        """Return the node that outputs `tensor`, or None for the graph's input."""
        return self._producer_by_tensor_id.get(id(tensor))

    def find_ancestors(self, tensors: Any) -> list[Node]:
        """Return the nodes that `tensors` depend on, in execution order."""
        required_ids, ancestors = set(map(id, tree.flatten(tensors))), []
        for node in reversed(self.nodes):
            if required_ids.intersection(map(id, node.outputs)):
                required_ids.update(map(id, node.inputs))
                ancestors.append(node)
        return ancestors[::-1]

    def create_model(self, outputs: Any, name: str | None = None) -> keras.Model:
        return keras.Model(self.inputs, outputs, name=name)


def create_model_input(model: keras.Model, sample_shape: tuple[int, ...]) -> keras.KerasTensor:
    """Return a new input like the model's own, or one of `sample_shape` if the model declares none."""
    declared_inputs = getattr(model, "inputs", None) or [
        keras.KerasTensor((None, *sample_shape), keras.config.floatx(), name="images")
    ]
    if len(declared_inputs) != 1:
        raise ValueError(f"The model must have one input. Received: a model with {len(declared_inputs)} inputs")
    (declared,) = declared_inputs
    expected_shape = tuple(declared.shape[1:])
    # Keras adds a missing channel axis.
    actual_shape = (*sample_shape, 1) if len(sample_shape) + 1 == len(expected_shape) else sample_shape
    if len(actual_shape) != len(expected_shape) or any(
        expected not in (None, actual) for expected, actual in zip(expected_shape, actual_shape, strict=True)
    ):
        raise ValueError(
            f"The model takes samples of shape {expected_shape}. `finetune.load_backbone(name, image_shape)` returns "
            f"a model that resizes them. Received: samples of shape {sample_shape}"
        )
    return keras.Input(expected_shape, dtype=declared.dtype, name=declared.name)


def _trace_subclassed_model(model: keras.Model, inputs: Any) -> keras.Model | None:
    """Return a functional equivalent, or None if `call` uses the backend directly or the model's own weights."""
    new_inputs = tree.map_structure(lambda tensor: keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype), inputs)
    if not model.built:
        model(new_inputs)
    with contextlib.suppress(Exception):  # User code may raise anything on symbolic tensors.
        functional = keras.Model(new_inputs, model.call(new_inputs))
        if set(map(id, functional.weights)) == set(map(id, model.weights)):
            return functional
    return None


def _list_tensors(structure: Any) -> list[keras.KerasTensor]:
    return [value for value in tree.flatten(structure) if isinstance(value, keras.KerasTensor)]


def _get_ranks(tensors: list[Any]) -> list[int]:
    return [len(getattr(tensor, "shape", ())) for tensor in tensors]
