"""Explore a run in the browser, even while it trains.

The page is served to this machine only. From another, forward the port: ssh -L 8642:localhost:8642
"""

import argparse

from trajstore._base import text
from trajstore._cli import addresses
from trajstore._history import checks

_PORT = 8642


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archive", metavar="ARCHIVE[::GROUP]")
    parser.add_argument("--port", type=int, help=f"default: {_PORT}, or a free one if it is taken")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--html", metavar="OUT", help="write a self-contained report instead")
    parser.add_argument("--force", action="store_true", help="replace the report if it exists")


def run(arguments: argparse.Namespace) -> None:
    from trajstore._viewer.session import Session

    address = addresses.parse(arguments.archive, with_frame=False)
    session = Session(address.path, address.group)
    if arguments.html:
        from trajstore._viewer import report

        size = report.write(session, arguments.html, arguments.force)
        print(f"{text.printable(arguments.html)}: {text.size(size)}")
        return
    from trajstore._viewer import server

    ports = [_PORT, 0]
    if arguments.port is not None:
        ports = [checks.whole_number(address.path, "--port", arguments.port, 0, 65535)]
    server.serve(session, ports, open_browser=not arguments.no_browser)
