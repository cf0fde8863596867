"""Wrote format-2/: the archives of features-1/ in format 2, and one with trees in its index."""

import json
import os
from pathlib import Path

import trajstore
from tests.support import golden

os.mkdir("format-2")
for name in ("resume.tar", "history.tar"):
    trajstore.recover(f"features-1/{name}", f"format-2/{name}")
for i in range(20):
    with trajstore.Trajectory("format-2/groups.tar", "a", f"g{i}", parity=i == 19) as run:
        run.append({"n": i})
        run.append({"n": -i}, "other")
        run.tag("best", 0)
Path("format-2/truth.json").write_text(json.dumps(golden.contents("format-2/groups.tar", "g0")))
