"""Rewrite an archive in another container, or with fewer frames or groups.

OUT's name picks the container: .tar, .zip, .sqlite or a directory/.
A frame is kept if any option chooses it; with none, all are kept. The final frame, tagged
frames, parents and what a fit resumes from are always kept.
"""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output
from trajstore.errors import UsageError
from trajstore.trajectory import KEYFRAME_INTERVAL


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN[::GROUP]")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--group", action="append", help="keep this group; repeatable")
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
        progress=True,
        **{name: getattr(arguments, name) for name in same},
    )
    if arguments.json:
        output.print_json(asdict(report))
        return
    frames = f"{report.frames:,} of {text.plural(report.source_frames, 'frame')}"
    print(f"{text.printable(arguments.out)}: {frames}.")
    for group in report.also_kept | report.left_out:
        where = f" in group {group!r}" if group else ""
        for why in dict.fromkeys((kept := report.also_kept.get(group, {})).values()):
            labels = text.listing(label for label in kept if kept[label] == why)
            print(f"Also kept{where}: {labels} ({why}).")
        if group in report.left_out:
            print(f"Left out{where}: {text.listing(report.left_out[group])}.")
    print(output.saving(report.source_bytes, report.archive_bytes))
