"""Make one history of a folder of checkpoints.

Reads the files of Keras, TensorFlow, PyTorch, Lightning, Flax and Stable-Baselines3, .npz and
.safetensors; the folders of Hugging Face's Trainer, Accelerate, torch.distributed.checkpoint and
Orbax; and a model's revisions on the Hub. The checkpoints are never touched. Run it again to add
new ones. It ends by saying what the archive lacks of them.
"""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import addresses, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a folder, file or pattern, or hf://org/model"
    )
    parser.add_argument("out", metavar="OUT[::GROUP]")
    parser.add_argument(
        "--metrics", metavar="FILE", help="what a CSVLogger wrote, or TensorBoard's events"
    )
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
    of_hub = parser.add_argument_group("for hf://org/model")
    of_hub.add_argument(
        "--revisions", action="append", metavar="PATTERN", help="such as 'step*'; repeatable"
    )
    of_hub.add_argument("--every", type=int, metavar="N", help="every Nth revision, and the last")
    of_hub.add_argument("--log-spaced", type=int, metavar="N", help="N, densest at the start")
    of_hub.add_argument(
        "--include", action="append", metavar="PATTERN", help="only these tensors; repeatable"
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
        revisions=arguments.revisions,
        every=arguments.every,
        log_spaced=arguments.log_spaced,
        include=arguments.include,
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
