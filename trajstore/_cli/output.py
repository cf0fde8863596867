"""What the commands print for programs, and the small formats that they share."""

import argparse
import json
import math
import time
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
