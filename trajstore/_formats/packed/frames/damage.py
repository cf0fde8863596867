"""Turning a fault in some bytes into a message about frames and tensors."""

from collections.abc import Iterable

from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore._formats.checked import Fault
from trajstore._formats.packed.frames.tables import Tables
from trajstore.errors import DamageError

# Finding what depends on the damage reads a table a frame, and an error should come quickly.
MOST_FRAMES = 2000


def explain(
    fault: Fault, asked: FrameInfo, nearby: Iterable[FrameInfo], tables: Tables
) -> DamageError:
    name = tables.source.name
    where, hit = f"frame {asked.label!r}", []
    if fault.place:
        offset, slot = fault.place
        broken = {fault.place}
        for info in sorted(nearby, key=lambda info: info.location):
            if info.location.offset == offset:
                where = f"frame {info.label!r}{_tensor(tables, info, slot)}"
                hit.append(info.label)
            elif info.location.offset > offset and _spread(tables, info, broken):
                hit.append(info.label)
    lost = f" Frames that need these bytes: {text.listing(hit)}." if hit else ""
    return DamageError(
        f"{name}: {where}: {fault.reason}.{lost} "
        f"'trajstore recover {name} OUT.tar' saves every frame that can still be read."
    )


def _tensor(tables: Tables, info: FrameInfo, slot: int | None) -> str:
    if slot is None:
        return ""
    try:
        return f", {tables.schema(tables.table(info.location)).tensors[slot].name!r}"
    except (Fault, IndexError):
        return ""


def _spread(tables: Tables, info: FrameInfo, broken: set[tuple[int, int | None]]) -> bool:
    """Add to `broken` the frame's records that depend on broken ones. Return whether any do."""
    count = len(broken)
    try:
        table = tables.table(info.location)
        for place in map(table.place, range(table.record_count)):
            for where, slot in place.record.bases:
                if (where.offset, slot) in broken or (where.offset, None) in broken:
                    broken.add(place.key)
    except Fault:
        return False
    return len(broken) > count
