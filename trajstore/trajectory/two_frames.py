"""The functions that take two frames, of one archive or of two."""

import math

import numpy as np

from trajstore._analysis.average import average, is_real
from trajstore._analysis.diff import Diff, compare, compare_effective
from trajstore._base import text
from trajstore._base.types import STATE
from trajstore._history.state_files.reading import with_state
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame, unwrap


def diff(a: Frame, b: Frame, *, state: bool = False, effective: bool = False) -> Diff:
    """Return a `Diff` of what changed from one frame to another, of the same archive or not.

    Args:
        a: The `Frame` to start from.
        b: The `Frame` to compare it with.
        state: Whether to compare the training state instead of the weights.
        effective: Whether to compare the weights that the model computes with: LoRA adapters merged
            in, and quantized integers multiplied by their scales.

    Example:
        print(trajstore.diff(run[0], run[-1]))
    """
    for frame in (a, b):
        if not isinstance(frame, Frame):
            raise UsageTypeError(
                f"expected two Frames, such as run[0] and run.at('5'), found {text.brief(frame)}. "
                "`run.diff(a, b)` takes positions and labels too."
            )
    if state and effective:
        raise UsageError(
            f"{unwrap(a).title}: `effective` is for weights, not for the training `state`. "
            "Pass one of the two."
        )
    if effective:
        return compare_effective(unwrap(a), unwrap(b))
    old, new = (with_state(one).of_role(STATE) if state else one for one in map(unwrap, (a, b)))
    return compare(old, new)


def interpolate(a: Frame, b: Frame, t: float) -> Frame:
    """Return `(1 - t) * a + t * b` as a `Frame` in memory.

    The result has the names and the architecture of `a`. Weights that are not floats come from the
    nearer frame.

    Args:
        a: The `Frame` at `t = 0`.
        b: The `Frame` at `t = 1`, which may be of another run.
        t: The place on the line between them. It may be below 0 or above 1.

    Example:
        halfway = run.load(trajstore.interpolate(run[0], run[-1], 0.5))
    """
    if odd := [one for one in (a, b) if not isinstance(one, Frame)]:
        raise UsageTypeError(f"expected two Frames, such as run[0], found {odd[0]!r:.80}.")
    old, new = unwrap(a), unwrap(b)
    if not (is_real(t) and math.isfinite(t)):
        raise UsageError(
            f"{old.title}: `t` is a number, 0 for this frame and 1 for the other; "
            f"found {text.brief(t)}."
        )
    t, title = float(t), old.origin.title
    label, notes = (
        f"{t:g} of the way from {a.label} to {b.label}",
        {"first": a.label, "last": b.label, "t": t},
    )
    shares, nearer = np.array([1 - t, t]), None if t < 0.5 else new
    return Frame(average(title, (old, new), shares, old, label, notes, nearer))
