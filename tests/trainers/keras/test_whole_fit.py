"""A resumed fit's callbacks, `History` and data are those of an unbroken one."""

import shutil
import warnings

import numpy as np
import pytest

import trajstore
from tests.support import processes
from tests.support.training import X, Y, fit, raising, small_model
from trajstore.errors import InexactResumeWarning, TrajstoreWarning, UsageError

SCRIPT = processes.ROOT / "tests" / "support" / "broken_fits.py"
EVERYWHERE = "epochs batches averages dataset generator sequence unbuilt augmented stream"


def case(package, backend, cases, *marks):
    group = pytest.mark.xdist_group(backend if package == "keras" else package)
    return pytest.param(
        package,
        backend,
        cases.split(),
        marks=[group, *marks],
        id=f"{package}-{backend}-{cases[:6]}",
    )


@pytest.mark.parametrize(
    ("package", "backend", "cases"),
    [
        case("keras", "tensorflow", "batches"),
        case("keras", "tensorflow", EVERYWHERE.replace("batches", ""), pytest.mark.full),
        case("keras", "jax", f"{EVERYWHERE} branch", pytest.mark.full),
        case("keras", "torch", f"{EVERYWHERE} loader recurrent branch", pytest.mark.full),
        case("tf_keras", "tensorflow", f"{EVERYWHERE} recurrent branch", pytest.mark.full),
    ],
)
def test_broken_fit_ends_like_an_unbroken_one(tmp_path, package, backend, cases):
    assert processes.python(SCRIPT, package, tmp_path, *cases, keras=backend).stdout == ""


@pytest.fixture
def script(path, keras, new_process):
    """Runs as in a new process. With `until`, Ctrl-C ends it as that epoch begins."""

    def run(*callbacks, until=None, epochs=4, data=None, **options):
        new_process()
        keras.utils.set_random_seed(0)
        model, logger = (
            small_model(keras, run_eagerly=True),
            trajstore.Logger(path, resume=True, **options),
        )
        given = data() if data else {"x": X, "y": Y, "batch_size": 16}
        stop = raising(keras, KeyboardInterrupt, until)
        try:
            model.fit(**given, epochs=epochs, verbose=0, callbacks=[stop, *callbacks, logger])
        except KeyboardInterrupt:
            logger.close()
        return model

    return run


@pytest.mark.parametrize("fate", ["kept", "deleted", "cut in a row", "another's rows follow"])
def test_csv_log_has_each_epoch_once(script, keras, tmp_path, fate):
    log = tmp_path / "log.csv"
    script(keras.callbacks.CSVLogger(log, separator=";"), until=3, period=2)
    if fate == "deleted":
        log.unlink()
    elif fate == "cut in a row":
        log.write_bytes(log.read_bytes()[:-5])
    elif fate != "kept":
        log.write_bytes(log.read_bytes() + b"0;1;NA\r\n")
    script(keras.callbacks.CSVLogger(log, separator=";"), period=2)
    epochs = "".join(row.split(";")[0] for row in log.read_text().splitlines())
    assert epochs == ("epoch012023" if "follow" in fate else "epoch0123")


def test_new_fit_empties_the_csv_log_as_keras_does(script, keras, tmp_path):
    (log := tmp_path / "log.csv").write_text("epoch,loss\n7,1\n")
    script(callback := keras.callbacks.CSVLogger(log), epochs=1)
    assert [row[0] for row in log.read_text().split()] == ["e", "0"] and not callback.append


def test_callback_that_cannot_go_on_is_named(script, keras):
    class Counting(keras.callbacks.Callback):
        seen = 0

        def on_epoch_end(self, epoch, logs=None):
            self.seen += 1

    class Opaque(keras.callbacks.Callback):
        def state_dict(self):
            return {"file": object()}

        def load_state_dict(self, state):
            raise AssertionError

    with pytest.warns(
        TrajstoreWarning, match="state_dict of Opaque: it holds a value of type object"
    ):
        script(Counting(), Opaque(), until=2)
    with pytest.warns(TrajstoreWarning) as warned:
        script(Counting(), Opaque(), keras.callbacks.EarlyStopping("loss", patience=9))
    said = " ".join(str(one.message) for one in warned)
    assert "Counting starts afresh, though it had changed 'seen'" in said
    assert "Opaque starts afresh" in said and "no state is stored of 'EarlyStopping'" in said


def test_state_that_a_changed_callback_refuses(script, keras):
    class Changed(keras.callbacks.Callback):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            return state["new"]

    script(Changed(), until=1)
    with pytest.raises(UsageError, match=r"Changed cannot load its stored state \(KeyError"):
        script(Changed())


