"""How to build a pretrained network, and the input that it expects."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_tricks._core.model.clone import copy_model
from keras_tricks._core.model.preprocessing import get_preprocessor, include_preprocessing
from keras_tricks.finetune import repositories
from keras_tricks.finetune.architectures import ARCHITECTURES
from keras_tricks.finetune.architectures.checkpoint import Checkpoint
from keras_tricks.finetune.scaling import SCALINGS, Scaling

HUB_INSTALL_COMMAND = "pip install 'keras-tricks[hub]'"
DEFAULT_SIDE, DEFAULT_MIN_SIDE = 224, 32  # Pixels, for the networks of `keras.applications` that are not listed below.

HUB_PREFIX = "hf://"
REPOSITORY_BY_SHORT_NAME = {
    "convnext-tiny": "timm/convnext_tiny.fb_in22k",
    "dinov2-small": "facebook/dinov2-small",
    "efficientnet-b0": "timm/efficientnet_b0.ra_in1k",
    "mobilenetv3-large": "timm/mobilenetv3_large_100.ra_in1k",
}
# A name with `HUB_PREFIX` is a keras-hub preset, unless keras-hub cannot convert both its weights and its scaling.
KERAS_HUB_ARCHITECTURES = ("efficientnet_b0", "mobilenetv3_large_100")

# What each module's `preprocess_input` does. The "0..255" networks contain their own rescaling.
SCALING_BY_FAMILY = {
    **dict.fromkeys(("convnext", "efficientnet", "efficientnet_v2", "mobilenet_v3"), "0..255"),
    **dict.fromkeys(("inception_resnet_v2", "inception_v3", "xception"), "-1..1"),
    **dict.fromkeys(("mobilenet", "mobilenet_v2", "nasnet", "resnet_v2"), "-1..1"),
    **dict.fromkeys(("resnet", "vgg16", "vgg19"), "caffe"),
    "densenet": "imagenet",
}
MIN_SIDE_BY_FAMILY = dict.fromkeys(("inception_resnet_v2", "inception_v3", "xception"), 75)
TRAINING_SIDE_BY_NAME = {
    **{f"EfficientNetB{index}": side for index, side in enumerate((224, 240, 260, 300, 380, 456, 528, 600))},
    **{f"EfficientNetV2B{index}": side for index, side in enumerate((224, 240, 260, 300))},
    "EfficientNetV2S": 384,
    "EfficientNetV2M": 480,
    "EfficientNetV2L": 480,
    "NASNetLarge": 331,
    **dict.fromkeys(("InceptionResNetV2", "InceptionV3", "Xception"), 299),
}


class BackboneSpec(NamedTuple):
    """The description of a pretrained network.

    Attributes:
        training_size: The height and width that it was trained on, if known.
        build_network: Returns the network for a height and width. A network with a fixed size ignores them.
        min_side: The smallest height or width that it accepts.
        scaling: From 0-255 pixels to its input. None if the network needs one that its source does not declare.
        takes_raw_images: Whether `scaling` is known to take 0-255 pixels. A user's own model may expect any range.
        size_multiple: The height and width must be multiples of it.
    """

    training_size: tuple[int, int] | None
    build_network: Callable[[tuple[int, int]], keras.Model]
    min_side: int = DEFAULT_MIN_SIDE
    scaling: Scaling | None = Scaling()
    takes_raw_images: bool = True
    size_multiple: int = 1


def list_application_names() -> list[str]:
    """Return the networks of `keras.applications` whose scaling is known."""
    constructors = inspect.getmembers(keras.applications, inspect.isfunction)
    return [name for name, constructor in constructors if _get_family(constructor) in SCALING_BY_FAMILY]


def create_application_spec(name: str, pretrained: bool) -> BackboneSpec:
    constructor, side = getattr(keras.applications, name), TRAINING_SIDE_BY_NAME.get(name, DEFAULT_SIDE)

    def build_network(size: tuple[int, int]) -> keras.Model:
        try:
            return constructor(include_top=False, weights="imagenet" if pretrained else None, input_shape=(*size, 3))
        except Exception as error:  # Keras raises a bare Exception for a failed download.
            if not isinstance(error, OSError) and "URL fetch failure" not in str(error):
                raise
            raise OSError(
                f"The weights of {name} could not be downloaded. Check the connection, or copy the file into "
                f"~/.keras/models from another machine. Keras raised: {error}"
            ) from error

    family = _get_family(constructor)
    min_side = MIN_SIDE_BY_FAMILY.get(family, DEFAULT_MIN_SIDE)
    return BackboneSpec((side, side), build_network, min_side, SCALINGS[SCALING_BY_FAMILY[family]])


def _get_family(constructor: Any) -> str:
    return str(constructor.__module__.rpartition(".")[2])


def list_preset_names() -> list[str]:
    """Return keras-hub's built-in presets that take images."""
    return list(_import_keras_hub().layers.ImageConverter.presets)


