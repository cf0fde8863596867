"""When training must wait for a writer, because tensors were left in the model and not copied."""

from trajstore._base.memory_use import Allowance
from trajstore._base.types import WEIGHT, NewFrame, Snapshot


class StoredInPlace:
    """The frozen tensors of a writer's last frame, which the next need not read."""

    def __init__(self) -> None:
        self._known: set[tuple[str, int, float | None]] = set()  # a key, a digest and a tolerance

    def note(self, frame: NewFrame) -> None:
        pairs = _live(frame.snapshot)
        self._known = {(key, one, frame.tolerance) for key, one in pairs if one is not None}

    def forget(self) -> None:
        self._known = set()

    def must_read(self, snapshot: Snapshot, tolerance: float | None) -> bool:
        return any(
            self._known.isdisjoint([(key, digest, tolerance), (key, digest, None)])
            for key, digest in _live(snapshot)
        )


def _live(snapshot: Snapshot) -> list[tuple[str, int | None]]:
    specs = snapshot.schema.tensors
    return [(specs[slot].key, one.digest) for slot, one in snapshot.live().items()]


def reads_bases_back(frame: NewFrame, held_bytes: int) -> bool:
    """Whether a writer lacks the memory to hold a frame's changing weights until the next."""
    snapshot = frame.snapshot
    pairs = zip(snapshot.schema.tensors, snapshot.values, strict=True)
    moving = (one for one, values in pairs if getattr(values, "digest", None) is None)
    sizes = [one.nbytes for one in moving if one.role == WEIGHT and one.alias_of is None]
    allowance = Allowance.of(frame.max_memory, held_bytes + snapshot.held_bytes)
    is_in_pieces = snapshot.held_bytes < sum(sizes) and max(sizes) > allowance.batch_bytes
    return is_in_pieces or sum(sizes) > allowance.for_values - snapshot.held_bytes
