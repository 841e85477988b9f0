"""Locking, overwriting, resuming and stored paths. Training is stubbed, and everything around it is real."""

import csv
import errno
import io
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from keras_tricks import data, recipes
from keras_tricks._core import console
from keras_tricks.data import loading
from keras_tricks.diagnostics import reporting
from keras_tricks.recipes import run_directory, splitting
from keras_tricks.recipes.run_directory import RUN_FILES
from keras_tricks.resume import OtherRunError
from tests.support.processes import ROOT
from tests.support.recipes import StubTraining, read_metadata, run_command

pytestmark = pytest.mark.any_backend
STATE_DIRECTORY = Path("out/.keras-tricks-unfinished")
render_page = reporting.render_page


@pytest.fixture(autouse=True)
def stub(tmp_path, monkeypatch, write_image_directory):
    monkeypatch.chdir(tmp_path)
    write_image_directory(Path("photos/train"), subset=slice(8))
    write_image_directory(Path("photos/val"), subset=slice(8, 12))
    monkeypatch.setattr(reporting, "render_page", lambda contents: contents.title)
    return StubTraining(monkeypatch)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def write_unfinished_run(stub, arguments="train photos --out out"):
    stub.finished = False
    assert run_command(arguments) == 130
    stub.finished = True


def train_on_arrays(stripes, **arguments):
    x, y = stripes
    return recipes.train(x[:8], y[:8], validation_data=(x[8:12], y[8:12]), verbose=False, **arguments)


def create_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def test_finished_run_is_kept_until_its_replacement_is_finished(stub, capsys):
    assert run_command("train photos --out out") == 0
    original = read_files("out")
    write_unfinished_run(stub, "train photos --out out --overwrite")
    assert "out keeps its finished run" in capsys.readouterr().err
    assert (read_files("out"), read_metadata(STATE_DIRECTORY / "run")["finished"]) == (original, False)

    for error, status in (KeyboardInterrupt(), 130), (ValueError("diverged"), 1):
        stub.hooks.append(create_failing_function(error))
        assert (run_command("train photos --out out --overwrite"), read_files("out")) == (status, original)
    assert (run_command("train photos --out out"), read_files("out")) == (1, original)

    assert run_command("train photos --out out --overwrite") == 0
    assert sorted(os.listdir("out")) == sorted(RUN_FILES)
    assert read_files("out")["model.keras"] != original["model.keras"]


def test_save_never_replaces_a_finished_run_with_an_unfinished_one(stub, stripes):
    original = read_files(train_on_arrays(stripes).save("out"))
    stub.finished = False
    with pytest.raises(recipes.Interrupted) as interrupted:
        train_on_arrays(stripes)
    with pytest.raises(FileExistsError, match="this run is unfinished"):
        interrupted.value.run.save("out", overwrite=True)
    assert read_files("out") == original


@pytest.mark.parametrize("is_killed", [False, True])
def test_failure_at_any_rename_leaves_the_previous_run_complete(stripes, monkeypatch, is_killed):
    original, replacement = read_files(train_on_arrays(stripes).save("out")), train_on_arrays(stripes)
    rename = Path.replace
    for failing_index in range(2 * len(RUN_FILES)):

        def rename_or_fail(source, destination, indices=itertools.count(), failing_index=failing_index):  # noqa: B008
            if next(indices) == failing_index:
                shutil.copytree("out", f"killed-{failing_index}")  # The files that a kill at this point leaves.
                raise KeyboardInterrupt
            return rename(source, destination)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", rename_or_fail)
            with pytest.raises(KeyboardInterrupt):
                replacement.save("out", overwrite=True)
        directory = Path(f"killed-{failing_index}" if is_killed else "out")
        if is_killed:
            (directory / run_directory.LOCK_FILE).unlink()
            run_directory.recover_interrupted_write(directory)
        assert read_files(directory) == original


@pytest.mark.parametrize("stage", ["loading", "training", "saving"])
def test_directory_is_locked_from_loading_to_saving(stub, stripes, monkeypatch, capsys, stage):
    other_run, statuses = train_on_arrays(stripes), []

    def run_competing_commands():
        statuses.extend(run_command(f"{name} photos --out out --overwrite") for name in ("train", "tune"))
        with pytest.raises(OtherRunError, match="Another process"):
            other_run.save("out", overwrite=True)

    if stage == "training":
        stub.hooks.append(run_competing_commands)
    else:
        module, name = (loading, "load_data") if stage == "loading" else (reporting, "render_page")
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: run_competing_commands() or function(*args, **kwargs))
    assert run_command("train photos --out out") == 0
    assert statuses == [1, 1]
    assert capsys.readouterr().err.count("Another process is training in out.") == 2
    assert (read_metadata()["classes"], sorted(os.listdir("out"))) == (["flat", "standing"], sorted(RUN_FILES))


