"""Frames of one or more runs in a row, with their tensors under the first run's names."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

from trajstore._analysis import pairing, selection
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame


@dataclass(frozen=True)
class _Run:
    history: History
    positions: Sequence[int]
    names: dict[str, str] = field(default_factory=dict)  # from its own, where they differ


class FrameList:
    def __init__(self, runs: Sequence[tuple[History, Sequence[int]]]) -> None:
        self.title, self._runs = runs[0][0].title, [_Run(*one) for one in runs if len(one[1])]
        self.starts = [0, *accumulate(len(one.positions) for one in self._runs)]
        self._infos = [at.info for one in self._runs for at in one.history.frames(one.positions)]
        if len(self._runs) > 1:
            first, *others = (one.history.frame(one.positions[0]) for one in self._runs)
            for run, frame in zip(self._runs[1:], others, strict=True):
                pairs = pairing.pair(first, frame)
                run.names.update({b.name: a.name for a, b in pairs if a.name != b.name})

    @property
    def labels(self) -> list[str]:
        return [info.label for info in self._infos]

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def is_one_run(self) -> bool:
        return len(self._runs) < 2

    def frames(self, rows: Sequence[int] | None = None) -> Iterator[StoredFrame]:
        """Yield frames through separate readers, so that what is decoded is freed with them."""
        rows = range(len(self)) if rows is None else rows
        for number, some in groupby(rows, lambda row: bisect_right(self.starts, row) - 1):
            run, start = self._runs[number], self.starts[number]
            history = run.history.independent_reader()
            for row in some:
                frame = history.frame(run.positions[row - start], self._infos[row])
                yield _renamed(frame, run.names) if run.names else frame

    def evenly(self, most: int) -> list[int]:
        """Pick about `most` rows. A short run gets as many as a long one, or all that it has."""
        found: list[int] = []
        spans = sorted(map(range, self.starts, self.starts[1:]), key=len)
        for done, span in enumerate(spans):
            count = max(2, (most - len(found)) // (len(spans) - done))
            found += [span[i] for i in selection.evenly(len(span), count)]
        return sorted(found)


def _renamed(frame: StoredFrame, names: dict[str, str]) -> StoredFrame:
    other = replace(frame)
    other.reader = frame.reader
    other.slots = {names.get(name, name): slot for name, slot in frame.slots.items()}
    return other
