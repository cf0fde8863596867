"""A frame is the model that was scored, and logging it does not change the fit."""

import contextlib

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, fit, raising, small_model
from trajstore.errors import InexactResumeWarning, ModelError


def averaging(keras):
    keras.utils.set_random_seed(0)
    optimizer = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.9)
    return small_model(keras, optimizer, run_eagerly=True)


def test_frames_under_swap_ema_weights_give_their_val_loss_and_resume(path, keras, new_process):
    def train(*callbacks, until=None):
        new_process()
        model, stop = averaging(keras), raising(keras, KeyboardInterrupt, until)
        with contextlib.suppress(KeyboardInterrupt):
            swap = keras.callbacks.SwapEMAWeights()
            fit(model, swap, stop, *callbacks, validation_data=(X, Y), batch_size=32)
        return model.get_weights()

    train(trajstore.Logger(path, resume=True), until=2)
    for _ in range(2):
        arrays.assert_same_list(train(trajstore.Logger(path, resume=True)), train())
    with trajstore.Trajectory(path) as run:
        assert run.frames == [*"0123"]
        for frame in run[1:]:
            scored = run.load(frame).evaluate(X, Y, verbose=0)
            assert scored == pytest.approx(frame.metrics["val_loss"], 1e-5)


def test_extras_that_evaluate_leave_the_fits_own_loss(path, keras):
    def held_out(model):
        return {"loss": np.array(model.evaluate(X, Y + 10, verbose=0))}

    histories = []
    for loggers in ([], [trajstore.Logger(path, when="post_batch", extras=held_out)]):
        keras.utils.set_random_seed(0)
        fit(model := small_model(keras, metrics=["mae"], run_eagerly=True), *loggers, epochs=1)
        histories.append(model.history.history)
    assert histories[0] == histories[1]
    assert trajstore.Trajectory(path)[-1].metrics["loss"] == histories[0]["loss"][0]


@pytest.fixture
def net(keras):
    class Net(keras.Model):
        def __init__(self, activation="relu", temperature=1.0, leak=0.0, **options):
            super().__init__(**options)
            self.hidden = keras.layers.Dense(4, activation=activation)
            self.bend, self.temperature = keras.layers.LeakyReLU(leak), temperature

        def call(self, inputs):
            return self.bend(self.hidden(inputs)) / self.temperature

    return Net


@pytest.mark.parametrize("arguments", [{}, {"activation": "tanh", "temperature": 4.0}], ids=str)
@pytest.mark.parametrize("is_nested", [False, True])
def test_subclass_comes_back_with_its_arguments(path, keras, net, arguments, is_nested):
    model = keras.Sequential([net(**arguments)]) if is_nested else net(**arguments)
    expected = model(X)
    arrays.write(path, [model])
    np.testing.assert_array_equal(trajstore.Trajectory(path).load(-1, [net])(X), expected)


def test_subclass_whose_arguments_are_unknown_is_refused(path, net):
    (model := net(leak=0.5))(X)
    arrays.write(path, [model])
    with pytest.raises(ModelError, match=r"negative_slope=0.0, but had 0.5.*restore"):
        trajstore.Trajectory(path).load(-1, [net])


def test_appended_average_keeps_its_model(path, keras):
    fit(small_model(keras, run_eagerly=True), trajstore.Logger(path), epochs=2)
    with trajstore.Trajectory(path) as run, trajstore.Trajectory(path, "a", "swa") as out:
        out.append(mean := run.average(run[1:]), "swa", extras={"count": np.array(2)})
        arrays.assert_same_list(out.load("swa").get_weights(), run.load(mean).get_weights())
        assert out["swa"].extras["count"] == 2


