"""Telling whether a fit goes on with a run that its group holds, or starts another."""

import contextlib
import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from trajstore._base.fields import Parent
from trajstore._base.types import (
    FrameInfo,
    FrameKind,
    Snapshot,
    snapshot_digest,
    tensor_digests,
    weights_digest,
)
from trajstore._frameworks.keras import adaptations
from trajstore._history import casting, earlier_runs
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._trainers import resemblance
from trajstore._trainers.counts import is_after_training
from trajstore.errors import DamageError


def is_start(info: FrameInfo, position: int) -> bool:
    """Whether a recorder stored this frame before its fit's first step."""
    # A branch begins with a count, and so does a run from a trainer's own checkpoint.
    is_first = position == 0 and not info.metrics
    return info.fields.fit is not None and (is_first or not is_after_training(info))


def has_training(history: History) -> bool:
    infos = history.group.with_dropped()
    return not all(is_start(info, position) for position, info in enumerate(infos))


class StartingWeights:
    """The weights that a fit begins with."""

    def __init__(self, writer: Writer, snapshot: Snapshot) -> None:
        self._writer, self.snapshot = writer, snapshot
        self.digests = digests_of(writer, snapshot)
        # LoRA that has only been enabled leaves the model's outputs as they were.
        self._before_lora = adaptations.digest_before_lora(snapshot)

    def are_in(self, info: FrameInfo) -> bool:
        return not {*self.digests, self._before_lora}.isdisjoint(info.digests)

    def are_those_of(self, frame: StoredFrame) -> bool:
        """Whether a frame has them. Unlike `are_in`, this reads the frame where that can help."""
        digests = [*self.digests, *_digest_as_in(frame, self.snapshot)]
        if self._before_lora is not None:
            known = set(map(frame.reader.given_digest, frame.slots.values()))
            digests.append(adaptations.digest_before_lora(self.snapshot, known) or digests[0])
        return has_weights(self._writer, frame, digests)


def digests_of(writer: Writer, snapshot: Snapshot, like: StoredFrame | None = None) -> list[int]:
    """Return each digest that a frame of these weights may have, also if it is cast `like` one."""
    digests = list(map(snapshot_digest, writer.caster.stored_forms(snapshot)))
    return digests if like is None else digests + _digest_as_in(like, snapshot)


def _digest_as_in(frame: StoredFrame, snapshot: Snapshot) -> list[int]:
    """Which weights are cast depends on what was frozen then, and on the options of that time."""
    with contextlib.suppress(DamageError):
        if any(one.original for one in frame.schema.tensors):
            return [snapshot_digest(_as_in(frame, snapshot))]
    return []


def has_weights(writer: Writer, frame: StoredFrame, digests: Sequence[int]) -> bool:
    """Whether a frame's weights have one of these digests."""
    if frame.info.digests:
        is_same = any(one in frame.info.digests for one in digests)
        return is_same or writer.has_weights_in_other_pieces(frame, digests[0])
    specs = frame.schema.tensors  # keras_gtar stored none
    return weights_digest(specs, map(frame.reader.digest, range(len(specs)))) in digests


def as_parent(info: FrameInfo | None) -> Parent | None:
    return None if info is None else Parent(info.id, info.label)


def origin_of(history: History, start: StartingWeights, *, is_under_way: bool) -> FrameInfo | None:
    """Return a frame of the group's run that these weights go on from, or None for a new run.

    A trainer that `is_under_way` has been given a checkpoint, which need not be of any frame.
    """
    group = history.group
    infos, newest = group.with_dropped(), group.newest()
    if not has_training(history):
        return group.info(newest) if start.are_those_of(history.frame(newest)) else None
    same = [at for at, info in enumerate(infos) if start.are_in(info)]
    # In a warm-up, frames after the start still have its weights. So the earliest one decides.
    if same and is_start(infos[same[0]], same[0]):
        # A later fit is run again, and it goes on from the run if that did.
        if (newest := bisect_left(group.serials(), same[0]) - 1) < 0:
            return None
    elif same:
        return infos[same[-1]]
    with contextlib.suppress(DamageError):
        first, last = history.frame(0), history.frame(newest)
        if start.are_those_of(last) or _goes_on_from(
            first,
            last,
            _as_in(last, start.snapshot),
            is_under_way,
            has_its_start=not infos[0].is_dropped,
        ):
            return last.info
    return None


def _as_in(frame: StoredFrame, snapshot: Snapshot) -> Snapshot:
    """Round weights as a frame's were, or the rounding would count as training."""
    cast = casting.Caster().cast(casting.as_in(frame.schema, replace(snapshot, casts={})))
    cast.wait()
    return cast


def _goes_on_from(
    first: StoredFrame, last: StoredFrame, start: Snapshot, under_way: bool, *, has_its_start: bool
) -> bool:
    if not resemblance.can_compare(start):  # it is sharded
        return under_way
    # After pruning or under a new head, some tensors are still as the run's training left them.
    if not last.reader.is_sharded and (_digests(last) - _digests(first)) & {*tensor_digests(start)}:
        return True
    found = resemblance.measure(first, last, start)
    is_near = found.is_nearer_the_last and (has_its_start or found.is_within_reach)
    return found.is_related and (under_way or is_near)


def _digests(frame: StoredFrame) -> set[int]:
    """Collect the digests of its weights, but for single numbers, which may be equal by chance."""
    specs = frame.schema.tensors
    slots = (slot for slot in frame.slots.values() if math.prod(specs[slot].shape) > 1)
    return set(map(frame.reader.given_digest, slots))


def earlier(history: History) -> list[History]:
    """Return the runs that were set aside from this group, and can be brought back."""
    if not history.archive.features.is_packed:
        return []
    names = earlier_runs.of_group(history.group_name, history.archive.group_names())
    return list(map(history.of_group, names))


def earlier_that_ends_with(history: History, start: StartingWeights) -> History | None:
    """Find the run that a model left off, as when a script trains two models in turn."""
    for run in filter(len, earlier(history)):
        last = run.group.info(len(run) - 1)
        if start.are_in(last) and not start.are_in(_first_ever(run)):
            return None if any(map(start.are_in, history.group.with_dropped())) else run
    return None


def start_of_last(history: History) -> int:
    """Return the position of the frame from which the last loop that trained has been counting.

    The states before it are of other loops, so that loop cannot be resumed from them.
    """
    has_trained, infos = False, history.group.with_dropped()
    for at, (before, info) in reversed(list(enumerate(itertools.pairwise(infos), 1))):
        has_trained |= is_after_training(info)
        if has_trained and info.fields.fit != before.fields.fit and _counts_anew(before, info):
            return bisect_left(history.group.serials(), at)
    return 0


def _counts_anew(before: FrameInfo, first: FrameInfo) -> bool:
    """Whether a fit's first frame shows that its loop began at zero, and was not resumed."""
    if first.kind is not FrameKind.TRAINED:
        return not is_after_training(first)
    was, now = ((info.fields.step or 0, info.fields.epoch or 0) for info in (before, first))
    return is_after_training(before) and now <= was


def begun_after(history: History) -> list[History]:
    """Return the other groups that began after this one's last frame, as a next stage does."""
    end = history.group.info(len(history) - 1).time if len(history) else None
    names = (name for name in history.archive.group_names() if name != history.group_name)
    others = (history.of_group(name) for name in names if not earlier_runs.is_set_aside(name))
    return [one for one in others if end and len(one) and (_first_ever(one).time or 0) >= end]


def _first_ever(history: History) -> FrameInfo:
    return history.group.with_dropped(0, 1)[0]
