"""Rewrite an archive in another container, or make it smaller.

OUT's name picks the container: .tar, .zip, .sqlite or a directory/. With OUT::GROUP, the run is
added to that archive.
A frame is kept if any option chooses it; with none, all are kept. The final frame, tagged
frames, parents and what a fit resumes from are always kept.

--max-size chooses the finest tolerance under which OUT and its state files fit, and none if they
fit as they are. GB and G count in thousands, GiB in 1024s. --frames and --exact take a label or a
tag, '#-1' for a position, or best:val_loss, in each group that has it; GROUP@FRAME is for one
group. With --frames alone, the copy has no others.
"""

import argparse
import re
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output
from trajstore._storage.location import Location
from trajstore._tools import copying, named_frames
from trajstore.errors import NotFoundError, UsageError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.trajectory import KEYFRAME_INTERVAL


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN[::GROUP]")
    parser.add_argument("out", metavar="OUT[::GROUP]")
    parser.add_argument("--group", action="append", help="keep this group; repeatable")
    parser.add_argument(
        "--frames", action="append", metavar="FRAME", help="copy these frames; repeatable"
    )
    parser.add_argument("--every", type=int, metavar="N", help="every N-th frame, from the first")
    parser.add_argument("--last", type=int, metavar="N", help="the last N frames")
    parser.add_argument("--best", type=int, metavar="N", help="the best N frames by --metric")
    parser.add_argument("--metric", help="default: val_loss")
    parser.add_argument("--mode", choices=("auto", "min", "max"), default="auto")
    parser.add_argument(
        "--log-spaced", type=int, metavar="N", help="N frames, densest at the start"
    )
    parser.add_argument("--keyframe-interval", type=int, default=KEYFRAME_INTERVAL, metavar="N")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    output.add_tolerance(parser)
    parser.add_argument("--max-size", metavar="SIZE", help="choose a tolerance to fit, such as 2GB")
    parser.add_argument(
        "--exact", action="append", metavar="FRAME", help="keep this frame, exactly; repeatable"
    )
    output.add_base(parser)
    parser.add_argument("--max-memory", metavar="SIZE", help="with five frames' worth it is faster")
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    address = addresses.parse(arguments.source, with_frame=False)
    if arguments.metric and arguments.best is None:
        raise UsageError("--metric goes with --best N.")
    groups = (arguments.group or []) + ([] if address.group is None else [address.group])
    same = ("every", "last", "best", "mode", "log_spaced", "keyframe_interval", "force")
    report = trajstore.convert(
        address.path,
        arguments.out,
        groups=groups or None,
        metric=arguments.metric or "val_loss",
        tolerance=arguments.tolerance,
        max_size=arguments.max_size,
        exact=_labels(address.path, groups, "--exact", arguments.exact) or (),
        frames=_labels(address.path, groups, "--frames", arguments.frames),
        base=arguments.base,
        max_memory=arguments.max_memory,
        progress=True,
        **{name: getattr(arguments, name) for name in same},
    )
    if arguments.json:
        output.print_json(asdict(report))
        return
    frames = f"{report.frames:,} of {text.plural(report.source_frames, 'frame')}"
    print(f"{output.name(arguments.out)}: {frames}.")
    for group in report.also_kept | report.left_out:
        where = f" in group {group!r}" if group else ""
        for why in dict.fromkeys((kept := report.also_kept.get(group, {})).values()):
            labels = text.listing(label for label in kept if kept[label] == why)
            print(f"Also kept{where}: {labels} ({why}).")
        if group in report.left_out:
            print(f"Left out{where}: {text.listing(report.left_out[group])}.")
    if report.choice:
        print(text.printable(report.choice))
    if addresses.parse_output(arguments.out)[1] is None:
        print(output.saving(report.source_bytes, report.archive_bytes))
    if report.state_bytes:
        print(f"The state files beside it take {text.size(report.state_bytes)}.")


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
