import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_tricks.data import DataWarning, load_folder, loading

pytestmark = pytest.mark.any_backend
PATTERN = r"(.+)_\d+"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(*names):
    for name in names:
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(Path("photos", name))


def get_class_by_name(result):
    return {path.name: result.class_names[label] for path, label in zip(result.paths, result.labels, strict=True)}


@pytest.mark.parametrize(
    "pattern",
    [PATTERN, r"(.+)_\d+$", r"^(.+)_\d+\.(png|jpg)$", r"^(x)?(?P<label>.+)_\d", re.compile(r"(\D+)_", re.IGNORECASE)],
)
def test_classes_come_from_file_names_at_any_depth(pattern):
    write_images("great_dane_1.jpg", "batch_1/cat_2.png", "batch_1/deep/great_dane_3.png", "batch_1/cover.png")
    Path("photos/cat_2.mat").write_text("metadata")
    result = load_folder("photos", label_pattern=pattern)
    assert get_class_by_name(result) == {
        "cat_2.png": "cat",
        "great_dane_1.jpg": "great_dane",
        "great_dane_3.png": "great_dane",
    }
    assert set(result.skipped) == {Path("photos/batch_1/cover.png"), Path("photos/*.mat")}


def test_split_directories_stay_separate():
    write_images("train/a_1.png", "train/b_2.png", "train/more/b_3.png", "val/b_4.png", "test/a_5.png", "old/a_6.png")
    loaded = loading.load_data(Path("photos"), None, label_pattern=PATTERN)
    targets = {name: dataset.targets.tolist() for name, dataset in loaded.splits.items()}
    assert targets == {"train": [0, 1, 1], "validation": [1], "test": [0]}
    assert loaded.skipped == {Path("photos/old/a_6.png"): "it is not in a split directory"}
    assert load_folder("photos", label_pattern=PATTERN, split="validation").labels.tolist() == [1]
    assert load_folder("photos/val", class_names=["a", "b"], label_pattern=PATTERN).labels.tolist() == [1]
    with pytest.raises(ValueError, match="Pass one as split="):
        load_folder("photos", label_pattern=PATTERN)


def test_test_directory_is_never_trained_on():
    write_images("images/a_1.png", "b_2.png", "test/a_3.png")
    splits = loading.load_data(Path("photos"), None, label_pattern=PATTERN).splits
    assert {name: len(dataset) for name, dataset in splits.items()} == {"train": 2, "test": 1}


def test_unlabeled_test_directory_is_skipped():
    write_images("train/cat.0.jpg", "train/dog.0.jpg", "test1/1.jpg")
    loaded = loading.load_data(Path("photos"), None, label_pattern="^([a-z]+)\\.\\d")
    assert (loaded.class_names, list(loaded.splits)) == (["cat", "dog"], ["train"])
    assert list(loaded.skipped) == [Path("photos/test1")]


def test_names_are_unicode_normalized_and_similar_ones_reported():
    write_images("ze\u0300bre_1.png", "z\u00e8bre_2.png", "Z\u00e8bre_3.png")
    with pytest.warns(DataWarning, match="similar names"):
        assert load_folder("photos", label_pattern="(.\u00e8bre)").labels.tolist() == [0, 1, 1]


def test_validation_directory_gets_the_white_level_of_training():
    for name, value in {"train/a_1": 4095, "train/b_2": 4095, "val/a_3": 819, "val/b_4": 819}.items():
        write_images(f"{name}.png")
        Image.fromarray(np.full((4, 4), value, "uint16")).save(f"photos/{name}.png")
    assert (load_folder("photos/val", label_pattern=PATTERN).images == 51).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label_pattern": "(cat"}, r"not a valid regular expression: missing \)"),
        ({"label_pattern": r".+_\d+"}, "needs a capture group"),
        ({"label_pattern": ""}, "needs a capture group"),
        ({"label_pattern": b"(.)"}, "label_pattern.*a regular expression"),
        ({"label_pattern": r"(.+)-\d+"}, "captures no class .* cat_1.png, cat_2.png, dog_1.png"),
        ({"label_pattern": "(x*)"}, "captures no class"),
        ({"label_pattern": "(_)"}, "only the class '_'"),
        ({"label_pattern": "(.+)"}, "another class for each image"),
        ({"label_pattern": PATTERN, "labels": Path("labels.csv")}, "cannot be combined with labels.csv"),
        ({"label_pattern": PATTERN, "label_column": "label"}, "needs a CSV file"),
    ],
)
def test_invalid_pattern_raises(arguments, message):
    write_images("cat_1.png", "cat_2.png", "dog_1.png")
    for load in load_folder, loading.load_data:
        with pytest.raises(ValueError, match=message):
            load(Path("photos"), None, **arguments)


@pytest.mark.parametrize(
    ("path", "message"),
    [(None, "need DATA"), ("data.npz", "cannot be combined"), ("empty", "no images"), ("photos", "none to train on")],
)
def test_pattern_without_training_images_raises(path, message):
    Path("data.npz").touch()
    Path("empty").mkdir()
    write_images("test/cat_1.png")
    with pytest.raises(ValueError, match=message):
        loading.load_data(path and Path(path), None, label_pattern=PATTERN)
