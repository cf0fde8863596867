"""A fit is never handed another fit's result."""

import contextlib
import functools
import shutil
import warnings

import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import Y, fit, raising
from trajstore.errors import InexactResumeWarning, TrajstoreWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*the history jumps")


@pytest.fixture
def build(keras):
    def made(units=4, activation="relu", kind="Adam", rate=0.01, loss="mse", dense=(), **optimizer):
        keras.utils.set_random_seed(0)
        layers = [
            keras.Input((4,)),
            keras.layers.Dense(units, activation),
            keras.layers.Dense(1, **dict(dense)),
        ]
        model = keras.Sequential(layers)
        model.compile(getattr(keras.optimizers, kind)(rate, **optimizer), loss, run_eagerly=True)
        return model

    return made


@pytest.fixture
def script(path, keras, build, new_process):
    def run(*models, until=None, epochs=2, batch_size=32):
        new_process()
        seen, stop = [], raising(keras, KeyboardInterrupt, until)
        with contextlib.suppress(KeyboardInterrupt):
            for model in models:
                logger = trajstore.Logger(path, resume=True)
                seen.append(len(fit(model, stop, logger, epochs=epochs, batch_size=batch_size)))
        logger.close()
        return seen

    return run


@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        ({"units": 5}, {}, "layer 0's units was 4 and is 5"),
        ({"activation": "tanh"}, {}, "activation was 'relu' and is 'tanh'"),
        ({"dense": {"kernel_constraint": "non_neg"}}, {}, "kernel_constraint was None"),
        ({"dense": {"bias_initializer": "ones"}}, {}, "bias_initializer was"),
        ({"dense": {"dtype": "float64"}}, {}, "dtype was 'float32' and is 'float64'"),
        ({"kind": "SGD"}, {}, "optimizer was 'Adam' and is 'SGD'"),
        ({"rate": 0.5}, {}, "optimizer learning_rate was 0.00999.* and is 0.5"),
        ({"beta_1": 0.5}, {}, "optimizer beta_1 was 0.9 and is 0.5"),
        ({"loss": "mae"}, {}, "loss was 'mse' and is 'mae'"),
        ({}, {"batch_size": 16}, "batch_size was 32 and is 16"),
        ({}, {"epochs": 1}, "epochs was 2 and is 1"),
    ],
    ids=str,
)
def test_changed_fit_is_a_new_one_and_both_are_found_again(script, build, change, options, said):
    script(first := build())
    with pytest.warns(TrajstoreWarning, match=f"{said}.* as a new fit"):
        script(second := build(**change), **options)
    straight = fit(build(**change), **{"epochs": 2, "batch_size": 32, **options})
    arrays.assert_same_list(second.get_weights(), straight[-1])
    again, old = build(**change), build()
    assert script(again, **options) == script(old) == [0]
    arrays.assert_same_list(again.get_weights(), second.get_weights())
    arrays.assert_same_list(old.get_weights(), first.get_weights())


def test_fit_after_a_changed_one_is_trained_again(script, build):
    script(build(), build(loss="mae"))
    with pytest.warns(TrajstoreWarning, match="as a new fit"):
        assert script(build(rate=0.5), build(loss="mae")) == [2, 2]
    assert script(build(), build(loss="mae")) == [0, 0]


@pytest.mark.parametrize(
    "change", [{"rate": 0.5}, {"beta_1": 0.5}, {"kind": "SGD"}, {"loss": "mae"}], ids=str
)
def test_unfinished_fit_goes_on_as_stored(script, build, change):
    script(build(), until=2, epochs=4)
    name = {"rate": "learning_rate", "kind": "optimizer"}.get(*[*change] * 2)
    model = build(**change)
    with pytest.warns(TrajstoreWarning, match=f"changes are ignored: .*{name} was"):
        assert script(model, epochs=4) == [2]
    arrays.assert_same_list(model.get_weights(), fit(build(), epochs=4, batch_size=32)[-1])


def test_unfinished_fit_of_another_model_is_left_and_another_batch_size_is_told(script, build):
    script(build(), until=1)
    with pytest.warns(TrajstoreWarning, match="as a new fit"):
        script(build(activation="tanh"), until=1)
    with pytest.warns(TrajstoreWarning, match="not as it began: .*batch_size was 32 and is 16"):
        assert script(build(activation="tanh"), batch_size=16) == [1]


