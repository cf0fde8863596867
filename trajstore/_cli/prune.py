"""Make an archive smaller in place, with fewer frames or less exact ones.

A frame stays if any option chooses it. The latest frame, the best, tagged frames, parents and what
a fit resumes from always stay, as exact as they are. A dropped frame keeps its metrics. With
::GROUP or --group, the other groups stay as they are.

--max-size counts all of the archive's files. Older frames are stored less exactly, up to
--max-tolerance, and only then are some dropped. GB and G count in thousands, GiB in 1024s.
"""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output, thinning
from trajstore._history.quota.rules import MAX_TOLERANCE
from trajstore.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    parser.add_argument(
        "--group", action="append", help="prune this group, or with '' the unnamed one; repeatable"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list what would go")
    thinning.configure(parser, "fade and drop frames to fit, such as 2GB")
    parser.add_argument("--base", help="where the archive's base is now, if it has been moved")
    parser.add_argument(
        "--max-tolerance", type=float, metavar="T", help=f"for --max-size; default: {MAX_TOLERANCE}"
    )


def run(arguments: argparse.Namespace) -> None:
    address, is_dry = addresses.parse(arguments.archive, with_frame=False), arguments.dry_run
    options = thinning.options(arguments, address)
    if arguments.max_tolerance is not None:
        if arguments.max_size is None:
            raise UsageError("--max-tolerance goes with --max-size.")
        options["max_tolerance"] = arguments.max_tolerance
    report = trajstore.prune(address.path, dry_run=is_dry, **options)
    if arguments.json:
        output.print_json(asdict(report))
        return
    frames = f"{report.frames:,} of {text.plural(report.source_frames, 'frame')}"
    stay = "stay" if not is_dry else "would stay, at most" if arguments.max_size else "would stay"
    print(f"{output.name(address.path)}: {frames} {stay}.")
    words, most = ("Would drop", report.source_frames) if is_dry else ("Dropped", 12)
    thinning.print_choice(report.also_kept, report.dropped, words, most)
    freed, size = text.size(max(report.freed_bytes, 0)), text.size(report.source_bytes)
    if not is_dry:
        coarsest = f" The largest tolerance is {report.tolerance:.2g}." if report.tolerance else ""
        print(f"Freed {freed} of {size}.{coarsest}")
        return
    if arguments.max_size and report.freed_bytes:
        print(
            f"To fit, at least {freed} of {size} must be freed. Older frames would be stored less "
            "exactly, and then dropped. Only a real run shows how many, or that it cannot be done."
        )
    elif arguments.tolerance:
        dropping = f"Dropping those would free about {freed} of {size}. " * bool(report.dropped)
        print(f"{dropping}Only a real run shows what the tolerance frees.")
    else:
        print(f"That would free about {freed} of {size}.")
    print("Nothing was changed.")
