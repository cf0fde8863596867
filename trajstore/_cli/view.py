"""Explore runs in the browser, even while they train.

The page is served to this machine only, and to whoever has the token in the printed address. From
another machine, forward the port: ssh -L 8642:localhost:8642
"""

import argparse
import sys

from trajstore._base import text
from trajstore._cli import addresses
from trajstore._history import checks

_PORT = 8642


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archives", nargs="+", metavar="ARCHIVE[::GROUP]")
    parser.add_argument("--port", type=int, help=f"default: {_PORT}, or a free one if it is taken")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--html", metavar="OUT", help="write a self-contained report instead")
    parser.add_argument("--force", action="store_true", help="replace the report if it exists")


def run(arguments: argparse.Namespace) -> None:
    from trajstore._viewer.session import ViewerSession

    for typed in arguments.archives:
        addresses.parse(typed, with_frame=False)  # which explains a stray @FRAME
    session = ViewerSession(arguments.archives, waits=not arguments.html)
    if arguments.html:
        from trajstore._viewer import report

        size = report.write(session, arguments.html, arguments.force)
        print(f"{text.printable(arguments.html)}: {text.size(size)}")
        return
    from trajstore._viewer import server

    if not session.runs.files:
        print(
            f"{text.printable(session.name)} is not there yet. The page will wait for it.",
            file=sys.stderr,
        )

    ports = [_PORT, 0]
    if arguments.port is not None:
        ports = [checks.whole_number(session.name, "--port", arguments.port, 0, 65535)]
    server.serve(session, ports, open_browser=not arguments.no_browser)