def test_rate_that_a_callback_changed_is_no_change(path, keras, build, new_process):
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    for expected in (1, 0):
        new_process()
        model = build()
        for _ in range(3):
            assert len(fit(model, halve, trajstore.Logger(path, resume=True), epochs=1)) == expected
    fit(build(), halve, trajstore.Logger(path, group="a", resume=True), epochs=2)
    new_process()
    loaded = trajstore.Trajectory(path, group="a").load()
    assert len(fit(loaded, halve, trajstore.Logger(path, group="a", resume=True), epochs=3)) == 1


def test_released_fit_is_told_apart_by_what_its_frames_hold(tmp_path, keras):
    folder = shutil.copytree(processes.ROOT / "tests/golden/features-1", tmp_path / "copy")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with pytest.warns(TrajstoreWarning, match="the weights' shapes was"):
        assert len(fit(model, trajstore.Logger(folder / "resume.tar", resume=True))) == 3


def test_arguments_of_ones_own_loss_count(script, build, keras):
    def power(truth, guess, p):
        return keras.ops.abs(truth - guess) ** p

    class Power(keras.losses.Loss):
        def __init__(self, p):
            super().__init__()
            self.p = p

        def call(self, truth, guess):
            return power(truth, guess, self.p)

    def partial(p):
        return functools.update_wrapper(functools.partial(power, p=p), power)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TrajstoreWarning)
        ran = [
            script(build(loss=kind(p)), epochs=1) for kind in (Power, partial) for p in (1, 2, 1)
        ]
    assert ran == [[1], [1], [0]] * 2


def test_connections_count(script, keras):
    def wired(skip_from):
        flow = [keras.Input((4,))]
        for _ in range(2):
            flow.append(keras.layers.Dense(4)(flow[-1]))
        model = keras.Model(flow[0], keras.layers.Add()([flow[skip_from], flow[-1]]))
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    assert [script(wired(0)), script(wired(0))] == [[2], [0]]
    with pytest.warns(TrajstoreWarning, match="the model's connections was"):
        assert script(wired(1)) == [2]


def test_other_data_is_told(script, build, monkeypatch):
    script(build())
    monkeypatch.setattr("tests.support.training.Y", -Y)
    with pytest.warns(TrajstoreWarning, match="skipped .* the digest of the data was"):
        assert script(build()) == [0]


def test_setting_that_a_callback_changed_is_no_change(path, keras, new_process):
    for expected in (2, 0):
        new_process()
        drop = keras.layers.Dropout(0.1)
        model = keras.Sequential([keras.Input((4,)), drop, keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        more = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, drop=drop: setattr(drop, "rate", drop.rate + 0.125)
        )
        for _ in range(2):
            assert len(fit(model, more, trajstore.Logger(path, resume=True), epochs=2)) == expected
        assert drop.rate == 0.6


def test_optimizer_whose_state_is_gone_is_told(script, build, path):
    script(build(), build(units=5))
    min(path.parent.glob("run.tar.state-*")).unlink()
    first = build()
    with pytest.warns(InexactResumeWarning, match="optimizer starts afresh"):
        assert script(first, build(units=5), first) == [0, 0, 2]


def test_checkpoint_that_a_later_fit_wrote_over_is_told(path, build, keras, new_process):
    def fold(name):
        keep = keras.callbacks.ModelCheckpoint(
            path.with_name("a.weights.h5"), save_weights_only=True
        )
        fit(build(units=len(name)), keep, trajstore.Logger(path, group=name, resume=True), epochs=1)

    fold("a"), fold("bb"), new_process(), fold("bb")
    with pytest.warns(TrajstoreWarning, match="a.weights.h5 has been written over"):
        fold("a")


@pytest.mark.filterwarnings("ignore:.*no usable config")
def test_subclass_without_a_config_resumes_and_tf_random_is_told(script, keras):
    import tensorflow as tf

    class Noisy(keras.Model):
        def __init__(self, options):
            super().__init__()
            self.dense = keras.layers.Dense(1)
            self.compile("sgd", "mse")

        def call(self, x):
            return self.dense(x + tf.random.normal(()))

    script(Noisy(object()), until=1)
    with pytest.warns(TrajstoreWarning, match="RandomStandardNormal' cannot be stored"):
        assert script(Noisy(object())) == [1]
