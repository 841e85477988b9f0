import keras
import pytest
from keras import layers

from keras_tricks.finetune import unfreezing
from keras_tricks.finetune.graph import FlatGraph
from tests.support.backbones import IMAGE_SHAPE, create_backbone

pytestmark = pytest.mark.any_backend


def test_learning_rates_decay_toward_input_and_skip_frozen_layers():
    model = keras.Sequential([keras.Input((4,)), *(layers.Dense(4, kernel_initializer="ones") for _ in range(8))])
    model.layers[1].trainable = False
    optimizer = unfreezing.create_optimizer(
        unfreezing.unfreeze_layers(FlatGraph(model, keras.Input((4,))).nodes, "all"), 1
    )
    optimizer.build(model.trainable_weights)
    learning_rate_by_id = {
        id(weight): float(adam.learning_rate) for adam in optimizer.optimizers for weight in adam._trainable_variables
    }
    learning_rates = [learning_rate_by_id[id(layer.kernel)] for layer in model.layers if layer.trainable]
    assert len(learning_rates) == 7
    assert learning_rates == sorted(learning_rates)
    assert learning_rates[-1] >= 4 * learning_rates[0]


def test_batch_norm_is_frozen_inside_wrapper_layer():
    wrapper = layers.TimeDistributed(backbone := create_backbone())
    unfreezing.unfreeze_layers(FlatGraph(wrapper, keras.Input((2, *IMAGE_SHAPE))).nodes, "all")
    assert [layer.name for layer in backbone.layers if layer.trainable] == ["first", "last"]
