"""Show what changed between two frames.

trajstore diff run.tar                 the first frame against the last
trajstore diff run.tar 3 17            two frames of one archive
trajstore diff a.tar@5 b.tar           across archives; with no frame, the last
trajstore diff run.tar@5 model.keras   against a checkpoint, of any kind that `import` takes
"""

import argparse
import contextlib
from typing import Any

from trajstore._analysis.diff import FIGURES, Diff, compare, compare_effective, printed_figures
from trajstore._analysis.effective import effective_weights
from trajstore._analysis.selection import matching
from trajstore._base import text
from trajstore._cli import addresses, output, terminal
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
    terminal.add_options(parser, "tensors that changed most, by --sort or for their size")
    output.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    screen = terminal.Screen.of(arguments)
    with contextlib.ExitStack() as stack:
        a, b = _two_frames(arguments.frames, stack)
        only = None
        if arguments.tensor:
            sides = map(effective_weights, (a, b)) if arguments.effective else (a, b)
            names = list(dict.fromkeys(name for side in sides for name in side))
            only = matching(a.title, arguments.tensor, names)
        result = (compare_effective if arguments.effective else compare)(a, b, only)
    if arguments.sort or screen.top:
        result._sort(arguments.sort or "relative")
    if arguments.json:
        output.print_json({"a": a.label, "b": b.label, **_report(result)})
    else:
        _print_table(screen, result, is_sorted=bool(arguments.sort))
    differ = result.changed or result.added or result.removed or result.reshaped
    return int(arguments.exit_code and bool(differ))


def _print_table(screen: terminal.Screen, result: Diff, *, is_sorted: bool) -> None:
    header, rows, note = ["tensor", "shape", *result._figure_names()], result._rows(), ""
    if screen.top:
        del rows[screen.top : len(result)]
    elif screen.sums_up(len(result)) and is_sorted:
        note = f"{text.plural(len(result), 'tensor')} were compared."
    elif screen.sums_up(len(result)):
        names, note = list(result), terminal.summed_up(len(result))
        summed = []
        for name, own in terminal.by_layer(names).items():
            some = Diff("", {names[at]: result[names[at]] for at in own}, [], [], {}, {})
            row = [name, f"{len(own):,} of them", *printed_figures(some), ""][: len(header)]
            summed.append(row if len(own) > 1 else rows[own[0]])
        rows[: len(result)] = summed
    screen.say(text.printable(result._title))
    spare = [header.index(name) for name in ("cosine", "shape", "changed", "max_abs")]
    screen.table(header, rows, left=2, spare=spare, note=note)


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
