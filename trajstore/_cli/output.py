"""What the commands print for programs, and the small formats that they share."""

import argparse
import csv
import itertools
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from trajstore._base import text
from trajstore._base.types import FrameInfo
from trajstore._storage.location import shown


def name(path: str) -> str:
    """Return a file's path or URL as it may be printed, without a password or a signature."""
    return text.printable(shown(path))


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON (NaN and infinity as null)")


def add_json_and_csv(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    add_json(either)
    either.add_argument("--csv", action="store_true", help="print CSV")


def add_tensor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensor",
        action="append",
        metavar="NAME",
        help="only this tensor, or those that match a pattern such as '*/kernel'; repeatable",
    )


def print_csv(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(csv_cell, header))
    writer.writerows(map(csv_cell, row) for row in rows)


def csv_cell(value: Any) -> Any:
    """Return a value for a CSV file, with a quote before text that would run as a formula."""
    if not isinstance(value, str):
        return value
    value = text.printable(value)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not re.fullmatch(r"-[0-9]+", value) else value


def print_json(value: Any) -> None:
    print(json.dumps(text.finite(value), indent=2))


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


def add_effective(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--effective",
        action="store_true",
        help="take the weights that the model computes with: LoRA merged, and not quantized",
    )


def add_base(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--base",
        help="store only differences from this: a Hub model, a folder, a .safetensors file, or "
        "ARCHIVE[::GROUP]@FRAME",
    )
    choice.add_argument(
        "--no-base", dest="base", action="store_const", const=False, help="store everything"
    )


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=float,
        help="let each weight be off by this much times its tensor's RMS, such as 1e-3",
    )


def damage_lines(damage: Iterable[Any]) -> Iterator[str]:
    """Yield a line for each cause of damage, which lists all the frames that it hits."""
    frames: dict[Any, list[str]] = defaultdict(list)
    for one in damage:
        frames[one.group, one.tensors, one.message] += [] if one.frame is None else [one.frame]
    for (group, tensors, message), labels in frames.items():
        where = [] if group is None else [f"group {group!r}"]
        where += [f"frames {text.listing(labels)}"] if labels else []
        where += [f"tensors {text.listing(tensors)}"] if tensors else []
        yield text.printable(f"{'; '.join(where)}: {message}" if where else message)


def starts_of_fits(infos: Iterable[FrameInfo]) -> list[str]:
    """List the labels of the frames with which the fits of a group begin."""
    fits = itertools.groupby(infos, key=lambda info: info.fields.fit)
    return [next(frames).label for fit, frames in fits if fit is not None]
