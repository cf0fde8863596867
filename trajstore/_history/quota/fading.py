"""How coarse each tensor of an old frame may become."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trajstore._base import dtypes, moments, on_disk
from trajstore._base.on_disk import Values
from trajstore._base.types import WEIGHT, TensorSpec
from trajstore._formats.codec.reference.bounded import SMALL
from trajstore._formats.protocol import FrameReader

# Each level's error adds to those before it, so they lie far apart, and the last gets most.
_LEVELS = (0.01, 0.1, 1.0)
_SHARE_OF_DISTANCE = 1 / 5


class Coarseness(NamedTuple):
    scales: tuple[float, ...]  # the further error for each slot, as a fraction of its RMS
    tolerance: float  # the largest that any error then is, as a fraction of the true RMS


def level_after(level: float, max_tolerance: float) -> float:
    """Return the first level that is much coarser than this, or else the last."""
    return next(
        (one * max_tolerance for one in _LEVELS if one * max_tolerance > 3 * level), max_tolerance
    )


def coarseness(
    frame: FrameReader, values: Sequence[Values], first: FrameReader, level: float, most: float
) -> Coarseness:
    """Work out the errors that bring a frame to a level, where the last level is `most`.

    At the last level a tensor's error is `most` times its RMS, or a fifth of the RMS of its
    distance from the `first` frame if that is less. The true values are no longer known, so both
    are taken as small as the errors so far allow.
    """
    at_first = {(one.name, one.shape): at for at, one in _floats(first)}
    scales, tolerance = [0.0] * len(values), 0.0
    for slot, spec in _floats(frame):
        other, bound = at_first.get((spec.name, spec.shape)), frame.bound(slot)
        if spec.alias_of is not None or math.prod(spec.shape) < SMALL:
            continue
        if other is not None and is_the_same(frame, slot, first, other):
            continue
        rms, distance = _measure(values[slot], None if other is None else first.unread(other))
        doubt = bound + (0 if other is None else first.bound(other))
        limit = min(most * (rms - bound), _SHARE_OF_DISTANCE * (distance - doubt))
        if (
            math.isfinite(rms)
            and not math.isnan(distance)
            and (limit := limit * level / most) > bound
        ):
            scales[slot], tolerance = (limit - bound) / rms, max(tolerance, limit / (rms - bound))
    return Coarseness(tuple(scales), min(tolerance, level))


def is_the_same(frame: FrameReader, slot: int, first: FrameReader, other: int) -> bool:
    """Whether two tensors are equal, as far as that can be told without reading them."""
    is_known = not (frame.is_sharded or first.is_sharded)
    return is_known and frame.digest(slot) == first.digest(other)


def _floats(frame: FrameReader) -> list[tuple[int, TensorSpec]]:
    specs = enumerate(frame.schema.tensors)
    return [(at, one) for at, one in specs if one.role == WEIGHT and dtypes.is_float(one.dtype)]


def _measure(values: Values, first: Values | None) -> tuple[float, float]:
    """Return a tensor's RMS, and that of its distance from `first`: infinite if there is none."""
    norms, distances = [], []
    for own, other in on_disk.in_step(values, values if first is None else first):
        norms.append(moments.norm(own))
        distances.append(math.inf if first is None else moments.distance(own, other))
    root = math.sqrt(values.size)
    return math.hypot(*norms) / root, math.hypot(*distances) / root
