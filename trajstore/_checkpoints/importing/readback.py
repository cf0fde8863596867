"""Reading a frame back from the file as soon as it is written, to compare it with its source."""

import numpy as np

from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._base import dtypes, on_disk
from trajstore._base.types import Snapshot
from trajstore.errors import DamageError
from trajstore.trajectory import Trajectory
from trajstore.trajectory.frame import unwrap


class ReadBack:
    def __init__(self, writer: Trajectory) -> None:
        self._writer = writer
        self._reader: Trajectory | None = None

    def check(self, label: str, source: Snapshot) -> None:
        self._writer._writing().wait()
        # A reader of its own, so that nothing comes from the writer's memory.
        self._reader = self._reader or Trajectory(self._writer.filename, group=self._writer.group)
        self._reader.refresh()
        frame, specs = unwrap(self._reader.at(label)), source.schema.tensors
        stored = {(spec.role, spec.key): slot for slot, spec in enumerate(frame.schema.tensors)}
        for batch in on_disk.batches([one.nbytes for one in specs]):
            if source.is_lazy:  # a reader keeps what it has decoded
                frame = self._reader._history.independent_reader().frame(frame.index)
            slots = [stored.get((specs[at].role, specs[at].key), at) for at in batch]
            for at, slot, back in zip(batch, slots, frame.reader.read(slots), strict=True):
                if not _within(back, source.arrays[at], specs[at].dtype, frame.reader.bound(slot)):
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
