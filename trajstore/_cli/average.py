"""Write the mean of some frames' weights as a file that needs no trajstore.

It takes all frames, or those that --last or --best chooses. OUT is anything that `export` writes.
"""

import argparse

from trajstore._analysis import best
from trajstore._cli import addresses, export
from trajstore._history import metrics
from trajstore.errors import UsageError
from trajstore.trajectory import averaging
from trajstore.trajectory.frames import Frames, view_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    export.configure_output(parser)
    frames = parser.add_mutually_exclusive_group()
    frames.add_argument("--last", type=int, metavar="N", help="the last N frames")
    frames.add_argument("--best", type=int, metavar="N", help="the best N frames by --metric")
    parser.add_argument("--metric", help="default: the one that `compare` ranks by")
    parser.add_argument("--mode", choices=("auto", "min", "max"), default="auto")
    shares = parser.add_mutually_exclusive_group()
    shares.add_argument(
        "--decay", type=float, metavar="D", help="each frame counts D times the next one"
    )
    shares.add_argument(
        "--weights", metavar="W,W,...", help="a number for each frame, in the order of training"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.metric is not None and arguments.best is None:
        raise UsageError("--metric goes with --best N.")
    weights = None if arguments.weights is None else _numbers(arguments.weights)
    with addresses.parse(arguments.archive, with_frame=False).open() as archive:
        title, chosen = view_of(archive).history.title, archive[_chosen(archive, arguments)]
        mean = averaging.mean_of(title, chosen, arguments.decay, weights, True, on_demand=True)
        export.write(mean, arguments)


def _numbers(typed: str) -> list[float]:
    try:
        return [float(one) for one in typed.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"expected --weights like 1,2,0.5, found {typed!r}.") from None


def _chosen(run: Frames, arguments: argparse.Namespace) -> list[int]:
    title, count = view_of(run).history.title, arguments.last
    candidates = list(reversed(range(len(run))))
    if arguments.best is not None:
        history, positions = view = view_of(run)
        infos = view.infos()
        if (metric := arguments.metric or metrics.usual([metrics.columns(infos)])) is None:
            raise UsageError(f"{title}: say which metric is to be best, with --metric.")
        candidates = list(best.ranked(history, positions, infos, metric, arguments.mode))
        count = arguments.best
    if count is not None and not 1 <= count <= len(candidates):
        raise UsageError(f"{title}: expected a count from 1 to {len(candidates)}, found {count}.")
    return sorted(candidates[:count])
