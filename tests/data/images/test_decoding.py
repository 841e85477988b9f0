import os
import struct
import sys
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from keras_tricks._core import parallel
from keras_tricks.data.images import bit_depth, decoding, image_io
from keras_tricks.data.images import preparation as images_preparation
from keras_tricks.data.images.preparation import FIT_MODES, Preparation
from tests.support import image_files
from tests.support.arrays import create_random_images

pytestmark = pytest.mark.any_backend


def read_pixels(file, preparation):
    return decoding.decode_file(str(file), preparation).pixels


def save_image(image, path, **options):
    image.save(path, **options)
    return str(path)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("name", "options"), [("a.jpg", {}), ("a.jpg", {"subsampling": 0, "progressive": True}), ("a.png", {})]
)
def test_fast_path_matches_pillow(tmp_path, mode, name, options):
    file = save_image(Image.fromarray(create_random_images((21, 19, 3))).convert(mode), tmp_path / name, **options)
    assert decoding.decode_small_file(file, max_side=64) is not None
    np.testing.assert_array_equal(read_pixels(file, Preparation((21, 19))), Image.open(file).convert("RGB"))
    grayscale = read_pixels(file, Preparation((21, 19), channels=1))
    np.testing.assert_array_equal(grayscale[..., 0], Image.open(file).convert("L"))


def test_fast_path_skips_files_with_metadata(tmp_path):
    image, exif = Image.fromarray(create_random_images((16, 16, 3))), Image.Exif()
    exif[0x0112] = 6
    for file in (
        save_image(image, tmp_path / "exif.jpg", exif=exif),
        save_image(image, tmp_path / "xmp.jpg", xmp=b'<x tiff:Orientation="8"/>'),
        save_image(image, tmp_path / "exif.png", exif=exif),
        save_image(image.convert("CMYK"), tmp_path / "cmyk.jpg"),
    ):
        expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        np.testing.assert_array_equal(read_pixels(file, Preparation((16, 16))), expected)
    color_keyed = save_image(Image.new("RGB", (4, 4), (1, 2, 3)), tmp_path / "keyed.png", transparency=(1, 2, 3))
    assert (read_pixels(color_keyed, Preparation((4, 4))) == 255).all()


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<u2")])
def test_16_bit_values_are_scaled(tmp_path, name, dtype):
    values = np.array([[0, 257, 32896, 65535]], dtype)
    pixels = read_pixels(save_image(Image.fromarray(values), tmp_path / name), Preparation((1, 4), channels=1))
    assert pixels.ravel().tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("side", [32, 224])
def test_reduced_jpeg_is_close_to_full_size_decoding(tmp_path, side):
    smooth = np.asarray(Image.fromarray(create_random_images((9, 12, 3))).resize((1203, 901), Image.BICUBIC))
    striped = smooth // 2 + (np.arange(1203) % 2 * 100).astype("uint8")[:, None]
    file = save_image(Image.fromarray(striped), tmp_path / "a.jpg", quality=95)
    expected = np.asarray(ImageOps.fit(Image.open(file), (side, side), Image.BILINEAR), float)
    assert np.abs(read_pixels(file, Preparation((side, side), "crop")) - expected).mean() < 2  # Aliased stripes: 50.


def test_pad_keeps_one_pixel_of_thin_image(tmp_path):
    pixels = read_pixels(save_image(Image.new("L", (900, 1), 200), tmp_path / "a.png"), Preparation((3, 3), "pad", 1))
    assert pixels[..., 0].tolist() == [[0] * 3, [200] * 3, [0] * 3]


def test_truncated_oversized_and_special_files_report_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # As many programs do.
    monkeypatch.setattr(image_io, "MAX_PIXELS", 10_000)
    truncated = save_image(Image.fromarray(create_random_images((32, 32, 3))), tmp_path / "truncated.jpg")
    os.truncate(truncated, os.path.getsize(truncated) - 100)
    large, pipe = save_image(Image.new("L", (101, 100)), tmp_path / "large.png"), str(tmp_path / "pipe.png")
    os.mkfifo(pipe)
    ((images, errors),) = decoding.decode_files([truncated, large, pipe], Preparation((16, 16)))
    assert len(images) == 0
    assert "truncated" in errors[truncated]
    assert "limit is 10,000 pixels" in errors[large]
    assert "not a regular file" in errors[pipe]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("fit", FIT_MODES)
