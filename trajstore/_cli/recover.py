"""Write every frame that can still be decoded to a new archive. IN is never touched."""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    report = trajstore.recover(
        arguments.source, arguments.out, force=arguments.force, progress=True
    )
    if arguments.json:
        output.print_json(asdict(report))
        return
    for line in output.damage_lines(report.lost):
        print(f"lost: {line}")
    print(f"{output.name(arguments.out)}: {text.plural(report.frames, 'frame')} recovered.")
