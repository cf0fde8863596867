"""Wrote fit-2/: a fit that ended, and one that was stopped in the middle of an epoch."""

import contextlib
import json
import os
from pathlib import Path

import keras

from tests.support import golden

os.mkdir("fit-2")
with contextlib.suppress(KeyboardInterrupt):
    golden.two_fits(keras, "fit-2/run.tar", stop_at=10)
Path("fit-2/truth.json").write_text(json.dumps(golden.two_fits(keras, "unbroken.tar")[0]))
for leftover in Path().glob("unbroken.tar*"):
    leftover.unlink()
