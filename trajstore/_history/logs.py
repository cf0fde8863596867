"""All that a run has logged, in order: its frames' metrics, and those between the frames."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base.types import FrameInfo, FrameKind
from trajstore._formats.log_blocks import Block, Entry
from trajstore._formats.protocol import GroupReader
from trajstore._history import metrics


class Logged(NamedTuple):
    """A moment of training. It has a frame if `info` is set, though that may have been dropped."""

    progress: int | None
    step: int | None
    epoch: int | None
    time: float | None
    metrics: Mapping[str, float]
    fit: int | None
    info: FrameInfo | None = None

    @property
    def has_values(self) -> bool:
        return self.info is not None and not self.info.is_dropped


def of_frame(info: FrameInfo) -> Logged:
    number, own = re.match(r"-?[0-9]{1,15}(?=$|\.)", info.label), info.fields
    progress = int(number[0]) if number else None
    return Logged(progress, own.step, own.epoch, info.time, info.metrics, own.fit, info)


def of_group(group: GroupReader, infos: Sequence[FrameInfo] | None = None) -> list[Logged]:
    """List a group's moments. `infos` are its frames with the dropped ones, if at hand."""
    frames = list(map(of_frame, group.with_dropped() if infos is None else infos))
    if not (by_frame := _standing(group.log_blocks())):
        return frames
    found = []
    for before, after in itertools.pairwise([None, *frames, None]):
        found += [before] if before else []
        for fit, entries in by_frame.get(before.info.id if before and before.info else None, ()):
            found += _between(before, after, [Logged(*one, fit) for one in entries])
    return found


def _standing(blocks: Sequence[Block]) -> dict[str | None, list[tuple[int | None, list[Entry]]]]:
    """Return the entries after each frame, by fit. A resume undoes what was logged after it."""
    attempts = {(one.after, one.fit): one.attempt for one in blocks}
    found: dict[str | None, dict[int | None, list[Entry]]] = {}
    for one in blocks:
        if attempts[one.after, one.fit] == one.attempt:
            found.setdefault(one.after, {}).setdefault(one.fit, []).extend(one.entries)
    return {after: list(fits.items()) for after, fits in found.items()}


def _between(before: Logged | None, after: Logged | None, own: list[Logged]) -> Iterator[Logged]:
    """Yield one fit's moments between two frames, each once and with its step if that follows."""
    if not (own and after and after.fit == own[0].fit and after.progress is not None):
        after = None
    elif after.info and after.info.kind is FrameKind.TRAINED:
        # The frame has what was logged at its count, and what lies beyond it was undone.
        own = [one for one in own if one.progress is None or one.progress < after.progress]
    moments = [_with_step(one, before, after) for one in own]
    last = None
    for one in moments:
        is_same = last and (last.progress, last.epoch) == (one.progress, one.epoch)
        if last and is_same and one.progress is not None and last.step in (None, one.step):
            last = one._replace(metrics={**last.metrics, **one.metrics})
        else:
            yield from [last] if last else []
            last = one
    if last:
        yield last


def _with_step(one: Logged, before: Logged | None, after: Logged | None) -> Logged:
    """Fill in a step that was not read from the device, if every count took equally many."""
    if one.step is not None or one.progress is None or before is None or after is None:
        return one
    if before.step is None or before.progress is None:
        return one
    if after.step is None or after.progress is None or after.progress <= before.progress:
        return one
    each, rest = divmod(after.step - before.step, after.progress - before.progress)
    step = before.step + each * (one.progress - before.progress)
    return one if rest or each < 1 else one._replace(step=step)


def columns(moments: Sequence[Logged]) -> dict[str, np.ndarray]:
    """Return an array for `step`, `epoch` and each metric, with NaN for gaps."""
    counts = {
        name: np.array([getattr(one, name) for one in moments], float) for name in ("step", "epoch")
    }
    return metrics.columns_after(counts, moments)


def names_between_frames(group: GroupReader) -> list[str]:
    entries = (entry for block in group.log_blocks() for entry in block.entries)
    return list(dict.fromkeys(name for entry in entries for name in entry.metrics))


def for_a_copy(moments: Sequence[Logged], copied: Collection[str]) -> list[Block]:
    """Return the blocks that give a copy all the metrics that its frames, by id, do not have."""
    blocks: list[Block] = []
    after = None
    for one in moments:
        if one.info and one.info.id in copied:
            after = one.info.id
        elif one.metrics:
            if not blocks or blocks[-1][:2] != (after, one.fit):
                blocks.append(Block(after, one.fit, "copied", entries := list[Entry]()))
            progress = None if one.info else one.progress
            entries.append(Entry(progress, one.step, one.epoch, one.time, one.metrics))
    return blocks
