"""The mean of the frames that a user has chosen."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from trajstore._analysis import average, factor_means
from trajstore._base import progress as progress_bar
from trajstore.errors import UsageError
from trajstore.trajectory.frame import Frame, unwrap

if TYPE_CHECKING:
    from trajstore.trajectory.frames import Frames


def mean_of(
    title: str,
    chosen: "Frames | list[Frame]",
    decay: float | None,
    weights: Iterable[float] | None,
    progress: bool,
    *,
    on_demand: bool = False,
) -> Frame:
    """With `on_demand`, a large mean is computed only as it is read, while its archive is open."""
    if not len(chosen):
        raise UsageError(f"{title}: there are no frames to average.")
    shares = average.shares_of(title, len(chosen), decay, weights)
    first, last = chosen[0].label, chosen[-1].label
    notes = {"averaged": len(chosen), "first": first, "last": last, "decay": decay}
    notes |= {} if weights is None else {"weights": shares.tolist()}
    model = unwrap(chosen[int(np.flatnonzero(shares)[-1])])
    if isinstance(chosen, list):  # which may have frames of several runs
        factor_means.check(title, list(map(unwrap, chosen)), shares, model)
    # A loop over a view would pass over a frame that has just been dropped.
    every = (unwrap(chosen[at]) for at in range(len(chosen)))
    parts = progress_bar.if_slow(every, len(chosen), "average", progress)
    label = f"average of {first} to {last}"
    return Frame(average.average(title, parts, shares, model, label, notes, on_demand=on_demand))
