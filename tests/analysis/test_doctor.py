"""The doctor on runs that really train, and really break."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

import trajstore
from tests.support import arrays
from trajstore._analysis.losses import OwnLosses
from trajstore._base.fields import Counts, FrameFields
from trajstore._base.types import FrameInfo
from trajstore._cli import main
from trajstore.errors import TrajstoreWarning

X, Y = (part[:330] for part in load_digits(return_X_y=True))
X = (X / 16).astype("f4")


def network(keras, optimizer="adam", between=None, depth=1, activation="relu"):
    x = inputs = keras.Input((64,))
    for i in range(depth):
        x = keras.layers.Dense(32, activation, name=f"hidden_{i}")(x)
    model = keras.Model(inputs, keras.layers.Dense(10, name="head")(between(x) if between else x))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def train(model, path, x=X, epochs=6, callbacks=(), **options):
    callbacks = [*callbacks, trajstore.Logger(path, **options)]
    model.fit(x, Y, 32, epochs, verbose=0, shuffle=False, callbacks=callbacks)
    return trajstore.Trajectory(path).doctor()


def gist(diagnosis):
    return [(one.kind, one.frame, one.tensor and one.tensor.partition("/")[0]) for one in diagnosis]


@pytest.mark.full
def test_learning_rate_too_high(path, keras, capsys):
    found = train(network(keras, keras.optimizers.Adam(2.0)), path)
    assert gist(found)[0][:2] == ("exploding", "1")
    assert main(["doctor", str(path), "--json"]) == 1
    table = json.loads(found.to_pandas().to_json(orient="records"))
    assert json.loads(capsys.readouterr().out)["findings"] == table


@pytest.mark.full
def test_learning_rate_raised_on_the_way(path, keras):
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 if epoch >= 4 else 1e-3)
    assert gist(train(network(keras), path, callbacks=[schedule]))[0][:2] == ("exploding", "5")


def test_nan_batch(path, keras):
    x = X.copy()
    x[4 * 32] = np.nan
    found = train(network(keras, activation="tanh"), path, x, 2, when="post_batch")
    assert gist(found) == [("non-finite", "5", None)] and "began cannot be told" in str(found)
    assert "The last frame without any is '4'" in str(found)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.full
def test_disconnected_layer_even_under_a_tolerance(path, keras):
    model = network(keras, between=keras.ops.stop_gradient)
    assert gist(train(model, path, tolerance=0.01)) == [("never moves", "1", "hidden_0")]


@pytest.mark.full
def test_vanishing_gradients_in_a_deep_sigmoid_net(path, keras):
    found = train(network(keras, "sgd", depth=8, activation="sigmoid"), path)
    assert ("vanishing", "1", "hidden_0") in gist(found)
    assert "head" not in str(found)


def test_frozen_layer_that_moves(path, keras):
    model = network(keras)
    freeze = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model.layers[1], "trainable", False)
    )
    assert gist(train(model, path, callbacks=[freeze])) == [("frozen moves", "2", "hidden_0")]


@pytest.mark.full
def test_freezing_fine_tuning_and_restoring_the_best_are_healthy_but_a_jump_is_not(path, keras):
    model = network(keras, between=keras.layers.BatchNormalization())
    for trainable in (False, True):
        for layer in model.layers[:-1]:
            layer.trainable = trainable
        model.compile(keras.optimizers.Adam(1e-3, use_ema=True), model.loss)
        assert not train(model, path)
    assert main(["doctor", str(path)]) == 0
    trajstore.Trajectory(path).restore(model, "3")
    with pytest.warns(TrajstoreWarning, match="jumps"):
        found = train(model, path, epochs=1)
    assert [one[:2] for one in gist(found)] == [("jump", "12.start")]
    assert "starts from frame '3'" in found[0].message


@pytest.mark.full
def test_resume_with_a_much_higher_rate_is_a_jump(path, keras):
    model = network(keras, keras.optimizers.Adam(1e-4))
    train(model, path)
    model.compile(keras.optimizers.Adam(3e-3), model.loss)
    assert [one[:2] for one in gist(train(model, path, epochs=2))] == [("jump", "7")]


def test_rate_of_zero_gives_identical_frames(path, keras):
    found = train(network(keras, keras.optimizers.SGD(0.0)), path, epochs=3)
    assert gist(found) == [("identical", "1", None)]
    assert "those of frame '0', up to frame '3'" in found[0].message


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.full
def test_each_batchs_own_loss_is_recovered(path, keras, package):
    keras, x = __import__(package), X.copy()
    keras.utils.set_random_seed(0)  # tf_keras has a generator of its own
    x[8 * 32 : 9 * 32] *= 12
    model = network(keras, keras.optimizers.SGD(1e-4))
    found = train(model, path, x, 2, when="post_batch")
    run, loss = trajstore.Trajectory(path), model.loss
    # Each epoch ends in a short batch, of 10.
    batches = [slice(32 * (i % 11), 32 * (i % 11 + 1)) for i in range(22)]
    own = [
        float(loss(Y[b], m(x[b])))
        for b, (_, m) in zip(batches, run.replay(model=model), strict=False)
    ]
    np.testing.assert_allclose(found.losses[1:], own, 1e-4)
    assert own[8] > 2 * run[9].metrics["loss"]
    assert [one[:2] for one in gist(found)] == [("loss spike", "9"), ("loss spike", "20")]


def test_own_losses_without_stored_counts():
    def frame(epoch, batches, mean):
        return FrameInfo(
            "", "", None, {"loss": mean}, FrameFields(epoch=epoch, counts=Counts(batches=batches))
        )

    frames = [frame(None, 0, np.nan), frame(0, 1, 4), frame(0, 2, 3), frame(0, 4, 5)]
    frames += [frame(1, 7, 1), frame(1, 8, 2)]  # nothing tells where this epoch began
    assert list(map(OwnLosses().read, frames))[1:] == [4, 2, 7, 1, 2]


def test_plain_arrays_masks_and_empty_runs_are_quiet(path):
    fixed = {"trunk": np.ones(9), "mask": np.array([0, -np.inf]), "words": np.array(["a"])}
    arrays.write(path, [frame | fixed for frame in arrays.drifting(30)])
    run = trajstore.Trajectory(path)
    assert not run.doctor() and not run[:1].doctor() and not run[:0].doctor()
    assert "nothing wrong found" in run.doctor()._repr_html_()


@pytest.mark.full
def test_running_statistics_do_not_hide_a_run_that_stopped(path, keras):
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3 * (epoch < 2))
    model = network(keras, between=keras.layers.BatchNormalization())
    assert gist(train(model, path, callbacks=[schedule])) == [("identical", "3", None)]


@pytest.mark.full
def test_accumulating_gradients_and_warming_up_are_healthy(path, keras):
    rate = keras.optimizers.schedules.CosineDecay(0.0, 99, warmup_target=1e-3, warmup_steps=2)
    optimizer = keras.optimizers.Adam(rate, gradient_accumulation_steps=7)
    model = network(keras, optimizer, keras.layers.BatchNormalization())
    assert not train(model, path, epochs=3, when="post_batch")


@pytest.mark.parametrize(
    ("growth", "name", "losses", "expected"),
    [
        (5, "loss", [1] * 9, [("exploding", "4")]),
        (1.01, "train/loss", 1.9 ** np.arange(9), [("loss spike", "4")]),
        (1.01, "train_loss", [2, 1e3, 1e6, 1e6], [("loss spike", "1")]),
        (1.01, "val_loss", [1, np.nan, np.nan], [("non-finite", "1")]),
    ],
)
def test_custom_loops_that_diverge(path, growth, name, losses, expected):
    with trajstore.Trajectory(path, "w") as run:
        for i, loss in enumerate(losses):
            run.append({"w": np.ones((3, 3)) * float(growth) ** i}, metrics={name: loss})
        assert [one[:2] for one in gist(run.doctor())] == expected


def test_each_outbreak_of_nan_is_found_beside_a_mask(path):
    values = (1, np.nan, 1.1, 1.2, np.nan)
    arrays.write(path, [{"w": np.array([w]), "mask": np.array([0, -np.inf])} for w in values])
    run = trajstore.Trajectory(path)
    assert gist(run.doctor()) == [("non-finite", "1", "w"), ("non-finite", "4", "w")]
    assert run.diff(0, 2).relative == pytest.approx(0.1)


def test_a_later_fault_elsewhere_has_its_own_finding(path):
    def frame(at):
        own = {"a/w": np.nan if at > 1 else 1, "b/w": np.nan if at > 7 else 2, "c/w": 3}
        return {name: np.array([value, 1 + at / 100]) for name, value in own.items()}

    arrays.write(path, list(map(frame, range(10))))
    found = trajstore.Trajectory(path).doctor()
    assert gist(found) == [("non-finite", "2", "a"), ("non-finite", "8", "b")]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("period", [1, 25])
@pytest.mark.parametrize(("noise", "spikes"), [(0.02, {60: 9, 80: 4.5}), (0.3, {})])
def test_a_spike_is_judged_by_the_runs_own_noise(path, seed, period, noise, spikes):
    random, weights = np.random.default_rng(seed), {"w": np.ones(4)}
    with trajstore.Recorder(path, weights, period=period) as recorder:
        for at in recorder.range(100):
            weights["w"] += 1e-3
            loss = (2.8 + 8 * 0.7**at) * random.lognormal(0, noise)
            recorder.log({"loss": spikes.get(at + 1, loss)})
    expected = [("loss spike", str(-(-at // period) * period), None) for at in spikes]
    assert gist(trajstore.Trajectory(path).doctor()) == expected


@pytest.mark.parametrize(("loss", "kind"), [(7e4, "loss spike"), (np.nan, "non-finite")])
@pytest.mark.parametrize(("stop", "frame", "side"), [(89, "50", "after"), (110, "100", "before")])
def test_what_is_logged_between_frames_and_after_the_last(path, loss, kind, stop, frame, side):
    weights = {"w": np.ones(4)}
    with pytest.raises(KeyboardInterrupt), trajstore.Recorder(path, weights, period=50) as recorder:
        for at in range(stop):
            weights["w"] += 1e-3
            recorder.log({"loss": loss if at == 70 else 1 + 1 / (at + 1)})
        raise KeyboardInterrupt
    found = trajstore.Trajectory(path).doctor()
    assert gist(found) == [(kind, frame, None)] and f"{side} this frame" in found[0].message


def test_a_bad_batch_between_keras_frames(path, keras):
    x = X.copy()
    x[8 * 32 : 9 * 32] *= 12
    found = train(
        network(keras, keras.optimizers.SGD(1e-4)), path, x, 1, when="post_batch", period=11
    )
    assert gist(found) == [("loss spike", "11", None)] and "at step 9" in found[0].message
