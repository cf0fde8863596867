import tarfile
import threading
from pathlib import Path

import keras
import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, fit, small_model
from trajstore._formats.packed.writer import PackedGroupWriter
from trajstore.errors import ModelError, TrajstoreWarning

pytestmark = pytest.mark.usefixtures("keras")
layers = keras.layers


def stored_configs(path):
    with tarfile.open(path) as archive:
        return [name for name in archive.getnames() if "model.json" in name]


def test_freezing_adds_no_description_and_is_applied_on_load(path):
    model = small_model(keras)
    for trainable in (False, True, False):
        model.layers[0].trainable = trainable
        model.compile("adam", "mse")
        fit(model, trajstore.Logger(path), epochs=1)
    assert stored_configs(path) == ["keras/model.json"]
    with trajstore.Trajectory(path) as run:
        assert [len(m.trainable_weights) for _, m in run.replay()] == [2, 2, 4, 2]
        assert len(run.load("2").trainable_weights) == 4
        assert run.diff(2, 3)["dense/kernel"].changed == 0


@pytest.mark.parametrize("renamed", [False, True])
def test_trunk_keeps_its_names_under_a_new_head(path, renamed):
    model = small_model(keras)
    fit(model, trajstore.Logger(path), epochs=1)
    if renamed:
        model = small_model(keras)
        trajstore.Trajectory(path).restore(model)
    trunk = keras.Sequential([keras.Input((4,)), model.layers[0]])
    wrapped = keras.Sequential([keras.Input((4,)), layers.Dense(4), trunk, layers.Dense(1)])
    wrapped.compile("sgd", "mse")
    with pytest.warns(TrajstoreWarning, match="jumps"):
        fit(wrapped, trajstore.Logger(path), epochs=1)
    with trajstore.Trajectory(path) as run:
        changes = run.diff("1", "1.start")
        assert (list(changes), changes.changed) == (["dense/kernel", "dense/bias"], 0)
        assert (len(changes.added), changes.removed) == (4, ["dense_1/kernel", "dense_1/bias"])
        assert run.series("dense/bias").shape == (4, 8)
        replayed = [model for _, model in run.replay()]
        assert replayed[0] is replayed[1] is not replayed[2] and replayed[2] is replayed[3]
        np.testing.assert_array_equal(replayed[3](X), wrapped(X))


def test_two_runs_are_diffed_by_place_whatever_their_names(tmp_path):
    frames = []
    for name in "ab":
        run = trajstore.Trajectory(tmp_path / name, "w")
        run.append(small_model(keras))
        frames.append(run[0])
    changes = trajstore.diff(*frames)
    assert (list(changes), changes.added) == (list(frames[0]), [])
    assert changes["dense_2/kernel"] is changes["dense/kernel"]


def test_several_models_and_an_optimizer_in_one_frame(path):
    parts = {"G": small_model(keras), "D": small_model(keras)}
    fit(parts["G"], epochs=1)
    with trajstore.Trajectory(path, "w") as run:
        run.append({**parts, "opt": parts["G"].optimizer})
    assert len(stored_configs(path)) == 1
    with trajstore.Trajectory(path) as run:
        assert len(run[0]) == 8 and "D/dense_2/kernel" in run[0]
        for name, model in parts.items():
            np.testing.assert_array_equal(run.load(part=name)(X), model(X))
        with pytest.raises(KeyError, match="'G', 'D'; choose one with `part=`"):
            run.load()
        fresh = {"G": small_model(keras), "D": small_model(keras), "opt": keras.optimizers.Adam()}
        fresh["opt"].build(fresh["G"].trainable_weights)
        run.restore(fresh)
        arrays.assert_same_list(fresh["D"].get_weights(), parts["D"].get_weights())
        assert int(fresh["opt"].iterations) == 4


def test_model_without_a_config_is_restored_into_one_that_the_user_builds(path):
    class Opaque(keras.Model):
        def __init__(self, setting):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    model, other = Opaque(object()), Opaque(object())
    model.compile("sgd", "mse")
    with pytest.warns(TrajstoreWarning, match="no usable config") as warned:
        fit(model, trajstore.Logger(path))
    assert len([one for one in warned if one.category is TrajstoreWarning]) == 1
    with trajstore.Trajectory(path) as run:
        with pytest.raises(ModelError, match="restore"):
            run.load()
        with pytest.raises(ModelError, match="call it on a batch"):
            run.restore(other)
        other(X)
        assert [m is other for _, m in run.replay(model=other)] == [True] * 4
    np.testing.assert_array_equal(other(X), model(X))


