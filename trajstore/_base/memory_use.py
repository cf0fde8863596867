"""How much memory there is, and how much of it reading and writing take."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trajstore._base import cgroups, system

# A frame up to this size is handled whole, which is fastest. A larger one goes in batches.
LARGE_FRAME = 100 << 20
BATCH_BYTES = 16 << 20
LEAST = 32_000_000  # that `max_memory` may be
FOR_TOOLS = 280_000_000  # the `max_memory` of a writer that copies large frames
_MOST_FOR_UPLOADS = 256 << 20
_BATCH_STEP = 512 << 10  # a chunk
# A batch is in memory this many times: its values, two earlier frames', the codec's buffers,
# and what the allocator has not given back yet.
_BATCHES_IN_USE = 9
# The names of a cgroup's limit, its usage, and the part of that which is only cached files.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}

_is_sparing = contextvars.ContextVar("is_sparing", default=False)
is_sparing = _is_sparing.get


@contextlib.contextmanager
def sparing(is_wanted: bool = True) -> Iterator[None]:
    """Have readers keep only a little of what they decode in this block."""
    before = _is_sparing.set(is_wanted or _is_sparing.get())
    try:
        yield
    finally:
        _is_sparing.reset(before)


@dataclass(frozen=True)
class Allowance:
    """The memory that one reader or writer may add, and how that is divided."""

    total: int

    @classmethod
    def of(cls, max_memory: int | None, held: int = 0) -> "Allowance":
        """By default it is half of what would be free without the `held` bytes."""
        return cls(max_memory or max((free_bytes() + held) // 2, LEAST))

    @property
    def batch_bytes(self) -> int:
        share = self.total // (2 * _BATCHES_IN_USE)
        return min(BATCH_BYTES, share - share % _BATCH_STEP)

    @property
    def for_uploads(self) -> int:
        """The bytes of the parts that go up to a store at once."""
        return min(self.total // 8, _MOST_FOR_UPLOADS)

    @property
    def for_values(self) -> int:
        """The bytes that are left for a snapshot and for earlier frames' values."""
        return self.total - _BATCHES_IN_USE * self.batch_bytes


def without_uploads(max_memory: int | None, is_remote: bool) -> int | None:
    """Return what is left of a writer's `max_memory` for coding."""
    return max_memory and max_memory - Allowance(max_memory).for_uploads * is_remote


def free_bytes(root: Path = Path("/")) -> int:
    """Return the memory that this process can still take, within the limits of its cgroups."""
    try:
        free = _figures(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        return system.free_memory()
    return max(min([free, *_free_in_cgroups(root)]), 0)


def _figures(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text(encoding="ascii").splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for folder, (limit, usage, cached) in _cgroups(root):
        with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit
            most, used = (int((folder / name).read_bytes()) for name in (limit, usage))
            yield most - used + _figures(folder / "memory.stat")[cached]


@functools.cache
def _cgroups(root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    return [
        (folder, names)
        for folder in cgroups.folders(root, "memory")
        for names in _CGROUP_FILES.values()
        if (folder / names[0]).exists()
    ]
