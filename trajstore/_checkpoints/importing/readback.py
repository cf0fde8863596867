"""Reading a frame back from the file as soon as it is written, to compare it with its source."""

from collections.abc import Iterable

import numpy as np

from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._base import dtypes, on_disk
from trajstore._base.on_disk import Values
from trajstore._base.types import Snapshot
from trajstore._history.history import History
from trajstore.errors import DamageError
from trajstore.trajectory.open_run import OpenRun


class ReadBack:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._reader: History | None = None

    def check(self, label: str, source: Snapshot) -> None:
        self._run.writer.wait()
        # A reader of its own, so that nothing comes from the writer's memory.
        reader = self._reader = (
            self._run.history.reopened() if self._reader is None else self._reader
        )
        reader.refresh()
        frame, specs = reader.frame(reader.position_of(label)), source.schema.tensors
        stored = {(spec.role, spec.key): slot for slot, spec in enumerate(frame.schema.tensors)}
        for batch in on_disk.batches([one.nbytes for one in specs]):
            slots = [stored.get((specs[at].role, specs[at].key), at) for at in batch]
            read_back: Iterable[Values] = (
                map(frame.reader.unread, slots) if source.is_lazy else frame.reader.read(slots)
            )
            for at, slot, back in zip(batch, slots, read_back, strict=True):
                pairs = zip(on_disk.pieces(back), on_disk.pieces(source.values[at]), strict=True)
                bound = frame.reader.bound(slot)
                if not all(_within(*pair, specs[at].dtype, bound) for pair in pairs):
                    raise DamageError(
                        f"{frame.title}, {specs[at].name!r}: what was written differs from the "
                        "source. Keep the checkpoints, and check the disk."
                    )

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()


def _within(back: np.ndarray, source: np.ndarray, dtype: str, bound: float) -> bool:
    if bound:
        return TensorDiff(source, back).max_abs <= bound
    return np.array_equal(dtypes.to_bytes(back, dtype), dtypes.to_bytes(source, dtype))
