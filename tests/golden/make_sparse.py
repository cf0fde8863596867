"""Wrote sparse-3/: sparse chunks and trends of codec 5, and weights that were cast."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np

import trajstore
from tests.support import arrays, golden

os.mkdir("sparse-3")
path, shapes, truth = "sparse-3/run.tar", {"w": (100, 80)}, {}
rows = np.zeros((3, 400, 333), "f4")
rows[1:, 398, :50], rows[2, 3, 7] = np.linspace(1, 2, 50), -1
others = {
    np.dtype(kind).name: arrays.post_training(3, 1, {"w": (60, 50)}, rate, kind)
    for kind, rate in (("f2", 1e-7), (ml_dtypes.float8_e4m3fn, 3e-5), (ml_dtypes.float8_e5m2, 3e-5))
}
GROUPS = {
    "sparse": (arrays.post_training(3, 0, shapes, 1e-6, "f4"), {"dtype": "bfloat16"}),
    "types": (
        [{k: v[i]["w"] for k, v in others.items()} | {"rows": rows[i]} for i in range(3)],
        {},
    ),
    "trend": (arrays.post_training(3, 0, shapes, 1e-4), {}),
    "bounded": (arrays.post_training(5, 0, {"w": (200, 160)}, 3e-3, "f4"), {"tolerance": 5e-2}),
}
for group, (frames, options) in GROUPS.items():
    arrays.write(path, frames, "a", group=group, **options)
    for frame in trajstore.Trajectory(path, group=group):
        truth[f"{group}/{frame.label}"] = golden.bits(frame.values())
Path("sparse-3/run.json").write_text(json.dumps(truth, indent=1) + "\n")
