"""What the commands print for programs, and the small formats that they share."""

import argparse
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from trajstore._base import text


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON (NaN and infinity as null)")


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def clock(seconds: float | None) -> str:
    try:
        return (
            "" if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
        )
    except (OverflowError, ValueError, OSError):
        return ""


def saving(before: int, after: int) -> str:
    sizes = f"{text.size(before)} became {text.size(after)}"
    if not 0 < after < before:
        return f"{sizes}."
    return f"{sizes}: {text.size(before - after)} saved ({before / after:.1f} times smaller)."


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=float,
        help="let each weight be off by this much times its tensor's RMS, such as 1e-3",
    )


def damage_lines(damage: Iterable[Any]) -> Iterator[str]:
    """A line for each cause, with all the frames that it hits."""
    frames: dict[Any, list[str]] = defaultdict(list)
    for one in damage:
        frames[one.group, one.tensors, one.message] += [] if one.frame is None else [one.frame]
    for (group, tensors, message), labels in frames.items():
        where = [] if group is None else [f"group {group!r}"]
        where += [f"frames {text.listing(labels)}"] if labels else []
        where += [f"tensors {text.listing(tensors)}"] if tensors else []
        yield text.printable(f"{'; '.join(where)}: {message}" if where else message)
