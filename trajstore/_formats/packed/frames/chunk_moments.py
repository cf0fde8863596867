"""The statistics of each chunk of the last frame, so that a sparse step need only adjust them."""

import numpy as np

from trajstore._formats.codec.kinds import CHUNK_BYTES

# A smaller tensor is measured anew in less time than it takes to keep its figures.
_LEAST_BYTES = 128 << 10


class ChunkMoments:
    def __init__(self) -> None:
        # By a tensor's position: its digest, and a count and the moments for each chunk.
        self.known: dict[int, tuple[int, np.ndarray]] = {}

    def keep(
        self, positions: np.ndarray, records: np.ndarray, coded: np.ndarray, edges: np.ndarray
    ) -> None:
        """Take the codec's report on some tensors, whose chunks lie between the `edges`."""
        figures = np.column_stack([coded["count"], coded["moments"]])
        is_kept = (records["size"] >= _LEAST_BYTES) & (records["bound"] == 0)
        for i in np.flatnonzero(is_kept).tolist():
            own = figures[edges[i] : edges[i + 1]]
            self.known[int(positions[i])] = int(records["digest"][i]), own

    def of(self, at: int, digest: int, span: range | None) -> np.ndarray | None:
        """Return the figures of a tensor or of a range of its bytes, if it has this digest."""
        own_digest, figures = self.known[at]
        if own_digest != digest:
            return None
        return (
            figures[span.start // CHUNK_BYTES : -(-span.stop // CHUNK_BYTES)] if span else figures
        )
