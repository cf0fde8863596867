"""`map`: evaluating every frame of a run, on each kind of executor."""

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

import trajstore
from benchmarks.common import Setup, Table, seconds
from tests.support import cluster

# Or one evaluation would use every core already, and there would be nothing to compare.
_ONE_CORE = dict.fromkeys(
    ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    "1",
)


def measure(setup: Setup) -> Iterator[Table]:
    """In a process of its own, since TensorFlow fixes its threads when it starts."""
    table = Table("map", "Seconds for `map` over a run, each worker on one core", plotted=False)
    if setup.quick:
        return
    with mock.patch.dict(os.environ, _ONE_CORE, TRAJSTORE_THREADS="1"), _processes(1) as pool:
        for row, column, value in pool.submit(_measure, setup).result():
            table.add(row, column, value)
    yield table


def _processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _measure(setup: Setup) -> list[tuple[str, str, float]]:
    import keras

    from benchmarks import workloads

    keras.utils.set_random_seed(setup.seed)
    model, optimizer, (x, y), *_ = workloads.cnn()
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    path, cores = setup.scratch / "run.tar", os.cpu_count() or 1
    logger = trajstore.Logger(path, when="post_batch")
    model.fit(x[: 127 * 32], y[: 127 * 32], verbose=0, callbacks=[logger])
    run = trajstore.Trajectory(path)
    jobs = {
        "evaluate": {"fn": functools.partial(_loss, x[:2000], y[:2000]), "with_model": True},
        "singular values": {"fn": _singular_values},
    }
    found = []

    def time(row: str, executor: Any) -> None:
        for column, job in jobs.items():
            call = functools.partial(run.map, **job, executor=executor, progress=False)
            found.append((row, f"{column}, first call", seconds(call)))
            found.append((row, f"{column}, again", seconds(call)))

    time("This thread", None)
    time("Threads", "threads")
    with _processes(cores) as pool:
        time("Processes", pool)
    with cluster.local_ray(cores):
        time("Ray", "ray")
    return found


def _loss(x: np.ndarray, y: np.ndarray, frame: trajstore.Frame, model: Any) -> float:
    return model.evaluate(x, y, batch_size=250, verbose=0)


def _singular_values(frame: trajstore.Frame) -> list[np.ndarray]:
    matrices = (array.reshape(-1, array.shape[-1]) for array in frame.values())
    return [np.linalg.svd(matrix.astype("f8"))[1] for matrix in matrices]
