"""Wrote base-3/: two groups that stand on a base beside them, and share a tensor."""

import json
import os
from pathlib import Path

import trajstore
from tests.support import golden, tuning

os.mkdir("base-3")
weights = tuning.pretrained(size=400)
base, path = tuning.save(weights, "base-3/base.safetensors"), "base-3/run.tar"
for group in "ab":
    frames = tuning.tuned(weights, 5, dtype="bfloat16")
    with trajstore.Trajectory(path, "a", group, base=base, keyframe_interval=3) as run:
        for frame in frames[: 5 if group == "a" else 2]:
            run.append(frame)
Path("base-3/truth.json").write_text(json.dumps(golden.contents(path, "a")))
