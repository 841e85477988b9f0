"""Labels pictures with the model beside this file, which export.json describes.

    pip install ai-edge-litert numpy pillow
    python predict.py PICTURE_OR_FOLDER...
"""

import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

HERE = Path(__file__).resolve().parent
ABOUT = json.loads((HERE / "export.json").read_bytes())
((INPUT, SPEC),), (OUTPUT,) = ABOUT["inputs"].items(), ABOUT["outputs"]
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"]
SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif".split()
TO_UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TO_UPRIGHT |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def open_tflite(path: str):
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        import tensorflow as tf

        Interpreter = tf.lite.Interpreter
    served = Interpreter(model_path=path).get_signature_runner()
    return served


def prepare(file):
    """A picture file of any size as the model's input, exactly as in training."""
    how = ABOUT["preparation"]
    with Image.open(file, formats=FORMATS) as stored:
        stored.draft(None, (how["least_decoded_side"],) * 2)
        stored.load()
        turn = TO_UPRIGHT.get(stored.getexif().get(0x0112))
        picture = stored.transpose(Image.Transpose[turn]) if turn else stored
        if picture.mode[0] in "IF":
            values = np.asarray(picture)
            if picture.mode == "F" or values.min() < 0 or values.max() > 65535:
                raise ValueError("its values are floats or have more than 16 bits, so white is unknown")
            picture = Image.fromarray(((values.astype("uint32") + 128) // 257).astype("uint8"))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB" if how["channels"] == 3 else "L")
    pixels = np.asarray(fitted(picture, how["width"], how["height"], how["fit"]), "float64")
    if how["channels_first"] and pixels.ndim == 3:
        pixels = pixels.transpose(2, 0, 1)
    black, white = how["value_range"]
    return (black + pixels * ((white - black) / 255)).reshape(SPEC["shape"][1:]).astype(SPEC["dtype"], order="C")


def fitted(picture, width, height, fit):
    bilinear = Image.Resampling.BILINEAR
    if fit == "stretch" or picture.width * height == picture.height * width:
        return picture.resize((width, height), bilinear)
    if fit == "crop":
        return ImageOps.fit(picture, (width, height), bilinear)
    scale = min(width / picture.width, height / picture.height)
    inner = picture.resize([max(round(side * scale), 1) for side in picture.size], bilinear)
    padded = Image.new(picture.mode, (width, height))
    padded.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return padded


def probabilities(model, image):
    """For each class, in the order of ABOUT["classes"]."""
    scores = np.asarray(model(**{INPUT: image[None]})[OUTPUT])[0]
    return scores


def files_in(path):
    if not path.is_dir():
        return [path]
    found = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in SUFFIXES and file.is_file())
    return [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]


def as_text(name, prefix):
    """Keeps a terminal from obeying a name, and a spreadsheet from running it."""
    is_formula = re.match(r"\s*[=+\-@]", name) and not re.fullmatch(r"[+-]\d+(\.\d+)?(e[+-]?\d+)?", name)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in (prefix if is_formula else "") + name)


def main(paths):
    files = [file for path in paths for file in files_in(Path(path))]
    if not files:
        return f"No pictures were named. {__doc__}"
    model, status = open_tflite(str(HERE / ABOUT["model"])), 0
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["path", "label", "probability"])
    for file in files:
        try:
            image = prepare(file)
        except Exception as error:  # Each decoder has errors of its own.
            print(as_text(f"skipped {file}: {error}", ""), file=sys.stderr)
            status = 1
            continue
        row = probabilities(model, image)
        table.writerow([as_text(str(file), "./"), as_text(ABOUT["classes"][row.argmax()], "'"), f"{row.max():.4f}"])
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
