"""List the frames and their metrics."""

import argparse
import shlex
from typing import Any

from trajstore._base import text
from trajstore._cli import addresses, output
from trajstore._history import earlier_runs
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import view_of

_FIELDS = ("index", "label", "time", "fit", "epoch", "step", "parent", "tolerance", "metrics")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    output.add_json_and_csv(parser)


def run(arguments: argparse.Namespace) -> None:
    with addresses.parse(arguments.archive, with_frame=False).open() as archive:
        history = view_of(archive).history
        frames = list(map(Frame, history.frames(range(len(history)))))
        earlier = earlier_runs.of_group(history.group_name, history.archive.group_names())
    if arguments.json:
        output.print_json([{name: getattr(frame, name) for name in _FIELDS} for frame in frames])
    elif arguments.csv:
        metrics = _metric_names(frames)
        fields = [name for name in _FIELDS if name != "metrics"]
        header = text.columns(fields, metrics, "metrics/", output.csv_cell)
        rows = (
            [*(getattr(frame, name) for name in fields), *map(frame.metrics.get, metrics)]
            for frame in frames
        )
        output.print_csv(header, rows)
    elif not frames:
        print(f"{text.printable(history.title)}: no frames yet")
    else:
        print(_table(frames))
    if earlier and not (arguments.json or arguments.csv):
        example = shlex.quote(f"{history.name}::{earlier[-1]}")
        print(f"\nEarlier runs were set aside as {text.listing(earlier)}.")
        print(f"To list one: trajstore log {text.printable(example)}")


def _metric_names(frames: list[Frame]) -> list[str]:
    return list(dict.fromkeys(name for frame in frames for name in frame.metrics))


def _table(frames: list[Frame]) -> str:
    fields = [
        name for name in ("step", "parent") if any(getattr(f, name) is not None for f in frames)
    ]
    fields += ["fit"] if len({frame.fit for frame in frames} - {None}) > 1 else []
    fields += [] if all(frame.exact for frame in frames) else ["tolerance"]
    metrics = _metric_names(frames)
    rows = (
        [str(frame.index), frame.label, output.clock(frame.time)]
        + [_cell(getattr(frame, name)) for name in fields]
        + [_cell(value) for value in map(frame.metrics.get, metrics)]
        for frame in frames
    )
    header = text.columns(["#", "label", "time", *fields], metrics, "metrics/")
    return text.table(header, rows, left=3)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
