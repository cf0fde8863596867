"""A release of Keras that lacks a name we rely on still gets frames, and never resumes wrongly."""

import contextlib

import pytest

import trajstore
from tests.support import arrays
from tests.support.renaming import renamed
from tests.support.training import X, Y, raising, small_model
from trajstore._trainers.keras import fitting, internals
from trajstore.errors import TrajstoreWarning, UsageError

TABLES = [
    internals.READ_BY_FIT,
    internals.VARIABLES_OF_FIT,
    internals.OF_THE_MODEL,
    internals.OF_THE_FEED,
    internals.OF_THE_CALLBACK_LIST,
]
# Users pass or call these, so Keras cannot rename them unnoticed.
PUBLIC = {"initial_epoch", "steps_per_epoch", "shuffle", "train_function"}
PUBLIC.add("data_adapter")  # which is also a module, and cannot be renamed in place
CASES = [
    pytest.param(package, name, marks=[pytest.mark.full] * (package == "tf_keras"))
    for package in ("keras", "tf_keras")
    for name in [*(name for table in TABLES for name in table[package]), "cooldown_counter"]
    if name not in PUBLIC
]


@pytest.fixture
def script(path, either_keras, new_process):
    def run(until=None, group=None):
        new_process()
        either_keras.utils.set_random_seed(0)
        model = small_model(either_keras, run_eagerly=True)
        logger = trajstore.Logger(path, resume=True, group=group)
        others = either_keras.callbacks.ReduceLROnPlateau("loss")
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
            callbacks = [others, raising(either_keras, KeyboardInterrupt, until), logger]
            model.fit(X, Y, 8, 3, verbose=0, shuffle=False, callbacks=callbacks)
        return model

    return run


@pytest.mark.parametrize(("either_keras", "name"), CASES, indirect=["either_keras"])
def test_each_name_taken_away(path, script, either_keras, name):
    script(until=1, group="stopped")
    with renamed(either_keras.__name__, name):
        with pytest.raises(UsageError, match=f"cannot resume: .* lacks '{name}'"):
            script(group="stopped")
        with pytest.warns(TrajstoreWarning, match=f"frames are stored, but .* lacks '{name}'"):
            unbroken = script(group="new").get_weights()
    assert trajstore.Trajectory(path, group="new").frames == [*"0123"]
    arrays.assert_same_list(script(group="stopped").get_weights(), unbroken)


@pytest.mark.parametrize(("until", "said"), [(2, "epoch 2 was next"), (None, "no epoch was left")])
def test_a_fit_that_ignores_where_it_is_sent_is_stopped(path, script, monkeypatch, until, said):
    script(until=until)
    frames = trajstore.Trajectory(path).frames
    monkeypatch.setattr(fitting, "start_at", lambda model, epoch: None)
    with pytest.raises(UsageError, match=f"{said}, but the fit is at epoch 0"):
        script()
    assert trajstore.Trajectory(path).frames == frames


def test_a_callback_may_change_the_step_and_two_loggers_may_differ(path, keras, new_process):
    def run(name, until=None):
        new_process()
        keras.utils.set_random_seed(0)
        model = small_model(keras, run_eagerly=True)
        restart = keras.callbacks.LambdaCallback(lambda *_: model.optimizer.iterations.assign(0))
        loggers = [trajstore.Logger(path, n, group=f"{name}{n}", resume=True) for n in (1, 2)]
        callbacks = [restart, raising(keras, KeyboardInterrupt, until), *loggers]
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(X, Y, 8, 5, verbose=0, shuffle=False, callbacks=callbacks)
        for logger in loggers:
            logger.close()
        return model.get_weights()

    run("stopped", until=3)
    arrays.assert_same_list(run("stopped"), run("unbroken"))


def test_a_users_own_fit_is_not_taken_for_keras(path, keras, new_process):
    def fit(epochs):
        new_process()
        model, logger = small_model(keras), trajstore.Logger(path, resume=True)
        listed = keras.callbacks.CallbackList([logger], model=model, epochs=4)
        model.stop_training = False
        with contextlib.closing(logger):
            listed.on_train_begin()
            for epoch in epochs:
                listed.on_epoch_begin(epoch)
                listed.on_epoch_end(epoch, {"loss": model.train_on_batch(X, Y)})

    fit([0, 1])
    with pytest.raises(UsageError, match=r"epoch 2 was next.*use trajstore\.Recorder"):
        fit([0, 1])
    fit([2])
    assert trajstore.Trajectory(path).frames == [*"0123"]


def test_loading_leaves_keras_as_it_was(path, keras):
    def methods():
        variable = [vars(base).get("__init__") for base in keras.Variable.__mro__]
        return *variable, keras.layers.Normalization.build

    arrays.write(path, [small_model(keras)])
    before = methods()
    trajstore.Trajectory(path).load()
    assert methods() == before and "trajstore" not in before[-1].__code__.co_filename