def test_callback_behind_the_logger_finds_the_archive_closed_at_the_end(path, keras):
    def tag(logs):
        with trajstore.Trajectory(path, "a") as run:
            run.tag("done", -1)

    after = keras.callbacks.LambdaCallback(on_train_end=tag)
    fit(small_model(keras), trajstore.Logger(path, resume=True), after, epochs=1)
    assert trajstore.Trajectory(path)["done"].label == "1"


def test_hooks_called_by_hand_warn(path, keras):
    logger = trajstore.Logger(path, resume=True)
    logger.set_model(small_model(keras))
    with pytest.warns(TrajstoreWarning, match="cannot find the fit's other callbacks"):
        logger.on_train_begin()
    logger.close()


def test_long_fit_on_a_generator_is_not_read_again_and_says_so(script, monkeypatch):
    def data():
        return {"x": ((X, Y) for _ in range(99)), "steps_per_epoch": 2}

    script(data=data, until=2)
    monkeypatch.setattr("trajstore._trainers.keras.inputs.LONGEST_REPLAY", 0)
    with pytest.warns(InexactResumeWarning, match="2 epochs before are too many to read again"):
        assert script(data=data).history.epoch == [0, 1, 2, 3]


def test_pipeline_that_shares_the_global_random_state_warns(script, keras):
    class Shuffling(keras.utils.PyDataset):
        num_batches = 1

        def __getitem__(self, i):
            return X, Y

        def on_epoch_end(self):
            np.random.rand()

    draw = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.random.rand())
    script(draw, data=lambda: {"x": Shuffling()}, until=2)
    with pytest.warns(TrajstoreWarning, match="shares the global random state of 'numpy'"):
        script(draw, data=lambda: {"x": Shuffling()})


def test_model_trains_after_an_error_while_batches_were_skipped(script, path, keras, new_process):
    def batches(count):
        yield from [(X, Y)] * count
        raise OSError

    script(data=lambda: {"x": batches(99), "steps_per_epoch": 4}, until=3)
    new_process()
    model, logger = small_model(keras), trajstore.Logger(path, resume=True)
    with pytest.raises(Exception, match="OSError"):
        model.fit(batches(6), steps_per_epoch=4, epochs=4, verbose=0, callbacks=[logger])
    history = model.fit(X, Y, validation_data=(X, Y), verbose=0).history
    assert int(model.optimizer.iterations) == 13 and set(history) == {"loss", "val_loss"}
    logger.close()


def test_released_state_file_gives_a_whole_history(tmp_path, keras):
    folder = shutil.copytree(processes.ROOT / "tests/golden/features-1", tmp_path / "copy")
    model, slower = small_model(keras), keras.callbacks.ReduceLROnPlateau("loss")
    with pytest.warns(TrajstoreWarning, match="no state is stored of 'ReduceLROnPlateau'"):
        fit(model, slower, trajstore.Logger(folder / "resume.tar", resume=True), epochs=5)
    assert model.history.epoch == [0, 1, 2, 3, 4]
    assert {k: len(v) for k, v in model.history.history.items()} == {"loss": 5, "learning_rate": 5}


@pytest.mark.full
def test_tf_keras_dropout_without_a_state_warns(path, new_process):
    import tf_keras

    def train(epochs):
        new_process()
        layers = tf_keras.layers
        model = tf_keras.Sequential([layers.Dropout(0.5, name="drop"), layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(X, Y, epochs=epochs, verbose=0, callbacks=[trajstore.Logger(path, resume=True)])

    with warnings.catch_warnings():
        warnings.simplefilter("error", TrajstoreWarning)
        train(1)
    with pytest.warns(TrajstoreWarning, match="random state of .*/drop/.* cannot be stored"):
        train(2)


def test_thinned_copy_skips_and_goes_on_like_its_original(path, keras, new_process):
    def script(archive, epochs):
        new_process()
        keras.utils.set_random_seed(0)
        model, results = small_model(keras), []
        for count in (3, 3, epochs):
            model.compile(keras.optimizers.Adam(0.01, use_ema=True), "mse", run_eagerly=True)
            seen = fit(model, trajstore.Logger(archive, resume=True), epochs=count, batch_size=32)
            results.append((len(seen), model.history.history, model.get_weights()[0].tobytes()))
        return results

    first = script(path, 2)
    trajstore.convert(path, thin := path.with_name("thin.tar"), every=9)
    again = script(thin, 3)
    assert again == script(path, 3) and [count for count, *_ in again] == [0, 0, 1]
    assert [one[1:] for one in again[:2]] == [one[1:] for one in first[:2]]
