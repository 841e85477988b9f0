import gc
import os
import signal

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["MPLBACKEND"] = "agg"
# The models are tiny and the workers fill every core, so threads and XLA's optimizations only add overhead.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")

import keras
import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from tests.support.arrays import create_random_images

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    if config.option.markexpr != "pretrained":  # No other test may depend on downloads or on cached weights.
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs would ignore Ctrl-C.


def pytest_collection_finish():
    """Tracing allocates many objects, and each garbage collection would traverse all of TensorFlow's again."""
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("any_backend") and keras.backend.backend() != "tensorflow":
        pytest.skip("does not depend on the backend")


@pytest.fixture(scope="module", autouse=True)
def _collect_garbage():
    """Free a module's traced functions, and exclude the surviving objects from later collections."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _disable_tf_data_autotuning():
    """Closing an autotuned iterator can block for up to a minute. Keras ends every input pipeline with `prefetch`."""
    if keras.backend.backend() != "tensorflow":
        yield
        return
    import tensorflow as tf

    options, prefetch = tf.data.Options(), tf.data.Dataset.prefetch
    options.autotune.enabled = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tf.data.Dataset, "prefetch", lambda *args, **kwargs: prefetch(*args, **kwargs).with_options(options)
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_TRICKS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("KERAS_TRICKS_CACHE_GB", raising=False)
        yield


@pytest.fixture
def images():
    """Eight uint8 RGB images that are not square."""
    return create_random_images((8, 12, 16, 3))


@pytest.fixture(scope="session")
def stripes():
    """120 RGB images with horizontal (class 0) or vertical (class 1) stripes, learnable in a few steps."""
    y = np.arange(120) % 2
    horizontal = np.broadcast_to((np.arange(12) // 2 % 2 * 160)[:, None, None], (12, 12, 3))
    x = (
        np.stack([horizontal.swapaxes(0, 1) if label else horizontal for label in y])
        + create_random_images((120, 12, 12, 3)) // 3
    )
    return x.astype("uint8"), y


@pytest.fixture(scope="session")
def write_image_directory(stripes):
    """A function that writes a subset of `stripes` as PNG files, with one subdirectory per class."""

    def write(root, class_names=("flat", "standing"), subset=slice(None)):
        for index, (image, label) in enumerate(zip(stripes[0][subset], stripes[1][subset], strict=True)):
            (root / class_names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / class_names[label] / f"{index:03}.png")
        return root

    return write


@pytest.fixture
def predicted_counts(monkeypatch):
    """The size of each batch whose features a backbone computes."""
    from keras_tricks.finetune.features import FeatureExtractor

    counts, predict = [], FeatureExtractor._predict_batch
    monkeypatch.setattr(
        FeatureExtractor, "_predict_batch", lambda self, images: counts.append(len(images)) or predict(self, images)
    )
    return counts
