"""Pruning an archive that lies in stretches, one stretch at a time."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator

from trajstore._base import progress as progress_bar
from trajstore._base import sizes, text
from trajstore._formats import opening
from trajstore._formats.protocol import ArchiveReader
from trajstore._formats.stretches.reading import StretchedArchive
from trajstore._formats.stretches.stretch_writer import SPARED
from trajstore._history.quota import cleaning, writers
from trajstore._history.quota.inventory import Stretch
from trajstore._history.quota.keeper import Keeper
from trajstore._history.quota.rules import Quota
from trajstore._storage import local
from trajstore._storage.location import Location
from trajstore.errors import StorageError


def has_all_frames(archive: ArchiveReader) -> bool:
    """Whether every frame but the groups' first ones lies in a stretch."""
    groups = map(archive.group, archive.group_names())
    return isinstance(archive, StretchedArchive) and all(
        sum(not info.may_move for info in group.infos()) <= 1 for group in groups
    )


@contextlib.contextmanager
def locked(location: Location, quota: Quota) -> Iterator[Keeper]:
    make = functools.partial(writers.writer_of, quota)
    archive = writers.shared_with(opening.open_for_writing(location, "a", make=make))
    with contextlib.closing(archive.reader), local.os_errors(location.name, "prune it"):
        try:
            archive.use_parity()
            yield archive
            archive.flush(final=True)
        finally:
            archive.unlock()


def prune(archive: Keeper, kept: Collection[str], tolerance: float | None, progress: bool) -> None:
    """Drop all but the frames with these ids, then fade the rest to a tolerance or to the quota."""
    archive.finish_earlier_cleaning()
    names = [name for run in archive.runs() for name in run.files]
    with progress_bar.counter(len(names), "prune", progress) as advance:
        for name in names:
            _thin(archive, name, kept, tolerance)
            advance(1)
    if archive.max_size:
        _fit(archive, archive.max_size, progress)
    if archive.is_wasteful(0):
        archive.compact()


def _as_it_is_now(archive: Keeper, name: str) -> Stretch:
    return next(one for run in archive.runs() for one in run.stretches if one.name == name)


def _thin(archive: Keeper, name: str, kept: Collection[str], tolerance: float | None) -> None:
    stretch = _as_it_is_now(archive, name)
    frames, run = stretch.frames, stretch.run
    dropped = {serial for serial, info in frames.items() if info.id not in kept}
    fading = tolerance and any(
        frames[at].location.level < tolerance for at in set(stretch.may_fade) - dropped
    )
    if stretch.is_fixed or fading:
        # Dropped at once, since fading copies only the frames that are left.
        if dropped:
            run.writer.change({}, dropped)
        if tolerance and not stretch.is_fixed:
            stretch = _as_it_is_now(archive, name)
            archive.take(cleaning.fade(stretch, tolerance, tolerance, math.inf))
    elif dropped or stretch.is_wasteful:
        archive.take(cleaning.thin(run, [stretch], dropped))


def _fit(archive: Keeper, max_size: int, progress: bool) -> None:
    archive.measure()
    if not archive.can_ever_fit(0):
        least = archive.meter.used - sum(
            one.size - one.least_size for run in archive.runs() for one in run.stretches
        )
        raise StorageError(
            f"{archive.reader.name}: what must stay does not fit in `max_size`, "
            f"{text.size(max_size)}. Raise it to at least "
            f"{sizes.rounded_up(int(1.1 * least) + 2 * SPARED)}."
        )
    with progress_bar.of_bytes(max(-int(archive.free), 0), "fading", progress) as advance:
        archive.make_room(0, None, advance)
    archive.note_quota(max_size)
