"""Wrote features-1/ in format 1: all that format-1.tar does not have. It stays as it is."""

import contextlib
import json
import os

import keras
import numpy as np
import torch

import trajstore
from tests.support import arrays, golden, training

os.mkdir("features-1")
os.chdir("features-1")
keras.utils.set_random_seed(0)

# A fit that was interrupted, with its state files; and a branch from it.
logger = trajstore.Logger("resume.tar", resume=True, keep_states=2, metadata={"seed": 0})
with contextlib.suppress(KeyboardInterrupt):
    stop = training.raising(keras, KeyboardInterrupt, at_epoch=3)
    training.fit(training.small_model(keras), stop, logger, epochs=5)
logger.close()
with trajstore.Trajectory("resume.tar") as run:
    parent, model = run["2"], run.load("2", state=True)
    unbroken = training.fit(run.load("3", state=True), epochs=2)[-1]
training.fit(model, trajstore.Logger("resume.tar", group="retry", parent=parent), epochs=1)

torch.manual_seed(0)
parts = golden.torch_parts()
with trajstore.Trajectory("torch.tar", "x") as run:
    for _ in range(2):
        golden.torch_step(parts)
        run.append(parts)
golden.torch_step(parts)

# Long enough for an index of several pages, with all that can be replaced.
frames = arrays.drifting(3, shapes={"w": (1100,)})
arrays.write("history.tar", frames, "x", group="restarted")
arrays.write("history.tar", frames[2:], "w", group="restarted")
with trajstore.Trajectory("history.tar", "a") as run:
    for i in range(70):
        run.append({"n": i}, metrics={"loss": 1 / (i + 1)}, metadata={"i": i}, extras={"e": [i]})
        if i % 30 == 0:
            run.tag("best")
            run.attach("scaler", b"version %d" % i)
            run.update_metadata({"epoch": i})
    run.save_weights({"n": -1}, "5")
    run.handle.writePath("frames/1/loss.f32.uni", [0.5])
wide = keras.Sequential([keras.Input((4,)), keras.layers.Dense(300), keras.layers.Dense(1)])
wide.compile("sgd", "mse")
options = {"group": "supplemented", "tolerance": 0.01, "state": "last"}
training.fit(wide, trajstore.Logger("history.tar", 2, "post_batch", **options), epochs=1)
np.savez("epoch_1.npz", **frames[0])
trajstore.import_checkpoints("epoch_1.npz", "history.tar", group="imported")
os.unlink("epoch_1.npz")
trajstore.convert("resume.tar", "classic.zip")

truth = {name: golden.contents(name) for name in golden.ARCHIVES}
truth["unbroken"] = [one.tolist() for one in unbroken]
truth["torch"] = {name: one.tolist() for name, one in parts["model"].state_dict().items()}
with open("truth.json", "w") as file:
    json.dump(truth, file)
