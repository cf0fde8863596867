"""What has become of a group's frames since their rows were written."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base.types import FrameInfo
from trajstore._formats import checked
from trajstore._formats.packed import frame_rows
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.lists import Row
from trajstore._formats.packed.log.pages import Ref

# In a row of the kind "drop": how many frames go. Its mark keeps an older reader from ignoring it.
COUNT = "!count"


@dataclass
class Supplements:
    """The changes to a group's frames that its first `count` supplement rows make.

    The rows name frames by their serials. The object is replaced whole, so readers need no lock.
    """

    count: int = 0
    superseded: dict[int, FrameInfo] = field(default_factory=dict)
    values: dict[str, tuple[Ref, ...]] = field(default_factory=dict)  # by a frame's id
    amended: dict[str, dict[str, Any]] = field(default_factory=dict)
    tags: dict[str, int] = field(default_factory=dict)  # format 1 kept them here
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # added later, by id
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    thinned: int = 0  # no frame from this serial on is dropped
    kept: list[int] = field(default_factory=list)  # the serials below that which are not

    def add(self, stored: Row, last: int, size: int) -> None:
        row = dict(checked.expect(stored, dict))
        count = row.pop(COUNT, 0)
        serial = checked.natural(checked.fields(row)["position"], last)
        if row["kind"] == "supersede":
            self._supersede(serial, frame_rows.parse(row["frame"], size))
        elif row["kind"] == "drop":
            self._drop(serial, serial + checked.natural(count, last + 1 - serial))
        elif row["kind"] == "values":
            frame = row["id"]
            self.values[frame] = (*self.values.get(frame, ()), pages.ref(row["table"], size))
            changes: dict[str, Any] = {"tolerance": None} if row.get("exact") else {}
            changes |= {"has_state": True} if row.get("state") else {}
            self.amended[frame] = self.amended.get(frame, {}) | changes
        elif row["kind"] == "results":
            frame, numbers = row["id"], {k: float(v) for k, v in row["metrics"].items()}
            self.metrics[frame] = self.metrics.get(frame, {}) | numbers
            notes = checked.json_value(checked.expect(row["metadata"], dict))
            self.metadata[frame] = self.metadata.get(frame, {}) | notes
        elif row["kind"] == "tag":
            self.tags[checked.expect(row["name"], str)] = serial

    def _supersede(self, serial: int, info: FrameInfo) -> None:
        self.superseded[serial] = info
        self.values.pop(info.id, None)
        self.amended.pop(info.id, None)
        if self.position_of(serial) is None:
            insort(self.kept, serial)

    def _drop(self, start: int, stop: int) -> None:
        self.kept.extend(range(self.thinned, start))
        self.thinned = max(self.thinned, stop)
        del self.kept[bisect_left(self.kept, start) : bisect_left(self.kept, stop)]

    @property
    def dropped_count(self) -> int:
        return self.thinned - len(self.kept)

    def position_of(self, serial: int) -> int | None:
        if serial >= self.thinned:
            return serial - self.dropped_count
        at = bisect_left(self.kept, serial)
        return at if self.kept[at : at + 1] == [serial] else None

    def serials(self, start: int, stop: int) -> Sequence[int]:
        """Return the serials of the frames at a range of positions."""
        rest = range(max(start, len(self.kept)) + self.dropped_count, stop + self.dropped_count)
        return [*self.kept[start:stop], *rest] if start < len(self.kept) else rest

    def amend(self, serial: int, stored: FrameInfo) -> FrameInfo:
        info = self.superseded.get(serial, stored)
        if info.id in self.metrics:
            info = replace(info, metrics={**info.metrics, **self.metrics[info.id]})
        if self.thinned and self.position_of(serial) is None:
            return replace(info, is_dropped=True, location=None, tolerance=None, has_state=False)
        return replace(info, **self.amended[info.id]) if info.id in self.amended else info


def drop_rows(serials: Sequence[int]) -> list[Row]:
    """Return the rows that drop the frames of these ascending serials."""
    return [{"kind": "drop", "position": one.start, COUNT: len(one)} for one in in_runs(serials)]


def in_runs(numbers: Sequence[int]) -> list[range]:
    """Join ascending numbers into ranges of consecutive ones."""
    if isinstance(numbers, range):
        return [numbers] if numbers else []
    runs: list[range] = []
    for number in numbers:
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs
