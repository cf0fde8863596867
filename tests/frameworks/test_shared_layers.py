"""A layer that was one when it was stored is one when it is rebuilt."""

import numpy as np
import pytest

import trajstore
from tests.support import shared_models as models
from tests.support.shared_models import X, Y, assert_same_model, chain, dense, joined, output
from trajstore.errors import ModelError, TrajstoreWarning


def stored(path, model, **options):
    with trajstore.Trajectory(path, "w") as run:
        run.append(model, **options)
    return trajstore.Trajectory(path)


@pytest.mark.parametrize("make", models.SHARING)
def test_shared_layer_is_rebuilt_as_one(either_keras, path, make):
    model = make(either_keras)
    with stored(path, model) as run:
        assert_same_model(run.load(), model)


@pytest.mark.full
@pytest.mark.parametrize("make", [models.depths, models.submodel, models.wrapped])
def test_ties_alone_tell_what_is_shared(either_keras, path, make, monkeypatch):
    models.describe_as_first_released(monkeypatch)
    model = make(either_keras)
    with stored(path, model) as run:
        assert_same_model(run.load(), model)


def test_training_goes_on_as_with_the_original(keras, path):
    model = models.towers(keras, "other")  # on PyTorch, Keras mistrains weights with one path
    model.compile("adam", "mse", run_eagerly=True, jit_compile=False)
    model.train_on_batch(X, Y)
    with stored(path, model, state=True) as run:
        [(_, loaded)] = run.replay(state=True)
    for one in (model, loaded):
        one.train_on_batch(X, Y)
    assert_same_model(loaded, model)


@pytest.mark.full
def test_shared_dropout_keeps_one_random_state_with_ties_alone(keras, path, monkeypatch):
    models.describe_as_first_released(monkeypatch)
    test_training_goes_on_as_with_the_original(keras, path)


@pytest.mark.filterwarnings("ignore:`build..` was called")
def test_sharing_that_no_config_has_is_refused(either_keras, path):
    keras = either_keras

    class Pair(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.left, self.right = Wrap(), Wrap()

        def call(self, x):
            return self.left(x) + self.right(x)

    class Wrap(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = dense(keras)

        def call(self, x):
            return self.inner(x)

    model = Pair()
    del model.right.inner
    model.right.inner = model.left.inner
    model(X)
    with stored(path, model) as run:
        with pytest.raises(ModelError, match=r"One when stored, but two now.*restore"):
            run.load(extra_classes=[Pair, Wrap])
        run.restore(model)


@pytest.mark.full
@pytest.mark.parametrize("make", [models.towers, models.submodel, models.sequentials])
def test_exported_keras_file_loads_with_its_sharing(keras, path, tmp_path, make):
    model, out = make(keras), tmp_path / "model.keras"
    with stored(path, model) as run:
        trajstore.export(run[-1], out)
    assert_same_model(keras.models.load_model(out), model)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:You are saving")
def test_export_says_where_a_file_cannot_share(either_keras, path, tmp_path):
    keras, out = either_keras, tmp_path / "model.h5"
    model = models.sequentials(keras)
    with stored(path, model) as run, pytest.warns(TrajstoreWarning, match="shared/kernel.*a copy"):
        trajstore.export(run[-1], out)
    np.testing.assert_array_equal(output(keras.models.load_model(out)), output(model))
    with stored(path, models.repeated(keras)) as run, pytest.raises(ModelError, match="twice"):
        trajstore.export(run[-1], tmp_path / "model.keras")


def test_namesakes_beside_a_shared_layer_stay_apart(keras, path):
    shared = dense(keras, "a")
    towers = [chain(keras, name, shared if name != "x" else dense(keras, "a")) for name in "xyz"]
    model = joined(keras, *towers)
    with stored(path, model) as run:
        x, y, z = (tower.get_layer("a") for tower in map(run.load().get_layer, "xyz"))
    assert x is not y and y is z and x.kernel.path != y.kernel.path
