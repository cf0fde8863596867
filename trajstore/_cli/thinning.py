"""The options that `convert` and `prune` share, and the frames that they name."""

import argparse
import re
from collections.abc import Mapping
from typing import Any

from trajstore._base import text
from trajstore._cli import addresses, output
from trajstore._storage.location import Location
from trajstore._tools import copying, named_frames
from trajstore.errors import NotFoundError, UsageError
from trajstore.trajectory.frame import Frame


def configure(parser: argparse.ArgumentParser, about_max_size: str) -> None:
    parser.add_argument(
        "--frames", action="append", metavar="FRAME", help="keep these frames; repeatable"
    )
    parser.add_argument("--every", type=int, metavar="N", help="every N-th frame, from the first")
    parser.add_argument("--last", type=int, metavar="N", help="the last N frames")
    parser.add_argument("--best", type=int, metavar="N", help="the best N frames by --metric")
    parser.add_argument("--metric", help="default: a validation loss, as for compare")
    parser.add_argument("--mode", choices=("auto", "min", "max"), default="auto")
    parser.add_argument(
        "--log-spaced", type=int, metavar="N", help="N frames, densest at the start"
    )
    parser.add_argument("--keyframe-interval", type=int, metavar="N")
    output.add_tolerance(parser)
    parser.add_argument("--max-size", metavar="SIZE", help=about_max_size)
    parser.add_argument(
        "--exact", action="append", metavar="FRAME", help="keep this frame, exactly; repeatable"
    )
    parser.add_argument("--max-memory", metavar="SIZE", help="with five frames' worth it is faster")
    output.add_json(parser)


def options(arguments: argparse.Namespace, address: addresses.Address) -> dict[str, Any]:
    """Return the keywords for `convert` or `prune`."""
    if arguments.metric and arguments.best is None:
        raise UsageError("--metric goes with --best N.")
    groups = (arguments.group or []) + ([] if address.group is None else [address.group])
    same = ["every", "last", "best", "mode", "log_spaced", "keyframe_interval"]
    same += ["tolerance", "max_size", "base", "max_memory"]
    return {name: getattr(arguments, name) for name in same} | {
        "groups": groups or None,
        "metric": arguments.metric,
        "exact": _labels(address.path, groups, "--exact", arguments.exact) or (),
        "frames": _labels(address.path, groups, "--frames", arguments.frames),
        "progress": True,
    }


def print_choice(
    also_kept: Mapping[str, Mapping[str, str]],
    others: Mapping[str, list[str]],
    words: str,
    most: int = 12,
) -> None:
    """Print why frames stay that no rule chose, and after these `words` the others."""
    for group in {**also_kept, **others}:
        where = f" in group {group!r}" if group else ""
        for why in dict.fromkeys((kept := also_kept.get(group, {})).values()):
            labels = text.listing(label for label in kept if kept[label] == why)
            print(f"Also kept{where}: {labels} ({why}).")
        if group in others:
            print(f"{words}{where}: {text.listing(others[group], most)}.")


def _labels(
    path: str, groups: list[str], option: str, typed: list[str] | None
) -> dict[str | None, list[str]] | None:
    """Return the labels of the frames that an option names, by group."""
    if typed is None:
        return None
    with copying.open_groups(Location.of(path), groups or None) as (_, runs):
        labels: dict[str | None, list[str]] = {group: [] for group in runs}
        try:
            found = [one for name in typed for one in _frames_named(path, runs, name)]
        except NotFoundError as error:
            raise NotFoundError(
                f"{error} {option} takes labels or tags with commas between them, '#-1' for the "
                "last frame, or best:val_loss."
            ) from None
        for group, frame in found:
            labels[group].append(frame.label)
    return labels


def _frames_named(path: str, runs: named_frames.Runs, typed: str) -> list[tuple[str | None, Frame]]:
    """Return the frames that one argument names, each with its group.

    Commas separate frames. A group applies to the frames after it, up to the next group.
    """
    among, rest = _within_group(path, runs, typed)
    if any(rest in run for run in among.values()):  # a label may hold a comma
        return named_frames.in_each_group(path, among, rest, addresses.frame_of)
    found, among = [], runs
    for one in [one for one in typed.split(",") if one.strip()] or [typed]:
        named, name = _within_group(path, runs, one)
        among = among if named is runs else named
        found += named_frames.in_each_group(path, among, name, addresses.frame_of)
    return found


def _within_group(path: str, runs: named_frames.Runs, typed: str) -> tuple[named_frames.Runs, str]:
    """Split an address into the runs that it applies to and the frame's name.

    A label wins over the other spellings.
    """
    for name in (typed, typed.strip()):
        if any(name in run for run in runs.values()):
            return runs, name
    rest = re.sub(f"^{re.escape(path)}(?=::|@)", "", name).removeprefix("::")
    for group in sorted(filter(None, runs), key=len, reverse=True):
        if rest.startswith(f"{group}@"):
            return {group: runs[group]}, rest.removeprefix(f"{group}@")
    return runs, rest.removeprefix("@")
