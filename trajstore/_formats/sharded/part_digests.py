"""The digest by which a stub knows each rank's part of its frame."""

import numpy as np

from trajstore._base.types import checksum
from trajstore._formats.protocol import FrameReader


def of_frame(part: FrameReader) -> int | None:
    """Digest the digests of a part's tensors, which takes its table alone. None if it has none."""
    measures = part.measures()
    return None if measures is None else checksum(measures.digests.astype("<u8").tobytes())


def of_rank(digests: np.ndarray, rank: int) -> np.ndarray:
    """Weight a rank's digests, so that their sum over the ranks stands for the whole tensor."""
    return digests * np.uint64(2 * rank + 1)
