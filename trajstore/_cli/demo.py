"""Train a small network on handwritten digits, log it, and look back at it."""

import argparse
import os
from pathlib import Path
from typing import Any

import trajstore
from trajstore._base import optional, text
from trajstore._frameworks.keras import which_keras
from trajstore._history import checks
from trajstore._storage import scratch
from trajstore.errors import ExistingFileError
from trajstore.trajectory.frames import view_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT.tar")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--force", action="store_true", help="replace the archive if it exists")


def run(arguments: argparse.Namespace) -> None:
    out = arguments.out
    epochs = checks.whole_number(out, "--epochs", arguments.epochs, 1)
    if os.path.lexists(out) and not arguments.force:
        raise ExistingFileError(f"{out}: the file exists. Choose another name, or pass --force.")
    train, held_out = _digits()
    keras = which_keras.load(which_keras.KERAS_3, "the demo")
    keras.utils.set_random_seed(0)
    model = _network(keras)
    print(f"Training on {len(train[0]):,} handwritten digits for {text.plural(epochs, 'epoch')}...")
    with scratch.folder(out) as folder:
        pattern = os.path.join(folder, "{epoch}.weights.h5")
        checkpoints = keras.callbacks.ModelCheckpoint(pattern, save_weights_only=True)
        callbacks = [checkpoints, trajstore.Logger(out, append=False)]
        model.fit(*train, epochs=epochs, validation_data=held_out, callbacks=callbacks, verbose=0)
        folder_size = sum(path.stat().st_size for path in Path(folder).iterdir())
    with trajstore.Trajectory(out) as history:
        print(f"\nRebuilt from {out} alone, and tried on {len(held_out[0])} held-out digits:")
        for label in dict.fromkeys(("0", "1", str(epochs))):
            scores = history.load(label).evaluate(*held_out, verbose=0, return_dict=True)
            print(f"  epoch {label:>3}: accuracy {scores['accuracy']:.1%}")
        print(f"\n{history.diff('1', -1)}\n")
        raw_size = len(history) * sum(array.nbytes for array in history[-1].values())
        size = view_of(history).history.archive.size()
        sizes = {
            f"{out}, {len(history)} frames, lossless": size,
            "the same weights, raw": raw_size,
            f"{epochs} Keras checkpoints (which hold the optimizer too)": folder_size,
        }
    rows = [[what, text.size(count), f"{count / size:.1f}x"] for what, count in sizes.items()]
    print(text.table(("stored as", "size", ""), rows))
    print(f"\nNext: trajstore log {out}")


def _digits() -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Load the UCI handwritten digits (Alpaydin and Kaynak), which scikit-learn ships."""
    datasets = optional.load("sklearn.datasets", "the demo", "scikit-learn")
    x, y = datasets.load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    return (x[:1500], y[:1500]), (x[1500:], y[1500:])


def _network(keras: Any) -> Any:
    hidden = [keras.layers.Dense(256, "relu", name=f"hidden_{i}") for i in (1, 2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, name="digits")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-4), loss, metrics=["accuracy"])
    return model
