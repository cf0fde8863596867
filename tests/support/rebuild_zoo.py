"""Rebuilds what zoo.py logged, with none of its code, and prints what came of each as JSON."""

import importlib
import json
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import trajstore


def check(archive):
    truth = np.load(archive.with_suffix(".npz"), allow_pickle=True)
    x, y = truth["x"], truth["y"]
    if x.dtype == object:
        x = importlib.import_module("tensorflow").constant(x)
    with trajstore.Trajectory(archive) as run:
        assert run.frames == ["0", "1", "2"], run.frames
        for i, array in enumerate(run.get_weights()):
            np.testing.assert_array_equal(array, truth[f"weight/{i}"])
        assert run.diff("0", "1").changed > 0
        try:
            run.load()
            refusal = None
        except trajstore.TrajstoreError as error:
            refusal = str(error)
        models = set()
        for frame, model in run.replay(["1", "2"], safe_mode=refusal is None):
            models.add(id(model))
            np.testing.assert_array_equal(
                model.predict(x, verbose=0), truth[f"predicted/{frame.label}"]
            )
        assert len(models) == 1
        np.testing.assert_allclose(model.evaluate(x, y, verbose=0), truth["scores"], rtol=1e-6)
    return {"refusal": refusal}


warnings.simplefilter("error", trajstore.errors.TrajstoreWarning)
results = {}
for archive in sorted(Path(sys.argv[1]).glob("*.tar")):
    try:
        results[archive.stem] = check(archive)
    except Exception:
        results[archive.stem] = {"error": traceback.format_exc()}
print(json.dumps(results))
