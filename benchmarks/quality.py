"""What each tolerance does to a model, on data that it was not trained on."""

from collections.abc import Iterator

import keras
import numpy as np

import trajstore
from benchmarks import workloads
from benchmarks.common import Setup, Table


def measure(setup: Setup) -> Iterator[Table]:
    table = Table("quality", "Held-out scores: the largest change over all frames", plotted=False)
    for name in setup.names if setup.quick else ("mlp", "cnn", "transformer"):
        keras.utils.set_random_seed(setup.seed)
        model, optimizer, (x, y), _, steps = workloads.WORKLOADS[name]()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, metrics=["accuracy"])
        rows, batch = np.random.permutation(len(x)), 16 if name == "transformer" else 64
        held_out = rows[: 200 if name == "transformer" else 1000]
        train = rows[1000:][: batch * (2 if setup.quick else steps)]
        paths = {t: setup.scratch / f"{name}-{t}.tar" for t in (None, 1e-4, 1e-3, 1e-2)}
        loggers = [trajstore.Logger(path, tolerance=t) for t, path in paths.items()]
        model.fit(x[train], y[train], batch, 2 if setup.quick else 8, verbose=0, callbacks=loggers)
        scores = {}
        for tolerance, path in paths.items():
            with trajstore.Trajectory(path) as run:
                replayed = run[1:].replay(model=model)
                found = [m.evaluate(x[held_out], y[held_out], 200, verbose=0) for _, m in replayed]
            scores[tolerance] = np.array(found) * [1, 100]
        for i, column in enumerate((f"{name} loss", f"{name} accuracy %")):
            table.add("the last frame's score", column, scores[None][-1, i])
            for tolerance in (1e-4, 1e-3, 1e-2):
                change = np.abs(scores[tolerance] - scores[None])[:, i].max()
                table.add(f"tolerance {tolerance:.0e}", column, change)
    yield table
