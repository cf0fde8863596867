"""Scripts that must end alike, broken or not: broken_fits.py KERAS FOLDER [CASE...]

Each is run straight, and then again and again, each time ended a little later. Prints the cases
that differ. A module of its own, since a process has one back end.
"""

import importlib
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import trajstore
from trajstore._trainers.keras import inputs, resume
from trajstore.errors import TrajstoreWarning

keras = importlib.import_module(sys.argv[1])
IS_OLD = sys.argv[1] == "tf_keras"
C = keras.callbacks
_rng = np.random.default_rng(0)
X, XV = _rng.normal(size=(36, 4)).astype("float32"), _rng.normal(size=(8, 4)).astype("float32")
Y, YV = (x[:, :1] + _rng.normal(size=(len(x), 1)).astype("float32") for x in (X, XV))
ARRAYS = {"x": X, "y": Y, "batch_size": 8}  # five batches, the last one short


class Killed(BaseException):
    pass


class Kill(C.Callback):
    """After so many batches of this run."""

    def __init__(self, batches):
        super().__init__()
        self.left = iter(range(batches))

    def on_train_batch_begin(self, batch, logs=None):
        if next(self.left, None) is None:
            raise Killed


class Own(C.Callback):
    """Adds to the logs, draws a random number and moves the weights."""

    def on_train_begin(self, logs=None):
        self.sums = {0: (np.zeros(5000, "float32"), 0), "tensor": self.model.layers[-1].bias * 1}

    def on_epoch_end(self, epoch, logs=None):
        total, count = self.sums[0]
        self.sums[0] = (total + np.float32(np.random.rand()), count + 1)
        logs["own"] = float(total[0]) + count
        bias = self.model.layers[-1].bias
        bias.assign(bias * 0.5)

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.sums = state


def model(built=True, steps=1, **adam):
    layers = keras.layers
    body = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    made = keras.Sequential([*[keras.Input((4,))] * built, *body, layers.Dense(1)])
    made.compile(
        keras.optimizers.Adam(0.1, **adam), "mse", metrics=["mae"], steps_per_execution=steps
    )
    return made


def fit(net, callbacks, epochs=4, **data):
    history = net.fit(epochs=epochs, callbacks=callbacks, verbose=0, **(data or ARRAYS))
    columns = {name: [float(x) for x in column] for name, column in history.history.items()}
    return [one.tobytes() for one in net.get_weights()], history.epoch, columns


def usual_callbacks(logger, kill, **options):
    scores, by = [5, 2, 3, 2.5, 4, 3, 1], {"monitor": "score", "mode": "min"}
    net, early = model(), C.EarlyStopping(patience=4, restore_best_weights=True, **by)
    best = C.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True, **by)
    callbacks = [
        logger(**options),  # first, where the docs say last
        kill,
        C.LearningRateScheduler(lambda _, rate: rate * 0.9),
        C.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])),
        C.ReduceLROnPlateau(patience=2, cooldown=1, **by),
        Own(),
        early,
        best,
        C.CSVLogger("log.csv"),
    ]
    result = fit(net, callbacks, 12, validation_data=(XV, YV), **ARRAYS)
    assert early.stopped_epoch == 5
    net.load_weights("best.weights.h5")
    saved = [one.tobytes() for one in net.get_weights()]
    return result, early.best_epoch, float(best.best), saved, Path("log.csv").read_text()


def averages(logger, kill):
    swap = [] if IS_OLD else [C.SwapEMAWeights(swap_on_epoch=True)]
    net = model(use_ema=True, ema_momentum=0.8)
    return fit(net, [*swap, kill, logger(period=2)], 5, validation_data=(XV, YV), **ARRAYS)


def two_fits_on_one_dataset(logger, kill):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(36).batch(8)
    net, log = model(), C.CSVLogger("log.csv", append=True)
    slower = C.LearningRateScheduler(lambda _, rate: rate * 0.5)
    first = fit(net, [slower, log, kill, logger()], 2, x=data)
    second = fit(net, [log, kill, logger()], 5, x=data, initial_epoch=net.history.epoch[-1] + 1)
    return first, second, Path("log.csv").read_text()


def endless_generator(logger, kill):
    def batches():
        for rows in map(np.random.default_rng(1).permutation, iter(lambda: 36, 0)):
            yield X[rows[:8]], Y[rows[:8]]

    callbacks = [kill, logger(when="post_batch", period=3)]
    return fit(model(), callbacks, x=batches(), steps_per_epoch=5)


def sequence(logger, kill):
    class Shuffling(keras.utils.Sequence):
        rows = np.arange(36)

        def __len__(self):
            return 5

        def __getitem__(self, i):
            return X[self.rows[8 * i : 8 * i + 8]], Y[self.rows[8 * i : 8 * i + 8]]

        def on_epoch_end(self):
            np.random.shuffle(self.rows)

    return fit(model(), [kill, logger()], x=Shuffling(), shuffle=not IS_OLD)


