"""Wrote logs-3.tar: metrics between frames, of a run that was stopped and resumed."""

import contextlib
import glob
import os

import numpy as np

import trajstore

for attempt, stop in enumerate((7, None)):
    source = {"w": np.zeros(2)}
    recorder = trajstore.Recorder("logs-3.tar", source, period=4, resume=True)
    with contextlib.suppress(KeyboardInterrupt), recorder:
        for epoch in recorder.range(10):
            if epoch == stop:
                raise KeyboardInterrupt
            source["w"] += 1
            recorder.log({"loss": epoch + attempt / 2} | ({"odd": np.nan} if epoch == 5 else {}))
for name in glob.glob("logs-3.tar.state-*"):
    os.remove(name)
