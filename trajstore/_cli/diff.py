"""Show what changed between two frames.

trajstore diff run.tar                 the first frame against the last
trajstore diff run.tar 3 17            two frames of one archive
trajstore diff a.tar@5 b.tar           across archives; with no frame, the last
trajstore diff run.tar@5 model.keras   against a checkpoint, of any kind that `import` takes
"""

import argparse
import contextlib
from typing import Any

from trajstore._analysis.diff import FIGURES, Diff, compare, compare_effective
from trajstore._analysis.effective import effective_weights
from trajstore._analysis.selection import matching
from trajstore._cli import addresses, output
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError
from trajstore.trajectory.frame import unwrap

NAMES_FRAMES = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("frames", nargs="+", metavar="FRAME")
    output.add_tensor(parser)
    parser.add_argument(
        "--sort", choices=(*FIGURES, "name"), help="by a figure, the largest change first"
    )
    output.add_effective(parser)
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if they differ")
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        a, b = _two_frames(arguments.frames, stack)
        only = None
        if arguments.tensor:
            sides = map(effective_weights, (a, b)) if arguments.effective else (a, b)
            names = list(dict.fromkeys(name for side in sides for name in side))
            only = matching(a.title, arguments.tensor, names)
        result = (compare_effective if arguments.effective else compare)(a, b, only)
    if arguments.sort:
        result._sort(arguments.sort)
    if arguments.json:
        output.print_json({"a": a.label, "b": b.label, **_report(result)})
    else:
        print(result)
    differ = result.changed or result.added or result.removed or result.reshaped
    return int(arguments.exit_code and bool(differ))


def _two_frames(typed: list[str], stack: contextlib.ExitStack) -> tuple[StoredFrame, StoredFrame]:
    if len(typed) == 2:
        a, b = (_one_frame(one, stack) for one in typed)
        if not (a.archive_id and b.archive_id):
            from trajstore._checkpoints.importing.single import named_like

            return named_like(a, b), named_like(b, a)
        return a, b
    address = addresses.parse(typed[0])
    run = stack.enter_context(address.open())
    if address.frame is not None or len(typed) > 3:
        raise UsageError(
            f"expected two frames, as in 'run.tar@3 run.tar@17' or 'run.tar 3 17', found {typed}."
        )
    first, last = [addresses.frame_of(run, one) for one in typed[1:]] or (run[0], run[-1])
    return unwrap(first), unwrap(last)


def _one_frame(typed: str, stack: contextlib.ExitStack) -> StoredFrame:
    from trajstore._checkpoints.importing.single import read_checkpoint

    if (checkpoint := read_checkpoint(typed)) is not None:
        return checkpoint
    address = addresses.parse(typed)
    run = stack.enter_context(address.open())
    return unwrap(run[-1] if address.frame is None else addresses.frame_of(run, address.frame))


def _report(result: Diff) -> dict[str, Any]:
    return {
        "total": {name: getattr(result, name) for name in FIGURES if name != "cosine"},
        "tensors": {
            name: {"shape": one.shape}
            | {figure: getattr(one, figure) for figure in result._figure_names()}
            for name, one in result.items()
        },
        "added": result.added,
        "removed": result.removed,
        "reshaped": result.reshaped,
    }
