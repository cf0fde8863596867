"""The paths of some runs in one plane, from as much of the weights as is quick to read."""

import math
from collections.abc import Mapping

import numpy as np

from trajstore._analysis import pca, selection
from trajstore._analysis.frame_list import FrameList
from trajstore._base.progress import Steps
from trajstore._history.history import History
from trajstore._viewer.answers import Answer
from trajstore.errors import UsageError

_VALUES = 1 << 26  # that may be decoded
_LEAST_FRAMES = 8


def paths(runs: Mapping[str, tuple[History, int]]) -> Steps[Answer]:
    """Project runs, each given with its length, on one plane.

    Runs of another architecture than the first are left out.
    """
    most = max(_LEAST_FRAMES, pca.LANDMARKS // len(runs))
    picked, left_out = dict[str, tuple[History, list[int]]](), []
    for name, (history, count) in runs.items():
        positions = selection.spread(history, range(count), most)
        own = history, positions[_since_last_change(history, positions) :]
        if picked and not (yield from _are_alike(next(iter(picked.values())), own)):
            left_out.append(name)
        else:
            picked[name] = own
        yield 0.0
    frames = FrameList(list(picked.values()))
    spans = yield from pca.moving_spans(frames, None)
    decoded = sum(_frames_decoded(*one) for one in picked.values())
    whole = sum(span.size for span in spans)
    count = math.ceil(len(spans) * min(1, _VALUES / (whole * decoded or 1)))
    some = [spans[i] for i in selection.evenly(len(spans), max(count, 2))]
    found = yield from pca.project(frames, 2, some, block_values=pca.SPAN)
    parts = np.split(found.coordinates, np.cumsum([len(one) for _, one in picked.values()])[:-1])
    return {
        "paths": [
            {"run": name, "frames": positions, "x": own[:, 0].tolist(), "y": own[:, 1].tolist()}
            for (name, (_, positions)), own in zip(picked.items(), parts, strict=True)
        ],
        "leftOut": left_out,
        "explained": found.explained.tolist(),
        "share": sum(span.size for span in some) / whole if whole else 1,
    }


def _are_alike(*runs: tuple[History, list[int]]) -> Steps[bool]:
    try:
        yield from pca.moving_spans(FrameList([(one, at[:1]) for one, at in runs]), None)
    except UsageError:
        return False
    return True


def _since_last_change(history: History, picked: list[int]) -> int:
    """Return the index in `picked` at which the last architecture begins."""
    floats = (pca.floats(frame, None).values() for frame in history.frames(picked))
    shapes = [{(spec.name, spec.shape) for spec in own} for own in floats]
    return max((i + 1 for i, one in enumerate(shapes) if one != shapes[-1]), default=0)


def _frames_decoded(history: History, picked: list[int]) -> int:
    chains = (frame.reader.since_keyframe() + 1 for frame in history.frames(picked))
    return sum(map(min, chains, np.diff(picked, prepend=-(2**62)).tolist()))
