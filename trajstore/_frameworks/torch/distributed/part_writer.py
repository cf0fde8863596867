"""One rank's own files: an ordinary archive of its pieces, and one for each training state."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trajstore._base import limits, memory_use, nesting
from trajstore._base.types import STATE, FrameInfo, NewFrame, Snapshot
from trajstore._formats import opening
from trajstore._formats.protocol import ArchiveWriter
from trajstore._formats.sharded import part_digests, places
from trajstore._frameworks.torch.distributed import figures
from trajstore._frameworks.torch.distributed.capture import CapturedShards
from trajstore._storage import permissions
from trajstore._storage.location import Location

# A writer holds a frame and the two before it. For this many bytes of it, it holds one less, which
# makes up for the buffers that it works in.
_WORKING_BYTES = 48 << 20


@dataclass(frozen=True)
class Order:
    """Rank 0's instructions to every rank for writing one frame."""

    label: str  # of the frame in the parts
    interval: int | None
    tolerance: float | None
    with_state: bool  # in the history
    state_folder: str | None  # for what a state file needs beyond the history
    folder: str


class PartWriter:
    def __init__(self, location: Location, rank: int, folder: str, **how: bool) -> None:
        """Open a rank's part of the archive at `location`. `how` has `parity` and `segmented`."""
        self._location, self._rank, self._how = location, rank, how
        self._folder, self._archive = folder, self._open(folder, "a")
        self._group = self._archive.group(None)

    def _turn_to(self, folder: str) -> None:
        """Go on in another folder, as an archive under a quota does for each stretch."""
        new, old = self._open(folder, "a"), self._archive
        self._folder, self._archive, self._group = folder, new, new.group(None)
        # Its frames are synced, and rank 0 may have deleted it by now.
        with contextlib.suppress(OSError), _closing(old):
            pass

    def _open(self, folder: str, mode: str) -> ArchiveWriter:
        part = places.part(self._location, folder, self._rank)
        archive = opening.open_for_writing(
            part, mode, segmented=self._how["segmented"], belongs_to=self._location
        )
        # The archive's permissions may have changed since the part was made.
        permissions.copy(self._location.address, part.address)
        if self._how["parity"]:
            archive.use_parity()
        return archive

    def write(
        self, order: Order, taken: CapturedShards, scales: np.ndarray | None
    ) -> figures.Report:
        """Write this rank's pieces to disk, and return their figures.

        `scales` has a factor on the tolerance for each tensor but the state.
        """
        if order.folder != self._folder:
            self._turn_to(order.folder)
        snapshot = taken.snapshot
        kept = snapshot if order.with_state else snapshot.without_state()
        # Frozen weights stay exact where states are kept, or each of those would hold them.
        exact = nesting.frozen_keys(taken.tree) if order.state_folder else set()
        pairs = (
            [] if scales is None else list(zip(kept.schema.tensors, scales.tolist(), strict=True))
        )
        factors = tuple(0.0 if one.key in exact else scale for one, scale in pairs)
        of_state: figures.Report = {"state_failure": None}
        if order.state_folder:  # first, as a tolerance changes the arrays
            inexact = {
                (one.role, one.key) for one, scale in pairs if scale and one.key not in exact
            }
            specs = enumerate(snapshot.schema.tensors)
            slots = [at for at, one in specs if one.role == STATE or (one.role, one.key) in inexact]
            of_state = self._write_state(order, order.state_folder, snapshot.with_slots(slots))
        reader, info = self._group.reader, FrameInfo(order.label, order.label)
        since = reader.info(len(reader) - 1).label if len(reader) else None
        frame = NewFrame(info, kept, {}, order.interval, True, order.tolerance, scales=factors)
        others = snapshot.nbytes - kept.nbytes
        most = memory_use.without_uploads(self._location.max_memory, self._location.is_url)
        frame = replace(frame, max_memory=most, other_bytes=others)
        if kept.nbytes > _WORKING_BYTES:
            frame = replace(frame, spared_bytes=min(_WORKING_BYTES, kept.nbytes // 3))
        self._group.write_frame(frame, None)
        self._archive.flush()
        written = reader.open(reader.info(len(reader) - 1))
        notes = {"since": since, "depth": written.since_keyframe()}
        return figures.report(written) | notes | {"part": part_digests.of_frame(written)} | of_state

    def _write_state(self, order: Order, folder: str, snapshot: Snapshot) -> figures.Report:
        """Write this rank's part of a state. Report its digest, or why it failed.

        A failure is not raised, since it must not cost the frame.
        """
        frame = NewFrame(
            FrameInfo(order.label, order.label),
            snapshot,
            {},
            limits.KEYFRAME_INTERVAL,
            is_the_last=True,
        )
        try:
            with _closing(self._open(folder, "w")) as archive:
                (group := archive.group(None)).write_frame(frame, None)
                digest = part_digests.of_frame(group.reader.open(group.reader.info(0)))
        except OSError as error:
            places.remove_part(self._location, folder, self._rank)
            return {"state_failure": f"rank {self._rank}: {error.strerror or error}"}
        return {"state_failure": None, "state_part": digest}

    def close(self) -> None:
        with _closing(self._archive):
            pass


@contextlib.contextmanager
def _closing(archive: ArchiveWriter) -> Iterator[ArchiveWriter]:
    try:
        yield archive
        archive.flush(final=True)
    finally:
        archive.unlock()
        archive.reader.close()
