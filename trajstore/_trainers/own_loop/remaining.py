"""What `Recorder.range` returns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


class Remaining(Sequence[int]):
    """A range that tells its recorder how the loop goes."""

    def __init__(self, counts: range, iterate: Callable[[range], Iterator[int]]) -> None:
        self._counts, self._iterate = counts, iterate

    def __iter__(self) -> Iterator[int]:
        return self._iterate(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __getitem__(self, at: Any) -> Any:
        return self._counts[at]

    def __eq__(self, other: object) -> bool:
        return self._counts == getattr(other, "_counts", other)

    def __repr__(self) -> str:
        return repr(self._counts)
