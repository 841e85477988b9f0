import errno
import os
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_tricks.data import DataWarning, load_folder
from tests.support.arrays import create_random_images

pytestmark = pytest.mark.any_backend

GRAYSCALE = create_random_images((12, 12))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "cat").mkdir()
    return tmp_path


def test_images_labels_and_paths_are_aligned(tmp_path, write_image_directory, stripes):
    loaded = load_folder(write_image_directory(tmp_path, ("zèbre", "ant"), slice(40)))
    source_indices = [int(path.stem) for path in loaded.paths]
    assert loaded.class_names == ["ant", "zèbre"]
    assert [loaded.class_names[label] for label in loaded.labels] == [path.parent.name for path in loaded.paths]
    assert sorted(source_indices) == list(range(40))
    np.testing.assert_array_equal(loaded.images, stripes[0][source_indices])


def test_pixels_are_independent_of_format_and_mode(root):
    image, exif = Image.fromarray(GRAYSCALE), Image.Exif()
    exif[0x0112] = 6
    for name, mode in {"a.PNG": "L", "b.bmp": "RGB", "c.gif": "P", "d.png": "RGBA", "e.tif": "CMYK"}.items():
        image.convert(mode).save(root / "cat" / name)
    image.save(root / "cat/f.webp", lossless=True)
    image.rotate(90).save(root / "cat/rotated.png", exif=exif)
    Image.fromarray(GRAYSCALE.astype("uint16") * 257).save(root / "cat/deep.png")
    (root / "cat/nested").mkdir()
    image.save(root / "cat/nested/no suffix", "png")
    np.testing.assert_array_equal(load_folder(root, 12).images, np.broadcast_to(GRAYSCALE[..., None], (9, 12, 12, 3)))


def test_transparent_pixels_become_white(root):
    Image.new("RGBA", (4, 4), (10, 20, 30, 0)).save(root / "cat/a.png")
    assert (load_folder(root).images == 255).all()


def test_large_image_is_center_cropped_and_antialiased(root):
    wide_pixels = np.full((600, 1200), 255, "uint8")
    wide_pixels[::2, 280:920] = 0
    Image.fromarray(wide_pixels).save(root / "cat/a.jpg", quality=95)
    images = load_folder(root, fit="crop").images
    assert images.shape == (1, 64, 64, 3)
    np.testing.assert_allclose(images, 127.5, atol=6)


def test_system_files_are_ignored_and_corrupt_images_reported(root):
    for name in ("cat/good.png", "cat/._good.png", "loose.png", "__MACOSX/a.png", ".git/a.png"):
        (root / name).parent.mkdir(exist_ok=True)
        Image.fromarray(GRAYSCALE).save(root / name)
    (root / "empty").mkdir()
    (root / "scans").mkdir()
    (root / "scans/a.dcm").touch()
    (root / "cat/Thumbs.db").write_text("metadata")
    (root / "cat/loop").symlink_to(root)
    (root / "cat/text.jpg").write_text("not an image")
    (root / "cat/cut.png").write_bytes((root / "cat/good.png").read_bytes()[:100])
    (root / "cat/gone.png").symlink_to(root / "nowhere")
    loaded = load_folder(root)
    assert (loaded.class_names, loaded.paths) == (["cat"], [root / "cat/good.png"])
    np.testing.assert_array_equal(loaded.images[..., 0], [GRAYSCALE])
    assert [path.name for path in loaded.skipped] == ["cut.png", "gone.png", "text.jpg", "scans", "loose.png"]
    assert "truncated" in loaded.skipped[root / "cat/cut.png"]


def test_class_without_readable_image_raises(root):
    (root / "cat/text.jpg").write_text("not an image")
    with pytest.raises(ValueError, match=r"class 'cat'.*text\.jpg"):
        load_folder(root)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_orientations_match_pillow(root, suffix):
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[0x0112] = orientation
        Image.fromarray(GRAYSCALE).save(root / f"cat/{orientation}.{suffix}", exif=tags, lossless=True)
    loaded = load_folder(root)
    expected = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in loaded.paths]
    np.testing.assert_array_equal(loaded.images, expected)
    assert len(np.unique(loaded.images, axis=0)) == 8


