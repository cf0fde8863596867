"""Show what changed between two frames.

trajstore diff run.tar                 the first frame against the last
trajstore diff run.tar 3 17            two frames of one archive
trajstore diff a.tar@5 b.tar           across archives; with no frame, the last
"""

import argparse
import contextlib
from typing import Any

from trajstore._analysis.diff import FIGURES, Diff, compare
from trajstore._base import text
from trajstore._cli import addresses, output
from trajstore._history.frame import Frame
from trajstore.errors import NotFoundError, UsageError

NAMES_FRAMES = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("frames", nargs="+", metavar="FRAME")
    parser.add_argument(
        "--tensor",
        action="append",
        metavar="NAME",
        help="only this tensor, or those that match a pattern such as '*/kernel'; repeatable",
    )
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        a, b = _two_frames(arguments.frames, stack)
        result = compare(a, b, arguments.tensor and _matching(arguments.tensor, a, b))
    if arguments.json:
        output.print_json({"a": a.label, "b": b.label, **_report(result)})
    else:
        print(result)


def _two_frames(typed: list[str], stack: contextlib.ExitStack) -> tuple[Frame, Frame]:
    first = addresses.parse(typed[0])
    run = stack.enter_context(first.open())
    if len(typed) == 1 and first.frame is None:
        return run[0], run[-1]
    if len(typed) == 3 and first.frame is None:
        a, b = (addresses.frame_of(run, one) for one in typed[1:])
        return a, b
    if len(typed) != 2:
        raise UsageError(
            f"expected two frames, as in 'run.tar@3 run.tar@17' or 'run.tar 3 17', found {typed}."
        )
    second = addresses.parse(typed[1])
    other = stack.enter_context(second.open())
    return (
        run[-1] if first.frame is None else addresses.frame_of(run, first.frame),
        other[-1] if second.frame is None else addresses.frame_of(other, second.frame),
    )


def _matching(patterns: list[str], a: Frame, b: Frame) -> list[str]:
    names, found = list(dict.fromkeys([*a, *b])), []
    for pattern in patterns:
        matches = [name for name in names if text.matches(name, pattern)]
        if not matches:
            raise NotFoundError(
                f"{a._title} has no tensor {pattern!r}.{text.suggestion(pattern, names)} "
                f"It has: {text.listing(names)}."
            )
        found += matches
    return found


def _report(result: Diff) -> dict[str, Any]:
    return {
        "total": {name: getattr(result, name) for name in FIGURES if name != "cosine"},
        "tensors": {
            name: {"shape": one.shape} | {figure: getattr(one, figure) for figure in FIGURES}
            for name, one in result.items()
        },
        "added": result.added,
        "removed": result.removed,
        "reshaped": result.reshaped,
    }
