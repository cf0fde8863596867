"""What Ray's workers run in the tests."""

import os
import signal
from pathlib import Path

import numpy as np

import trajstore.ray
from tests.support import training


def two_workers(config):
    """Rank 0 is killed once, with frame 4 synced but not yet reported."""
    import ray.train
    import tensorflow as tf
    import tf_keras as keras

    rank, folder = ray.train.get_context().get_world_rank(), Path(config["folder"])

    report, mark = ray.train.report, folder / "killed"

    def dying_report(metrics, **options):
        if (rank, metrics["epoch"]) == (0, 4) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        report(metrics, **options)

    ray.train.report = dying_report
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")
    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: np.savez(folder / f"{rank}-{epoch}", *model.get_weights())
    )
    data = tf.data.Dataset.from_tensor_slices((training.X, training.Y)).batch(8)
    model.fit(data, epochs=6, verbose=0, callbacks=[watch, trajstore.ray.Logger()])


def trial(config):
    """Two fits, the second of which fails once."""
    import keras

    keras.utils.set_random_seed(0)
    model = training.small_model(keras, config["optimizer"](config["rate"]))
    training.fit(model, trajstore.ray.Logger(), epochs=2)
    mark = Path(config["folder"], str(config["rate"]))
    failing = [] if mark.exists() else [training.raising(keras, RuntimeError("once"), 1)]
    mark.touch()
    training.fit(
        model, *(failing if config["rate"] > 0.05 else []), trajstore.ray.Logger(), epochs=3
    )
