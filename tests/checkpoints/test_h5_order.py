"""An .h5 file lists trainable weights first, which must not decide where they go."""

import numpy as np
import pytest

import trajstore
from tests.support.shared_models import chain, graph, output
from trajstore.errors import TrajstoreWarning

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:You are saving")]


def network(keras, names, frozen):
    layers = [keras.layers.Dense(4, "tanh", name=name) for name in names]
    norm = keras.layers.BatchNormalization()
    trunk = chain(keras, "trunk", layers[0], norm, chain(keras, "block", *layers[1:]))
    for i in frozen:
        layers[i].trainable = False
    return chain(keras, "net", trunk, keras.layers.Dense(4))


def imported(model, folder, with_config=True):
    model.set_weights(
        [np.random.rand(*one.shape) - 0.3 * (one.ndim > 1) for one in model.get_weights()]
    )
    model.save(folder / "model.h5")
    if not with_config:
        import h5py

        with h5py.File(folder / "model.h5", "a") as file:
            del file.attrs["model_config"]
    trajstore.import_checkpoints(folder / "model.h5", folder / "run.tar")
    return trajstore.Trajectory(folder / "run.tar")


@pytest.mark.parametrize(
    ("names", "other_names", "with_config"),
    [("abc", "abc", False), ([None] * 3, [None] * 3, True), ("abc", "xyz", True)],
)
def test_weights_go_to_their_layers_whatever_is_frozen(
    either_keras, tmp_path, names, other_names, with_config
):
    saved = network(either_keras, names, [0])
    with imported(saved, tmp_path, with_config) as run:
        for frozen in ([], [1]):
            target = run.restore(network(either_keras, other_names, frozen))
            np.testing.assert_array_equal(output(target), output(saved))


def test_unfrozen_file_goes_into_a_frozen_model(either_keras, tmp_path):
    saved = network(either_keras, [None] * 3, [])
    with imported(saved, tmp_path, with_config=False) as run:
        target = run.restore(network(either_keras, [None] * 3, [0]))
    np.testing.assert_array_equal(output(target), output(saved))


@pytest.mark.parametrize("other_names", [[None] * 3, "xyz"])
def test_order_that_nothing_confirms_is_warned_of(either_keras, tmp_path, other_names):
    saved = network(either_keras, [None] * 3, [1])
    with imported(saved, tmp_path, False) as run, pytest.warns(TrajstoreWarning, match="not tell"):
        target = run.restore(network(either_keras, other_names, []))
    if other_names != "xyz":
        np.testing.assert_array_equal(output(target), output(saved))


def test_named_layers_with_inner_layers_are_told_apart(either_keras, tmp_path):
    keras = either_keras

    def recurrent(frozen):
        layers = [keras.layers.SimpleRNN(4, return_sequences=True, name=name) for name in "ab"]
        layers[0].trainable = not frozen
        return chain(keras, "net", graph(keras, "trunk", keras.layers.RepeatVector(2), *layers))

    with imported(saved := recurrent(True), tmp_path, with_config=False) as run:
        np.testing.assert_array_equal(output(run.restore(recurrent(False))), output(saved))
