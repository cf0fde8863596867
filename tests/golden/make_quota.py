"""Wrote quota-3/: an archive in stretches, whose frames are exact, faded, copied or dropped."""

import json
import os
from pathlib import Path

import trajstore
from tests.support import golden, quotas

os.mkdir("quota-3")
frames, path = quotas.walk(60, size=1500), "quota-3/run.tar"
with trajstore.Trajectory(path, "w", max_size="330kB") as run:
    quotas.append(run, frames[:20])
    run.tag("best", run.at("17"))
    quotas.append(run, frames, 20)
trajstore.prune(path, every=3)
trajstore.convert(path, "quota-3/one-file.tar", tolerance=0.01)
truth = {name: golden.contents(f"quota-3/{name}") for name in ("run.tar", "one-file.tar")}
Path("quota-3/truth.json").write_text(json.dumps(truth))
