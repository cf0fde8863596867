import gc
import tarfile
import time

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.training import X, Y, fit, raising, small_model
from trajstore.errors import LockedError, TrajstoreWarning


def labels(path, **options):
    return trajstore.Trajectory(path, **options).frames


def test_logs_initial_weights_then_each_epoch_with_its_fields(path, keras):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)
    model, started = small_model(keras, keras.optimizers.SGD(schedule)), time.time()
    seen = [model.get_weights(), *fit(model, trajstore.Logger(path), validation_data=(X, Y))]
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["0", "1", "2", "3"]
        for frame, weights in zip(run, seen, strict=True):
            arrays.assert_same_list(run.get_weights(frame), weights)
            assert started <= frame.time <= time.time()
        assert [(f.epoch, f.step) for f in run] == [(None, 0), (0, 4), (1, 8), (2, 12)]
        assert run[0].metrics == {}
        assert run.metrics["val_loss"][1:].tolist() == model.history.history["val_loss"]
        assert run.metrics["learning_rate"][1:] == pytest.approx([0.05, 0.025, 0.0125])
        assert list(run[0]) == ["dense/kernel", "dense/bias", "dense_1/kernel", "dense_1/bias"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"period": 2}, ["0", "2", "4", "5"]),
        ({"when": "pre_epoch", "period": 2}, ["0", "2", "4", "5"]),
        ({"when": "post_batch", "period": 6}, ["0", "6", "12", "18", "20"]),
        ({"when": "pre_batch", "period": 6}, ["0", "6", "12", "18", "20"]),
        ({"step_offset": 9, "period": 5}, ["9", "10", "14"]),
    ],
    ids=str,
)
def test_labels_count_what_is_complete(path, keras, options, expected):
    seen = fit(small_model(keras), trajstore.Logger(path, **options), epochs=5)
    with trajstore.Trajectory(path) as run:
        assert run.frames == expected
        arrays.assert_same_list(run.get_weights(), seen[-1])
        per_label = 1 if "batch" in options.get("when", "") else 4
        assert [f.step for f in run] == [(int(n) - int(expected[0])) * per_label for n in expected]
        assert all("loss" in frame.metrics for frame in run[1:])


def test_batches_are_counted_under_steps_per_execution(path, keras):
    model = small_model(keras, steps_per_execution=3)
    fit(model, trajstore.Logger(path, when="post_batch"), epochs=2)
    assert [(f.label, f.step) for f in trajstore.Trajectory(path)] == [
        (str(n), n) for n in (0, 3, 4, 7, 8)
    ]


def test_only_a_batch_logger_makes_keras_wait_for_each_batch(path, keras, monkeypatch):
    monkeypatch.setattr("keras.src.backend.IS_THREAD_SAFE", True)  # as under JAX
    for when, expected in (("post_epoch", True), ("post_batch", False)):
        callbacks = keras.callbacks.CallbackList([trajstore.Logger(path, when=when)])
        assert callbacks._async_train == expected


def test_later_fits_continue_the_history(path, keras):
    model, logger = small_model(keras), trajstore.Logger(path, append=False)
    arrays.write(path, [{"old": 1}])
    seen = fit(model, logger, epochs=2) + fit(model, logger, epochs=1)
    seen += fit(model, trajstore.Logger(path), epochs=5, initial_epoch=3)
    with trajstore.Trajectory(path) as run:
        assert [view.frames for view in run.fits] == [["0", "1", "2"], ["3"], ["4", "5"]]
        assert [frame.epoch for frame in run[1:]] == [0, 1, 0, 3, 4]
        arrays.assert_same_list(run.get_weights("3"), seen[2])


@pytest.mark.xdist_group("tensorflow")
def test_fit_in_a_new_process_continues_under_the_first_names(path, keras):
    fit(small_model(keras), trajstore.Logger(path), epochs=2)
    processes.script(
        """
        import sys, keras, trajstore
        from tests.support.training import fit, small_model
        small_model(keras)
        model = small_model(keras, keras.optimizers.SGD(0.3))
        assert model.layers[0].name == "dense_2"
        trajstore.Trajectory(sys.argv[1]).restore(model)
        fit(model, trajstore.Logger(sys.argv[1]), epochs=1)
        """,
        path,
        keras="tensorflow",
    )
    with trajstore.Trajectory(path) as run, tarfile.open(path) as archive:
        assert run.frames == ["0", "1", "2", "3"]
        assert list(run[3]) == list(run[0])
        assert [type(m.optimizer).__name__ for _, m in run.replay([2, 3])] == ["Adam", "SGD"]
        assert [name for name in archive.getnames() if "model.json" in name] == ["keras/model.json"]