def test_restore_that_does_not_fit_changes_nothing(path):
    arrays.write(path, [small_model(keras)])
    other = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dense(2), layers.Dense(1)])
    before = other.get_weights()
    with pytest.raises(ModelError, match=r"\(8, 1\) in the frame, \(8, 2\).*Not in the frame"):
        trajstore.Trajectory(path).restore(other)
    arrays.assert_same_list(other.get_weights(), before)


def test_save_methods(path):
    model = small_model(keras)
    with trajstore.Trajectory(path, "w") as run:
        run.save_weights(model, 0)
        with pytest.raises(ModelError, match="no model"):
            run.load()
        run.save_model(model)
        assert len(run) == 1
        fit(model, epochs=1)
        run.save(model, "0")
        run.save(model)
        assert run.frames == ["0"]
        assert not run.load(compile=False).compiled
        assert run.load().evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)
        with pytest.raises(ModelError, match="Build it first"):
            run.append(keras.Sequential([layers.Dense(1)]))
    assert stored_configs(path) == ["keras/model.json"]


def test_setting_changed_between_frames_is_noticed(path):
    model = small_model(keras)
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        model.layers[0].activation = keras.activations.tanh
        run.append(model)
        np.testing.assert_array_equal(run.load()(X), model(X))


def test_replay_follows_a_layer_that_is_adapted_again(path):
    scale = layers.Normalization()
    model, expected = keras.Sequential([keras.Input((4,)), scale]), []
    with trajstore.Trajectory(path, "w") as run:
        for factor in (1, 9):
            scale.adapt(X * factor)
            expected.append(np.array(model(X)))
            run.append(model)
        found = [model.predict(X, verbose=0) for _, model in run.replay()]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_layer_that_saves_its_own_state(path):
    class Keeper(layers.Dense):
        note, count = "", 0

        def save_assets(self, folder):
            Path(folder, "note.txt").write_text(self.note)

        def load_assets(self, folder):
            self.note = Path(folder, "note.txt").read_text()

        def save_own_variables(self, store):
            super().save_own_variables(store)
            store["count"] = self.count

        def load_own_variables(self, store):
            self.count = int(store.pop("count"))
            super().load_own_variables(store)

    model = keras.Sequential([keras.Input((4,)), Keeper(2)])
    model.layers[0].note, model.layers[0].count = "kept", 7
    arrays.write(path, [model])
    (layer,) = trajstore.Trajectory(path).load(extra_classes=[Keeper]).layers
    assert (layer.note, layer.count) == ("kept", 7)
    arrays.assert_same_list(layer.get_weights(), model.get_weights())


def test_losses_by_output_name_survive_other_automatic_names(path):
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(2):
            x = keras.Input((4,))
            model = keras.Model(x, [layers.Dense(1)(x), layers.Dense(1)(x)])
            model.compile("sgd", dict(zip(model.output_names, ("mse", "mae"), strict=True)))
            run.append(model)
        found = run.load().evaluate(X, [Y, Y], verbose=0)
    assert found == model.evaluate(X, [Y, Y], verbose=0)
    assert len(stored_configs(path)) == 1


@pytest.mark.parametrize("jit_compile", [False, True])
def test_values_in_the_queue_are_safe_from_training_and_assigning(path, monkeypatch, jit_compile):
    """They are not copied out of TensorFlow, so this holds it to its copy-on-write."""
    model = keras.Sequential([keras.Input((4,)), layers.Embedding(9, 64), layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=jit_compile)
    spare = np.ones(9 * 64 + 16, "f4")
    mine = spare[-spare.ctypes.data % 64 // 4 :][: 9 * 64].reshape(9, 64)  # aligned, so shareable
    model.weights[0].assign(mine)
    gate, write, seen = threading.Event(), PackedGroupWriter.write_frame, []
    monkeypatch.setattr(PackedGroupWriter, "write_frame", lambda *a: gate.wait(60) and write(*a))
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(3):
            seen.append(model.get_weights())
            run.append(model)
            mine += 1
            model.train_on_batch(np.abs(X), np.ones((32, 4, 1)))
            model.weights[-1].assign_add([1.0])
        gate.set()
        for frame, weights in zip(run, seen, strict=True):
            arrays.assert_same_list(run.get_weights(frame), weights)


def test_layer_added_between_frames_is_noticed(path):
    model = small_model(keras)
    with trajstore.Trajectory(path, "w") as run:
        run.append(model)
        model.add(layers.Dense(2))
        run.append(model)
        model.layers[0].enable_lora(2)
        run.append(model)
        assert [len(frame) for frame in run] == [4, 6, 8]
        np.testing.assert_array_equal(run.load()(X), model(X))
