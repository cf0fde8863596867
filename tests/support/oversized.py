"""Loads honest archives, and some whose config was enlarged: python oversized.py KERAS FOLDER."""

import importlib
import json
import resource
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import trajstore
from trajstore._frameworks.keras import budget, describe
from trajstore._frameworks.registry import to_array

keras = importlib.import_module(sys.argv[1])
layers, path = keras.layers, Path(sys.argv[2], "run.tar")


def chain(*steps):
    return keras.Sequential([keras.Input((77,)), *steps])


def write(model, old="", new=""):
    real = describe._config

    def changed(*given):
        return json.loads(json.dumps(real(*given)).replace(old, new))

    with mock.patch.object(describe, "_config", changed), trajstore.Trajectory(path, "w") as run:
        run.append(model)
    return trajstore.Trajectory(path)


def assert_loads(model):
    x = np.ones((1, 77), "float32")
    loaded = write(model).load()
    np.testing.assert_array_equal(to_array(loaded(x)), to_array(model(x)))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


assert_loads(chain(layers.Dense(33), layers.Dropout(0.5)))
before = peak()
for model, old, new in (
    (chain(layers.Dense(33)), '"units": 33', '"units": 3000000'),
    (chain(chain(layers.Dense(33))), '"units": 33', '"units": 3000000'),
    (chain(layers.Embedding(33, 2)), '"input_dim": 33', '"input_dim": 100000000'),
    (chain(layers.Reshape((7, 11)), layers.LSTM(33)), '"units": 33', '"units": 7000'),
    (chain(layers.Dense(33)), "null, 77]", "null, 7000000]"),
    (chain(layers.Normalization(mean=0.0, variance=1.0)), "null, 77]", "null, 200000000]"),
):
    run = write(model, old, new)
    for load in (run.load, lambda run=run: list(run.replay())):
        with pytest.raises(trajstore.errors.ModelError, match=r"frame '0'.* asks for at least"):
            load()
assert peak() - before < 200e6

model = chain(layers.Dense(1))
model.compile("sgd", "mse", metrics=[keras.metrics.MeanIoU(2)])
serialize = keras.utils.serialize_keras_object
with mock.patch.object(
    keras.utils,
    "serialize_keras_object",
    lambda x: json.loads(json.dumps(serialize(x)).replace('_classes": 2', '_classes": 15000')),
):
    run = write(model)
with pytest.warns(trajstore.errors.TrajstoreWarning, match="not compiled.* asks for at least"):
    run.load()

# Neither another thread nor later code is held to a budget.
made = []
with budget.enforced(budget.Budget(0, 0), keras, {}):
    thread = threading.Thread(target=lambda: made.append(chain(layers.Dense(3))))
    thread.start()
    thread.join()
assert made and chain(layers.Dense(3)).weights

# What needs more than is stored must fit without the spare, which only hides small models.
warnings.simplefilter("error", trajstore.errors.TrajstoreWarning)
budget.SPARE = 0
shared, x = layers.Dense(77), keras.Input((77,))
assert_loads(keras.Model(x, layers.Add()([chain(shared)(x) for _ in range(6)])))
if sys.argv[1] == "keras":
    for change in ("int8", "int4", "float8", "lora"):
        model = chain(layers.Dense(64))
        model.layers[0].enable_lora(8) if change == "lora" else model.quantize(change)
        assert_loads(model)
