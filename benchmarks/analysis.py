"""Questions put to a run: against NumPy on checkpoint files, and the doctor on healthy training."""

from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np

import trajstore
from benchmarks import workloads
from benchmarks.common import Frames, Setup, Table, seconds, write


def measure(setup: Setup) -> Iterator[Table]:
    times = Table("analysis", "Milliseconds for a whole run")
    found = Table("doctor", "The doctor's findings on healthy runs", plotted=False)
    for name in setup.names:
        frames = setup.frames(name)
        path, files = write(setup.scratch / f"{name}.tar", frames), _files(setup, frames)
        for row, work in _questions(path, files).items():
            times.add(row, name, 1e3 * seconds(work, 2))
        found.add("as plain arrays", name, len(trajstore.Trajectory(path).doctor()))
        for row, count in _diagnose_fit(setup, name).items():
            found.add(row, name, count)
    yield from (times, found)


def _questions(path: Path, files: list[Path]) -> dict[str, Callable[[], object]]:
    def run() -> trajstore.Trajectory:
        return trajstore.Trajectory(path)

    return {
        "norms and updates, NumPy on .npz files": lambda: _norms(files),
        "`stats()`": lambda: run().stats(),
        "`stats()` with distances": lambda: run().stats()["distance"],
        "`doctor()`": lambda: run().doctor(),
        "mean, NumPy on .npz files": lambda: _matrix(files).mean(0),
        "`average()`": lambda: run().average(),
        "PCA, NumPy in memory": lambda: _pca(files),
        "`pca()`": lambda: run().pca(progress=False),
    }


def _files(setup: Setup, frames: Frames) -> list[Path]:
    files = [setup.scratch / f"{i}.npz" for i in range(len(frames))]
    for file, frame in zip(files, frames, strict=True):
        np.savez(file, **frame)
    return files


def _norms(files: list[Path]) -> list[tuple[float, float]]:
    found, before = [], {}
    for file in files:
        now = dict(np.load(file))
        found += [(np.linalg.norm(a), np.linalg.norm(a - before.get(n, a))) for n, a in now.items()]
        before = now
    return found


def _matrix(files: list[Path]) -> np.ndarray:
    rows = ([array.ravel() for array in np.load(file).values()] for file in files)
    return np.stack([np.concatenate(row, dtype=np.float64) for row in rows])


def _pca(files: list[Path]) -> object:
    matrix = _matrix(files)
    matrix -= matrix.mean(0)
    return np.linalg.eigh(matrix @ matrix.T)


def _diagnose_fit(setup: Setup, name: str) -> dict[str, int]:
    """The workload through `fit`, so that the doctor knows its losses, steps and frozen layers."""
    keras.utils.set_random_seed(setup.seed)
    model, optimizer, (x, y), frames, steps = workloads.WORKLOADS[name]()
    frames, steps = (4, 3) if setup.quick else (frames, steps)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            rows = np.random.randint(0, len(x), 16 if name == "transformer" else 64)
            yield x[rows], y[rows]

    when, epochs, steps = (
        ("post_batch", 2, frames // 2) if steps == 1 else ("post_epoch", frames, steps)
    )
    paths = {"from the `Logger`": None, "from the `Logger`, `tolerance=1e-2`": 1e-2}
    loggers = {
        row: trajstore.Logger(
            setup.scratch / f"{name}-{tolerance}.tar", when=when, tolerance=tolerance
        )
        for row, tolerance in paths.items()
    }
    callbacks = list(loggers.values())
    model.fit(
        batches(),
        epochs=epochs,
        steps_per_epoch=steps,
        shuffle=False,
        verbose=0,
        callbacks=callbacks,
    )
    return {row: len(trajstore.Trajectory(one.filename).doctor()) for row, one in loggers.items()}
