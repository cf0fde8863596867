"""A small archive that has every kind of commit, and what must hold of it after a fault."""

import os

import numpy as np

import trajstore
from tests.support import arrays

# TRAJSTORE_THOROUGH=1 takes every case where CI takes a sample, and more random ones.
THOROUGH = bool(os.environ.get("TRAJSTORE_THOROUGH"))
FRAMES = [
    {**frame, "frozen": np.arange(100, dtype="f4")}
    for frame in arrays.drifting(6, shapes={"w": (100,), "b": (2,)})
]


def write_story(path, covered=lambda count: None, parity=True):
    """Five of the six frames. Tells `covered` how many each flush or close has promised."""
    with trajstore.Trajectory(path, "a", keyframe_interval=3, parity=parity) as run:
        covered(0)
        run.append(FRAMES[0], metrics={"loss": 0})
        run.append(FRAMES[1], metrics={"loss": 1})
        run.flush()
        covered(2)
        run.handle.writeStr("notes.txt", "mine")
        for i in (2, 3, 4):
            run.append(FRAMES[i], metrics={"loss": i})
    covered(5)


def count_whole_frames(path):
    """Asserts that the archive holds the first so many frames, and nothing else."""
    with trajstore.Trajectory(path) as run:
        for i, frame in enumerate(run):
            assert frame.label == str(i)
            arrays.assert_same_frame(frame, FRAMES[i])
        return len(run)


def assert_appending_goes_on(path, count):
    arrays.write(path, [FRAMES[count]], "a")
    assert count_whole_frames(path) == count + 1
    assert trajstore.verify(path).damage == []
