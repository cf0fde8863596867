"""What both layouts store alike: a frame's row, and the paths of a user's own records."""

from typing import Any

from trajstore._base.types import FrameInfo
from trajstore._formats.packed.log import pages
from trajstore.errors import UsageError


def info_row(info: FrameInfo) -> dict[str, Any]:
    row: dict[str, Any] = {"id": info.id, "label": info.label, "time": info.time}
    if info.metrics:
        row["metrics"] = dict(info.metrics)
    if info.fields:
        row["fields"] = dict(info.fields)
    return row


def parse_info(stored: Any, location: Any) -> FrameInfo:
    row = pages.fields(stored)
    return FrameInfo(
        pages.expect(row["id"], str),
        pages.expect(row["label"], str),
        None if row["time"] is None else float(row["time"]),
        {name: float(value) for name, value in row.get("metrics", {}).items()},
        pages.json_value(pages.expect(row["fields"], dict)) if "fields" in row else {},
        tuple(map(int, row["digests"])),
        float(row["tolerance"]) if "tolerance" in row else None,
        bool(row.get("state")),
        location,
    )


def details(stored: Any) -> dict[str, Any]:
    """Of a description or a training config: checked where trajstore itself walks them."""
    found = pages.json_value(pages.expect(stored, dict))
    _texts(pages.expect(found.get("tied", {}), dict).values())
    for layer in pages.expect(found.get("layers", []), list):
        _texts([layer["path"], layer["policy"]])
    for keys in pages.expect(found.get("by_layer", []), list):
        _texts(keys)
    return found


def frozen(stored: Any) -> dict[str, Any]:
    for kind in ("layers", "variables"):
        _texts(stored.get(kind, ()))
    return dict(stored)


def _texts(values: Any) -> None:
    for value in values:
        pages.expect(value, str)


def stays_inside(path: str) -> bool:
    """Whether it is a plain relative path, which no tool would unpack outside its folder."""
    steps = path.split("/")
    plain = path.isprintable() and "\\" not in path and len(path) < 4096
    return plain and all(step not in ("", ".", "..") and len(step.encode()) < 256 for step in steps)


def bad_path(name: str, path: str) -> UsageError:
    return UsageError(
        f"{name}: expected a relative path for a record, such as 'notes/run.json', with no '..' "
        f"(and under 100 bytes in a keras_gtar .tar); found {path!r:.200}."
    )
