"""Check every byte of an archive. Exits with 1 if any is damaged, or its base is missing."""

import argparse
from dataclasses import asdict

import trajstore
from trajstore._base import text
from trajstore._cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE")
    parser.add_argument("--base", help="where its base is now, if it has been moved")
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    report = trajstore.verify(arguments.archive, progress=True, base=arguments.base)
    name = output.name(arguments.archive)
    if arguments.json:
        output.print_json({"ok": report.ok, **asdict(report)})
        return int(not report.ok)
    for note in report.notes:
        print(f"note: {text.printable(note)}")
    for line in output.damage_lines(one for one in report.damage if one.mendable):
        print(f"mendable: {line}")
    for line in output.damage_lines(one for one in report.damage if not one.mendable):
        print(f"damaged: {line}")
    for base in report.bases:
        print(f"base: {text.printable(base)}")
    for problem in report.unusable_bases:
        print(f"unusable: {text.printable(problem)}")
    if report.unusable_bases and not report.damage:
        print(f"{name}: no damage was found, but not all can be read without the base.")
        return 1
    if report.ok:
        print(f"{name}: {text.plural(report.frames, 'frame')}, no damage.")
        return 0
    if all(one.mendable for one in report.damage):
        print(f"{name}: nothing is lost. 'trajstore recover {name} OUT.tar' writes a clean copy.")
        return 1
    hit = len({(one.group, one.frame) for one in report.damage if one.frame is not None})
    counts = f", in {hit:,} of {text.plural(report.frames, 'frame')}" if hit else ""
    print(f"{name}: damaged{counts}. 'trajstore recover {name} OUT.tar' saves what can be read.")
    return 1