def test_jump_is_stored_with_its_parent_and_warned_of(path, keras):
    model = small_model(keras)
    seen = fit(model, trajstore.Logger(path))
    model.set_weights(seen[0])
    with pytest.warns(TrajstoreWarning, match=r"jumps.*frame '1'"):
        fit(model, trajstore.Logger(path), epochs=1)
    for _ in range(2):
        model.set_weights([weights * 1.001 for weights in model.get_weights()])
        with pytest.warns(TrajstoreWarning, match="new to it"):
            fit(model, trajstore.Logger(path), epochs=0)
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["0", "1", "2", "3", "3.start", "4", "4.start", "4.start.2"]
        assert (run["3.start"].parent, run["4.start"].parent) == ("1", None)


@pytest.mark.parametrize("logger_is_last", [True, False])
@pytest.mark.parametrize("restore", [True, False])
def test_early_stopping(path, keras, restore, logger_is_last):
    stop = keras.callbacks.EarlyStopping(
        "loss", patience=2, mode="max", restore_best_weights=restore
    )
    model, callbacks = small_model(keras), [stop, trajstore.Logger(path, period=2)]
    seen = fit(model, *(callbacks if logger_is_last else callbacks[::-1]), epochs=9)
    with trajstore.Trajectory(path) as run:
        arrays.assert_same_list(run.get_weights("3"), seen[2])
        assert "loss" in run["3"].metrics
        if restore and logger_is_last:
            assert (run.frames, run[-1].metrics) == (["0", "2", "3", "3.end"], {})
            arrays.assert_same_list(run.get_weights(), seen[0])
        else:
            assert run.frames == ["0", "2", "3"]


def test_averaged_weights_get_an_end_frame(path, keras):
    model = small_model(keras, keras.optimizers.Adam(use_ema=True))
    fit(model, trajstore.Logger(path), epochs=1)
    assert labels(path) == ["0", "1", "1.end"]
    arrays.assert_same_list(trajstore.Trajectory(path).get_weights(), model.get_weights())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_interrupted_fit_keeps_its_epochs_and_its_count(path, keras, error):
    model = small_model(keras)
    with pytest.raises(error) as still_held:
        fit(model, raising(keras, error, at_epoch=3), trajstore.Logger(path, period=2), epochs=9)
    gc.collect()
    assert labels(path) == ["0", "2"]
    with pytest.warns(TrajstoreWarning, match="jumps"):
        fit(model, trajstore.Logger(path, period=2), epochs=1)
    assert labels(path) == ["0", "2", "3.start", "4"]
    assert still_held.traceback


def test_running_fit_is_not_taken_over(path, keras):
    def intrude(epoch, logs):
        with pytest.raises(LockedError):
            trajstore.Trajectory(path, "a")

    intruder = keras.callbacks.LambdaCallback(on_epoch_end=intrude)
    loggers = trajstore.Logger(path), trajstore.Logger(path, when="post_batch", group="fine")
    fit(small_model(keras), *loggers, intruder, epochs=2)
    assert (len(labels(path)), len(labels(path, group="fine"))) == (3, 9)


@pytest.mark.parametrize("eagerly", [False, True])
def test_model_built_inside_fit_logs_its_true_start_and_trains_the_same(path, keras, eagerly):
    def unbuilt():
        keras.utils.set_random_seed(3)
        model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=eagerly)
        return model

    fit(unbuilt(), trajstore.Logger(path), trajstore.Logger(path, group="too"), epochs=1)
    untouched = unbuilt()
    untouched.build((None, 4))
    for group in (None, "too"):
        with trajstore.Trajectory(path, group=group) as run:
            arrays.assert_same_list(run.get_weights("0"), untouched.get_weights())
            arrays.assert_same_list(run.get_weights("1"), fit(unbuilt(), epochs=1)[0])


def test_extras_are_stored_but_not_diffed(path, keras):
    model = small_model(keras)
    fit(model, trajstore.Logger(path, extras=lambda m: {"guess": m(X)}), epochs=2)
    with trajstore.Trajectory(path) as run:
        np.testing.assert_array_equal(run.series("guess")[-1], model(X))
        assert "guess" not in run.diff(0, -1)


def test_history_that_was_appended_by_hand_goes_on_after_its_numbers(path, keras):
    model = small_model(keras)
    with trajstore.Trajectory(path, "w") as run:
        run.append(model, "40")
    fit(model, trajstore.Logger(path), epochs=1)
    assert labels(path) == ["40", "41"]


@pytest.mark.parametrize("bad", [{"period": 0}, {"when": "later"}, {"group": 1}, {"extras": 3}])
def test_bad_arguments_fail_before_training(path, bad):
    with pytest.raises(trajstore.TrajstoreError, match=next(iter(bad))):
        trajstore.Logger(path, **bad)
