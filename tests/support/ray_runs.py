"""What Ray's workers run in the tests."""

import os
import signal
import time
from pathlib import Path

import numpy as np

import trajstore.ray
from tests.support import training


def two_workers(config):
    """Rank 0 is killed once, with frame 4 synced but not yet reported. Its encoder is slow."""
    import ray.train
    import tensorflow as tf
    import tf_keras as keras
    from ray.train.v2._internal.execution.storage import StorageContext

    from trajstore._formats.packed.frames.encoder import FrameEncoder

    rank, folder = ray.train.get_context().get_world_rank(), Path(config["folder"])

    persist, mark = StorageContext.persist_current_checkpoint, folder / "killed"

    def dying(*arguments):
        run = trajstore.Trajectory(logger.filename)
        if run.frames[-1] == "4" and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return persist(*arguments)

    def slow(encoder, commit, write=FrameEncoder.write_values):
        deadline = time.monotonic() + 60
        while encoder._frame.info.label == "1" and not (folder / "0-1.npz").exists():
            assert time.monotonic() < deadline, "the next epoch has waited for the encoder"
            time.sleep(0.01)
        write(encoder, commit)

    StorageContext.persist_current_checkpoint, FrameEncoder.write_values = dying, slow
    logger = trajstore.ray.Logger()
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")
    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: np.savez(folder / f"{rank}-{epoch}", *model.get_weights())
    )
    data = tf.data.Dataset.from_tensor_slices((training.X, training.Y)).batch(8)
    model.fit(data, epochs=6, verbose=0, callbacks=[watch, logger])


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


def sharded(config):
    """Rank 1 is killed once, while frame 3 is being written."""
    import ray.train

    from tests.support import ranks

    optimizer, mark = ranks.adam(net := ranks.model("fsdp2")), Path(config["folder"], "killed")
    parts, options = {"model": net, "optimizer": optimizer}, config["options"]
    with trajstore.Recorder(config["url"], parts, resume=True, storage_options=options) as recorder:
        for step in recorder.range(5):
            recorder.log({"loss": ranks.train(net, optimizer, step)})
            if (ranks.rank(), step) == (1, 2) and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
    ray.train.report({})
