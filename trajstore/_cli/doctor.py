"""Look for signs that training went wrong. Exits with 1 if there are any."""

import argparse
from dataclasses import asdict

from trajstore._cli import addresses, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    output.add_effective(parser)
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    with addresses.parse(arguments.archive, with_frame=False).open() as archive:
        found = archive.doctor(effective=arguments.effective)
    if arguments.json:
        findings = list(map(asdict, found))
        output.print_json({"ok": not found, "findings": findings, "losses": found.losses.tolist()})
    else:
        print(found)
    return int(bool(found))
