"""Each format is loaded in its own runtime, independently of the code under test."""

import importlib.util
import json
import runpy

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import special

from keras_tricks import augment, ensemble, export
from keras_tricks.export import conversion, formats
from tests.support.arrays import create_random_images, to_numpy
from tests.support.exporting import load_exported_model, requires_tensorflow
from tests.support.models import create_hub_classifier, create_tiny_model

IMAGES = create_random_images((40, 12, 16, 3))
parametrize_formats = pytest.mark.parametrize("format", formats.FORMATS)


def create_convnet(shape=(12, 16, 3), gamma=(1, 2, 3, 4), **layer_kwargs):
    keras.utils.set_random_seed(0)
    norm = layers.BatchNormalization(name="norm", **layer_kwargs)
    body = [layers.Conv2D(4, 3, use_bias=False, **layer_kwargs), layers.MaxPooling2D(**layer_kwargs), norm]
    head = [layers.Activation("gelu"), layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")]
    model = keras.Sequential(
        [keras.Input(shape), layers.Normalization(mean=[9, 99, 199], variance=[1e4] * 3), *body, *head]
    )
    norm.set_weights([np.array(values, "float32") for values in (gamma, [0, 1, 0, -1], [0.2, 0, 0.1, 0], [1, 2, 1, 3])])
    return model


def create_model_requiring_rewrites():
    """Keras's export of this model is nondeterministic as a SavedModel, and fails for TFLite and ONNX."""
    images, shared = keras.Input((None, None, 3)), create_convnet((None, None, 3))
    x = layers.Activation("celu")(layers.Conv2D(3, 1, groups=3)(layers.RandomRotation(0.3)(images)))
    x = layers.Resizing(7, 9, antialias=True)(x)
    tta = ensemble.TestTimeAugmentation(create_convnet((7, 9, 3)))
    members = [shared(x), shared(ops.flip(x, axis=2)), create_convnet((7, 9, 3), gamma=(1, -2, 3, 4))(x), tta(x)]
    return keras.Model(images, layers.Average()(members))


@pytest.fixture(scope="module", params=formats.FORMATS)
def exported(request, tmp_path_factory):
    model, output_directory = create_model_requiring_rewrites(), tmp_path_factory.mktemp("serving_function")
    return model, export.write(model, output_directory, IMAGES, request.param, class_names=["a", "b", "c"])


@requires_tensorflow
@pytest.mark.slow
def test_outputs_match_keras_and_are_deterministic(exported):
    model, result = exported
    serving_function, images = load_exported_model(result.model), 255 - IMAGES[:5].astype("float32")
    ((name, first_output),) = serving_function(images=images).items()
    assert name == "probabilities"
    np.testing.assert_allclose(first_output, model(images, training=False), atol=1e-5)
    np.testing.assert_array_equal(serving_function(images=images)[name], first_output)
    assert (result.examples, result.largest_difference < 1e-5) == (40, True)


@requires_tensorflow
def test_batch_norm_is_removed(exported):
    graph = exported[1].model / "saved_model.pb" if exported[1].model.is_dir() else exported[1].model
    assert b"conv2d" in graph.read_bytes()
    assert b"/norm/" not in graph.read_bytes()
    assert b"moving_mean" not in graph.read_bytes()


@requires_tensorflow
@pytest.mark.parametrize("shape", [(24, 32, 3), (16, 12, 3), (12, 8, 3), (1, 1, 3), (12, 16, 1), (12, 16, 6)])
def test_wrong_input_shape_is_rejected(exported, shape):
    with pytest.raises(Exception, match=r"(?i)shape|dimension|prepare|size_splits"):
        load_exported_model(exported[1].model)(images=np.zeros((2, *shape), "float32"))


@requires_tensorflow
def test_litert_rejects_wrong_shape_with_global_pooling(tmp_path):
    model = keras.Sequential([keras.Input((12, 16, 1)), layers.Conv2D(3, 3), layers.GlobalAveragePooling2D()])
    result = export.write(model, tmp_path / "grayscale.tflite", IMAGES[..., 0])
    for shape in (24, 32, 1), (16, 12, 1), (12, 16, 3):
        with pytest.raises(RuntimeError):
            load_exported_model(result.model)(images=np.zeros((2, *shape), "float32"))


@requires_tensorflow
def test_manifest_contents(exported):
    manifest = json.loads(exported[1].description.read_text())
    assert (manifest["format_version"], manifest["classes"]) == (1, ["a", "b", "c"])
    assert manifest["inputs"] == {"images": {"shape": [None, 12, 16, 3], "dtype": "float32"}}
    assert manifest["outputs"] == {"probabilities": {"shape": [None, 3], "dtype": "float32"}}
    assert "16 x 12, whatever its proportions" in " ".join(manifest["preparation"]["steps"])


@requires_tensorflow
@parametrize_formats
def test_input_and_output_names_are_preserved(tmp_path, format):
    inputs = [keras.Input((2,), name="Weight-kg"), keras.Input((1,), dtype="int32", name="age")]
    outputs = {"twice": inputs[0] * 2, "sum": inputs[0] + ops.cast(inputs[1], "float32")}
    weight, age = np.array([[1, 2]], "float32"), np.array([[10]], "int32")
    result = export.write(keras.Model(inputs, outputs), tmp_path, {"age": age, "Weight-kg": weight}, format)
    results = load_exported_model(result.model)(weight_kg=weight, age=age)
    assert {name: np.asarray(output).tolist() for name, output in results.items()} == {
        "twice": [[2, 4]],
        "sum": [[11, 12]],
    }
    assert result.script is None


@requires_tensorflow
@pytest.mark.parametrize(
    "create_model",
    [
        lambda: create_convnet(dtype="mixed_bfloat16"),
        lambda: augment.AugmentedModel(
            create_convnet((8, 8, 3)), augment.Augment([augment.RandomCrop(8), augment.MixUp()])
        ),
        lambda: ensemble.FeatureFusion([create_convnet((5, 5, 3))], num_classes=2),
    ],
    ids=["mixed precision", "AugmentedModel", "FeatureFusion of any size"],
)
def test_tflite_export_does_not_modify_model(tmp_path, create_model):
    model = create_model()
    expected, policies = to_numpy(model(IMAGES)), [layer.dtype_policy.name for layer in model.layers]
    serving_function = load_exported_model(export.write(model, tmp_path / "model.tflite", IMAGES).model)
    np.testing.assert_allclose(serving_function(images=IMAGES.astype("float32"))["probabilities"], expected, atol=0.02)
    np.testing.assert_array_equal(model(IMAGES), expected)
    assert [layer.dtype_policy.name for layer in model.layers] == policies


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="JAX covers the subprocess, which takes seconds")
def test_custom_binary_classifier_exports_on_any_backend(tmp_path):
    class CustomModel(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = layers.Dense(1)

        def call(self, images):
            return self.dense(ops.mean(images, axis=(2, 3)) * 9)

    model, x = (
        keras.Sequential([CustomModel(), layers.Lambda(lambda x: ops.negative(x))]),
        IMAGES.transpose(0, 3, 1, 2) / 255,
    )
    logits = to_numpy(model(x))
    result = export.write(model, tmp_path, x, "onnx", class_names=["no", "yes"], value_range=(0, 1))
    keras.utils.save_img(tmp_path / "first.png", IMAGES[0], scale=False)
    script = runpy.run_path(str(result.script))
    np.testing.assert_allclose(image := script["prepare"](tmp_path / "first.png"), x[0], atol=1e-7)
    probabilities = script["probabilities"](load_exported_model(result.model), image)
    np.testing.assert_allclose(probabilities, special.expit([-logits[0, 0], logits[0, 0]]), atol=1e-5)


@requires_tensorflow
def test_script_applies_softmax_to_logits(tmp_path):
    model = keras.Sequential([*create_tiny_model().layers[:-1], layers.Dense(3)])
    logits = model(IMAGES[:1])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    result = export.write(model, tmp_path / "model.tflite", IMAGES)
    probabilities = runpy.run_path(str(result.script))["probabilities"](
        load_exported_model(result.model), IMAGES[0].astype("float32")
    )
    np.testing.assert_allclose(probabilities, special.softmax(logits[0]), atol=1e-5)
    assert list(json.loads(result.description.read_text())["outputs"]) == ["logits"]


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="JAX covers the subprocess, which takes seconds")
def test_keras_hub_task_is_exported_with_its_preprocessor(tmp_path):
    task, images = create_hub_classifier((8, 8), activation=None), IMAGES[:3].astype("float32")
    task.preprocessor.image_converter.resizing.interpolation = "bicubic"  # As in its presets. LiteRT has no such op.
    result = export.write(task, tmp_path / "model.tflite", IMAGES[:4])
    np.testing.assert_allclose(
        load_exported_model(result.model)(images=images)["logits"], task.predict(images), atol=1e-4
    )


