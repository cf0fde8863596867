"""A training script that can be killed and run again: resumable.py KERAS ARCHIVE [KILL]

It freezes, then fine-tunes. KILL is "epoch:N" (in the N-th epoch of this process), or "between:N"
(between the state file and the frame labelled N). Prints a digest of the final weights.
"""

import hashlib
import importlib
import os
import sys

import trajstore
from tests.support.training import X, Y
from trajstore._formats.packed.writer import PackedGroupWriter

keras = importlib.import_module(sys.argv[1])
if sys.argv[1] == "tf_keras":
    keras.backend.experimental.enable_tf_random_generator()
kind, _, moment = "".join(sys.argv[3:]).partition(":")
write_frame, epochs = PackedGroupWriter.write_frame, []


def write_or_die(group, frame, superseding):
    if kind == "between" and frame.info.label == moment and len(group.reader):
        os.kill(os.getpid(), 9)
    write_frame(group, frame, superseding)


def count_or_die(epoch, logs):
    epochs.append(epoch)
    if kind == "epoch" and len(epochs) == int(moment):
        trajstore.Trajectory(sys.argv[2])  # lets the queue empty, so that the test knows its place
        os.kill(os.getpid(), 9)


PackedGroupWriter.write_frame = write_or_die
keras.utils.set_random_seed(0)
layers = keras.layers
model = keras.Sequential(
    [layers.Dense(300), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
)
for trainable, count in ((False, 4), (True, 6)):
    model.layers[0].trainable = trainable
    model.compile(keras.optimizers.Adam(0.01), "mse")
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=count_or_die),
        keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9),
        keras.callbacks.EarlyStopping(
            "loss", mode="max", patience=9, restore_best_weights=trainable
        ),
        trajstore.Logger(sys.argv[2], resume=True, keep_states=2, tolerance=1e-2),
    ]
    model.fit(X, Y, batch_size=8, epochs=count, verbose=0, callbacks=callbacks)
print(len(epochs), hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest())
