"""Storing the frames of some stretches anew, coarser or fewer, and deleting those stretches."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trajstore._base import memory_use, on_disk
from trajstore._base.base_models import BaseChoice, BaseName
from trajstore._base.memory_use import Allowance
from trajstore._base.on_disk import Values
from trajstore._base.types import FrameInfo, NewFrame, Snapshot
from trajstore._formats.protocol import FrameReader
from trajstore._formats.stretches.stretch_writer import StretchWriter
from trajstore._history import base_choices
from trajstore._history.quota import chains, fading
from trajstore._history.quota.inventory import Run, Stretch

# Of a frame that is recoded whole: its reader's three, the first frame, and its writer's three.
_COPIES_IN_MEMORY = 7
Bases = dict[tuple[BaseName, ...], BaseChoice | None]  # those that were opened, by their names


class Rewrite:
    """One step of making room. Until it is committed, the catalogue knows nothing of it."""

    def __init__(self, run: Run, interval: int | None, most_bytes: float, bases: Bases) -> None:
        """A new stretch is begun when the last has `most_bytes`."""
        self._run, self._interval, self._most_bytes, self._bases = run, interval, most_bytes, bases
        self._group, self._archive = run.writer, run.writer.archive
        self._first = self._group.reader.open(next(iter(run.frames.values())))
        self._moved: dict[int, FrameInfo] = {}
        self._written: dict[str, StretchWriter] = {}
        self._new: list[str] = []

    def fade(self, stretch: Stretch, level: float, most: float, after: int | None) -> bool:
        """Bring a stretch to a level, and return whether that has saved room.

        Its frames may go on from the frame at the serial `after`, in that one's stretch.
        """
        with self._undone_on_failure():
            for serial in stretch.may_fade:
                self._recode(serial, after, level, most)
                after = serial
            if sum(one.location.size for one in self._moved.values()) >= stretch.size:
                self._undo()
                self._give_up_on(stretch, level)
                return False
            # Each gets a stretch of its own, so that it is never copied again.
            for serial in stretch.frames.keys() - self._moved.keys():
                self._recode(serial, None)
            self._sync()
        self._commit([stretch], ())
        return True

    def _give_up_on(self, stretch: Stretch, level: float) -> None:
        """Note that frames are as small as a level would make them, so as not to try it again."""
        infos = {serial: stretch.frames[serial] for serial in stretch.may_fade}
        self._group.change(
            {at: _with(one, level=level, turn=None) for at, one in infos.items()}, ()
        )

    def thin(self, stretches: Sequence[Stretch], dropped: Collection[int]) -> None:
        """Join stretches into one, without some of their frames. No value changes."""
        kept = sorted(at for one in stretches for at in one.frames if at not in dropped)
        with self._undone_on_failure():
            if kept and any(one.is_lossy for one in stretches):
                self._copy(kept)
            else:
                for after, serial in zip((None, *kept), kept, strict=False):
                    self._recode(serial, after)
            self._sync()
        self._commit(stretches, dropped)

    def _copy(self, serials: Sequence[int]) -> None:
        target, stored = self._begin(), self._archive.reader.stored
        for serial in serials:
            info = self._run.frames[serial]
            frame, old = self._group.reader.open(info), info.location
            new = target.copy(info, frame, stored.tables_of(old))
            self._moved[serial] = _with(new, level=old.level, on=old.on)

    def _recode(self, serial: int, after: int | None, level: float = 0, most: float = 0) -> None:
        info = self._run.frames[serial]
        frame = self._group.reader.open(info)
        new = self._as_new(info, frame)
        tolerance = info.tolerance
        if level:
            allowed = fading.coarseness(frame, new.snapshot.values, self._first, level, most)
            new = replace(new, tolerance=1.0, scales=allowed.scales)
            tolerance = max(tolerance or 0, allowed.tolerance)
        base = self._group.base_for(new)
        link = (
            None
            if after is None
            else chains.next_link(after, self._look_up, bool(level), self._interval)
        )
        target = link and self._archive.stretch_at(link.base.location)
        if not (link and target and target.size() < self._most_bytes):
            link, target = None, self._begin()
        self._written[target.name] = target
        previous = link.base.location.table if link else self._group.first_table()
        stored = target.write(new, previous, base, is_checked=True)
        # The digest of the weights as they were appended is how a resumed run knows its frames.
        digests = tuple(dict.fromkeys((stored.digests[0], *info.digests[-1:])))
        stored = replace(stored, digests=digests, tolerance=stored.tolerance and tolerance)
        chain = {"turn": link.turn, "on": link.serial} if link else {"turn": 0}
        if not level and serial in self._run.exact and after is None:
            chain = {}
        self._moved[serial] = _with(stored, level=level or info.location.level, **chain)

    def _look_up(self, serial: int) -> FrameInfo | None:
        return self._moved.get(serial) or self._run.frames.get(serial)

    def _as_new(self, info: FrameInfo, frame: FrameReader) -> NewFrame:
        specs, first, location = frame.schema.tensors, self._first, self._archive.folder.archive
        at_first = {(one.role, one.name): at for at, one in enumerate(first.schema.tensors)}
        others = [at_first.get((one.role, one.name)) for one in specs]
        # What has not moved since the first frame is stored by its digest, and is never read.
        moving = [
            slot
            for slot, other in enumerate(others)
            if other is None or not fading.is_the_same(frame, slot, first, other)
        ]
        values: list[Values] = list(map(frame.unread, range(len(specs))))
        most, held = location.max_memory, self._archive.held_bytes()
        needed = _COPIES_IN_MEMORY * sum(specs[slot].nbytes for slot in moving)
        if needed <= Allowance.of(most, held).for_values - (held if not self._moved else 0):
            for slot, array in zip(moving, frame.read(moving), strict=True):
                values[slot] = array
        else:
            self._archive.close_stretches(self._written)  # which frees what they hold
            most = min(most or memory_use.FOR_TOOLS, memory_use.FOR_TOOLS)
        return NewFrame(
            info,
            Snapshot(frame.schema, on_disk.as_arrays(values), frame.models()),
            frame.metadata,
            self._interval,
            inherited_bounds=tuple(map(frame.bound, range(len(specs)))),
            max_memory=most,
            base_model=self._base_of(frame),
        )

    def _base_of(self, frame: FrameReader) -> BaseChoice | None:
        """Return the base that a frame is a difference from. Frozen weights need none opened."""
        if (names := tuple(frame.base_models())) not in self._bases:
            found = frame.open_base_model()
            is_needed = found and not found.only_frozen
            location = self._archive.folder.archive
            self._bases[names] = (
                base_choices.seen_from(location, found) if found and is_needed else None
            )
        return self._bases[names]

    def _begin(self) -> StretchWriter:
        # Each open stretch holds two frames in memory.
        self._sync()
        self._archive.close_stretches(self._archive.open_names() - self._written.keys())
        stretch = self._archive.new_stretch(self._group.reader)
        self._new.append(stretch.name)
        self._written = {stretch.name: stretch}
        return stretch

    def _sync(self) -> None:
        for name, stretch in self._written.items():
            stretch.flush(final=name in self._new)

    def _commit(self, stretches: Sequence[Stretch], dropped: Collection[int]) -> None:
        self._group.change(self._moved, dropped)
        self._archive.remove(one.name for one in stretches)

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                self._undo()
            raise

    def _undo(self) -> None:
        self._archive.discard(self._new)


def _with(info: FrameInfo, **place: Any) -> FrameInfo:
    return replace(info, location=info.location._replace(**place))