@requires_tensorflow
def test_verification_uses_predict(tmp_path):
    class ScalingModel(keras.Sequential):
        def predict_step(self, data):
            return super().predict_step(data / 255)

    with pytest.raises(ValueError, match="differs from the Keras model"):
        export.write(ScalingModel([keras.Input(IMAGES.shape[1:]), *create_tiny_model().layers]), tmp_path, IMAGES)


@requires_tensorflow
def test_unet_is_exported_to_tflite_with_batch_size_one(tmp_path):
    """The residual decoder of Keras's segmentation guide."""
    images = keras.Input(IMAGES.shape[1:])
    x = layers.Conv2D(4, 3, strides=4, padding="same")(images / 255)
    for filters in (8, 4):
        upsampled = layers.UpSampling2D()(layers.Conv2DTranspose(filters, 3, padding="same")(x))
        x = upsampled + layers.Conv2D(filters, 1)(layers.UpSampling2D()(x))
    model = keras.Model(images, layers.Conv2D(3, 3, padding="same", activation="softmax")(x))
    result = export.write(model, tmp_path / "unet.tflite", IMAGES[:3])
    image = 255 - IMAGES[:1].astype("float32")
    np.testing.assert_allclose(
        load_exported_model(result.model)(images=image)["probabilities"], model(image), atol=1e-5
    )
    assert json.loads(result.description.read_text())["inputs"]["images"]["shape"] == [1, 12, 16, 3]
    with pytest.raises(RuntimeError):
        load_exported_model(result.model)(images=IMAGES[:2].astype("float32"))
    export.write(model, tmp_path, IMAGES[:3], "savedmodel")  # The batch size does not create_model it another model.


