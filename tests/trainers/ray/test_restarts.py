"""Restarts at awkward moments. Ray is stood in for here; test_cluster.py has the real one."""

import shutil
import tracemalloc
import types

import pytest
from pyarrow import fs
from ray.train import Checkpoint

import trajstore
from tests.support import arrays
from tests.support.training import X, Y, fit, small_model
from trajstore._trainers.ray import worker as _worker


class Killed(Exception):
    pass


@pytest.fixture
def attempt(tmp_path, monkeypatch, keras):
    """Runs a function as Ray would, from the last checkpoint, and dies before its n-th report."""
    taken = []

    def run(function, dies_at=None, **config):
        def report(metrics, checkpoint):
            if len(taken) + 1 == dies_at:
                raise Killed
            taken.append(Checkpoint(shutil.copytree(checkpoint.path, tmp_path / f"c{len(taken)}")))

        api = types.SimpleNamespace(report=report, Checkpoint=Checkpoint)
        worker = _worker.Worker(
            api, 0, str(tmp_path), fs.LocalFileSystem(), config, taken[-1] if taken else None
        )
        monkeypatch.setattr(_worker, "current", lambda name: worker)
        keras.utils.set_random_seed(0)
        if dies_at is None:
            return function()
        with pytest.raises(Killed):
            function()

    return run


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_skipped_fit_gets_its_weights_and_its_losses_back(attempt, keras, tmp_path, dtype):
    def teacher_and_student():
        teacher, student = small_model(keras), small_model(keras)
        logger = trajstore.ray.Logger("teacher.tar", dtype=dtype)
        losses = teacher.fit(X, Y, epochs=2, verbose=0, callbacks=[logger]).history["loss"]
        fit(student, trajstore.ray.Logger())
        return teacher.get_weights(), losses

    attempt(teacher_and_student, dies_at=4)
    weights, losses = attempt(teacher_and_student)
    teacher = trajstore.Trajectory(tmp_path / "teacher.tar")
    arrays.assert_same_list(weights, teacher.get_weights("2"))
    assert teacher.get_weights("1")[0].dtype.name == (dtype or "float32")
    assert losses == list(teacher.metrics["loss"][1:])
    assert trajstore.Trajectory(tmp_path / "history.tar").frames == list("0123")


@pytest.mark.parametrize("dies_at", [2, 3, 4])
def test_a_second_model_is_a_run_of_its_own(attempt, keras, tmp_path, dies_at):
    def two_models():
        models = small_model(keras), small_model(keras)
        for model, epochs in zip(models, (2, 3), strict=True):
            fit(model, trajstore.ray.Logger(), epochs=epochs)
        return models

    attempt(two_models, dies_at=dies_at)
    models = attempt(two_models)
    # An attempt at the second model that Ray never heard of is kept too.
    assert len(trajstore.groups(tmp_path / "history.tar")) == 2 + (dies_at == 3)
    for model, group, frames in zip(models, ("earlier-1", None), ("012", "0123"), strict=True):
        run = trajstore.Trajectory(tmp_path / "history.tar", group=group)
        assert run.frames == list(frames)
        arrays.assert_same_list(model.get_weights(), run.get_weights(frames[-1]))


def test_best_weights_outlive_a_kill_between_fits(attempt, keras, tmp_path):
    def twice():
        model = small_model(keras, "sgd")
        worst = keras.callbacks.EarlyStopping(
            "loss", patience=2, mode="max", restore_best_weights=True
        )
        fit(model, worst, trajstore.ray.Logger(), epochs=9)
        start = model.get_weights()
        fit(model, trajstore.ray.Logger(), epochs=1)
        return start

    attempt(twice, dies_at=4)
    start, run = attempt(twice), trajstore.Trajectory(tmp_path / "history.tar")
    assert run.frames == ["0", "1", "2", "3", "3.end", "4"]
    arrays.assert_same_list(start, run.get_weights("1"))


def test_an_unreported_early_stop_is_superseded(attempt, keras, tmp_path):
    def train(stop_at):
        model = small_model(keras)
        stop = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == stop_at)
        )
        return fit(model, stop, trajstore.ray.Logger(period=3, tolerance=0.01), epochs=6)

    attempt(lambda: train(3), dies_at=2)
    first = trajstore.Trajectory(tmp_path / "history.tar")["4"]
    attempt(lambda: train(None))
    run = trajstore.Trajectory(tmp_path / "history.tar")
    assert run.frames == list("0346") and run["4"] != first


