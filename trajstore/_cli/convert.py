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
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output, thinning


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN[::GROUP]")
    parser.add_argument("out", metavar="OUT[::GROUP]")
    parser.add_argument("--group", action="append", help="keep this group; repeatable")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    thinning.configure(parser, "choose a tolerance to fit, such as 2GB")
    output.add_base(parser)


def run(arguments: argparse.Namespace) -> None:
    address = addresses.parse(arguments.source, with_frame=False)
    options = thinning.options(arguments, address)
    report = trajstore.convert(address.path, arguments.out, force=arguments.force, **options)
    if arguments.json:
        output.print_json(asdict(report))
        return
    frames = f"{report.frames:,} of {text.plural(report.source_frames, 'frame')}"
    print(f"{output.name(arguments.out)}: {frames}.")
    thinning.print_choice(report.also_kept, report.left_out, "Left out")
    if report.choice:
        print(text.printable(report.choice))
    if addresses.parse_output(arguments.out)[1] is None:
        print(output.saving(report.source_bytes, report.archive_bytes))
    if report.state_bytes:
        print(f"The state files beside it take {text.size(report.state_bytes)}.")