def test_version_1_gives_the_stored_pixels(fit, channels):
    directory = Path(__file__).parents[2] / "stored/v1/preparation"
    files = sorted(map(str, (directory / "images").iterdir()))
    ((images, errors),) = decoding.decode_files(files, Preparation((6, 6), fit, channels, version=1))
    assert errors == {}
    np.testing.assert_array_equal(images, np.load(directory / "expected.npz")[f"{fit}-{channels}"])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize(
    ("matrix", "gamma"), [(image_files.DISPLAY_P3, 2.2), (image_files.ADOBE_RGB, 2.2), (image_files.PROPHOTO, 1.8)]
)
def test_icc_profile_is_converted_to_srgb(tmp_path, suffix, matrix, gamma):
    pillow_heif.register_heif_opener()
    profile = image_files.encode_icc_profile(matrix, gamma)
    file = save_image(Image.new("RGB", (16, 8), (170, 110, 80)), tmp_path / f"a.{suffix}", icc_profile=profile)
    expected = image_files.convert_to_srgb(Image.open(file), matrix, gamma)
    padded = read_pixels(file, Preparation((16, 16), "pad"))
    np.testing.assert_allclose(padded, np.pad(expected, [(4, 4), (0, 0), (0, 0)]), atol=1.5)
    luminance = read_pixels(file, Preparation((8, 16), channels=1))[..., 0]
    np.testing.assert_allclose(luminance, expected @ [0.299, 0.587, 0.114], atol=1.5)


@pytest.mark.parametrize(
    ("mode", "matrix"), [("L", None), ("LA", None), ("RGBA", image_files.PROPHOTO), ("P", image_files.PROPHOTO)]
)
def test_icc_profile_applies_to_every_mode(tmp_path, mode, matrix):
    image = Image.new("RGB", (4, 4), (170, 110, 80)).convert(mode)
    file = save_image(image, tmp_path / "a.png", icc_profile=image_files.encode_icc_profile(matrix, 1.8))
    expected = image_files.convert_to_srgb(image.convert("RGB"), matrix, 1.8)
    np.testing.assert_allclose(read_pixels(file, Preparation((4, 4))), expected, atol=2)


def test_srgb_invalid_and_mismatched_profiles_change_nothing(tmp_path):
    pixels, srgb = create_random_images((8, 8, 3)), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in srgb, srgb[:200], b"invalid", image_files.encode_icc_profile(None, 1.0):
        file = save_image(Image.fromarray(pixels), tmp_path / "a.png", icc_profile=profile)
        np.testing.assert_array_equal(read_pixels(file, Preparation((8, 8))), pixels)


def test_png_with_metadata_above_pillows_limit_is_read(tmp_path):
    pixels, exif, text = create_random_images((8, 8, 3)) // 4 + 100, Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_text("comment", "x" * 2_000_000, zip=True)
    profile = image_files.encode_icc_profile(image_files.ADOBE_RGB, 2.2, padding_bytes=1_200_000)
    file = save_image(
        Image.fromarray(pixels).rotate(90), tmp_path / "a.png", icc_profile=profile, exif=exif, pnginfo=text
    )
    expected = image_files.convert_to_srgb(pixels, image_files.ADOBE_RGB, 2.2)
    np.testing.assert_allclose(read_pixels(file, Preparation((8, 8))), expected, atol=1.5)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic"])