@requires_tensorflow
def test_mismatched_export_is_not_written(tmp_path, monkeypatch):
    convert = conversion.convert_model
    monkeypatch.setattr(conversion, "convert_model", lambda _, *arguments: convert(create_tiny_model(), *arguments))
    with pytest.raises(ValueError, match="differs from the Keras model"):
        export.write(create_tiny_model(), tmp_path / "serving_function", IMAGES)
    assert not list(tmp_path.iterdir())


@requires_tensorflow
def test_error_names_unsupported_op(tmp_path):
    model = create_tiny_model(front=[layers.Resizing(4, 4, antialias=True, pad_to_aspect_ratio=True)])
    with pytest.raises(ValueError, match="Unsupported TensorFlow op: ScaleAndTranslate"):
        export.write(model, tmp_path / "model.tflite", IMAGES)


@requires_tensorflow
def test_replacing_files_requires_overwrite(tmp_path):
    model = create_tiny_model()
    export.write(model, tmp_path / "model.tflite", IMAGES)
    export.write(model, tmp_path, IMAGES, "savedmodel")  # Another format of the same model is accepted.
    for path, names in ("model.tflite", None), (".", None), ("other.tflite", list("abcd")):
        with pytest.raises(FileExistsError, match="overwrite"):
            export.write(model, tmp_path / path, IMAGES, class_names=names)
    (tmp_path / "predict.py").write_text("# Edited.")
    with pytest.raises(FileExistsError, match="already contains"):
        export.write(model, tmp_path / "other.tflite", IMAGES)
    export.write(new_model := create_tiny_model(), tmp_path, IMAGES, overwrite=True)
    np.testing.assert_allclose(
        load_exported_model(tmp_path)(images=IMAGES.astype("float32"))["probabilities"], new_model(IMAGES), atol=1e-5
    )


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": keras.Sequential()}, "no weights yet"),
        ({"model": "model.keras"}, "a Keras model"),
        ({"x": IMAGES[:, :8]}, r"must match the model's input shape \(None, 12, 16, 3\)"),
        ({"x": IMAGES[:0]}, "one or more examples"),
        ({"x": IMAGES / 255}, "value_range"),
        ({"x": IMAGES * np.nan}, "NaN"),
        ({"format": "coreml"}, "one of 'savedmodel', 'tflite', 'onnx'"),
        ({"format": "onnx"}, "does not match the suffix .tflite"),
        ({"class_names": ["a", "b"]}, "each of the model's 4 classes"),
        ({"fit": "squash"}, "`fit` must be one of"),
        (
            {"model": lambda: create_tiny_model(front=[layers.Lambda(lambda x: keras.random.dropout(x, 0.5))])},
            "nondeterministic",
        ),
    ],
)
def test_invalid_arguments_raise_and_write_nothing(tmp_path, overrides, message):
    arguments = {"model": create_tiny_model, "x": IMAGES} | overrides
    if callable(arguments["model"]) and not isinstance(arguments["model"], keras.Model):
        arguments["model"] = arguments["model"]()
    with pytest.raises(ValueError, match=message):
        export.write(path=tmp_path / "new/model.tflite", **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.any_backend
def test_missing_package_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"keras-tricks\[onnx\]"):
        export.write(create_tiny_model(), tmp_path / "model.onnx", IMAGES)