def test_a_changed_learning_rate_outlives_the_restored_optimizer(attempt, keras, tmp_path):
    def train(rate):
        fit(small_model(keras, keras.optimizers.Adam(rate)), trajstore.ray.Logger())

    attempt(lambda: train(0.5), dies_at=2, rate=0.5)
    attempt(lambda: train(0.25), rate=0.25)
    run = trajstore.Trajectory(tmp_path / "history.tar")
    assert list(run.metrics["learning_rate"][1:]) == [0.5, 0.25, 0.25] and run[-1].step == 12
    assert (run[0].metadata, run.metadata) == ({"rate": 0.5}, {"rate": 0.25})


def test_where_a_history_goes():
    import fsspec

    tune, unknown = types.SimpleNamespace(__name__="ray.tune"), types.SimpleNamespace(type_name="?")
    worker = _worker.Worker(tune, 0, "bucket/sweep/trial_7", unknown, {}, None)
    assert worker.locate("/shared/run.tar").address == "/shared/trial_7/run.tar"
    assert worker.locate("s3://other/run.tar").address == "s3://other/trial_7/run.tar"
    with pytest.raises(trajstore.TrajstoreError, match="Give a URL"):
        worker.locate("run.tar")
    wrapped = fs.PyFileSystem(fs.FSSpecHandler(fsspec.filesystem("memory", own=1)))
    worker.file_system = wrapped
    found = worker.locate("run.tar")
    assert (found.address, found.options) == ("memory://bucket/sweep/trial_7/run.tar", {"own": 1})


def test_a_rank_that_does_not_write_keeps_no_copy(attempt, keras, tmp_path, monkeypatch):
    api = types.SimpleNamespace(report=lambda metrics, checkpoint: None)
    worker = _worker.Worker(api, 1, str(tmp_path), fs.LocalFileSystem(), {}, None)
    monkeypatch.setattr(_worker, "current", lambda name: worker)
    layers = [keras.layers.Dense(size) for size in (*[500] * 12, 1)]
    (model := keras.Sequential([keras.Input((4,)), *layers])).compile("adam", "mse")
    peaks = []

    class Measured(trajstore.ray.Logger):
        def on_epoch_end(self, *arguments):
            tracemalloc.start()
            super().on_epoch_end(*arguments)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    fit(model, Measured())
    assert 1e6 < max(peaks) < 4 * model.count_params() / 2 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("dies_at", [4, 5, 7])
def test_callbacks_and_history_go_on_too(attempt, keras, tmp_path, dies_at):
    def train(*logger):
        keras.utils.set_random_seed(0)
        model, by, calls = small_model(keras), {"monitor": "loss", "mode": "max"}, keras.callbacks
        worst = calls.EarlyStopping(patience=4, restore_best_weights=True, **by)
        log = calls.CSVLogger(tmp_path / f"{len(logger)}.csv")
        fit(model, worst, calls.ReduceLROnPlateau(patience=2, **by), log, *logger, epochs=9)
        first = model.history.history, worst.stopped_epoch
        fit(model, *logger, epochs=2, shuffle=True)
        return model.get_weights(), first, (tmp_path / f"{len(logger)}.csv").read_text()

    attempt(lambda: train(trajstore.ray.Logger()), dies_at=dies_at)
    (weights, *rest), (expected, *others) = attempt(lambda: train(trajstore.ray.Logger())), train()
    arrays.assert_same_list(weights, expected)
    assert rest == others


def test_a_restart_under_keep_has_all_its_losses(attempt, keras, tmp_path):
    def train():
        logger = trajstore.ray.Logger(keep=trajstore.Keep(last=1))
        return small_model(keras).fit(X, Y, epochs=6, verbose=0, callbacks=[logger]).history["loss"]

    attempt(train, dies_at=4)
    losses = attempt(train)
    with trajstore.Trajectory(tmp_path / "history.tar") as run:
        assert len(losses) == 6 and losses == list(run.logs["loss"][1:])
        assert run.frames[-1] == "6" and len(run) <= 2
