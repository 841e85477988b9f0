import keras
import numpy as np
import pytest
from keras import layers

from keras_tricks._core import backend
from keras_tricks.finetune import frozen_layers, pointwise_layers
from keras_tricks.finetune.graph import FlatGraph


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("trainable_name", "expected"), [("stem", []), ("expand", ["stem"]), ("project", ["stem"]), ("last", ["add"])]
)
def test_boundary_is_not_bypassed_by_skip_connection(trainable_name, expected):
    def create_dense(units, name):
        return layers.Dense(units, name=name, trainable=name == trainable_name)

    inputs = keras.Input((4,))
    x = create_dense(4, "stem")(inputs)
    x = layers.Add(name="add")([x, create_dense(4, "project")(create_dense(2, "expand")(x))])
    graph = FlatGraph(keras.Model(inputs, create_dense(4, "last")(x)), keras.Input((4,)))
    boundary = frozen_layers.find_boundary(graph, graph.outputs)
    assert [graph.get_producer(tensor).operation.name for tensor in boundary] == expected


@pytest.mark.any_backend
def test_split_of_parallel_branches_computes_whole_model():
    inputs = keras.Input((4, 4, 1))
    branches = [layers.Conv2D(2, 2)(layers.Conv2D(3, size, trainable=False)(inputs)) for size in (1, 2)]
    vector = layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    graph = FlatGraph(keras.Model(inputs, vector), keras.Input((4, 4, 1)))
    model = graph.create_model(layers.Dense(2)(graph.outputs))
    cache, top = frozen_layers.split_model(model, graph)
    assert set(map(id, top.weights)) == set(map(id, model.trainable_weights))
    x = np.random.default_rng(0).normal(size=(2, 4, 4, 1)).astype("float32")
    np.testing.assert_allclose(top(*cache.get_batch(None, lambda: (x,))), model(x), atol=1e-5)


@pytest.mark.any_backend
def test_each_epoch_serves_every_image_once_in_a_new_order():
    cache, labels = frozen_layers.ActivationCache(lambda images: [-images[:, 0, 0, 0]]), np.arange(50)
    batches = frozen_layers.FeatureBatches(cache, 1, labels.reshape(-1, 1, 1, 1), labels, 4, seed=0)
    orders = []
    for epoch in range(2):
        features, order = map(
            np.concatenate, zip(*(batches.batch(0, epoch, index) for index in range(13)), strict=True)
        )
        assert (sorted(order), list(-features.ravel())) == (list(labels), list(order))
        orders.append(list(order))
    assert orders[0] != orders[1]


@pytest.mark.any_backend
def test_matrix_products_give_builtin_gradients():
    inputs = keras.Input((3, 2, 4))
    tokens = layers.Reshape((6, 5))(layers.Dense(5, "softmax")(layers.Conv2D(6, 1, activation="tanh")(inputs)))
    model = keras.Model(inputs, layers.MultiHeadAttention(2, 3)(tokens, tokens))
    x = np.random.default_rng(0).normal(size=(2, 3, 2, 4)).astype("float32")

    def compute_gradients():
        return backend.compute_gradients(lambda: keras.ops.sum(model(x) ** 2), model.trainable_weights)

    with pointwise_layers.use_matrix_products(model):
        gradients = compute_gradients()
    for actual, expected in zip(gradients, compute_gradients(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
