"""List each tensor's norm, spread, range and update in each frame.

trajstore stats run.tar --csv    every frame
trajstore stats run.tar@17       one frame
"""

import argparse
from collections.abc import Iterator
from typing import Any

from trajstore._analysis import selection, stats
from trajstore._base import text
from trajstore._cli import addresses, output
from trajstore._history.history import History
from trajstore.trajectory.frames import view_of

NAMES_FRAMES = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP][@FRAME]")
    output.add_tensor(parser)
    parser.add_argument(
        "--distance", action="store_true", help="add the distance from the start, which is slower"
    )
    output.add_effective(parser)
    output.add_json_and_csv(parser)


def run(arguments: argparse.Namespace) -> None:
    address = addresses.parse(arguments.archive)
    header = ["index", "frame", "tensor", *(stats.FIGURES if arguments.distance else stats.STORED)]
    with address.open() as archive:
        history, positions, skipped = view_of(archive).history, list(range(len(archive))), 0
        if address.frame is not None:
            at = addresses.frame_of(archive, address.frame).index
            # The others are read only to measure this one from.
            positions = sorted({0 if arguments.distance else at, max(0, at - 1), at})
            skipped = len(positions) - 1
        names = selection.chosen(
            history.title,
            arguments.tensor,
            stats.frames_of(history, positions, arguments.effective),
        )
        rows = _rows(history, positions, names, arguments, skipped)
        if arguments.csv:
            output.print_csv(header, rows)
        elif arguments.json:
            output.print_json([dict(zip(header, row, strict=True)) for row in rows])
        else:
            cells = ([*row[1:3], *(f"{value:.4g}" for value in row[3:])] for row in rows)
            print(text.table(header[1:], cells, left=2))


def _rows(
    history: History,
    positions: list[int],
    names: list[str] | None,
    arguments: argparse.Namespace,
    skipped: int,
) -> Iterator[list[Any]]:
    distances = stats.Distances()
    for reading in stats.readings(history, positions, names, True, arguments.effective):
        tables = [reading.figure(figure) for figure in stats.STORED]
        tables += [distances.read(reading)] if arguments.distance else []
        for frame, *columns in zip(reading.frames, *(t.tolist() for t in tables), strict=True):
            if frame.index >= positions[skipped]:
                for name, *row in zip(reading.weights.names, *columns, strict=True):
                    yield [frame.index, frame.label, name, *row]
