"""A frame's row in the index, which says where its values are."""

from dataclasses import replace
from typing import Any, NamedTuple

from trajstore._base.types import FrameInfo
from trajstore._formats import checked, frame_json
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.lists import Row
from trajstore._formats.packed.log.pages import Ref

STRETCH = "!stretch"


class InStretch(NamedTuple):
    """Where a frame is that has a file beside the archive, and how it came to be there."""

    table: Ref
    name: str
    start: int  # the stretch goes on from so many bytes of the archive's own file
    size: int  # that this frame added to it
    level: float = 0.0  # the tolerance that the frame was faded to
    turn: int | None = None  # its place in a chain that can be added to
    on: int | None = None  # the serial of the frame that it cannot be coded without
    has_parts: bool = False  # ranks wrote its values


def parse(stored: Any, size: int) -> FrameInfo:
    """Parse a row. Its table ends within `size` bytes; a dropped frame has none."""
    row = dict(checked.expect(stored, dict))
    stretch = row.pop(STRETCH, None)
    if "table" not in row:
        return replace(frame_json.parse_info(row, None), is_dropped=True)
    table = pages.ref(row["table"], size)
    if stretch is None:
        return frame_json.parse_info(row, table)
    own = checked.fields(stretch)
    if not checked.expect(own["name"], str).isalnum():
        raise ValueError("a stretch that is not in the archive's folder")
    turn, on = (None if own[key] is None else checked.natural(own[key]) for key in ("turn", "on"))
    numbers = checked.natural(own["start"]), checked.natural(own["size"]), float(own["level"])
    place = InStretch(table, own["name"], *numbers, turn, on, bool(own["has_parts"]))
    return replace(frame_json.parse_info(row, place), may_move=True)


def as_row(info: FrameInfo) -> Row:
    row = frame_json.info_row(info) | {"digests": list(info.digests)}
    if info.is_dropped:
        return row | {"digests": list(info.digests[-1:])}  # by which a later fit knows its weights
    if info.tolerance is not None:
        row["tolerance"] = info.tolerance
    if info.has_state:
        row["state"] = True
    if not isinstance(info.location, InStretch):
        return row | {"table": list(info.location)}
    place = info.location._asdict()
    return row | {"table": list(place.pop("table")), STRETCH: place}


def table_of(info: FrameInfo) -> Ref:
    found: Ref = info.location.table if isinstance(info.location, InStretch) else info.location
    return found
