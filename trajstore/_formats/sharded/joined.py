"""Reading a sharded frame as whole tensors. Only the parts that a read needs are opened."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from trajstore._base import dtypes, threads
from trajstore._base.boxes import Box
from trajstore._base.cached import cached
from trajstore._base.moments import Measures, Moments
from trajstore._base.types import STATE, FrameInfo, ModelPart, NewFrame, Schema, Snapshot
from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.protocol import FrameReader
from trajstore._formats.sharded import layouts, part_digests, places, stubs
from trajstore._formats.sharded.layouts import Cut, ShardLayout
from trajstore.errors import DamageError, FormatError, MissingFileError

_AT_ONCE = 16


class PartFrame(NamedTuple):
    reader: FrameReader
    slots: dict[tuple[str, str], int]  # by role and key


class PartSource(Protocol):
    name: str
    folder_name: str
    is_remote: bool

    def file_name(self, folder: str, rank: int) -> str: ...

    def frame(self, folder: str, rank: int, label: str) -> PartFrame: ...


class _Need(NamedTuple):
    at: int  # among the tensors that are wanted
    slot: int
    piece: Box
    part: Box  # of the piece, in the whole tensor's terms


class JoinedFrame(FrameReader):
    is_sharded = has_pieces = True

    def __init__(self, stub: FrameReader, info: FrameInfo, parts: PartSource) -> None:
        self._stub, self._info, self._parts, self.metadata = stub, info, parts, stub.metadata
        self._own = {one.key[len(stubs.START) :]: at for at, one in enumerate(stub.schema.tensors)}
        self._digests: dict[int, int] = {}
        with checked.parsing(parts, f"stub of frame {info.label!r}", None):
            self._place = checked.fields(json.loads(self._bytes(stubs.PLACE)))
            self._label, stored_places = checked.expect(self._place["frame"], str), [self._place]
            self._layouts = [layouts.parse(self._bytes(stubs.LAYOUT))]
            if stubs.STATE_LAYOUT in self._own:
                self._layouts.append(layouts.parse(self._bytes(stubs.STATE_LAYOUT)))
            # A state file's parts have the state, and the weights that the history has inexactly.
            if stubs.STATE_PLACE in self._own:
                stored_places.insert(0, checked.fields(json.loads(self._bytes(stubs.STATE_PLACE))))
            self._folders = [one["folder"] for one in stored_places]
            # By folder, the digest of each rank's part. Format 2 has none.
            self._expected = {
                one["folder"]: [checked.expect(digest, int) for digest in one["parts"]]
                for one in stored_places
                if "parts" in one
            }
            if not all(map(places.FOLDER.fullmatch, self._folders)):
                raise ValueError("its parts are not in the archive's folder")
        self._is_exact = len(self._folders) > 1 or not self._place.get("tolerance")
        self._count = len(self._layouts[0].specs)
        self.schema = Schema(_specs(*self._layouts), stub.schema.tree)

    def _array(self, name: str) -> np.ndarray:
        return self._stub.read([self._own[name]])[0]

    def _bytes(self, name: str) -> bytes:
        return self._array(name).tobytes()

    def _owner(self, slot: int) -> int:
        return slot if (tied := self.schema.tensors[slot].alias_of) is None else tied

    def _cut(self, slot: int) -> Cut:
        is_state = slot >= self._count
        return self._layouts[is_state].cut(slot - self._count * is_state)

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        owners = list(map(self._owner, slots))
        wanted = {slot: Box.whole(self.schema.tensors[slot].shape) for slot in owners}
        found = dict(zip(wanted, self._read(list(wanted.items())), strict=True))
        return [found[slot] for slot in owners]

    def read_box(self, slot: int, box: Box) -> np.ndarray:
        return self._read([(self._owner(slot), box)])[0]

    def read_elements(self, slot: int, start: int, stop: int) -> np.ndarray:
        shape = self.schema.tensors[slot].shape
        if not shape or not (length := math.prod(shape[1:])):
            return super().read_elements(slot, start, stop)
        first = min(start // length, shape[0])
        count = max(min(-(-stop // length), shape[0]) - first, 0)
        rows = self.read_box(slot, Box((first, *[0] * len(shape[1:])), (count, *shape[1:])))
        return rows.reshape(-1)[start - first * length : stop - first * length]

    def _read(self, wanted: list[tuple[int, Box]]) -> list[np.ndarray]:
        needs, found = defaultdict(list), list[Any]()
        for at, (slot, box) in enumerate(wanted):
            cut, dtype = self._cut(slot), self.schema.tensors[slot].dtype
            own = [
                (rank, piece, piece if piece == box else piece.overlap(box)) for rank, piece in cut
            ]
            for rank, piece, part in (one for one in own if one[2] is not None):
                needs[rank].append(_Need(at, slot, piece, part or box))
            is_one = any(part == box for _, _, part in own)
            found.append(None if is_one else np.empty(box.shape, dtypes.resolve(dtype)))

        def take(rank: int) -> None:
            for need, array in self._read_part(rank, needs[rank]):
                if need.part == (box := wanted[need.at][1]):
                    found[need.at] = array
                else:
                    found[need.at][need.part.within(box).slices] = array

        threads.map_waiting(take, list(needs), _AT_ONCE if self._parts.is_remote else 1)
        if not self._expected:
            self._check_whole_tensors([slot for slot, _ in wanted], needs.keys())
        for array in found:
            array.flags.writeable = False
        return found

    def _read_part(self, rank: int, needs: list[_Need]) -> list[tuple[_Need, np.ndarray]]:
        found: list[tuple[_Need, np.ndarray]] = []
        for folder in self._folders:
            try:
                reader, slots = self._parts.frame(folder, rank, self._label)
                self._check_identity(reader, folder, rank)
                specs = (self.schema.tensors[one.slot] for one in needs)
                ats = [slots.get((one.role, one.key)) for one in specs]
                here = {one: at for one, at in zip(needs, ats, strict=True) if at is not None}
                needs = [one for one in needs if one not in here]
                self._check(reader, here, needs if folder == self._folders[-1] else [])
                whole = {one: at for one, at in here.items() if one.part == one.piece}
                found += zip(whole, reader.read(list(whole.values())), strict=True)
                for one in here.keys() - whole.keys():
                    found.append((one, reader.read_box(here[one], one.part.within(one.piece))))
            except (DamageError, FormatError, MissingFileError) as error:
                raise self._fault(folder, rank, error) from None
            if not needs:
                break
        return found

    def _check_identity(self, part: FrameReader, folder: str, rank: int) -> None:
        """Raise unless a part has the very values that this rank wrote for this frame."""
        if (expected := self._expected.get(folder)) is None:
            return
        if (found := part_digests.of_frame(part)) not in expected[rank : rank + 1]:
            if found in expected:
                raise Fault("", f"it is the part of rank {expected.index(found)}. Rename it back")
            raise Fault("", "it has other values than that rank wrote. Put the right file back")

    def _check_whole_tensors(self, slots: list[int], ranks_read: Collection[int]) -> None:
        """Compare the pieces' digests with their sum, which is all that a stub of format 2 has."""
        for slot in slots if len(self._folders) == 1 else ():
            ranks, spec = [rank for rank, _ in self._cut(slot)], self.schema.tensors[slot]
            if slot >= self._count or not all(rank in ranks_read for rank in ranks):
                continue
            total = np.zeros(1, np.uint64)
            for rank in ranks:
                part, its_slots = self._parts.frame(self._folders[0], rank, self._label)
                digest = np.array([part.digest(its_slots[spec.role, spec.key])], np.uint64)
                total += part_digests.of_rank(digest, rank)
            if total[0] != self._figures[1][slot, 0]:
                raise Fault(
                    self._parts.name,
                    f"frame {self._info.label!r}: the pieces of {spec.name!r} are not those that "
                    f"the ranks wrote. Files in {self._parts.folder_name} may have changed places",
                )

    def _check(self, reader: FrameReader, here: dict[_Need, int], absent: list[_Need]) -> None:
        for need, slot in here.items():
            own, dtype = reader.schema.tensors[slot], self.schema.tensors[need.slot].dtype
            absent = absent + [need] * ((own.dtype, own.shape) != (dtype, need.piece.shape))
        if absent:
            raise Fault("", f"it lacks its piece of {self.schema.tensors[absent[0].slot].name!r}")

    def _fault(self, folder: str, rank: int, error: Exception) -> Fault:
        file = self._parts.file_name(folder, rank)
        reason = getattr(error, "reason", None) or str(error).removeprefix(f"{file}: ").rstrip(".")
        if isinstance(error, MissingFileError):
            reason = f"it is missing. Keep the folder {self._parts.folder_name} with it"
        where = f"frame {self._info.label!r} needs the part of rank {rank}, {file}"
        return Fault(self._parts.name, f"{where}: {reason}")

    def digest(self, slot: int) -> int:
        if (slot := self._owner(slot)) not in self._digests:
            self._digests[slot] = super().digest(slot)
        return self._digests[slot]

    @cached
    def _figures(self) -> tuple[np.ndarray, np.ndarray]:
        """Two tables with a row per tensor, state excepted: moments and bound, and two digests."""
        with checked.parsing(self._parts, f"stub of frame {self._info.label!r}", None):
            figures = self._array(stubs.FIGURES).reshape(self._count, len(Moments._fields) + 1)
            return figures, self._array(stubs.DIGESTS).reshape(self._count, 2)

    def bound(self, slot: int) -> float:
        return 0.0 if self._is_exact or slot >= self._count else float(self._figures[0][slot, -1])

    def given_digest(self, slot: int) -> int:
        return int(self._figures[1][slot, 1]) if self.bound(slot) else self.digest(slot)

    def since_keyframe(self) -> int:
        return found if isinstance(found := self._place.get("since_keyframe"), int) else 0

    @property
    def layout(self) -> ShardLayout:
        return self._layouts[0]

    def measures(self) -> Measures | None:
        if len(self._folders) > 1:
            return None
        (figures, digests), layout = self._figures, self._stub.digest(self._own[stubs.LAYOUT])
        links = (self._label, layout), (self._place.get("since"), layout)
        return Measures(figures[:, :-1], digests[:, 0], digests[:, 1], *links, _none, layout)

    def models(self) -> tuple[ModelPart, ...]:
        return ()

    def for_the_history(self, interval: int | None) -> NewFrame:
        """Turn a state file's stub into the frame that its archive should have, without state."""
        slots = [at for at, one in enumerate(self._stub.schema.tensors) if one.role != STATE]
        arrays = tuple(self._stub.read(range(len(self._own))))
        stub = Snapshot(self._stub.schema, arrays).with_slots(slots)
        frame = NewFrame(self._info, stub, self.metadata, interval)
        return stubs.in_place_of(frame, stub, self._place.get("tolerance"))


def _none(slot: int) -> None:
    return None


@functools.lru_cache(maxsize=8)
def _specs(first: ShardLayout, state: ShardLayout | None = None) -> Any:
    count = len(first.specs)
    return first.specs + tuple(
        one if one.alias_of is None else replace(one, alias_of=one.alias_of + count)
        for one in (state.specs if state else ())
    )
