"""A fit is never handed another fit's result."""

import contextlib
import functools
import random
import re
import shutil
import warnings

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import X, Y, fit, raising, small_model
from trajstore.errors import InexactResumeWarning, NotFoundError, TrajstoreWarning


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
def test_changed_fit_is_a_new_run_and_both_are_found_again(
    script, build, path, caplog, change, options, said
):
    script(first := build())
    script(second := build(**change), **options)
    assert re.search(f"a new run, since .*{said}.* kept as the group 'earlier-1'", caplog.text)
    straight = fit(build(**change), **{"epochs": 2, "batch_size": 32, **options})
    arrays.assert_same_list(second.get_weights(), straight[-1])
    again, old = build(**change), build()
    assert script(again, **options) == script(old) == [0]
    arrays.assert_same_list(again.get_weights(), second.get_weights())
    arrays.assert_same_list(old.get_weights(), first.get_weights())
    arrays.assert_same_list(trajstore.Trajectory(path).get_weights(), first.get_weights())
    assert list(trajstore.groups(path)) == [None, "earlier-2"]


def test_fit_after_a_changed_one_is_trained_again(script, build):
    script(build(), build(loss="mae"))
    assert script(build(rate=0.5), build(loss="mae")) == [2, 2]
    assert script(build(), build(loss="mae")) == [0, 0]


@pytest.mark.parametrize(
    "change", [{"rate": 0.5}, {"beta_1": 0.5}, {"kind": "SGD"}, {"activation": "tanh"}], ids=str
)
def test_unfinished_fit_is_set_aside_for_a_changed_one_and_stays_resumable(script, build, change):
    script(build(), until=2, epochs=4)
    changed, first = build(**change), build()
    assert [script(changed, epochs=4), script(first, epochs=4)] == [[4], [2]]
    for model, options in ((changed, change), (first, {})):
        straight = fit(build(**options), epochs=4, batch_size=32)
        arrays.assert_same_list(model.get_weights(), straight[-1])


@pytest.mark.parametrize(
    ("change", "options", "recorded"),
    [({}, {"batch_size": 16}, {"batch_size": 16}), ({"loss": "mae"}, {}, {"loss": "mae"})],
)
def test_change_that_takes_effect_is_recorded_from_then_on(
    script, build, path, change, options, recorded
):
    script(build(), until=1, epochs=3)
    with pytest.warns(InexactResumeWarning, match=f"not as it began: .*{next(iter(recorded))} was"):
        assert script(build(**change), until=2, epochs=3, **options) == []
    assert script(build(**change), epochs=3, **options) == [1]
    assert script(build(**change), epochs=3, **options) == [0]
    changes = [frame.metadata.get("changed_on_resume", {}) for frame in trajstore.Trajectory(path)]
    assert [recorded.items() <= one.items() for one in changes] == [False, False, True, True]


def test_rate_that_is_set_by_hand_after_ctrl_c_takes_effect(path, keras, build):
    model = build()
    with pytest.raises(KeyboardInterrupt):
        fit(model, raising(keras, KeyboardInterrupt, 1), trajstore.Logger(path, resume=True))
    model.optimizer.learning_rate = 0.25
    with pytest.warns(InexactResumeWarning, match="learning_rate has been set to 0.25"):
        assert len(fit(model, trajstore.Logger(path, resume=True))) == 2
    assert list(trajstore.Trajectory(path).metrics["learning_rate"][2:]) == [0.25, 0.25]


def test_folds_in_one_group_resume_in_the_fold_that_was_stopped(path, keras, build, new_process):
    def folds(stop_in=None):
        new_process()
        trained = []
        for fold in range(3):
            stop = raising(keras, KeyboardInterrupt, 1 if fold == stop_in else None)
            logger = trajstore.Logger(path, resume=True, metadata={"fold": fold})
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
                trained.append(len(fit(build(), stop, logger, epochs=2, batch_size=32)))
        return trained

    assert [folds(stop_in=2), folds(), folds()] == [[2, 2], [0, 0, 1], [0, 0, 0]]
    found = {name: group.metadata["fold"] for name, group in trajstore.groups(path).items()}
    assert found == {None: 2, "earlier-1": 0, "earlier-2": 1}


def test_second_attempt_in_a_notebook_resumes_after_a_restart(path, keras, build, script):
    fit(build(), trajstore.Logger(path, resume=True), epochs=1, batch_size=32)
    logger = trajstore.Logger(path, resume=True)
    with pytest.raises(KeyboardInterrupt), contextlib.closing(logger):
        fit(build(rate=0.5), raising(keras, KeyboardInterrupt, 1), logger, epochs=2, batch_size=32)
    assert script(build(rate=0.5)) == [1]


def test_fit_without_its_state_is_an_error(script, build, path):
    script(build(), until=1)
    next(path.parent.glob("run.tar.state-*")).unlink()
    with pytest.raises(NotFoundError, match=r"frame '1' .* no sound training state"):
        script(build())
    assert trajstore.Trajectory(path).frames == ["0", "1"]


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


def test_released_fit_is_told_apart_by_what_its_frames_hold(tmp_path, keras, caplog):
    folder = shutil.copytree(processes.ROOT / "tests/golden/features-1", tmp_path / "copy")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    assert len(fit(model, trajstore.Logger(folder / "resume.tar", resume=True))) == 3
    assert "the weights' shapes was" in caplog.text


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
        warnings.simplefilter("ignore", TrajstoreWarning)  # that these losses cannot be stored
        ran = [
            script(build(loss=kind(p)), epochs=1) for kind in (Power, partial) for p in (1, 2, 1)
        ]
    assert ran == [[1], [1], [0]] * 2


