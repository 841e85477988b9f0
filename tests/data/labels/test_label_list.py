import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from keras_tricks.data import DataWarning, load_folder, loading

pytestmark = pytest.mark.any_backend
PET_HEADER = "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n#All images with 1st letter as captial are cats\n"
PET_ROWS = "".join(
    f"{name}_{number} {values}\n"
    for name, values in {"Bengal": "6 1 2", "basset_hound": "4 2 2", "pug": "26 2 19"}.items()
    for number in (1, 10)
)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(directory, names):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("L", (4, 4)).save(Path(directory, name))


def load_list(text, **arguments):
    Path("list.txt").write_text(text)
    result = load_folder("pets/images", labels="list.txt", cache=False, **arguments)
    return {path.name: result.class_names[label] for path, label in zip(result.paths, result.labels, strict=True)}


@pytest.fixture
def pets():
    stems = [row.split()[0] for row in PET_ROWS.splitlines()]
    write_images("pets/images", [f"{stem}.jpg" for stem in stems])
    write_images("pets/annotations/trimaps", [f"{stem}.png" for stem in stems])


@pytest.mark.parametrize(
    "template",
    [
        "a.png {}\nb  c.png {}\n#1, d.png {}",
        "a.png   {}\r\n\r\n  b  c.png\t{}  \r\n#1, d.png \t {}\r\n",
        "a.png\t\t\t{}\nb  c.png\t\t{}\n#1, d.png\t{}\n",
        "path label\na.png {}\nb  c.png {}\n#1, d.png {}\n",
        "Pet photos\n\nfile breed\na.png {}\nb  c.png {}\n#1, d.png {}\n",
        "# Version 2, of May\na.png {} # checked\n# e.png 7\n#e.png 7\nb  c.png {}\n#1, d.png {}\n",
        "a {}\nb  c {}\nmissing 1 2 3\n#1, d {}\n",
        "{} a.png\n{} b  c.png\n{} #1, d.png\n",
        '"a.png" "{}"\n"b  c.png" "{}"\n"#1, d.png" "{}"\n',
        "a.png {} train\nb  c.png {} train\n#1, d.png {} val\ne.png cat test\n",
        "a.png {}\nb  c.png {}\n#1, d.png {}\ne.png\n",
    ],
)
@pytest.mark.parametrize("labels", [("0", "1", "0"), ("cat", "great dane", "tench, Tinca tinca")])
@pytest.mark.filterwarnings("ignore:.*to the test split")
def test_list_gives_each_image_its_class(template, labels):
    names = ["a.png", "b  c.png", "#1, d.png"]
    write_images("pets/images", [*names, "e.png"])
    assert load_list(template.format(*labels)) == dict(zip(names, labels, strict=True))


def test_header_with_one_class_column_joins_its_words(pets):
    assert set(load_list("file label\npug_1 small dog\nBengal_1 wild cat\n").values()) == {"small dog", "wild cat"}


def test_comment_header_names_the_columns(pets):
    assert set(load_list(PET_HEADER + PET_ROWS).values()) == {"6", "4", "26"}
    assert set(load_list(PET_HEADER + PET_ROWS, label_column="species").values()) == {"1", "2"}


def test_unnamed_column_is_selected_by_number_or_by_the_file_names(pets):
    with pytest.warns(DataWarning, match="Column 2 is used as the class"):
        assert set(load_list(PET_ROWS).values()) == {"6", "4", "26"}
    assert set(load_list(PET_ROWS, label_column="3").values()) == {"1", "2"}
    assert len(set(load_folder("pets/images", labels="list.txt", label_column="3", group_column="2").groups)) == 3


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (re.sub(r" \d+ ", " ", PET_ROWS), {}, r"--label-column .*: 2 \(2 distinct, such as '1' and '2'\), 3 \("),
        (PET_ROWS, {"label_column": "7"}, r"one of \['2', '3', '4'\].*Received: '7'"),
        ("pug_1 1\npug_10 1 2\n", {}, "2 values in line 1 and 3 in line 2"),
        ("path label owner\npug_1 pug ann\npug_10 black pug bob\n", {}, "quote the values"),
        ("pug_1\npug_10\n", {}, "no column of classes"),
        ("x.jpg 0\ny.jpg 1\n", {}, "no column names files"),
    ],
)
def test_ambiguous_list_raises(pets, text, arguments, message):
    with pytest.raises(ValueError, match=message):
        load_list(text, **arguments)


@pytest.mark.parametrize("directory", ["pets", "pets/images"])
def test_directory_without_classes_suggests_a_working_command(pets, directory):
    with pytest.raises(ValueError, match="suggest 3 classes") as error:
        loading.load_data(Path(directory), None)
    *command, path, option, pattern = shlex.split(str(error.value).split("`")[1])
    assert (command, option) == (["keras-tricks", "train"], "--label-pattern")
    assert loading.load_data(Path(path), None, label_pattern=pattern).class_names == ["Bengal", "basset_hound", "pug"]


def test_pattern_skips_the_masks_beside_the_images(pets):
    result = load_folder("pets", label_pattern=r"(.+)_\d+")
    assert ({path.suffix for path in result.paths}, list(result.skipped)) == ({".jpg"}, [Path("pets/annotations")])
