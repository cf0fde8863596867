"""Formatting text for people. Names come from archives, so they are escaped before printing."""

import difflib
import fnmatch
import html
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trajstore import _secrets
from trajstore._base.containers import map_leaves
from trajstore.errors import InexactResumeWarning, TrajstoreWarning

_MOST_SHOWN = 12  # numbers of a list


def brief(value: object) -> str:
    """Describe what was given in the place of something else, without any of a model's values."""
    if hasattr(value, "dtype") and isinstance(size := getattr(value, "shape", None), Iterable):
        return f"an array of shape {own}" if (own := tuple(size)) else f"{value!r:.80}"
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        is_plain = all(isinstance(one, str | int | float | None) for one in items)
        if not is_plain or len(value) > _MOST_SHOWN:
            return f"a {type(value).__name__} of {plural(len(value), 'item')}"
    return f"{value!r:.80}"


def printable(text: object) -> str:
    """Return `text` with terminal escapes and other control characters spelled out."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote and join names for a message, leaving out the middle of a long list."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        head, tail = shown[: most - 3], shown[-3:]
        return f"{', '.join(head)}, ... {', '.join(tail)} ({len(shown)} in all)"
    return ", ".join(shown) or "none"


def suggestion(name: object, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(name)[:200], names[:5000], n=1, cutoff=0.75)
    return f" Did you mean {close[0]!r}?" if close else ""


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def shape(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def matches(name: str, pattern: str) -> bool:
    """Return whether a name equals the pattern, or fits it as a shell pattern."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def in_order(name: str) -> list[Any]:
    """Return a sort key by which "run2" comes before "run10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]{1,18})", name))]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def first_line(error: BaseException) -> str:
    """Shorten another library's error to one line, since Keras's often carry a whole config."""
    lines = str(error).strip().splitlines() or [""]
    return printable(f"{type(error).__name__}: {lines[0][:300]}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """Format rows as a table. The first `left` columns are aligned left, and the rest right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
    return "\n".join(lines)


def columns(
    fields: Sequence[str],
    names: Sequence[str],
    prefix: str,
    escape: Callable[[str], str] = lambda name: printable(name).strip(),
) -> list[str]:
    """Return a header of `fields` and then `names`, in which no two columns print alike.

    A name that clashes gets `prefix`. One that needs no escaping and is no field stays as it is.
    """
    kept = {name for name in names if escape(name) == name and name not in fields}
    header, taken = list(fields), {*fields, *kept}
    for name in names:
        column = escape(name)
        while name not in kept and column in taken:
            column = prefix + column
        header.append(column)
        taken.add(column)
    return header


def html_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        cells = (f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f"<table><caption>{html.escape(printable(caption))}</caption>"
        f"<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    )


def finite(value: Any) -> Any:
    """Replace each NaN and infinity in a nested value with None, since JSON has neither."""
    return map_leaves(_finite_or_none, value)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def warn(message: str) -> None:
    """Tell the user of something that they should act on."""
    warnings.warn(_secrets.without_credentials(message), TrajstoreWarning, stacklevel=2)


def warn_inexact(message: str) -> None:
    """Tell the user that a resumed run will not repeat an unbroken one."""
    warnings.warn(_secrets.without_credentials(message), InexactResumeWarning, stacklevel=2)


def tell(message: str) -> None:
    """Say what became of a run, in a line that Python's logging shows unless told otherwise."""
    logging.getLogger("trajstore").warning("%s", _secrets.without_credentials(message))


def notice(message: str) -> None:
    """Log something that is good to know and needs no action."""
    logging.getLogger("trajstore").info("%s", _secrets.without_credentials(message))
