"""Tables for people: on a terminal they fit its width, and long ones are summed up by layer."""

import argparse
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trajstore._base import tables, text
from trajstore._history import checks
from trajstore.errors import UsageError

_MOST_ROWS = 40


def add_options(parser: argparse.ArgumentParser, top: str) -> None:
    """Add --top and --all. `top` says which rows the first of these keeps."""
    parser.add_argument("--top", type=int, metavar="N", help=f"only the N {top}")
    parser.add_argument(
        "--all", action="store_true", help="every row and column, even if the terminal is small"
    )


@dataclass(frozen=True)
class Screen:
    width: int | None  # None if all is to be printed
    top: int | None

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Screen":
        top = arguments.top
        if top is not None:
            top = checks.whole_number("trajstore", "--top", top, 1)
            if arguments.json or getattr(arguments, "csv", False):
                raise UsageError("--json and --csv are always whole. Leave out --top.")
        is_fitted = sys.stdout.isatty() and not arguments.all
        return cls(shutil.get_terminal_size().columns if is_fitted else None, top)

    def sums_up(self, rows: int) -> bool:
        return self.width is not None and self.top is None and rows > _MOST_ROWS

    def say(self, words: str, indent: int = 0) -> None:
        if self.width is not None:
            words = textwrap.fill(words, self.width, subsequent_indent=" " * indent)
        print(words)

    def table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[str]],
        *,
        left: int = 1,
        spare: Sequence[int] = (),
        note: str = "",
    ) -> None:
        """Print a table, and below it what was left out. `note` says that of the rows."""
        rows = list(rows)
        if self.sums_up(len(rows)) and note:
            note += f" {len(rows) - _MOST_ROWS:,} rows in the middle are left out."
            gap = ["..."] + [""] * (len(header) - 1)
            rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [gap]
        table, left_out = tables.fitted(header, rows, self.width, left=left, spare=spare)
        print(table)
        if left_out:
            note += f" No room for {text.listing(left_out)}."
        if note:
            print()
            self.say(f"{note.strip()} Use --all or --json for everything, or --top N.")


def by_layer(names: Iterable[str]) -> dict[str, list[int]]:
    """Gather the positions of names that differ only in their layers' numbers, under a pattern."""
    listed = list(names)
    found: dict[str, list[int]] = {}
    for at, name in enumerate(listed):
        found.setdefault(re.sub(r"(?<![^._/])[0-9]+(?=[./])", "*", name), []).append(at)
    return {listed[own[0]] if len(own) == 1 else name: own for name, own in found.items()}


def summed_up(tensors: int) -> str:
    return f"{text.plural(tensors, 'tensor')} are summed up; * stands for a layer's number."
