"""List each tensor's norm, spread, range and update in each frame.

trajstore stats run.tar --csv    every frame
trajstore stats run.tar@17       one frame
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trajstore._analysis import selection, stats
from trajstore._cli import addresses, output, terminal
from trajstore._history.history import History
from trajstore.trajectory.frames import view_of

NAMES_FRAMES = True
_NOT_SUMMED = ("mean", "std", "zeros")
_SPARE = ("min", "max", "update", "norm")  # as they give way


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP][@FRAME]")
    output.add_tensor(parser)
    parser.add_argument(
        "--distance", action="store_true", help="add the distance from the start, which is slower"
    )
    output.add_effective(parser)
    terminal.add_options(parser, "tensors that changed most for their size, in each frame")
    output.add_json_and_csv(parser)


def run(arguments: argparse.Namespace) -> None:
    screen = terminal.Screen.of(arguments)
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
        rounded: set[tuple[int, str]] = set()
        rows = _rows(history, positions, names, arguments, skipped, rounded)
        if arguments.csv:
            output.print_csv(header, rows)
        elif arguments.json:
            output.print_json([dict(zip(header, row, strict=True)) for row in rows])
        else:
            _print_table(screen, header, list(rows), rounded)
        if arguments.csv or arguments.json:
            stats.warn_of_rounding(history.title, len(rounded))


def _print_table(
    screen: terminal.Screen,
    header: list[str],
    rows: list[list[Any]],
    rounded: set[tuple[int, str]],
) -> None:
    records, note = [dict(zip(header, row, strict=True)) for row in rows], ""
    for one in records:
        one["is_rounded"] = (one["index"], one["tensor"]) in rounded
    frames = [list(own) for _, own in itertools.groupby(records, key=lambda one: one["index"])]
    if screen.top:
        changed = frames[1:] if rows and rows[0][0] == 0 and len(frames) > 1 else frames
        records = [one for own in changed for one in sorted(own, key=_rank)[: screen.top]]
    elif screen.sums_up(len(records)) and len(frames[-1]) > 1:
        records = frames[-1]
        note = "This is the last frame; for another, write ARCHIVE@FRAME." * (len(frames) > 1)
        if screen.sums_up(len(records)):
            note += f" {terminal.summed_up(len(records))}"
            layers = terminal.by_layer(one["tensor"] for one in records).items()
            records = [_summed(name, [records[at] for at in own]) for name, own in layers]
            header = [name for name in header if name not in _NOT_SUMMED]
    columns = header[1:] if screen.width is None else ["tensor", "frame", *header[3:]]
    cells = ([_cell(one, name) for name in columns] for one in records)
    idle = ["non_finite"] * (not any(one["non_finite"] for one in records))
    idle += ["frame"] * (len({one["index"] for one in records}) == 1)
    spare = [columns.index(name) for name in (*_NOT_SUMMED, *idle, *_SPARE) if name in columns]
    screen.table(columns, cells, left=2, spare=spare, note=note)
    if any(one["is_rounded"] for one in records):
        screen.say("~ marks an update below the tolerance, which may be largely rounding.")


def _rank(record: dict[str, Any]) -> tuple[bool, float]:
    change = record["update_ratio"]
    return not record["non_finite"], -change if math.isfinite(change) else 0


def _summed(name: str, records: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the figures of some tensors as those of one. The ratio is the largest of theirs."""
    ways = {"min": np.fmin, "max": np.fmax, "non_finite": np.add, "update_ratio": np.maximum}
    ways |= dict.fromkeys(("norm", "update", "distance"), np.hypot)
    figures = {
        figure: float(way.reduce([one[figure] for one in records]))
        for figure, way in ways.items()
        if figure in records[0]
    }
    is_rounded = any(one["is_rounded"] for one in records)
    return records[0] | figures | {"tensor": name, "is_rounded": is_rounded}


def _cell(record: dict[str, Any], name: str) -> str:
    if isinstance(value := record[name], str):
        return value
    if name == "update_ratio" and math.isinf(value) and math.isfinite(record["update"]):
        return "from 0"
    return "~" * (record["is_rounded"] and name.startswith("update")) + f"{value:.4g}"


def _rows(
    history: History,
    positions: list[int],
    names: list[str] | None,
    arguments: argparse.Namespace,
    skipped: int,
    rounded: set[tuple[int, str]],
) -> Iterator[list[Any]]:
    """Yield the rows, and add to `rounded` those whose update may be largely rounding."""
    distances, rounding = stats.Distances(), stats.Rounding()
    for reading in stats.readings(history, positions, names, True, arguments.effective):
        for at, column in zip(*np.nonzero(rounding.mask(reading)), strict=True):
            if (index := reading.frames[at].index) >= positions[skipped]:
                rounded.add((index, reading.weights.names[column]))
        tables = [reading.figure(figure) for figure in stats.STORED]
        tables += [distances.read(reading)] if arguments.distance else []
        for frame, *columns in zip(reading.frames, *(t.tolist() for t in tables), strict=True):
            if frame.index >= positions[skipped]:
                for name, *row in zip(reading.weights.names, *columns, strict=True):
                    yield [frame.index, frame.label, name, *row]
