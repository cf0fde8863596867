"""List the frames and their metrics."""

import argparse
import itertools
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from trajstore._analysis import best
from trajstore._base import text
from trajstore._cli import addresses, output, terminal
from trajstore._history import earlier_runs
from trajstore._history.history import History
from trajstore._history.metrics import direction, usual
from trajstore._history.quota import usage
from trajstore.trajectory.frames import view_of


class _Row(NamedTuple):
    """A frame. One that was dropped has no position and no tolerance."""

    index: int | None  # type: ignore[assignment]
    label: str
    time: float | None
    fit: int | None
    epoch: int | None
    step: int | None
    parent: str | None
    tolerance: float | None
    metrics: dict[str, float]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    terminal.add_options(parser, "best frames")
    output.add_json_and_csv(parser)


def run(arguments: argparse.Namespace) -> None:
    screen = terminal.Screen.of(arguments)
    with addresses.parse(arguments.archive, with_frame=False).open() as archive:
        history, positions = view = view_of(archive)
        frames = list(_rows(history))
        if screen.top:
            infos, kept = view.infos(), [row for row in frames if row.index is not None]
            metric = best.usual_metric(history, infos, None)
            ranked = best.ranked(history, positions, infos, metric, "auto")
            frames = [kept[at] for at in itertools.islice(ranked, screen.top)]
        quota = usage.of_quota(history.location, history.archive.max_size())
        earlier = earlier_runs.of_group(history.group_name, history.archive.group_names())
    if arguments.json:
        output.print_json([row._asdict() for row in frames])
    elif arguments.csv:
        metrics, fields = _metric_names(frames), _Row._fields[:-1]
        header = text.columns(fields, metrics, "metrics/", output.csv_cell)
        output.print_csv(header, ([*row[:-1], *map(row.metrics.get, metrics)] for row in frames))
    elif not frames:
        print(f"{text.printable(history.title)}: no frames yet")
    else:
        _print_table(screen, frames)
        print(f"\nquota: {quota}\n" if quota else "", end="")
    if earlier and not (arguments.json or arguments.csv):
        example = shlex.quote(f"{history.name}::{earlier[-1]}")
        print(f"\nEarlier runs were set aside as {text.listing(earlier)}.")
        print(f"To list one: trajstore log {text.printable(example)}")


def _rows(history: History) -> Iterator[_Row]:
    positions = itertools.count()
    for info in history.group.with_dropped():
        fields, is_kept = info.fields, not info.is_dropped
        yield _Row(
            next(positions) if is_kept else None,
            info.label,
            info.time,
            fields.fit,
            fields.epoch,
            fields.step,
            fields.parent and fields.parent.label,
            (info.tolerance or 0.0) if is_kept else None,
            dict(info.metrics),
        )


def _metric_names(frames: list[_Row]) -> list[str]:
    return list(dict.fromkeys(name for frame in frames for name in frame.metrics))


def _print_table(screen: terminal.Screen, frames: list[_Row]) -> None:
    fields = [
        name for name in ("step", "parent") if any(getattr(f, name) is not None for f in frames)
    ]
    fields += ["fit"] if len({frame.fit for frame in frames} - {None}) > 1 else []
    fields += [] if all(frame.tolerance == 0 for frame in frames) else ["tolerance"]
    metrics = _metric_names(frames)
    rows = (
        [_cell(frame.index), frame.label, output.clock(frame.time)]
        + [_cell(getattr(frame, name), "dropped" * (name == "tolerance")) for name in fields]
        + [_cell(value) for value in map(frame.metrics.get, metrics)]
        for frame in frames
    )
    header = text.columns(["#", "label", "time", *fields], metrics, "metrics/")
    judged, first = usual([metrics]), len(header) - len(metrics)

    def worth(column: int) -> tuple[bool, bool]:
        name = metrics[column - first] if column >= first else ""
        return name == judged, bool(direction(name))

    spare = sorted([*range(len(header) - 1, first - 1, -1), 2], key=worth)[:-1]  # 2 is the time
    screen.table(header, rows, left=3, spare=spare)


def _cell(value: Any, absent: str = "") -> str:
    return absent if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
