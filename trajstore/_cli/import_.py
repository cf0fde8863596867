"""Make one history of a folder of checkpoints.

Reads the files of Keras, TensorFlow, PyTorch and Lightning, .npz and .safetensors, and the folders
of Hugging Face's Trainer, torch.distributed.checkpoint and Orbax. The checkpoints are never
touched. Run it again to add new ones. It ends by saying what the archive lacks of them.
"""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder, file or pattern")
    parser.add_argument("out", metavar="OUT[::GROUP]")
    parser.add_argument("--metrics", metavar="FILE", help="what a CSVLogger wrote")
    parser.add_argument(
        "--order",
        choices=("number", "given", "time"),
        default="number",
        help="by its own or its name's number (the default), as listed, or by modification time",
    )
    parser.add_argument(
        "--state",
        choices=("last", "all", "none"),
        help="whose optimizer and random state to keep (default: last; for TensorFlow's, all)",
    )
    parser.add_argument(
        "--follow", action="store_true", help="go on taking in new checkpoints, until Ctrl-C"
    )
    output.add_tolerance(parser)
    output.add_base(parser)
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    out, group = addresses.parse_output(arguments.out)
    report = trajstore.import_checkpoints(
        arguments.sources,
        out,
        group=group,
        metrics=arguments.metrics,
        order=arguments.order,
        tolerance=arguments.tolerance,
        progress=True,
        state=arguments.state,
        follow=arguments.follow,
        base=arguments.base,
    )
    if arguments.json:
        output.print_json(asdict(report))
        return
    added = text.plural(len(report.added), "frame")
    known = f"; it had {len(report.already_there)} already" if report.already_there else ""
    print(f"{output.name(out)}: added {added}{known}.")
    if report.source_bytes:
        print(output.saving(report.source_bytes, report.archive_bytes))
    if report.left_out:
        print("Not in the archive:", *map(text.printable, report.left_out), sep="\n  ")
    elif report.source_bytes:
        where = "the archive or its base" if arguments.base else "the archive"
        print(f"Everything is in {where}, and was read back.")