@pytest.mark.parametrize("recipe", [recipes.train, recipes.tune])
def test_resume_directory_is_locked_for_the_whole_call(stub, stripes, recipe):
    stub.hooks.append(lambda: recipe(*stripes, resume_directory="state"))
    with pytest.raises(OtherRunError, match="Another process"):
        train_on_arrays(stripes, resume_directory="state")


def write_label_csv():
    paths = sorted(Path("photos").rglob("*.png"))
    rows = [f"{path},{'ab'[i % 2]},{'ab'[i // 2 % 2]},{path.parts[1]}" for i, path in enumerate(paths)]
    Path("labels.csv").write_text("\n".join(["path,color,shape,phase", *rows]))


def test_concurrent_runs_without_out_get_separate_directories(stub, monkeypatch, capsys):
    write_label_csv()
    backbone = keras.Sequential([keras.Input((12, 12, 3)), keras.layers.Conv2D(2, 3)])
    backbone.save("backbone.keras")
    command = "train labels.csv --backbone backbone.keras --label-column"
    stub.hooks.append(lambda: run_command(f"{command} shape"))
    assert run_command(f"{command} color") == 0
    reported_directories = [
        line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("Wrote")
    ]
    assert reported_directories == ["runs/labels-2", "runs/labels"]
    assert read_files("runs/labels")["model.keras"] != read_files("runs/labels-2")["model.keras"]


@pytest.mark.parametrize(("column", "expected_image_count"), [("phase", 8), ("", 12)])
def test_split_column_selects_the_training_images(capsys, column, expected_image_count):
    write_label_csv()
    assert run_command("train labels.csv --label-column color --split-column", column) == 0
    assert f"Training on {expected_image_count} images" in capsys.readouterr().out


def test_label_pattern_labels_a_run_that_keeps_whole_images():
    for path in list(Path("photos").rglob("*.png")):
        path.rename(path.parents[1] / f"is_{path.parent.name}_{path.name}")
    assert run_command("train photos --out out --label-pattern", r"(.+)_\d+") == 0
    assert (read_metadata()["classes"], read_metadata()["preparation"]["fit"]) == (
        ["is_flat", "is_standing"],
        "stretch",
    )


def test_unfinished_run_is_found_after_a_gap_in_the_numbering(stub):
    write_unfinished_run(stub, "train photos --out runs/photos-3")
    assert run_command("train photos") == 0
    assert (os.listdir("runs"), read_metadata("runs/photos-3")["finished"]) == (["photos-3"], True)


@pytest.mark.parametrize("name", ["trials.csv", *RUN_FILES])
@pytest.mark.parametrize("has_resume_state", [False, True])
def test_user_file_is_not_replaced(capsys, name, has_resume_state):
    STATE_DIRECTORY.mkdir(parents=True)
    if has_resume_state:
        (STATE_DIRECTORY / "request.json").write_text("{}")
    Path("out", name).write_text("trial,dose\n1,20\n")
    assert run_command("tune photos --out out") == 1
    assert f"already holds {name}" in capsys.readouterr().err
    assert read_files("out") == {name: b"trial,dose\n1,20\n"}


def test_overwrite_replaces_only_a_run(stripes, capsys):
    assert run_command("train photos --out out") == 0
    Path("out/trials.csv").write_text("user data")
    assert run_command("tune photos --out out --overwrite") == 1
    assert run_command("train photos --out out --overwrite") == 0
    assert Path("out/trials.csv").read_text() == "user data"

    Path("site/report.html").mkdir(parents=True)
    assert run_command("train photos --out site --overwrite") == 1
    np.savez("sample.npz", x=stripes[0], y=stripes[1])
    assert run_command("train sample.npz --out . --overwrite") == 1
    assert "would replace its input" in capsys.readouterr().err


def test_file_created_during_training_and_the_new_run_are_both_kept(stub, capsys):
    stub.hooks.append(lambda: Path("out/history.csv").write_text("user data"))
    assert run_command("train photos --out out") == 1
    assert str(STATE_DIRECTORY / "run") in capsys.readouterr().err
    assert (read_files("out"), read_metadata(STATE_DIRECTORY / "run")["finished"]) == (
        {"history.csv": b"user data"},
        True,
    )


