"""The tolerance that `convert` chooses from one set of data, and how it holds on another."""

import time
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import trajstore
from benchmarks import workloads
from benchmarks.common import Setup, Table, size_of

WITHIN = 0.002


def measure(setup: Setup) -> Iterator[Table]:
    table = Table("tolerance", f"convert(score=accuracy, within={WITHIN})", plotted=False)
    for name in setup.names if setup.quick else ("mlp", "cnn", "transformer"):
        for row, value in _figures(setup, name).items():
            table.add(row, name, value)
    yield table


def _figures(setup: Setup, name: str) -> dict[str, float]:
    keras.utils.set_random_seed(setup.seed)
    model, optimizer, (x, y), frames, steps = workloads.WORKLOADS[name]()
    frames, steps = (4, 3) if setup.quick else (frames, steps)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch, count = (16, 200) if name == "transformer" else (64, 1000)
    choosing, held_out, training = np.split(np.random.permutation(len(x)), [count, 2 * count])
    source, out = (setup.scratch / f"{name}{end}.tar" for end in ("", "-chosen"))
    with trajstore.Trajectory(source, "w") as run:
        for _ in range(frames):
            for rows in np.random.choice(training, (steps, batch)):
                model.train_on_batch(x[rows], y[rows])
            run.append(model)
    calls = 0

    def accuracy(frame: trajstore.Frame, rows: np.ndarray) -> float:
        model.set_weights(list(frame.values()))
        return float(np.mean(model.predict_on_batch(x[rows]).argmax(-1) == y[rows]))

    def score(frame: trajstore.Frame) -> float:
        nonlocal calls
        calls += 1
        return accuracy(frame, choosing)

    def points(path: Path) -> np.ndarray:
        with trajstore.Trajectory(path) as run:
            return 100 * np.array([[accuracy(f, choosing), accuracy(f, held_out)] for f in run])

    before, start = points(source), time.perf_counter()
    report = trajstore.convert(source, out, score=score, within=WITHIN)
    seconds = time.perf_counter() - start
    moves = np.abs(points(out) - before).max(axis=0).round(9)
    raw = frames * sum(one.nbytes for one in model.get_weights())
    return {
        "held-out accuracy of the last frame, %": before[-1, 1],
        "tolerance chosen": report.tolerance or 0,
        "times smaller than raw, lossless": raw / size_of(source),
        "times smaller than raw, as chosen": raw / size_of(out),
        "largest move in accuracy, on the data that chose (points)": moves[0],
        "largest move in accuracy, on held-out data (points)": moves[1],
        "trials": report.trials,
        "scores for each frame": calls / frames,
        "seconds": seconds,
    }