@pytest.mark.parametrize("keeps_its_arguments", [True, False])
def test_gan_loads_with_its_state_or_says_how(path, keras, keeps_its_arguments):
    class Pair(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.critic, self.maker = keras.layers.Dense(1), keras.layers.Dense(4)

        def call(self, inputs):
            return self.critic(self.maker(inputs))

        def compile(self, d_optimizer, g_optimizer):
            super().compile(run_eagerly=True)
            self.pair = d_optimizer, g_optimizer
            if keeps_its_arguments:
                self.d_optimizer, self.g_optimizer = self.pair

        def train_step(self, batch):
            for layer, optimizer in zip((self.critic, self.maker), self.pair, strict=True):
                optimizer.apply([keras.ops.ones_like(w) for w in layer.weights], layer.weights)
            return {"loss": keras.ops.mean(self(batch[0]))}

    (model := Pair())(X)
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.5, 0.5))
    fit(model, trajstore.Logger(path, state="last"), epochs=1)
    with trajstore.Trajectory(path) as run:
        if keeps_its_arguments:
            loaded = run.load(-1, [Pair], state=True)
        else:
            with pytest.raises(ModelError, match=r"compile it yourself, and call `restore"):
                run.load(-1, [Pair], state=True)
            loaded = run.load(-1, [Pair], compile=False)
            loaded.compile(keras.optimizers.Adam(), keras.optimizers.SGD(momentum=0.5))
            run.restore(loaded, state=True)
    arrays.assert_same_list(fit(loaded, epochs=1)[0], fit(model, epochs=1)[0])


@pytest.mark.parametrize("held_by", ["a callback", "a closure"])
def test_variable_that_a_callback_changes_resumes(path, keras, new_process, held_by):
    class Ramp(keras.callbacks.Callback):
        def __init__(self, shares):
            super().__init__()
            self.shares = shares

        def on_epoch_begin(self, epoch, logs=None):
            self.shares["kl"].assign_add(0.5)

    def train(until=None):
        new_process()
        share = keras.Variable(0.0, trainable=False)
        ramp = keras.callbacks.LambdaCallback(lambda *_: share.assign_add(0.5))
        ramp = Ramp({"kl": share}) if held_by == "a callback" else ramp
        stop, logger = raising(keras, KeyboardInterrupt, until), trajstore.Logger(path, resume=True)
        keras.utils.set_random_seed(0)
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
            fit(small_model(keras, run_eagerly=True), ramp, stop, logger, batch_size=32)
        return float(share.numpy())

    assert [train(until=2), train(), train()] == [1.5, 1.5, 1.5]


def test_branch_with_another_seed_keeps_it_and_one_within_an_epoch_warns(path, keras):
    def branch(label, seed):
        keras.utils.set_random_seed(seed)
        with trajstore.Trajectory(path) as run:
            model, parent = run.load(label, state=True), run[label]
        logger = trajstore.Logger(path, group=f"{label} {seed}", parent=parent)
        fit(model, logger, epochs=1, shuffle=True)
        return np.random.rand()

    logger = trajstore.Logger(path, 2, "post_batch", state="all")
    fit(small_model(keras, run_eagerly=True), logger, epochs=1, shuffle=True)
    assert branch("2", 1) != branch("2", 2)
    with pytest.warns(InexactResumeWarning, match="frame '2' is within an epoch"):
        branch("2", 0)


@pytest.mark.full
def test_tf_keras_branch_on_shuffled_arrays_warns_and_trains_all_its_batches(path):
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    logger, options = trajstore.Logger(path, state="all"), {"batch_size": 8, "verbose": 0}
    small_model(tf_keras).fit(X, Y, epochs=2, callbacks=[logger], **options)
    with trajstore.Trajectory(path) as run:
        model, logger = run.load(state=True), trajstore.Logger(path, group="b", parent=run["2"])
    with pytest.warns(InexactResumeWarning, match="draws the order of arrays anew"):
        model.fit(X, Y, epochs=3, initial_epoch=2, callbacks=[logger], **options)
    assert trajstore.Trajectory(path, group="b")[-1].step == 12
