import shutil

import numpy as np
import pytest
from PIL import Image

from keras_tricks.data import SAMPLE_CLASS_NAMES, image_folder, load_folder, load_sample, loading
from keras_tricks.data.images import decoding, memory_limits
from tests.support.processes import ROOT

pytestmark = pytest.mark.any_backend


def test_split_directories_are_detected_and_classes_matched_by_name(tmp_path, write_image_directory):
    for name, count in {"seg_Train": 10, "valid set": 6, "TEST": 4}.items():
        write_image_directory(tmp_path / name, subset=slice(count))
    shutil.rmtree(tmp_path / "TEST/flat")
    loaded = loading.load_data(tmp_path, size=8)
    assert loaded.class_names == ["flat", "standing"]
    assert {name: dataset.images.shape[:2] for name, dataset in loaded.splits.items()} == {
        "train": (10, 8),
        "validation": (6, 8),
        "test": (2, 8),
    }
    assert loaded.splits["test"].targets.tolist() == [1, 1]


def test_class_may_be_named_train(tmp_path, write_image_directory):
    assert loading.load_data(write_image_directory(tmp_path, ("car", "train"), slice(4)), None).class_names == [
        "car",
        "train",
    ]


def test_splits_without_class_directories_raise(tmp_path, write_image_directory):
    with pytest.raises(ValueError, match="no subdirectories with images"):
        loading.load_data(write_image_directory(tmp_path, ("train", "test"), slice(4)), None)


def test_class_missing_from_training_raises(tmp_path, write_image_directory):
    write_image_directory(tmp_path / "train", subset=slice(4))
    write_image_directory(tmp_path / "val", ("flat", "slanted"), slice(4))
    with pytest.raises(ValueError, match="'slanted'"):
        loading.load_data(tmp_path, None)


def test_ambiguous_split_directories_raise(tmp_path, write_image_directory):
    for name in ("train", "extra"):
        write_image_directory(tmp_path / name, subset=slice(4))
    with pytest.raises(ValueError, match="splits or classes"):
        loading.load_data(tmp_path, None)


def test_npz_is_resized(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.full((4, 20, 30), 9, "uint8"), y=list("abab"))
    dataset = loading.load_data(tmp_path / "data.npz", size=8).splits["train"]
    np.testing.assert_array_equal(dataset.images, np.full((4, 8, 8, 1), 9, "uint8"), strict=True)
    assert dataset.targets.tolist() == list("abab")


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(ValueError, match="cannot be read as arrays"):
        loading.load_data(tmp_path / "data.npz", None)


def test_unlabeled_test_directory_is_skipped(tmp_path, write_image_directory):
    write_image_directory(tmp_path / "train", subset=slice(4))
    write_image_directory(tmp_path / "test", ("test", "test"), slice(4))
    loaded = loading.load_data(tmp_path, None)
    assert (list(loaded.splits), list(loaded.skipped)) == (["train"], [tmp_path / "test"])


def test_npz_integer_labels_become_class_names(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros((3, 8, 8)), y=[2020, -1, 2020])
    loaded = loading.load_data(tmp_path / "data.npz", None)
    assert (loaded.class_names, loaded.splits["train"].targets.tolist()) == (["-1", "2020"], [1, 0, 1])


def test_class_names_are_unicode_normalized(tmp_path, write_image_directory):
    write_image_directory(tmp_path / "train", ("ant", "z\u00e8bre"), slice(4))
    write_image_directory(tmp_path / "test", ("ze\u0300bre", "ze\u0300bre"), slice(2))
    assert loading.load_data(tmp_path, None).splits["test"].targets.tolist() == [1, 1]


def test_npz_is_padded(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.full((2, 8, 16), 9, "uint8"), y=[0, 1])
    dataset = loading.load_data(tmp_path / "data.npz", size=8, fit="pad").splits["train"]
    np.testing.assert_array_equal(dataset.images[0, ..., 0], np.pad(np.full((4, 8), 9), [(2, 2), (0, 0)]))


@pytest.mark.parametrize(("version", "keeps_edge"), [(1, False), (2, True)])
def test_default_fit_keeps_the_whole_image_except_in_version_1(tmp_path, version, keeps_edge):
    pixels = np.pad(np.zeros((8, 12), "uint8"), [(0, 0), (4, 0)], constant_values=255)
    np.savez(tmp_path / "data.npz", x=[pixels, pixels], y=[0, 1])
    (tmp_path / "photos/a").mkdir(parents=True)
    Image.fromarray(pixels).save(tmp_path / "photos/a/0.png")
    for name in "photos", "data.npz":
        images = loading.load_data(tmp_path / name, 8, version=version).splits["train"].images
        assert images[0, 0, 0, 0] == 255 * keeps_edge
    assert load_folder(tmp_path / "photos", 8).images[0, 0, 0, 0] == 255


def test_broken_link_to_split_is_reported(tmp_path, write_image_directory):
    write_image_directory(tmp_path / "train", subset=slice(4))
    (tmp_path / "val").symlink_to(tmp_path / "unmounted")
    assert "broken link" in loading.load_data(tmp_path, None).skipped[tmp_path / "val"]


def test_oversized_size_raises_before_decoding(tmp_path, write_image_directory, monkeypatch):
    photos = write_image_directory(tmp_path / "photos", subset=slice(4))
    np.savez(tmp_path / "data.npz", x=np.zeros((9000, 1, 1, 3), "uint8"), y=np.arange(9000) % 2)
    monkeypatch.setattr(memory_limits, "get_memory_limit", lambda: 16e9)
    monkeypatch.delattr(decoding, "Decoder")
    for path in photos, tmp_path / "data.npz", None:
        with pytest.raises(ValueError, match=r"--size 2048 .* has 16\.0 GB"):
            loading.load_data(path, 2048)
    with pytest.raises(ValueError, match="9,000 images of 1000 x 1000 pixels"):
        loading.load_data(tmp_path / "data.npz", 1000)
    with pytest.raises(ValueError, match=r"Received: size=\(50000, 50000\)"):
        load_folder(photos, 50_000)


def test_sample_is_small_balanced_and_disjoint():
    (x, y), (x_val, y_val) = load_sample()
    assert (x.shape, x_val.shape, x.dtype) == ((6000, 28, 28, 1), (1000, 28, 28, 1), np.uint8)
    assert (np.bincount(y).tolist(), np.bincount(y_val).tolist()) == ([600] * 10, [100] * 10)
    assert SAMPLE_CLASS_NAMES[y[0]] == "Ankle boot"  # Fashion-MNIST's first image.
    assert not {image.tobytes() for image in x} & {image.tobytes() for image in x_val}
    assert sum(file.stat().st_size for file in (ROOT / "keras_tricks/data/fashion_mnist").iterdir()) <= 3_000_000


def test_default_size_shrinks_to_fit_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(image_folder, "_MAX_DEFAULT_BYTES", 2 * 80 * 80 * 3)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (100, 100)).save(tmp_path / name / "0.png")
    assert loading.load_data(tmp_path, None, max_default_size=224).splits["train"].image_shape == (80, 80, 3)
