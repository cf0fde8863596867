"""Telling whether a fit goes on with a run that its group holds, or starts another."""

import contextlib
import itertools
import math
from collections.abc import Sequence

from trajstore._base.fields import Parent
from trajstore._base.types import FrameInfo, FrameKind, Snapshot, tensor_digests
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._trainers.counts import is_after_training
from trajstore.errors import DamageError


def origin_of(
    history: History, start: Snapshot, digest: int, parent: Parent | None
) -> FrameInfo | None:
    """Return a frame of the run that these starting weights go on from, or None for a new run.

    `digest` is of those weights, and `parent` the last frame that has exactly them, if one has.
    """
    infos = history.group.infos()
    untrained = [at for at, info in enumerate(infos) if not is_after_training(info)]
    if len(infos) == len(untrained) == 1:  # there is no training to lose
        return infos[0]
    if is_untrained(infos, digest):
        return None
    if parent is not None:
        return next((i for i in infos if i.id == parent.id and is_after_training(i)), None)
    # After pruning or under a new head, some tensors are still as the run's training left them.
    if untrained:
        with contextlib.suppress(DamageError):
            first, last = history.frame(untrained[-1]), history.frame(len(infos) - 1)
            if (_digests(last) - _digests(first)).intersection(tensor_digests(start)):
                return last.info
    return None


def is_untrained(infos: Sequence[FrameInfo], digest: int) -> bool:
    """Whether a run started from these weights. In a warm-up, later frames may still have them."""
    return any(digest in info.digests and not is_after_training(info) for info in infos)


def _digests(frame: StoredFrame) -> set[int]:
    """Collect the digests of its weights, but for single numbers, which may be equal by chance."""
    specs = frame.schema.tensors
    slots = (slot for slot in frame.slots.values() if math.prod(specs[slot].shape) > 1)
    return set(map(frame.reader.given_digest, slots))


def start_of_last(infos: Sequence[FrameInfo]) -> int:
    """Return the position of the frame from which the last loop that trained has been counting.

    The states before it are of other loops, so that loop cannot be resumed from them.
    """
    has_trained = False
    for at, (before, info) in reversed(list(enumerate(itertools.pairwise(infos), 1))):
        has_trained |= is_after_training(info)
        if has_trained and info.fields.fit != before.fields.fit and _counts_anew(before, info):
            return at
    return 0


def _counts_anew(before: FrameInfo, first: FrameInfo) -> bool:
    """Whether a fit's first frame shows that its loop began at zero, and was not resumed."""
    if first.kind is not FrameKind.TRAINED:
        return not is_after_training(first)
    was, now = ((info.fields.step or 0, info.fields.epoch or 0) for info in (before, first))
    return is_after_training(before) and now <= was