def test_mistyped_exif_tag_is_ignored(root):
    # Orientation 6, and then a resolution that is stored as text.
    tags = struct.pack("<2sHIH HHII HHI4s I", b"II", 42, 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    Image.fromarray(GRAYSCALE).rotate(90).save(root / "cat/a.png", exif=b"Exif\0\0" + tags)
    np.testing.assert_array_equal(load_folder(root).images[..., 0], [GRAYSCALE])


def test_fit_modes_crop_pad_and_stretch(root):
    wide_pixels = np.full((4, 8), 200, "uint8")
    wide_pixels[:, :2] = 40
    Image.fromarray(wide_pixels).save(root / "cat/a.png")
    crop, pad, stretch = (
        load_folder(root, size, fit=fit).images[0, ..., 0] for fit, size in [("crop", 4), ("pad", 8), ("stretch", 8)]
    )
    np.testing.assert_array_equal(crop, wide_pixels[:, 2:6])
    np.testing.assert_array_equal(pad, np.pad(wide_pixels, [(2, 2), (0, 0)]))
    np.testing.assert_array_equal(stretch, wide_pixels.repeat(2, axis=0))
    with pytest.raises(ValueError, match="fit='fill'"):
        load_folder(root, fit="fill")


def test_extra_directory_level_raises_or_warns(tmp_path, write_image_directory):
    for name in ("s/trainset", "s/TestImages", "days/monday", "days/tuesday"):
        write_image_directory(tmp_path / name, subset=slice(2))
    with pytest.raises(ValueError, match="splits, not classes"):
        load_folder(tmp_path / "s")
    with pytest.warns(UserWarning, match="each contains 'flat', 'standing'"):
        load_folder(tmp_path / "days")


def test_images_are_detected_by_content_and_other_files_are_counted(root):
    formats = {"a.jpg?w=640": "JPEG", "a.jpg_large": "PNG", "b": "WEBP", "c.jp2": "JPEG2000", "d.0001": "TIFF"}
    formats |= {"e.img": "BMP", "f.php": "GIF", "g.pnm": "PPM", "h.bin": "AVIF", "i.jpx": "JPEG2000"}
    for name, format_name in formats.items():
        Image.fromarray(GRAYSCALE).save(root / "cat" / name, format_name)
    Image.fromarray(GRAYSCALE).save(root / "cat/raw.NEF", "TIFF")
    for name, text in {"a.txt": "BMW", "b.TXT": "P1,P2", "c.txt": "", "a.jpg.json": "{}"}.items():
        (root / "cat" / name).write_text(text)
    loaded = load_folder(root)
    assert [path.name for path in loaded.paths] == list(formats)
    counts = {path.name: cause.split()[0] for path, cause in loaded.skipped.items()}
    assert counts == {"*.txt": "3", "*.json": "1", "*.nef": "1"}


def test_hidden_broken_and_unreadable_directories_are_reported(root, monkeypatch):
    def deny_access(path, scandir=os.scandir):
        if os.path.basename(str(path)) in ("lost+found", "private"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    for name in "cat/a.png", "cat/.b.png", ".22 LR/a.png", "lost+found/a.png", "cat/private/a.png":
        (root / name).parent.mkdir(exist_ok=True)
        Image.fromarray(GRAYSCALE).save(root / name, "PNG")
    (root / "dog").symlink_to(root / "unmounted")
    (root / "cat/batch.2").symlink_to("batch.2")
    monkeypatch.setattr(os, "scandir", deny_access)  # File modes do not restrict root.
    loaded = load_folder(root)
    assert loaded.paths == [root / "cat/a.png"]
    expected = {".22 LR": "hidden", "cat/.b.png": "hidden", "dog": "broken link", "cat/batch.2": "broken link"}
    expected |= {"lost+found": "Permission denied", "cat/private": "Permission denied"}
    assert set(loaded.skipped) == {root / name for name in expected}
    assert all(cause in loaded.skipped[root / name] for name, cause in expected.items())


def test_multi_frame_files_are_reported(root):
    first, second = Image.fromarray(GRAYSCALE), Image.fromarray(255 - GRAYSCALE)
    first.save(root / "cat/pages.tif", save_all=True, append_images=[second, second])
    first.save(root / "cat/animation.gif", save_all=True, append_images=[second])
    second.encoderinfo = {"tiffinfo": {254: 1}}  # NewSubfileType: a reduced-resolution version.
    first.save(root / "cat/thumbnail.tif", save_all=True, append_images=[second])
    for _ in range(2):  # The second call reads the cache.
        with pytest.warns(DataWarning, match=r"2 images .*animation\.gif .* 2 pages.*pages\.tif .* 3 pages"):
            loaded = load_folder(root)
        assert [path.name for path in loaded.incomplete] == ["animation.gif", "pages.tif"]
        np.testing.assert_array_equal(loaded.images[..., 0], [GRAYSCALE] * 3)


def test_split_selects_csv_rows(tmp_path, write_image_directory):
    write_image_directory(tmp_path, subset=slice(4))
    rows = "flat/000.png,a,train\nstanding/001.png,b,train\nstanding/003.png,b,test\n"
    (csv_file := tmp_path / "labels.csv").write_text(f"file,label,stage\n{rows}")
    loaded = load_folder(csv_file, split="test", split_column="stage")
    assert (loaded.class_names, loaded.labels.tolist(), loaded.paths[0].name) == (["a", "b"], [1], "003.png")
    for path in csv_file, tmp_path:
        with pytest.raises(ValueError, match="split='validation'"):
            load_folder(path, split="validation")
    with pytest.raises(ValueError, match=r"--split-column .* needs a CSV file"):
        load_folder(tmp_path, split_column="stage")


@pytest.mark.parametrize("arguments", [{"size": 8}, {"fit": "pad"}])
def test_arguments_must_agree_with_preparation(root, arguments):
    Image.fromarray(GRAYSCALE).save(root / "cat/a.png")
    with pytest.raises(ValueError, match="as in `preparation`"):
        load_folder(root, preparation=load_folder(root).preparation, **arguments)
