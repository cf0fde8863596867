"""The functions that take two frames, of one archive or of two."""

import math

import numpy as np

from trajstore._analysis.average import average, is_real
from trajstore._analysis.diff import Diff, compare
from trajstore._analysis.effective import effective_weights
from trajstore._base.types import STATE
from trajstore._history.state_files.reading import with_state
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame, unwrap


def diff(a: Frame, b: Frame, *, state: bool = False, effective: bool = False) -> Diff:
    """Compare two frames, of one archive or of two. Changes run from `a` to `b`.

    With `state`, their training states are compared instead of their weights. With `effective`,
    the weights are those that the model computes with: LoRA merged, integers times their scales.
    """
    for frame in (a, b):
        if not isinstance(frame, Frame):
            raise UsageTypeError(
                f"expected two Frames, such as run[0] and run.at('5'), found {frame!r:.80}. "
                "`run.diff(a, b)` takes positions and labels too."
            )
    if state and effective:
        raise UsageError(
            f"{unwrap(a).title}: `effective` is for weights, not for the training `state`. "
            "Pass one of the two."
        )
    if effective:
        return compare(effective_weights(unwrap(a)), effective_weights(unwrap(b)))
    old, new = (with_state(one).of_role(STATE) if state else one for one in map(unwrap, (a, b)))
    return compare(old, new)


def interpolate(a: Frame, b: Frame, t: float) -> Frame:
    """The frame `(1 - t) * a + t * b`, in memory. `a` and `b` may be of different runs.

    A `t` below 0 or above 1 goes on along that line. It has the names and the model of `a`;
    weights that are no floats are the nearer frame's.
    """
    if odd := [one for one in (a, b) if not isinstance(one, Frame)]:
        raise UsageTypeError(f"expected two Frames, such as run[0], found {odd[0]!r:.80}.")
    old, new = unwrap(a), unwrap(b)
    if not (is_real(t) and math.isfinite(t)):
        raise UsageError(
            f"{old.title}: `t` is a number, 0 for this frame and 1 for the other; found {t!r:.80}."
        )
    t, title = float(t), old.origin.title
    label, notes = (
        f"{t:g} of the way from {a.label} to {b.label}",
        {"first": a.label, "last": b.label, "t": t},
    )
    shares, nearer = np.array([1 - t, t]), None if t < 0.5 else new
    return Frame(average(title, (old, new), shares, old, label, notes, nearer))