def test_connections_count(script, keras, caplog):
    def wired(skip_from):
        flow = [keras.Input((4,))]
        for _ in range(2):
            flow.append(keras.layers.Dense(4)(flow[-1]))
        model = keras.Model(flow[0], keras.layers.Add()([flow[skip_from], flow[-1]]))
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    assert [script(wired(0)), script(wired(0))] == [[2], [0]]
    assert script(wired(1)) == [2] and "the model's connections was" in caplog.text


def as_dataset(x, y, factor=1.0):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
    return {"x": data.map(lambda inputs, labels: (inputs, labels * factor)), "shuffle": False}


OTHER_DATA = {
    "labels": ({"x": X, "y": Y}, {"x": X, "y": -Y}),
    "length": ({"x": X, "y": Y}, {"x": X[:31], "y": Y[:31]}),
    "sample_weight": ({"x": X, "y": Y}, {"x": X, "y": Y, "sample_weight": np.arange(32.0)}),
    "validation": [{"x": X, "y": Y, "validation_data": (X, sign * Y)} for sign in (1, -1)],
    "dataset": (lambda: as_dataset(X, Y), lambda: as_dataset(X, -Y)),
    "map": (lambda: as_dataset(X, Y), lambda: as_dataset(X, Y, -1.0)),
}


@pytest.mark.parametrize("kind", OTHER_DATA)
def test_fit_on_other_data_is_a_new_run(path, build, new_process, kind):
    for data, runs in zip(np.repeat(OTHER_DATA[kind], 2), (1, 1, 2, 2), strict=True):
        new_process()
        given = data() if callable(data) else data
        build().fit(**given, verbose=0, callbacks=[trajstore.Logger(path, resume=True)])
        assert [group.frames for group in trajstore.groups(path).values()] == [2] * runs


def test_other_loaded_weights_are_a_new_run_but_the_fits_own_are_not(script, build, path):
    def loaded(weights):
        (model := build()).set_weights(weights)
        return model

    base = build().get_weights()
    script(loaded(base), until=1)
    script(loaded([-one for one in base]), until=1)
    assert script(loaded(trajstore.Trajectory(path).get_weights())) == [1]
    assert script(loaded(base)) == [1]


def test_unseeded_script_resumes_though_it_draws_other_data(path, keras, new_process):
    def run(until=None):
        new_process()
        random.seed(until)
        model, trained = small_model(keras, run_eagerly=True), []
        x, stops = np.random.default_rng(until).normal(size=(32, 4)), (None, until)
        count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: trained.append(1))
        for stop in stops:
            logger = trajstore.Logger(path, resume=True)
            callbacks = [raising(keras, KeyboardInterrupt, stop), count, logger]
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
                model.fit(x, Y, epochs=2, verbose=0, callbacks=callbacks)
        return len(trained)

    run(until=1)
    with pytest.warns(TrajstoreWarning, match="the training data has other values"):
        assert run(until=9) == 1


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


def scheduled(keras, rate):
    return {"callbacks": [keras.callbacks.LearningRateScheduler(lambda epoch: rate * 0.9**epoch)]}


def patient(keras, patience):
    return {"callbacks": [keras.callbacks.EarlyStopping("loss", patience=patience)]}


def decayed(keras, steps):
    return {"optimizer": keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, steps))}


def one_shard(keras, fold):
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).shard(4, fold).batch(8), "y": None}


def loaded(keras, number):
    return {"value": number / 10}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (scheduled, "the schedule rate was 1 and is 2"),
        (patient, "EarlyStopping patience was 1 and is 2"),
        (decayed, "decay_steps was 1 and is 2"),
        (one_shard, "was ['shard(4, 1)'] and is ['shard(4, 2)']"),
        (loaded, "starts from other weights"),
    ],
)
def test_what_an_unseeded_script_has_changed(path, keras, new_process, caplog, options, said):
    for number in (1, 1, 2):
        new_process()
        given = {"x": X, "y": Y, "callbacks": []} | options(keras, number)
        model = small_model(keras, given.pop("optimizer", "sgd"), run_eagerly=True)
        if value := given.pop("value", None):
            model.set_weights([np.full_like(one, value) for one in model.get_weights()])
        given["callbacks"].append(trajstore.Logger(path, resume=True))
        model.fit(**given, verbose=0, shuffle=False)
    skipped, new = caplog.messages
    assert "nothing is left to train" in skipped and "this is a new run" in new and said in new


def test_unseeded_folds_get_to_the_one_that_was_stopped(path, keras, new_process):
    def script(seed, until):
        new_process()
        rows, trained = np.random.default_rng(seed).permutation(len(X)), []
        count = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: trained.append(epoch))
        for fold in (0, 1):
            stop = raising(keras, KeyboardInterrupt, until if fold else None)
            logger = trajstore.Logger(path, group=f"fold{fold}", resume=True)
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(logger):
                own, model = rows[fold::2], small_model(keras, run_eagerly=True)
                model.fit(X[own], Y[own], epochs=2, verbose=0, callbacks=[stop, count, logger])
        return trained

    assert script(0, until=1) == [0, 1, 0]
    with pytest.warns(TrajstoreWarning, match="the training data has other values"):
        assert script(1, until=None) == [1]
