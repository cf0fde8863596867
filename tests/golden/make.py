"""Wrote format-1.tar and its truth. A new format or codec gets a new file; this one stays."""

import keras
import ml_dtypes
import numpy as np

import trajstore
from tests.support import arrays, training

keras.utils.set_random_seed(0)
frames = arrays.drifting(5, shapes={"w": (1100,), "raw": (3,)})
for frame in frames:
    frame |= {"same": np.arange(200), "tied": frame["raw"], "text": np.array(["é"], object)}
    frame |= {"short": frame["w"][:300].astype(ml_dtypes.bfloat16)}
arrays.write("format-1.tar", frames, "x", group="lossless", keyframe_interval=4)
arrays.write("format-1.tar", frames, "a", group="bounded", tolerance=1e-3)
model = training.small_model(keras)
training.fit(model, trajstore.Logger("format-1.tar", 4, "post_batch", state="last"), epochs=2)
with trajstore.Trajectory("format-1.tar", "a") as run:
    run.save(model, "4")
    run.tag("good", "8")
    run.attach("notes", b"mine")
truth = {"predicted": model(training.X)}
for group in (None, "lossless", "bounded"):
    for frame in trajstore.Trajectory("format-1.tar", group=group):
        for name in frame.keys() - {"text"}:
            truth[f"{group}/{frame.label}/{name}"] = np.frombuffer(frame[name].tobytes(), "u1")
np.savez_compressed("format-1.npz", **truth)
