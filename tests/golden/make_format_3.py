"""Wrote format-3/: three runs under one name, of which the first was brought back."""

import json
import os
from pathlib import Path

from tests.support import golden, plain_runs

os.mkdir("format-3")
path, runs = Path("format-3/runs.tar"), [plain_runs.parts(seed, 20) for seed in range(3)]
for seed in (0, 1, 2, 0):
    plain_runs.train(path, 2, runs[seed], resume=False, metadata={"seed": seed})
Path("format-3/truth.json").write_text(json.dumps(golden.contents(path)))