def unbuilt_with_several_steps_at_once(logger, kill):
    slower = C.LearningRateScheduler(lambda _, rate: rate * 0.9)
    callbacks = [slower, kill, logger(when="post_batch", period=2)]
    return fit(model(built=False, steps=2), callbacks)


def data_loader(logger, kill):
    import torch

    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
    return fit(model(), [kill, logger(when="post_batch", period=4)], x=loader)


def long_pipeline(logger, kill, repeats, **options):
    import tensorflow as tf

    flip, images = keras.layers.RandomFlip(seed=1), X.reshape(-1, 2, 2, 1)
    data = tf.data.Dataset.from_tensor_slices((images, Y)).shuffle(36, seed=2)
    data = (data.repeat() if repeats else data).batch(8)
    data = data.map(lambda x, y: (tf.reshape(flip(x, training=True), (-1, 4)), y))
    if keras.backend.backend() == "tensorflow":
        data = data.prefetch(2)
    else:  # Keras peeks at a batch first, and a thread would race with that in an unbroken fit too
        no_threads = tf.data.Options()
        no_threads.autotune.enabled = False
        data = data.with_options(no_threads)
    steps = {"steps_per_epoch": 3} if repeats else {}
    with mock.patch.object(inputs, "LONGEST_REPLAY", -1):
        return fit(model(), [kill, logger(**options)], x=data, **steps)


def recurrent(logger, kill):
    layers = [keras.layers.Reshape((4, 1)), keras.layers.GRU(1, stateful=True)]
    net = keras.Sequential([keras.Input((4,), batch_size=6), *layers])
    net.compile("adam", "mse")
    callbacks = [kill, logger(when="post_batch", period=4)]
    return fit(net, callbacks, 2, x=X, y=Y, batch_size=6, shuffle=False)


def branch_repeats_its_run():
    """Arrays, and then a pipeline."""
    import tensorflow as tf

    def pipeline():
        return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(36, seed=1).batch(8)}

    arrays = ARRAYS | {"shuffle": not IS_OLD}  # tf_keras cannot go on with another fit's shuffling
    for name, data in {"arrays": lambda: arrays, "pipeline": pipeline}.items():
        keras.utils.set_random_seed(0)
        slower = C.ReduceLROnPlateau("loss", patience=3, min_delta=9)
        logger = trajstore.Logger(f"{name}.tar", state="all")
        expected = fit(model(), [slower, logger], 5, **data())[0]
        keras.utils.set_random_seed(0)
        with trajstore.Trajectory(f"{name}.tar") as run:
            net, parent = run.load("2", state=True), run["2"]
        slower = C.ReduceLROnPlateau("loss", patience=3, min_delta=9)
        logger = trajstore.Logger(f"{name}.tar", group="control", parent=parent)
        if fit(net, [slower, logger], 5, initial_epoch=2, **data())[0] != expected:
            print("a branch differs on", name)


# With how many batches each run gets to train.
CASES = {
    "epochs": (usual_callbacks, [17, 9]),
    "batches": (lambda *a: usual_callbacks(*a, when="post_batch", period=2), [7, 5, 9]),
    "averages": (averages, [17]),
    "dataset": (two_fits_on_one_dataset, [7, 6, 12]),
    "generator": (endless_generator, [13]),
    "sequence": (sequence, [12]),
    "unbuilt": (unbuilt_with_several_steps_at_once, [0, 4]),
    "loader": (data_loader, [9]),
    "augmented": (lambda *a: long_pipeline(*a, False, when="post_batch", period=4), [13]),
    "stream": (lambda *a: long_pipeline(*a, True), [4, 4]),
    "recurrent": (recurrent, [9]),
}


def run(script, batches=10**6):
    resume._scripts.clear()
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    loggers = []

    def logger(**options):
        loggers.append(trajstore.Logger("run.tar", resume=True, **options))
        return loggers[-1]

    kill = Kill(batches)
    try:
        return script(logger, kill), batches - len(list(kill.left))
    except Killed:
        loggers[-1].close()
        return None


def check(name, folder):
    if name == "branch":
        os.chdir(folder.parent)
        return branch_repeats_its_run()
    script, kills = CASES[name]
    for side in ("straight", "broken"):
        (folder / side).mkdir(parents=True)
    os.chdir(folder / "straight")
    expected, total = run(script)
    os.chdir(folder / "broken")
    assert not any(run(script, batches) for batches in kills)
    got, trained = run(script)
    assert trained < total
    if got != expected:
        print(name, "differs when resumed")
    if name in ("epochs", "dataset") and run(script) != (expected, 0):
        print(name, "differs when skipped")


if __name__ == "__main__":
    warnings.simplefilter("error", TrajstoreWarning)
    if IS_OLD:
        keras.backend.experimental.enable_tf_random_generator()
    for case in sys.argv[3:]:
        check(case, Path(sys.argv[2]) / case)
