"""The `trajstore` command."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import trajstore
from trajstore import _secrets
from trajstore._base import system, text
from trajstore._formats.codec import native
from trajstore.errors import TrajstoreError, TrajstoreWarning

_COMMANDS = ["demo", "info", "log", "stats", "diff", "compare", "doctor", "view"]
_COMMANDS += ["import_", "export", "average", "convert", "prune", "verify", "recover"]
_COMMANDS += ["install_gtar"]
_FRAMES = """\
Naming a frame:
  run.tar@5               the frame labelled 5
  run.tar@#5              the frame at position 5 (#-1 is the last)
  run.tar@best:val_loss   the best by a metric (or min:METRIC, max:METRIC)
  run.tar::fold2@5        a frame of the group fold2
"""
# 1 is for a command that worked and found something: a difference, damage.
_FAILED = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_secrets.without_credentials(message))  # it may repeat what was typed


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = _Parser(
        prog="trajstore",
        description="A model's whole training history in one archive.",
        epilog=_FRAMES,
        **style,
    )
    parser.add_argument(
        "--version", action="version", version=f"{trajstore.__version__} ({native.describe()})"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"trajstore._cli.{name}")
        name, about = name.rstrip("_").replace("_", "-"), module.__doc__ or ""
        epilog = _FRAMES if getattr(module, "NAMES_FRAMES", False) else None
        command = commands.add_parser(
            name, help=about.splitlines()[0], description=about, epilog=epilog, **style
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    arguments = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding=system.output_encoding(), errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TrajstoreWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning: ", message)
            status = arguments.run(arguments)
            sys.stdout.flush()
        return int(status or 0)
    except (TrajstoreError, OSError) as error:
        if system.is_broken_pipe(error):
            # Whoever reads us has seen enough, as `head` does; Python would complain at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        _say("", error)
        return _FAILED
    except KeyboardInterrupt:
        return 130


def _say(prefix: str, message: object) -> None:
    lines = map(text.printable, _secrets.without_credentials(str(message)).split("\n"))
    print(f"trajstore: {prefix}" + "\n".join(lines), file=sys.stderr)
