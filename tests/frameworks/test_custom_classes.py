import sys
import tarfile
import textwrap
import threading

import keras
import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, fit, small_model
from trajstore._frameworks.keras import resolve
from trajstore.errors import ModelError, TrajstoreWarning

pytestmark = pytest.mark.usefixtures("keras")
SOURCE = """
    import keras

    def helper(x):
        return x * {factor}

    class Inner(keras.layers.Layer):
        def call(self, x):
            return helper(x)

    class Outer(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense, self.inner = keras.layers.Dense(1), Inner()

        def call(self, x):
            return self.inner(self.dense(x))
"""


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Imports a project's own file, which is gone afterwards."""

    def define(factor):
        module = type(sys)("my_layers")
        module.__file__ = str(tmp_path / "my_layers.py")
        monkeypatch.setitem(sys.modules, "my_layers", module)
        exec(textwrap.dedent(SOURCE.format(factor=factor)), vars(module))
        return module

    return define


@pytest.fixture
def logged(path, define):
    model = keras.Sequential([keras.Input((4,)), define(2).Outer()])
    model.compile("sgd", "mse")
    for _ in range(2):
        fit(model, trajstore.Logger(path), epochs=1)
    return model


@pytest.fixture
def no_unpickling(monkeypatch):
    monkeypatch.setattr(resolve, "_Unpickler", lambda *_: pytest.fail("unpickled"))


def test_each_class_is_pickled_once_nested_ones_too(path, logged):
    with tarfile.open(path) as archive:
        pickles = sorted(name for name in archive.getnames() if ".pkl" in name)
    assert pickles == [f"keras/vars/layer_class.pkl/{name}" for name in ("Inner", "Outer")]


def test_default_uses_imported_or_given_classes_and_never_unpickles(path, logged, no_unpickling):
    with trajstore.Trajectory(path) as run:
        np.testing.assert_array_equal(run.load()(X), logged(X))
        module = sys.modules.pop("my_layers")
        with pytest.raises(ModelError, match=r"'Outer'.*extra_classes.*safe_mode=False"):
            run.load()
        assert run.diff(0, -1).changed
        for given in ({"Outer": module.Outer}, [module.Outer]):
            np.testing.assert_array_equal(run.load(-1, given)(X), logged(X))
        with keras.utils.custom_object_scope({"Outer": module.Outer}):
            np.testing.assert_array_equal(run.load()(X), logged(X))


def test_class_from_a_file_that_is_gone_comes_from_the_archive(path, logged):
    del sys.modules["my_layers"]
    np.testing.assert_array_equal(trajstore.Trajectory(path).load(safe_mode=False)(X), logged(X))


def test_class_that_was_edited_is_not_used_silently(path, logged, define):
    define(3)
    with trajstore.Trajectory(path) as run:
        with pytest.warns(TrajstoreWarning, match="'Outer' has changed"):
            run.load()
        np.testing.assert_array_equal(run.load(safe_mode=False)(X), logged(X))


def test_class_that_cannot_be_pickled_costs_one_warning(path):
    class Locked(keras.layers.Dense):
        lock = threading.Lock()

    model = keras.Sequential([keras.Input((4,)), Locked(2)])
    with pytest.warns(TrajstoreWarning, match="cannot pickle 'Locked'"):
        arrays.write(path, [model, model])
    np.testing.assert_array_equal(trajstore.Trajectory(path).load()(X), model(X))


def squared(truth, guess):
    return keras.ops.square(truth - guess)


def test_missing_loss_costs_only_the_compiling(path, no_unpickling):
    model = small_model(keras)
    model.compile("sgd", squared)
    arrays.write(path, [model])
    with trajstore.Trajectory(path) as run:
        with pytest.warns(TrajstoreWarning, match=r"not compiled.*'squared'"):
            assert not run.load().compiled
        found = run.load(extra_classes=[squared]).evaluate(X, Y, verbose=0)
    assert found == model.evaluate(X, Y, verbose=0)


def scaled_by(factor):
    def scaled(*given):
        return given[0] * factor

    return scaled


@pytest.mark.parametrize("factors", [(2.0, 5.0), (np.float32([2]), np.float32([5]))], ids=str)
def test_two_closures_of_one_name_are_never_taken_for_each_other(path, factors):
    layers = [keras.layers.Dense(1, scaled_by(factor)) for factor in factors]
    with pytest.warns(TrajstoreWarning, match="all named 'scaled'"):
        arrays.write(path, [keras.Sequential([keras.Input((4,)), *layers])])
    with pytest.raises(ModelError, match="all named 'scaled'"):
        trajstore.Trajectory(path).load(safe_mode=False)
    model = small_model(keras, metrics=[scaled_by(factor) for factor in factors])
    with pytest.warns(TrajstoreWarning, match="model's metrics.*all named 'scaled'"):
        arrays.write(path, [model])


def test_plain_tf_variable_in_a_layer_is_stored(path):
    import tensorflow as tf

    class Gain(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.gain = tf.Variable(1.0)

        def call(self, x):
            return x * self.gain

    model = keras.Sequential([keras.Input((4,)), Gain()])
    model.layers[0].gain.assign(5.0)
    arrays.write(path, [model])
    np.testing.assert_array_equal(trajstore.Trajectory(path).load(-1, [Gain])(X), X * 5)
