import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import trajstore
from tests.support import arrays, training
from trajstore._frameworks.keras import rebuild
from trajstore.errors import UsageError, UsageTypeError


@pytest.mark.parametrize("executor", [None, "threads"])
def test_results_come_in_order_and_nothing_is_decoded_twice(path, executor, decoded):
    frames = arrays.write(path, arrays.drifting(23), keyframe_interval=5)
    order = [22, 3, 9, 3, 0, *range(10, 20)]
    found = trajstore.Trajectory(path).map(lambda frame: frame["kernel"], order, executor=executor)
    arrays.assert_same_list(found, [frames[i]["kernel"] for i in order])
    assert set(Counter(decoded).values()) == {1}


@pytest.mark.parametrize("interval", [2, 32])
def test_each_worker_builds_one_model(path, keras, interval, decoded):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(99), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    training.fit(model, trajstore.Logger(path, keyframe_interval=interval), epochs=7)
    run, both = trajstore.Trajectory(path), threading.Barrier(2, timeout=60)
    expected = [np.array(model(training.X)) for _, model in run.replay(model=model)]
    decoded.clear()

    def predict(frame, model):
        both.wait()  # even one chain of deltas keeps two workers busy
        return np.array(model(training.X))

    with (
        ThreadPoolExecutor(2) as pool,
        mock.patch.object(rebuild, "build", wraps=rebuild.build) as build,
    ):
        arrays.assert_same_list(run.map(predict, executor=pool, with_model=True), expected)
    assert build.call_count == 2 and set(Counter(decoded).values()) == {1}


def test_processes_take_closures_and_a_writers_frames(path):
    offset = 10
    with trajstore.Trajectory(path, "w", keyframe_interval=2) as run:
        for i in range(7):
            run.append({"n": i})
        found = run.map(lambda frame: (frame["n"] + offset, os.getpid()), executor="processes")
    assert [n for n, _ in found] == list(range(10, 17)) and os.getpid() not in dict(found).values()


@pytest.mark.full
def test_models_in_other_processes(path, keras):
    seen = training.fit(training.small_model(keras), trajstore.Logger(path))
    run = trajstore.Trajectory(path)[1:]
    found = run.map(lambda _, model: model.get_weights(), executor="processes", with_model=True)
    for weights, expected in zip(found, seen, strict=True):
        arrays.assert_same_list(weights, expected)


def test_errors_come_back_as_they_are(path):
    arrays.write(path, [{"n": i} for i in range(5)], keyframe_interval=2)
    run, lock = trajstore.Trajectory(path), threading.Lock()
    with pytest.raises(ZeroDivisionError):
        run.map(lambda frame: 1 / (3 - int(frame["n"])), executor="threads")
    with pytest.raises(UsageError, match="'threads', 'processes', 'ray'"):
        run.map(len, executor="gpu")
    with pytest.raises(UsageTypeError, match="cannot be sent to another process"):
        run.map(lambda _: lock, executor="processes")
    assert run.map(len, [], executor="threads") == []
