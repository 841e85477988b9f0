"""Writes the validation indices that each splitter gives on images with near-duplicates. Run it at commit 7045b68.

An unfinished run or search stores only its seed, and must resume on these splits.
"""

import json
from pathlib import Path

import numpy as np

from keras_tricks.data import fit_folds, fold_indices, split_indices
from keras_tricks.recipes import sides

output_directory = Path(__file__).with_name("splits")
originals = np.random.default_rng(0).integers(0, 4, (30, 8, 8, 1), "uint8").repeat(2, axis=1).repeat(2, axis=2) * 60
x = np.concatenate([originals, originals[:10] + 9, originals[10:20, :, ::-1]])
y, groups = np.arange(50) % 2, np.arange(50) % 40
expected = {}
for suffix, own_groups in (("", None), (" with groups", groups)):
    whole = sides.Side(x, y, np.arange(50), groups=own_groups)
    folds_by_name = {
        **dict.fromkeys(("split", "split_indices"), (split_indices(x, y, 0.3, own_groups, 0),)),
        "fold_indices": fold_indices(x, y, 3, own_groups, 0),
        "fit_folds": fit_folds.draw({"x": x, "y": y}, 3, own_groups, 0),
        "recipe": [(kept.subset, held.subset) for kept, held in sides.folds_of(whole, 0, False, None)],
    }
    expected |= {name + suffix: [held.tolist() for _, held in folds] for name, folds in folds_by_name.items()}
output_directory.mkdir(exist_ok=True)
np.savez_compressed(output_directory / "data.npz", x=x, y=y, groups=groups)
(output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
