"""Rank 0's writer. It writes each frame's stub once all ranks have their parts on disk."""

import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from trajstore._base.types import WEIGHT, NewFrame, Schema, Snapshot
from trajstore._formats import opening
from trajstore._formats.sharded import places, stubs
from trajstore._formats.sharded.joined import JoinedFrame
from trajstore._frameworks.torch.distributed import figures
from trajstore._frameworks.torch.distributed.capture import CapturedShards
from trajstore._frameworks.torch.distributed.part_writer import Order
from trajstore._frameworks.torch.distributed.rank_work import RankWork
from trajstore._history.quota.needs import most_bytes
from trajstore._history.requests import PLAINLY, Storing
from trajstore._history.state_files import names
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import WRITE_STATE, Writer
from trajstore.errors import StorageError, UsageError


class Leader(Writer):
    def __init__(self, share: RankWork, *arguments: Any, **options: Any) -> None:
        self._share, self.written = share, set[str]()
        super().__init__(*arguments, **options)
        share.queue, self._archive_id = self._queue, self._file.archive.reader.id
        try:
            opening.require_packed(self._file.archive.reader.features, self._name, "be sharded")
        except UsageError:
            self.close()
            raise

    def write_record(self, path: str, data: bytes, *, copied: bool = False) -> None:
        self.written.add(path)
        super().write_record(path, data, copied=copied)

    def annotate(self, position: int, metrics: Any, metadata: Any) -> None:
        self.written.add(f"the results of frame {position}")
        super().annotate(position, metrics, metadata)

    def write_tag(self, name: str, position: int) -> None:
        self.written.add(name)
        super().write_tag(name, position)

    def remove_stray_states(self) -> None:
        """Delete the parts of this group's states whose state file a kill left unwritten."""
        location, own = self.history.location, self._archive_id
        kept = {
            places.of_state(own, self.group.reader.key, one.frame_id)
            for one in names.with_id(location, own, self.group.reader.key)
            if one.is_finished
        }
        for folder in set(places.folders(location, own)) - kept:
            if folder.startswith(places.of_state(own, self.group.reader.key, "")):
                places.remove(location, folder)

    def take(self, request: Any = None) -> Snapshot:
        """Have every rank copy its share, and return a stub that stands for those until added."""
        taken, digest = self._share.shard_capturer.take(request), np.zeros(1, np.uint64)

        def find_digest() -> None:
            digest[:] = np.concatenate(self._share.ranks.ask("digest")).sum()

        state = {stubs.STATE_LAYOUT: b""} if taken.layouts[True].specs else {}
        return replace(stubs.make(taken.tree, digest, state), wait=find_digest)

    def has_weights_in_other_pieces(self, frame: StoredFrame, digest: int) -> bool:
        layout = self._share.taken.layouts[False]
        if isinstance(frame.reader, JoinedFrame) and frame.reader.layout.stored == layout.stored:
            return False
        ours, theirs = (
            {(one.key, one.dtype, one.shape) for one in specs if one.role == WEIGHT}
            for specs in (layout.specs, frame.schema.tensors)
        )
        self.flush()
        return ours == theirs and all(self._share.ranks.ask("compare", frame.index))

    def add_values(self, position: int, snapshot: Snapshot, how: Storing = PLAINLY) -> None:
        self.check()
        frame = self._superseding(position, snapshot)
        self._add(frame, frame, Storing(supersede=True), False)

    def _add(self, frame: NewFrame, whole: NewFrame, how: Storing, numbered: bool) -> None:
        taken, with_state = self._share.taken, frame.snapshot.schema.has_state
        is_apart = how.state_files and whole.snapshot.schema.has_state and not with_state
        apart = (
            places.of_state(self._archive_id, self.group.reader.key, frame.info.id)
            if is_apart
            else None
        )
        folder = self._folder_for(frame, taken, how.state_files if is_apart else 0)
        order = Order(
            os.urandom(8).hex(), self._interval, frame.tolerance, with_state, apart, folder
        )

        def commit(reports: list[figures.Report]) -> None:
            stub, tolerance = self._stub(order, taken, reports)
            kept = stubs.in_place_of(frame, stub if with_state else stub.without_state(), tolerance)
            has_state = self._failures.run(
                WRITE_STATE.format(frame.info.label), lambda: _check_state_parts(reports)
            )
            storing = how if has_state else replace(how, state_files=0)
            try:
                self._write(kept, stubs.in_place_of(whole, stub, None), storing, numbered)
                self._file.archive.flush()
            finally:
                if apart and (self._failures or not has_state):
                    self.remove_stray_states()

        self._share.ranks.ask("write", asdict(order))
        self._enqueue(frame, taken.most_bytes, lambda: self._share.lead(order, taken, commit))

    def _folder_for(self, frame: NewFrame, taken: CapturedShards, states: int) -> str:
        """Return the folder for a frame's parts. Under a quota, there is room for them then."""
        if (kept := self._kept) is None:
            return places.of_group(self._archive_id, self.group.reader.key)
        ranks, found = self._share.ranks.size, []
        weights, state = (
            most_bytes(Schema(taken.layouts[one].specs), files=ranks) for one in (False, True)
        )

        def make_room() -> None:
            self._states.clear_leftovers()
            own = weights + state * frame.snapshot.schema.has_state
            kept.expect(own, (state + weights * bool(frame.tolerance)) * bool(states), states)
            found.append(kept.folder_for_parts(frame))

        self._submit(f"write frame {frame.info.label!r}", make_room)
        self.wait()
        return found[0]

    def _stub(
        self, order: Order, taken: CapturedShards, reports: list[figures.Report]
    ) -> tuple[Snapshot, float | None]:
        """Return the frame's stub, and its tolerance if any piece has an error, else None."""
        layout, state = taken.layouts[False], taken.layouts[True]
        rows, digests = figures.merge(layout, reports)
        tolerance = order.tolerance if rows[:, -1].any() else None
        place: dict[str, Any] = {
            "folder": order.folder,
            "frame": order.label,
            "since": reports[0]["since"] if len({one["since"] for one in reports}) == 1 else None,
            "since_keyframe": max(one["depth"] for one in reports),
            "tolerance": tolerance,
            "parts": [one["part"] for one in reports],
        }
        rest = {stubs.PLACE: place, stubs.LAYOUT: layout.stored}
        rest |= {stubs.FIGURES: rows, stubs.DIGESTS: digests}
        rest |= {stubs.STATE_LAYOUT: state.stored} if state.specs else {}
        if order.state_folder:
            parts = [one["state_part"] for one in reports if not one["state_failure"]]
            rest[stubs.STATE_PLACE] = {"folder": order.state_folder, "parts": parts}
        own = [one.role == WEIGHT and one.alias_of is None for one in layout.specs]
        digest = digests[np.array(own, bool), 1].sum(keepdims=True)
        return stubs.make(taken.tree, digest, rest), tolerance


def _check_state_parts(reports: list[figures.Report]) -> None:
    for report in reports:
        if report["state_failure"]:
            raise StorageError(report["state_failure"])
