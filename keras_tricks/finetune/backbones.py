"""Loads a pretrained network by name or from a file, and adapts it to raw images."""

import contextlib
import difflib
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_tricks._core import value_ranges
from keras_tricks._core.model import clone
from keras_tricks._core.model.hooks import get_all_layers
from keras_tricks._core.validation import Size, create_argument_error, validate_integer, validate_size
from keras_tricks.finetune import backbone_specs, repositories
from keras_tricks.finetune.backbone_specs import BackboneSpec
from keras_tricks.finetune.features import find_top_endpoints
from keras_tricks.finetune.graph import FlatGraph
from keras_tricks.finetune.saving import use_builtin_initializers
from keras_tricks.finetune.scaling import Scaling
from keras_tricks.resume import run_status

MAX_UPSCALING_FACTOR = 4  # Upscaling small images further costs time and gains no accuracy.
NETWORK_STRIDE = 32  # Pixels. An upscaled side is a multiple of it.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601.
REPOSITORY_PATTERN = re.compile(r"(hf://)?\w[\w-]*/\w[\w.-]*")


def load_backbone(
    name_or_file: str | os.PathLike[str] | keras.Model,
    image_shape: Sequence[int],
    resolution: Size | None = None,
    pretrained: bool = True,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> keras.Model:
    """Load a network as a feature extractor for raw 0-255 images.

    The network's classifier is removed and its feature maps are averaged. Resizing, conversion between grayscale
    and RGB, and input scaling become layers of the result.

    Args:
        name_or_file: `"dinov2-small"`, `"convnext-tiny"`, `"efficientnet-b0"` or `"mobilenetv3-large"`, or several of
            them joined by `+`, whose features are concatenated. Or a name in `keras.applications`, in any letter
            case. Or a repository on the Hugging Face Hub, such as `"timm/resnet18.a1_in1k"`, or another keras-hub
            preset. Or a `.keras` file or a run's directory, which is loaded in safe mode and unfrozen. Or a model,
            which is copied. A keras-hub task gets its preprocessor's scaling, and for any other model `fine_tune`
            selects one.
        image_shape: The `(height, width, channels)` of your images, with 1 or 3 channels, or `(height, width)`.
        resolution: The size to which the images are resized, bilinearly and without antialiasing. Defaults to the
            size that the network was trained on, but to at most four times the images' own, rounded up to a multiple
            of 32. A network with a fixed input size keeps it, and DINOv2 rounds it to a multiple of 14.
        pretrained: If False, a network of `keras.applications` gets random weights.
        mean: With `std`, replaces the network's input scaling by `(pixels / 255 - mean) / std`. Each is a number, or
            one number for each channel.
        std: See `mean`.

    Returns:
        A flat functional model that maps each image to one feature vector.

    Raises:
        ValueError: If the name is unknown, the file does not load in safe mode, or the shapes are incompatible.
        ImportError: If a preset is named and keras-hub is not installed.
        OSError: If the file does not exist or a download fails.

    Examples:
        >>> backbone = finetune.load_backbone("ResNet50", (96, 96, 3))  # doctest: +SKIP
        >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(6, 3)])
        >>> backbone = finetune.load_backbone(model, (28, 28, 1))
        >>> backbone.input_shape, backbone.output_shape
        ((None, 28, 28, 1), (None, 6))
    """
    shape = tuple(validate_integer("image_shape", length) for length in image_shape)
    if len(shape) not in (2, 3):
        raise create_argument_error("image_shape", "(height, width, channels)", image_shape)
    if keras.config.image_data_format() != "channels_last":
        raise ValueError("load_backbone needs keras.config.image_data_format() to be 'channels_last'.")
    requested_size = None if resolution is None else validate_size("resolution", resolution)
    scaling = None if mean is None and std is None else _create_scaling(mean, std)
    specs = _resolve_specs(name_or_file, pretrained)
    if scaling is not None:
        specs = [spec._replace(scaling=scaling, takes_raw_images=True) for spec in specs]
    _raise_if_scaling_is_unknown(specs, name_or_file)
    return _build_backbone(specs, shape, requested_size)


def load_backbone_near_size(
    name_or_file: str | os.PathLike[str] | keras.Model, image_shape: tuple[int, ...], side: int
) -> keras.Model:
    """Like `load_backbone`, with `side` in place of the training size. A network with a fixed size keeps that."""
    specs = _resolve_specs(name_or_file, pretrained=True)
    _raise_if_scaling_is_unknown(specs, name_or_file)
    resized_specs = [spec._replace(training_size=(max(side, spec.min_side),) * 2) for spec in specs]
    return _build_backbone(resized_specs, image_shape, None)


def preferred_size(name_or_file: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the image size that a backbone was trained on.

    Load photographs at this size, because the resizing inside `load_backbone`'s model is not antialiased.

    Args:
        name_or_file: A name, a preset or a path, as for `load_backbone`.

    Returns:
        `(height, width)`, or None if the backbone does not declare a size.

    Examples:
        >>> finetune.preferred_size("Xception")
        (299, 299)
    """
    return _resolve_specs(name_or_file, pretrained=True)[0].training_size


def find_repositories(name: str) -> list[str]:
    """Return the repository of each short name in `name`, or [] unless it consists of short names joined by `+`."""
    short_names, repository_by_name = dict.fromkeys(name.lower().split("+")), backbone_specs.REPOSITORY_BY_SHORT_NAME
    return [repository_by_name[key] for key in short_names] if short_names.keys() <= repository_by_name.keys() else []


def download_weights(name: str) -> None:
    """Download whatever is missing for loading the short names in `name`, or raise `OSError`."""
    for repository in find_repositories(name):
        repositories.read_input_config(repository)
        repositories.download_file(repository, repositories.WEIGHTS_FILE)


def convert_hub_task(model: keras.Model, image_shape: tuple[int, ...]) -> keras.Model:
    """Return a keras-hub task as a backbone that includes its preprocessing, and any other model unchanged."""
    spec = backbone_specs.create_hub_task_spec(model)
    return model if spec is None else _build_backbone([spec], image_shape, spec.training_size)


def raise_if_scaled(images: np.ndarray) -> None:
    """Images that are scaled twice are almost black, and would give poor features without any error."""
    try:
        value_ranges.ValueRangeValidator((0, 255)).validate_array(images)
    except ValueError:
        raise ValueError(
            "This backbone scales the images itself, so it needs them raw, from 0 to 255. "
            f"Received: values from {images.min():g} to {images.max():g}"
        ) from None


def _raise_if_scaling_is_unknown(specs: Sequence[BackboneSpec], name: object) -> None:
    if any(spec.scaling is None for spec in specs):
        raise ValueError(
            f"{name!r} does not declare its input scaling. Pass `mean` and `std` to `finetune.load_backbone`."
        )


def _create_scaling(mean: Any, std: Any) -> Scaling:
    for name, value, minimum in (("mean", mean, 0), ("std", std, np.finfo("float32").eps)):
        array = np.asarray(value)
        if (
            array.dtype.kind not in "iuf"
            or array.shape not in ((), (1,), (3,))
            or not np.all(minimum <= array)
            or np.any(array > 1)
        ):
            raise create_argument_error(name, "one or three numbers, for pixels from 0 to 1", value)
    return Scaling.from_statistics(mean, std)


def _build_backbone(
    specs: Sequence[BackboneSpec], image_shape: tuple[int, ...], requested_size: tuple[int, int] | None
) -> keras.Model:
    graph = FlatGraph(None, keras.Input(image_shape, name="images"))
    vectors = [_add_network(graph, spec, requested_size) for spec in specs]
    features = vectors[0] if len(vectors) == 1 else graph.add_call(layers.Concatenate(name="joined_backbones"), vectors)
    backbone = graph.create_model(features, "backbone")
    backbone.scales_raw_images = all(spec.takes_raw_images for spec in specs)
    return backbone


def _add_network(graph: FlatGraph, spec: BackboneSpec, requested_size: tuple[int, int] | None) -> keras.KerasTensor:
    """Call the network on the graph's input, after the layers that adapt it, and return the feature vector."""
    assert spec.scaling is not None
    image_shape = graph.inputs.shape[1:]
    size = requested_size or _select_resolution(image_shape[:2], spec)
    height, width = (max(round(side / spec.size_multiple), 1) * spec.size_multiple for side in size)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About sizes other than the training size.
        network = use_builtin_initializers(spec.build_network((height, width)))
    declared_shape = _get_input_shape(network)
    fixed_height, fixed_width, channel_count = (*declared_shape, 1)[:3]
    size = fixed_height or height, fixed_width or width
    if requested_size and size != (height, width):
        raise create_argument_error("resolution", f"{size}, the only size that this network takes", requested_size)

    images = keras.Input(image_shape, name="images")
    x = images if len(image_shape) == 3 else layers.Reshape((*image_shape, 1))(images)
    if size != image_shape[:2]:
        x = layers.Resizing(*size)(x)
    x = _convert_channels(x, channel_count or x.shape[-1])
    x = spec.scaling.create_model(x.shape[1:])(x)
    x = x if len(declared_shape) == 3 else keras.ops.squeeze(x, axis=-1)
    graph.outputs = graph.add_call(network, graph.add_call(keras.Model(images, x), graph.inputs))
    return find_top_endpoints(graph)[0].vector


def _resolve_specs(name_or_file: str | os.PathLike[str] | keras.Model, pretrained: bool) -> list[BackboneSpec]:
    if isinstance(name_or_file, str) and pretrained and (repository_names := find_repositories(name_or_file)):
        return list(map(backbone_specs.create_repository_spec, repository_names))
    return [_resolve_spec(name_or_file, pretrained)]


def _resolve_spec(name_or_file: str | os.PathLike[str] | keras.Model, pretrained: bool) -> BackboneSpec:
    if isinstance(name_or_file, keras.Model) and pretrained:
        return _create_model_spec(name_or_file, clone.copy_model)
    if not isinstance(name_or_file, (str, os.PathLike)):
        raise create_argument_error("name_or_file", "a name, a path or a trained model", name_or_file)
    name, application_names = os.fspath(name_or_file), backbone_specs.list_application_names()
    names_by_lowercase = {application.lower(): application for application in application_names}
    if name.lower() in names_by_lowercase:
        return backbone_specs.create_application_spec(names_by_lowercase[name.lower()], pretrained)
    if not pretrained:
        raise create_argument_error("name_or_file", "a name in keras.applications, since pretrained=False", name)
    is_path = not isinstance(name_or_file, str) or name.lower().endswith(".keras") or os.path.exists(name.split("/")[0])
    if REPOSITORY_PATTERN.fullmatch(name) and not is_path:
        return backbone_specs.create_repository_spec(name)
    if "://" in name or Path(name, "config.json").is_file():
        return backbone_specs.create_preset_spec(name)
    if name.lower().endswith(".keras") or os.path.exists(name):
        model = _load_model_file(Path(name, "model.keras") if os.path.isdir(name) else Path(name))
        return _create_model_spec(model, lambda loaded: loaded)
    import_hint = ""
    short_names = list(backbone_specs.REPOSITORY_BY_SHORT_NAME)
    names_by_lowercase |= {short_name: short_name for short_name in short_names}
    try:
        names_by_lowercase |= {preset.lower(): preset for preset in backbone_specs.list_preset_names()}
    except ImportError as error:
        import_hint = f" {error}"
    if name.lower() in names_by_lowercase:
        return backbone_specs.create_preset_spec(names_by_lowercase[name.lower()])
    matches = [names_by_lowercase[match] for match in difflib.get_close_matches(name.lower(), names_by_lowercase, n=4)]
    advice = (
        f"Did you mean {', '.join(matches)}?"
        if matches
        else f"The names are {', '.join([*short_names, *application_names])}."
    )
    raise ValueError(
        f"{name!r} is not the name of a backbone, a keras-hub preset or a .keras file. {advice}{import_hint}"
    )


def _load_model_file(path: Path) -> keras.Model:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}")
    run_status.warn_if_unfinished(path)
    if path.suffix != ".keras":  # Safe mode does not cover the older formats.
        raise ValueError(f"A backbone's file must be a .keras file. Received: {path}")
    try:
        model = keras.saving.load_model(path.resolve(), compile=False, safe_mode=True)
    except Exception as error:
        raise ValueError(f"Keras could not load {path} in safe mode: {str(error)[:500]}") from error
    if not model.built:
        raise ValueError(f"The model in {path} has no weights.")
    for layer in get_all_layers(model):  # The layers that an earlier run froze may be tuned in this one.
        layer.trainable = True
    return model


def _create_model_spec(model: keras.Model, get_network: Callable[[keras.Model], keras.Model]) -> BackboneSpec:
    if hub_task_spec := backbone_specs.create_hub_task_spec(model):
        return hub_task_spec
    height, width = _get_input_shape(model)[:2]
    return BackboneSpec(
        training_size=(height, width) if height and width else None,
        build_network=lambda size: get_network(model),
        min_side=1,
        takes_raw_images=getattr(model, "scales_raw_images", False),
    )


def _get_input_shape(network: keras.Model) -> tuple[int | None, ...]:
    shapes = [tuple(tensor.shape) for tensor in getattr(network, "inputs", None) or []]
    with contextlib.suppress(KeyError, TypeError):
        shapes = shapes or [tuple(network.get_build_config()["input_shape"])]
    shapes = shapes or [(None,) * 4]
    if len(shapes) != 1 or len(shapes[0]) not in (3, 4):
        raise ValueError(f"A backbone must take one batch of (height, width, channels). Received: inputs {shapes}")
    return shapes[0][1:]


def _select_resolution(image_size: tuple[int, int], spec: BackboneSpec) -> tuple[int, int]:
    """Upscale toward the training size, at which the network recognizes objects best."""
    if spec.training_size is None:
        return max(image_size[0], spec.min_side), max(image_size[1], spec.min_side)
    max_sides = (
        max(math.ceil(MAX_UPSCALING_FACTOR * side / NETWORK_STRIDE) * NETWORK_STRIDE, spec.min_side)
        for side in image_size
    )
    height, width = map(min, max_sides, spec.training_size, strict=True)
    return height, width


def _convert_channels(images: keras.KerasTensor, channel_count: int) -> keras.KerasTensor:
    if images.shape[-1] == channel_count:
        return images
    if images.shape[-1] == 1:
        return keras.ops.repeat(images, channel_count, axis=-1)
    if (images.shape[-1], channel_count) == (3, 1):
        return keras.ops.sum(layers.Rescaling(list(LUMA_WEIGHTS))(images), axis=-1, keepdims=True)
    raise ValueError(
        f"The backbone takes grayscale images, or images with {channel_count} channels. Received: {images.shape[1:]}"
    )
