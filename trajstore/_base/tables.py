"""Fitting a table of text into a width."""

import itertools
import re
from collections.abc import Iterable, Sequence

from trajstore._base import text

_GAP = 2  # between columns


def fitted(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    width: int | None,
    *,
    left: int = 1,
    spare: Sequence[int] = (),
) -> tuple[str, list[str]]:
    """Format a table within a width, and return it with the titles of the columns left out.

    First the names in the first column lose the start that they share. Then `spare` columns go, in
    their order. What tells rows apart is never cut, so the table may still be too wide.
    """
    cells = [[text.printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    kept = list(range(len(header)))

    def is_too_wide() -> bool:
        return width is not None and sum(widths[at] + _GAP for at in kept) - _GAP > width

    if is_too_wide() and len(cells) > 2:
        for row, name in zip(cells[1:], _shortened([row[0] for row in cells[1:]]), strict=True):
            row[0] = name
        widths[0] = max(len(row[0]) for row in cells)
    for column in spare:
        if is_too_wide():
            kept.remove(column)
    first, *rest = ([row[at] for at in kept] for row in cells)
    left_out = [title for at, title in enumerate(header) if at not in kept]
    return text.table(first, rest, sum(at < left for at in kept)), left_out


def _shortened(names: list[str]) -> list[str]:
    """Drop the steps that names begin with alike. A name in brackets is a total, and stays."""
    steps = (re.findall(r"[^./_-]*[./_-]", name) for name in {*names} if not name.startswith("("))
    alike = itertools.takewhile(lambda same: len(set(same)) == 1, zip(*steps, strict=False))
    start = "".join(same[0] for same in alike if len(same) > 1)
    return [
        f"...{name[len(start) :]}" if len(start) > 4 and name.startswith(start) else name
        for name in names
    ]