def create_repository_spec(name: str) -> BackboneSpec:
    """Return the network in a repository of the Hugging Face Hub. `name` may begin with `HUB_PREFIX`."""
    repository = name.removeprefix(HUB_PREFIX)
    architecture_name = repositories.read_architecture(repository)
    if architecture_name is None:
        return create_preset_spec(HUB_PREFIX + repository)
    size, mean, std = repositories.read_input_config(repository)
    scaling = Scaling.from_statistics(mean, std) if mean and std else None
    if architecture_name not in ARCHITECTURES or (name != repository and architecture_name in KERAS_HUB_ARCHITECTURES):

        def convert_network(size: tuple[int, int]) -> keras.Model:
            _import_keras_hub()  # Fails before the download.
            with contextlib.suppress(FileNotFoundError):  # The weights may be in several files.
                repositories.download_file(repository, repositories.WEIGHTS_FILE)
            return _load_preset_backbone(HUB_PREFIX + repository)

        return BackboneSpec(size, convert_network, scaling=scaling)
    architecture = ARCHITECTURES[architecture_name]

    def build_network(size: tuple[int, int]) -> keras.Model:
        from safetensors.numpy import load_file

        tensors = load_file(repositories.download_file(repository, repositories.WEIGHTS_FILE))
        images = keras.Input((*size, 3))
        return keras.Model(images, architecture.build(images, Checkpoint(tensors, architecture_name)))

    if architecture.size_multiple > 1:  # timm declares DINOv2's brief last phase at 518 px, which costs sevenfold.
        size = DEFAULT_SIDE, DEFAULT_SIDE
    return BackboneSpec(size, build_network, scaling=scaling, size_multiple=architecture.size_multiple)


def create_preset_spec(preset: str) -> BackboneSpec:
    converter, size, scaling = _load_preset_component("layers", "ImageConverter", preset), None, None
    if converter is not None:
        size = tuple(converter.image_size) if converter.image_size else None
        scale, offset = converter.scale, converter.offset
        scaling = Scaling(1.0 if scale is None else scale, 0.0 if offset is None else offset)
    return BackboneSpec(size, lambda size: _load_preset_backbone(preset), scaling=scaling)


def _load_preset_backbone(preset: str) -> keras.Model:
    return copy_model(_load_preset_component("models", "Backbone", preset))


def _load_preset_component(module_name: str, class_name: str, preset: str) -> Any:
    component_class = getattr(getattr(_import_keras_hub(), module_name), class_name)
    try:
        return component_class.from_preset(preset)
    except Exception as error:  # Each model hub has its own exception classes.
        raise OSError(f"keras-hub could not load the image backbone {preset!r}: {error}") from error


def create_hub_task_spec(model: keras.Model) -> BackboneSpec | None:
    """Return None unless `model` is a keras-hub task with a preprocessor.

    The resizing of a standard image converter is replaced by bilinear resizing, which every export format supports.
    """
    if get_preprocessor(model) is None:
        return None
    end_to_end_model = include_preprocessing(model)
    training_size: tuple[int, int] | None
    match end_to_end_model.operations[1:-1]:
        case [keras.layers.Resizing() as resizing, keras.layers.Rescaling() as rescaling]:
            training_size = resizing.height, resizing.width
        case [keras.layers.Rescaling() as rescaling]:
            training_size = None
        case _:
            return BackboneSpec(None, lambda size: copy_model(end_to_end_model), min_side=1, takes_raw_images=False)
    scaling = Scaling(rescaling.scale, rescaling.offset)
    return BackboneSpec(
        training_size=training_size,
        build_network=lambda size: copy_model(keras.Model(model.input, model.output, name=model.name)),
        min_side=1,
        scaling=scaling,
        # A scale above 1 is meant for images that are already in 0-1.
        takes_raw_images=not scaling.is_identity and bool(np.max(scaling.scale) <= 1),
    )


def _import_keras_hub() -> Any:
    try:
        import keras_hub
    except Exception as error:  # It uses Keras's private modules, so on another release anything may be raised.
        if isinstance(error, ModuleNotFoundError) and error.name == "keras_hub":
            raise ImportError(
                f"A keras-hub preset needs keras-hub, which is not installed: {HUB_INSTALL_COMMAND}"
            ) from error
        raise ImportError(
            f"keras-hub is installed, but does not import on Keras {keras.__version__} ({error}). "
            f"This installs compatible versions: {HUB_INSTALL_COMMAND}"
        ) from error
    return keras_hub
