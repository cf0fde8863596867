"""Compare runs: what differs in their setup, and the best frame of each.

trajstore compare sweep.tar                 every group of an archive
trajstore compare 'sweep.tar::fold*' *.tar  some groups, and more archives
"""

import argparse
from dataclasses import asdict

from trajstore._cli import addresses, output, terminal
from trajstore._history import metrics
from trajstore.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archives", nargs="+", metavar="ARCHIVE[::GROUP]")
    parser.add_argument(
        "--metric", help="to judge by, or min:METRIC or max:METRIC; default: a validation loss"
    )
    parser.add_argument("--sort", action="store_true", help="put the best run first")
    terminal.add_options(parser, "best runs")
    output.add_json_and_csv(parser)


def run(arguments: argparse.Namespace) -> None:
    from trajstore.trajectory.compare import comparing

    screen = terminal.Screen.of(arguments)
    metric, mode = addresses.parse_best(arguments.metric or "") or (arguments.metric, "auto")
    try:
        table = comparing.compare(arguments.archives, metric, mode=mode)
    except UsageError as error:
        advice = f"Write --metric min:{metric} or max:{metric}."
        raise UsageError(str(error).replace(metrics.PASS_A_MODE, advice)) from None
    table = table.ranked() if arguments.sort else table
    if arguments.json:
        about = {"metric": table.metric, "mode": table.mode, "differing": table.differing}
        output.print_json(about | {"runs": list(map(asdict, table))})
    elif arguments.csv:
        rows = (
            [comparing.shown(one) if isinstance(one, dict | list) else one for one in row]
            for row in table._cells()
        )
        output.print_csv(table._header(output.csv_cell), rows)
    else:
        if screen.top:
            table = comparing.Comparison(table.ranked()[: screen.top], table.metric, table.mode)
        width = None if arguments.all else screen.width or comparing.WIDEST_TABLE
        lines, _, note = table._text(width).partition("\n\n")
        print(lines)
        if note:
            print()
            screen.say(note)
