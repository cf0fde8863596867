"""Wrote format-2/codec-5.tar: every method of that codec, and every type of float."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import trajstore
from tests.support import golden

TYPES = ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
rng, truth = np.random.default_rng(0), {}
start = rng.normal(size=(24, 48)) * (rng.random((24, 48)) < 0.9)
speed = 1e-2 * rng.normal(size=start.shape) * rng.lognormal(size=48) * rng.lognormal(size=(24, 1))
for group, tolerance in (("exact", None), ("bounded", 1e-2)):
    with trajstore.Trajectory("format-2/codec-5.tar", "a", group, tolerance=tolerance) as run:
        for time in range(3):
            values = start + speed * (time + rng.normal(size=start.shape) / 9) * (start != 0)
            frame = {np.dtype(kind).name: values.astype(kind) for kind in TYPES}
            frame["noise"] = rng.integers(2**32, size=64, dtype="u4").view("f4")
            frame["outlier"] = values.astype("f2") * np.where(start > 2.5, 9, 1).astype("f2")
            frame["two chunks"] = np.zeros((400, 333), "f4")
            frame["two chunks"][390:, :20] = values[:10, :20]
            run.append(frame)
            stored = run[-1] if tolerance else frame
            truth[f"{group}/{time}"] = golden.bits(stored.values())
Path("format-2/codec-5.json").write_text(json.dumps(truth, indent=1) + "\n")
