"""Make one history of a folder of checkpoints.

Reads .keras, .weights.h5, .h5, .npz, .safetensors, .pt, TensorFlow checkpoints and SavedModels.
The checkpoints are never touched. Run it again to add new ones.
"""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder, file or pattern")
    parser.add_argument("out", metavar="OUT[::GROUP]")
    parser.add_argument("--metrics", metavar="FILE", help="what Keras's CSVLogger wrote")
    parser.add_argument(
        "--order",
        choices=("number", "given", "time"),
        default="number",
        help="by the number in each name (the default), as listed, or by modification time",
    )
    output.add_tolerance(parser)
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
    )
    if arguments.json:
        output.print_json(asdict(report))
        return
    added = text.plural(len(report.added), "frame")
    known = f"; it had {len(report.already_there)} already" if report.already_there else ""
    print(f"{text.printable(out)}: added and checked {added}{known}.")
    print(output.saving(report.source_bytes, report.archive_bytes))
    if report.left_out_optimizer:
        print("The optimizer's state was left out: keep the last checkpoint to resume from.")