@pytest.fixture
def stored_runs(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/v1/runs/runs.tar.xz", tmp_path / "v1")


@pytest.mark.usefixtures("stored_runs")
def test_overwriting_a_tuned_run_removes_its_trials():
    assert run_command("train photos --out v1/tuned --overwrite") == 0
    assert sorted(os.listdir("v1/tuned")) == sorted(RUN_FILES)


@pytest.mark.parametrize(
    "contents",
    [
        "\npath,label\na.png,cat\n",
        " \n\nnotes",
        "path,label,probability\n",
        "path,label,probability,checked\na.png,cat,0.9000,yes\n",
        "path,label,probability\na.png,cat,0.9000\nb.png,dog,1\n",
        "path,label,probability\na.png,cat,0.9000\n\nnotes\n",
    ],
)
def test_predict_does_not_replace_a_user_csv(capsys, contents):
    Path("labels.csv").write_text(contents)
    assert run_command("predict out photos --csv labels.csv") == 1
    assert "holds no predictions" in capsys.readouterr().err
    assert Path("labels.csv").read_text() == contents


def test_unfinished_model_is_identified_wherever_it_is_used(stub, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(reporting, "render_page", render_page)
        write_unfinished_run(stub)
    assert "This model is unfinished" in Path("out/report.html").read_text()
    for arguments in (
        "predict out photos/val",
        "export out --out served/model.tflite",
        "train photos --backbone out --out first",
        "train photos --backbone out/model.keras --out second",
    ):
        capsys.readouterr()
        assert run_command(arguments) == 0
        assert capsys.readouterr().err.count("The model in out is unfinished") == 1, arguments
    assert read_metadata("first")["warnings"] == ["The backbone out is unfinished: its training was interrupted."]
    assert json.loads(Path("served/export.json").read_text())["finished"] is False


def swap_files(first, second):
    first, second = Path("photos", first), Path("photos", second)
    first.rename(second.with_name(f"moved-{first.name}"))
    second.rename(first.with_name(f"moved-{second.name}"))


@pytest.mark.parametrize(
    "modify",
    [
        lambda: swap_files("train/flat/000.png", "val/flat/000.png"),
        lambda: swap_files("val/flat/000.png", "val/standing/001.png"),
        lambda: Path("photos/train/flat/000.png").rename("photos/train/flat/001.png"),
        lambda: shutil.copytree("photos/val", "photos/test"),
    ],
    ids=["moved between splits", "relabeled", "renamed", "new split"],
)
def test_resuming_on_modified_files_is_rejected(stub, capsys, modify):
    write_unfinished_run(stub)
    modify()
    assert run_command("train photos --out out") == 1
    assert "holds a run on other data" in capsys.readouterr().err
    assert run_command("train photos --out out --overwrite") == 0


def test_resuming_does_not_depend_on_the_location_of_the_data(stub):
    write_unfinished_run(stub)
    seed = read_metadata()["settings"]["seed"]
    assert run_command(f"train {Path('photos').rename('moved').absolute()} --out out") == 0
    assert read_metadata()["settings"]["seed"] == seed


@pytest.mark.parametrize("recipe", [recipes.train, recipes.tune])
@pytest.mark.parametrize("modified", ["labels", "groups"])
def test_resuming_after_one_changed_value_is_rejected(stripes, monkeypatch, recipe, modified):
    monkeypatch.setattr(splitting, "log_data_summary", create_failing_function(InterruptedError()))
    arrays = {"labels": stripes[1].copy(), "groups": np.arange(120) // 2}
    for expected_error in InterruptedError, OtherRunError:
        with pytest.raises(expected_error):
            recipe(stripes[0], arrays["labels"], groups=arrays["groups"], resume_directory="state")
        arrays[modified][57] = 0


@pytest.mark.usefixtures("stored_runs")
@pytest.mark.parametrize("contents", [b"", b"[]", b"{}"])
@pytest.mark.parametrize(
    ("run", "name"),
    [
        *(("unfinished", name) for name in ("request.json", "plan.json", "round-1-member-1/state.npz")),
        *(("unfinished_search", name) for name in ("terms.json", "search/oracle.json", "search/trial_0/trial.json")),
        ("unfinished_search", "search/trial_0/model.keras"),
    ],
)
def test_damaged_state_prints_one_line_and_overwrite_clears_it(monkeypatch, capsys, run, name, contents):
    monkeypatch.chdir("v1")
    Path(run).rename("out")
    (STATE_DIRECTORY / name).write_bytes(contents)
    command = json.loads(Path("expected.json").read_text())[run]["command"] + " --out out"
    assert run_command(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{STATE_DIRECTORY / name} is damaged" in line
    assert "--overwrite" in line
    monkeypatch.setattr(splitting, "log_data_summary", create_failing_function(KeyboardInterrupt()))
    assert run_command(f"{command} --overwrite") == 130
    assert os.listdir(STATE_DIRECTORY) == ["request.json"]


@pytest.mark.usefixtures("stored_runs")
@pytest.mark.parametrize("damage", ["deflate stream", "shape", "empty"])
def test_damaged_sample_prints_one_line(capsys, damage):
    path = Path("v1/finished/sample.npz")
    if damage == "shape":
        np.savez(path, x=np.zeros(3))
    else:
        path.write_bytes(b"" if damage == "empty" else path.read_bytes()[:55] + b"\xff" * 99 + path.read_bytes()[154:])
    assert run_command("export v1/finished") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "sample.npz is damaged" in line


def test_full_disk_prints_one_line_with_the_directory(monkeypatch, capsys):
    monkeypatch.setattr(reporting, "render_page", create_failing_function(OSError(errno.ENOSPC, "write failed")))
    assert run_command("train photos --out out") == 1
    assert capsys.readouterr().err == f"keras-tricks: error: {os.strerror(errno.ENOSPC)}: out\n"


@pytest.mark.parametrize("form", ["directory", "labels", "csv"])
def test_stored_files_have_no_absolute_path(stub, tmp_path, monkeypatch, form):
    monkeypatch.setattr(reporting, "render_page", render_page)
    shutil.copy("photos/train/flat/000.png", "photos/val/standing/copy.png")
    Path("photos/train/flat/broken.png").write_text("not an image")
    rows = [f"{path},{path.parent.name},{path.parts[-3]}" for path in sorted((tmp_path / "photos").rglob("*.png"))]
    table = tmp_path / ("photos/labels.csv" if form == "csv" else "labels.csv")
    table.write_text("\n".join(["path,label,split", *rows, f"{tmp_path}/photos/unlabeled.png,,train", "Total,14,"]))
    keras.Sequential([keras.Input((12, 12, 3)), keras.layers.Conv2D(2, 3)]).save("backbone.keras")
    source = {"directory": f"{tmp_path}/photos", "labels": f"{tmp_path}/photos --labels {table}", "csv": table}[form]
    write_unfinished_run(stub, f"train {source} --backbone {tmp_path}/backbone.keras --out out")
    for path in filter(Path.is_file, Path("out").rglob("*")):
        assert tmp_path.name.encode() not in path.read_bytes(), path
    assert "train/flat/broken.png" in read_metadata()["skipped"]
    assert "val/standing/copy.png = train/flat/000.png" in Path("out/report.html").read_text()


def test_run_stores_the_preparation_and_relative_paths_of_load_folder(tmp_path):
    for path in Path("photos").rglob("*.png"):
        Image.open(path).crop((0, 0, 12, 6)).save(path)
    shutil.copy("photos/train/flat/000.png", "photos/val/flat/copy.png")
    train, validation = (data.load_folder(tmp_path / "photos" / name, 12, fit="pad") for name in ("train", "val"))
    with pytest.warns(data.DataWarning, match=r": val/flat/copy\.png = train/flat/000\.png"):
        run = recipes.train(
            train.images,
            train.labels,
            validation_data=(validation.images, validation.labels),
            files={"train": train.files, "validation": validation.files},
        )
    metadata = read_metadata(run.save("out"))
    assert metadata["settings"]["fit"] == metadata["preparation"]["fit"] == "pad"


def test_output_in_cp1252(monkeypatch):
    for split in "train", "val":
        Path("photos", split, "flat").rename(Path("photos", split, "猫"))

    def capture_stdout(function):
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        assert not function()
        return stream.buffer.getvalue()

    assert rb"'\u732b' 4" in capture_stdout(lambda: run_command("train photos --out 输出"))
    table = capture_stdout(lambda: run_command("predict 输出 photos/val --all")).decode("utf-8")
    header, *rows = csv.reader(table.splitlines())
    assert header[3:] == ["standing", "猫"]
    assert sorted(Path(row[0]) for row in rows) == sorted(Path("photos/val").rglob("*.png"))
    assert capture_stdout(lambda: console.log_info("猫 é")).strip() == rb"\u732b " + b"\xe9"
    assert capture_stdout(lambda: print(console.format_table(["class"], [["猫"]]))).split() == [
        b"class",
        b"-" * 6,
        rb"\u732b",
    ]
