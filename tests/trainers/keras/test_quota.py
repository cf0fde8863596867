"""`keep` and `max_size` in Keras's logger."""

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, raising


def script(keras, path, *callbacks, **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([keras.Input((4,)), *map(layers.Dense, (100, 100, 1))])
    model.compile("adam", "mse")
    callbacks = [*callbacks, trajstore.Logger(path, resume=True, **options)]
    return model, model.fit(X, Y, epochs=20, verbose=0, callbacks=callbacks).history["loss"]


@pytest.mark.parametrize(
    "options", [{"keep": trajstore.Keep(last=1)}, {"max_size": "850kB"}], ids=str
)
def test_a_fit_resumes_with_all_its_history_and_its_model_is_rebuilt(
    keras, tmp_path, path, new_process, options
):
    unbroken, losses = script(keras, tmp_path / "plain.tar")
    with pytest.raises(KeyboardInterrupt):
        script(keras, path, raising(keras, KeyboardInterrupt(), 14), **options)
    for _ in range(2):  # the second time, it is over
        new_process()
        model, found = script(keras, path, **options)
        arrays.assert_same_list(model.get_weights(), unbroken.get_weights())
        assert found == losses
    with trajstore.Trajectory(path) as run:
        assert list(run.logs["loss"][1:]) == losses and list(run.groups) == [None]
        assert len(run) < 3 or not run[2].exact
        np.testing.assert_array_equal(run.load(-1)(X), unbroken(X))
        assert run.load(len(run) // 2)(X).shape == (len(X), 1)