@pytest.mark.parametrize(
    "malformed",
    [
        b"garbage!",
        b"II*\0\xff\xff\xff\xff",
        b"MM\0+\0\x08\0\0",
        struct.pack("<2sHIHHHII", b"II", 42, 8, 9, 282, 5, 0, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_malformed_exif_is_ignored(tmp_path, suffix, malformed):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x010F] = "a camera's name, long enough to overwrite"
    path = Path(
        save_image(Image.fromarray(create_random_images((16, 16, 3))), tmp_path / f"a.{suffix}", exif=exif.tobytes())
    )
    expected, valid = np.array(Image.open(path)), exif.tobytes()[6:]
    assert valid in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(valid, malformed.ljust(len(valid), b"\xff")))
    np.testing.assert_array_equal(read_pixels(path, Preparation((16, 16))), expected)


def test_heic_is_upright_and_missing_dependency_is_reported(tmp_path, monkeypatch):
    pillow_heif.register_heif_opener()
    pixels, exif = np.zeros((64, 128, 3), "uint8"), Image.Exif()
    pixels[:32, :64], exif[0x0112] = 200, 6
    file = save_image(Image.fromarray(np.rot90(pixels)), tmp_path / "a.HEIC", exif=exif.tobytes(), quality=95)
    assert np.abs(read_pixels(file, Preparation((64, 128))) - pixels.astype(int)).mean() < 2
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    ((_, errors),) = decoding.decode_files([file], Preparation((8, 8)))
    assert "pip install 'keras-tricks[heic]'" in errors[file]


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.webp", "RGBA"), ("a.gif", "RGBA")])
@pytest.mark.parametrize(("foreground", "background"), [(255, 0), (0, 255), (128, 255)])
def test_icon_is_visible_on_its_background(tmp_path, name, mode, foreground, background):
    icon = Image.new("RGBA", (8, 8), (255, 255, 255, 0))
    icon.paste((foreground, foreground, foreground, 255), (2, 2, 6, 6))
    pixels = read_pixels(save_image(icon.convert(mode), tmp_path / name, lossless=True), Preparation((8, 8)))
    np.testing.assert_array_equal(pixels[..., 0], np.pad(np.full((4, 4), foreground), 2, constant_values=background))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "I;16"])
def test_large_image_is_reduced_in_strips(tmp_path, monkeypatch, mode):
    image, exif = (
        Image.fromarray(create_random_images((6, 8, 3))).resize((750, 554), Image.Resampling.BICUBIC),
        Image.Exif(),
    )
    exif[0x0112] = 6
    image = Image.fromarray(np.asarray(image.convert("L"), "uint16") * 257) if mode == "I;16" else image.convert(mode)
    file = (
        save_image(image, tmp_path / "a.tif")
        if mode != "RGB"
        else save_image(image, tmp_path / "a.png", exif=exif, compress_level=0)
    )
    expected = read_pixels(file, Preparation((16, 16)))
    monkeypatch.setattr(image_io, "_MAX_UNREDUCED_PIXELS", 1000)
    monkeypatch.setattr(image_io, "_MIN_REDUCED_SIDE", 150)
    monkeypatch.setattr(bit_depth, "_STRIP_PIXELS", 1 << 18)
    with image_io.load_image(file, min_side=32) as loaded:
        assert loaded.reduction_factor == 3
    np.testing.assert_allclose(read_pixels(file, Preparation((16, 16))), expected.astype(int), atol=4)


def test_threads_share_the_memory_budget(tmp_path, monkeypatch):
    active, counts, resize_image = set(), [], images_preparation.resize_image

    def count_threads(*arguments):
        active.add(threading.get_ident())
        time.sleep(0.02)
        counts.append(len(active))
        active.remove(threading.get_ident())
        return resize_image(*arguments)

    monkeypatch.setattr(images_preparation, "resize_image", count_threads)
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 4)
    monkeypatch.setattr(image_io, "MEMORY_BUDGET_BYTES", 200_000)  # Enough for one image of 100 x 100 pixels.
    small, large = (save_image(Image.new("RGB", (side, side)), tmp_path / f"{side}.png") for side in (100, 300))
    ((images, errors),) = decoding.decode_files([small] * 6 + [large], Preparation((8, 8)))
    assert (len(images), counts) == (6, [1] * 6)
    assert "too large: decoding 300 x 300 pixels of PNG" in errors[large]


def test_fast_path_skips_png_with_exif_after_pixel_data(tmp_path):
    pixels, exif = create_random_images((8, 8, 3)), Image.Exif()
    exif[0x0112] = 6
    path = Path(save_image(Image.fromarray(pixels).rotate(90), tmp_path / "a.png"))
    content, chunk = path.read_bytes(), b"eXIf" + exif.tobytes()[6:]
    exif_chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content[:-12] + exif_chunk + content[-12:])  # Before the IEND chunk.
    np.testing.assert_array_equal(read_pixels(path, Preparation((8, 8))), pixels)
