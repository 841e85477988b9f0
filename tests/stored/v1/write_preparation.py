"""Writes `preparation/`: image files, and the pixels that preparation version 1 makes of them.

It runs at commit 7045b68, with `tests/support/image_files.py` on the path: `python write_preparation.py`.
"""

from pathlib import Path

import image_files
import numpy as np
from PIL import Image

from keras_tricks.data import pictures

directory = Path(__file__).parent / "preparation"
(images := directory / "images").mkdir(parents=True, exist_ok=True)
samples = np.random.default_rng(0).integers(0, 256, (7, 10, 4), "uint8")
rgba = Image.fromarray(samples)
rgb = rgba.convert("RGB")
exif = Image.Exif()
exif[0x0112] = 6
profile = image_files.encode_icc_profile(image_files.PROPHOTO, 1.8)

rgb.resize((130, 90)).save(images / "reduced.jpg", quality=30)
rgb.save(images / "rotated.jpg", exif=exif)
rgb.save(images / "profile.jpg", icc_profile=profile)
rgb.save(images / "profile.png", icc_profile=profile)
rgb.convert("CMYK").save(images / "cmyk.tif")
rgb.save(images / "pages.tif", save_all=True, append_images=[rgb.rotate(180)])
rgb.quantize(8).save(images / "palette.gif", transparency=0)
rgba.save(images / "alpha.webp", lossless=True)
Image.merge("LA", [Image.new("L", rgb.size, 255), rgba.getchannel("A")]).save(images / "white.png")
Image.fromarray(samples[..., 0].astype("int32")).save(images / "int32.tif")
Image.fromarray(samples[..., 0]).resize((3000, 3000), Image.Resampling.NEAREST).quantize(2).save(images / "large.png")
image_files.write_16_bit_png(images / "gray-12-bit.png", samples[..., :1].astype(int) * 16)
image_files.write_16_bit_png(images / "color-12-bit.png", samples[..., :3].astype(int) * 16)
image_files.write_16_bit_tiff(images / "min-is-white.tif", samples[..., :1].astype(int) * 257, photometric=0)

expected = {
    f"{fit}-{channels}": [
        pictures.read(str(file), pictures.Preparation((6, 6), fit, channels)) for file in sorted(images.iterdir())
    ]
    for fit in pictures.FITS
    for channels in (1, 3)
}
np.savez_compressed(directory / "expected.npz", **expected)
