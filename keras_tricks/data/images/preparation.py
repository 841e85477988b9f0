"""Converts one image file to pixels, for training, for prediction and for an export.

An export's `predict.py` embeds this source: see `export/script.py` for the constraints.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_tricks.data.images.bit_depth import (
    MAX_SAMPLE,
    compute_histogram,
    compute_white_level,
    convert_to_8_bits,
    iterate_strips,
)
from keras_tricks.data.images.color_conversion import composite_on_background, get_srgb_transform
from keras_tricks.data.images.image_io import LoadedImage, load_image

# Increment it when a file would give different pixels, and keep the earlier behavior for stored runs.
PREPARATION_VERSION = 2
FIT_MODES = ("crop", "pad", "stretch")
DEFAULT_FIT = "stretch"  # It keeps the whole image, and spends no pixels on padding.
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, and fails on mistyped ones.
_TRANSPOSITION_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDE_WITHOUT_MARGIN = 128  # Pixels. For a smaller result, a JPEG is decoded at up to twice the size.
_RESAMPLING_FILTER = Image.Resampling.BILINEAR  # Pillow widens the filter as it shrinks.
_SINGLE_IMAGE_BIT_DEPTHS = (8, 12, 16)  # Far apart, so that a dark image is not read at a smaller depth.
_MAX_CLIPPED_FRACTION = 0.01  # Above it, the image gets a warning.


@dataclasses.dataclass(frozen=True)
class Preparation:
    """The parameters that determine the pixels of an image file. Runs and exports store them."""

    # The `repr` is part of the image cache's key, so renaming the class or a field invalidates existing caches.
    size: tuple[int, int]
    """Height and width."""
    fit: str = DEFAULT_FIT
    channels: int = 3
    version: int = PREPARATION_VERSION
    """Version 1 ignores ICC profiles, divides 16-bit values by 257, and always composites on white."""
    white_levels: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    """For each sample type of more than 8 bits in the training set, the value that becomes 255."""

    def __post_init__(self) -> None:
        if self.fit not in FIT_MODES:
            raise ValueError(f"`fit` must be one of {', '.join(map(repr, FIT_MODES))}. Received: fit={self.fit!r}")
        if self.version not in range(1, PREPARATION_VERSION + 1):
            raise ValueError(f"The image preparation has version {self.version!r}. Upgrade keras-tricks to read it.")
        if not all(isinstance(level, int) and level > 0 for level in self.white_levels.values()):
            raise ValueError(f"`white_levels` must be positive integers. Received: white_levels={self.white_levels}")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, self.channels)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        height, width = fields.pop("size")
        return {"height": height, "width": width, **fields}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Preparation":
        """The inverse of `to_json`. Version 1 stored neither `version` nor `white_levels`."""
        size, white_levels = (fields["height"], fields["width"]), dict(fields.get("white_levels", {}))
        return cls(size, fields["fit"], fields["channels"], fields.get("version", 1), white_levels)


def get_default_fit(version: int = PREPARATION_VERSION) -> str:
    """Return the fit that applies if the user passes none, so that a stored run resumes with its own command."""
    return "crop" if version == 1 else DEFAULT_FIT


class DecodedImage(NamedTuple):
    pixels: np.ndarray
    """A uint8 array of `Preparation.shape`."""
    warning: str = ""
    """Describes the frames or values of the file that `pixels` omits."""
    unknown_sample_type: str | None = None
    """The file's sample type if it is not in `Preparation.white_levels`. The file's own values then set the level."""


def decode_image(file: str, preparation: Preparation) -> DecodedImage:
    """Return the first frame of `file`: upright, opaque, in sRGB, and resized with antialiasing."""
    is_legacy = preparation.version == 1
    with load_image(file, compute_min_decoded_side(preparation), is_legacy) as loaded:
        white_level, unknown_sample_type = MAX_SAMPLE, None
        if loaded.sample_type in preparation.white_levels:
            white_level = preparation.white_levels[loaded.sample_type]
        elif loaded.sample_type and not is_legacy:
            max_value = int(compute_histogram(loaded).nonzero()[0][-1])
            white_level = compute_white_level(max_value, _SINGLE_IMAGE_BIT_DEPTHS)
            unknown_sample_type = loaded.sample_type
        image, clipped_fraction = _reduce_in_strips(loaded, white_level, is_legacy)
        if (transposition := _get_transposition(loaded.image)) is not None:
            image = image.transpose(transposition)
        profile = None if is_legacy else loaded.image.info.get("icc_profile")
        transform = get_srgb_transform(profile, loaded.image.mode) if profile and isinstance(profile, bytes) else None
        if image.has_transparency_data:
            image = composite_on_background(image, always_white=is_legacy)
        pixels = resize_image(image, preparation, transform)
    omissions = [f"only the first of its {loaded.frame_count:,} pages or frames is used"] * (loaded.frame_count > 1)
    if clipped_fraction > _MAX_CLIPPED_FRACTION:
        omissions.append(f"{clipped_fraction:.0%} of its values exceed the white level {white_level} and are clipped")
    return DecodedImage(pixels, ", and ".join(omissions), unknown_sample_type)


def describe_decoding_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it is too large: the limit is {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def compute_min_decoded_side(preparation: Preparation) -> int:
    """JPEG decodes faster at a reduced size. It then averages boxes, which would be visible in a small result."""
    side = max(preparation.size)
    return max(side, min(2 * side, _SIDE_WITHOUT_MARGIN))


def resize_image(image: Image.Image, preparation: Preparation, srgb_transform: Any = None) -> np.ndarray:
    """Return an opaque image as an array of `preparation.shape`. `srgb_transform` runs on the resized pixels."""
    height, width = preparation.size
    mode = "L" if preparation.channels == 1 else "RGB"
    resampling_mode = mode if srgb_transform is None else srgb_transform.input_mode
    if image.mode != resampling_mode:
        image = image.convert(resampling_mode)
    if preparation.fit == "stretch" or image.width * height == image.height * width:
        image = image.resize((width, height), _RESAMPLING_FILTER)
    elif preparation.fit == "crop":
        image = ImageOps.fit(image, (width, height), _RESAMPLING_FILTER)
    else:
        image = image.resize(compute_contained_size(image.size, (width, height)), _RESAMPLING_FILTER)
    if srgb_transform is not None:
        image = srgb_transform.apply(image).convert(mode)
    if image.size != (width, height):
        padded = Image.new(mode, (width, height))
        padded.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        image = padded
    return np.asarray(image).reshape(preparation.shape)


def compute_contained_size(size: tuple[int, int], bounds: tuple[int, int]) -> tuple[int, int]:
    """Scale `size` to fit `bounds`. Each side keeps at least one pixel, where `ImageOps.pad` would fail."""
    scale = min(bounds[0] / size[0], bounds[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _get_transposition(image: Image.Image) -> Image.Transpose | None:
    """The image must be loaded: Pillow transposes a TIFF as it loads, and removes the tag."""
    try:
        return _TRANSPOSITION_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers ignore malformed EXIF, for which Pillow has no single exception type.
        return None


def _reduce_in_strips(loaded: LoadedImage, white_level: int, is_legacy: bool) -> tuple[Image.Image, float]:
    """Return the image in 8 bits, reduced by its `reduction_factor`, and the fraction that was clipped."""
    image, factor = loaded.image, loaded.reduction_factor
    if loaded.sample_type is None and factor == 1:
        return image, 0
    reduced, clipped_count = None, 0
    for box in iterate_strips(loaded):
        if loaded.sample_type is None:
            strip = image.crop(box)
        else:
            strip, strip_clipped_count = convert_to_8_bits(loaded, box, white_level, is_legacy)
            clipped_count += strip_clipped_count
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
        elif strip.mode not in ("L", "RGB", "CMYK"):
            strip = strip.convert("RGB")
        if reduced is None:
            reduced = Image.new(strip.mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
        reduced.paste(strip.reduce(factor), (0, box[1] // factor))
    assert reduced is not None
    return reduced, clipped_count / (image.width * image.height)
