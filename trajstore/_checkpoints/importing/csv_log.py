"""The metrics in Keras's or Lightning's `CSVLogger` file, also as a spreadsheet saves it."""

import csv
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from trajstore._base import text
from trajstore._storage.local import os_errors
from trajstore.errors import FormatError

STEP = "step"
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "--", "\u2013", "\u2014"}
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([,.])[0-9]{3}")


class Row(NamedTuple):
    epoch: int | None
    metrics: dict[str, float]


def by_epoch(path: Path, rows: list[Row]) -> dict[int, dict[str, float]]:
    """Return the metrics by epoch. A later row replaces an earlier one, but steps are merged."""
    found: dict[int, dict[str, float]] = {}
    for epoch, metrics in ((epoch, dict(own)) for epoch, own in rows if epoch is not None):
        if STEP in metrics:
            found[epoch] = found.get(epoch, {}) | metrics
            continue
        if epoch in found:
            text.warn(f"{path}: epochs stand twice, as after a second fit; the later rows count.")
        found[epoch] = metrics
    return found


def read(path: Path) -> list[Row]:
    with os_errors(str(path), "read it"):
        data = path.read_bytes()
    try:
        lines = data.decode("utf-8-sig").splitlines(keepends=True)
        start, delimiter, header = _find_header(path, lines)
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        rows = [(start + 1 + reader.line_num, [_clean(cell) for cell in row]) for row in reader]
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{path}: expected UTF-8 text, but byte {error.start} is not. Save it as 'CSV UTF-8'."
        ) from None
    except csv.Error as error:
        raise FormatError(f"{path}: cannot read it as CSV: {error}.") from None
    header = [STEP if name.lower() == STEP else name for name in header]
    at = [name.lower() for name in header].index("epoch")
    point = _decimal_mark([cell for _, row in rows for cell in row], delimiter)
    # A column without a single number is someone's remarks, or a metric that is a list.
    numeric = {
        i
        for _, row in rows
        for i, cell in enumerate(row)
        if re.match(r"[-+.,]?[0-9]|nan$|-?inf$", cell, re.I)
    }
    found: list[Row] = []
    has_steps = STEP in header
    for line, row in rows:
        if not any(row) or [c.lower() for c in row] == [name.lower() for name in header]:
            continue
        epoch = _number(row[at], point) if at < len(row) else None
        # Lightning leaves the epoch out of some rows, such as those of the learning rate.
        if not (has_steps if epoch is None else epoch.is_integer()):
            text.warn(f"{path}, line {line}: skipped, because it has no epoch: {row!r:.80}.")
            continue
        if any(row[len(header) :]):
            raise FormatError(
                f"{path}, line {line}: expected {len(header)} cells, found {len(row)}. If commas "
                "are its decimal marks, save it with semicolons between the cells."
            )
        found.append(Row(None if epoch is None else int(epoch), metrics := {}))
        for i, (name, cell) in enumerate(zip(header, row, strict=False)):
            if name and i != at and i in numeric and cell.lower() not in _MISSING:
                if (value := _number(cell, point)) is None:
                    raise FormatError(f"{path}, line {line}: {name!r} is {cell!r}, not a number.")
                metrics[name] = value
    if not found:
        raise FormatError(f"{path}: it has a header, but no epochs.")
    return found


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u200b", "")
    return cell.strip().lstrip("'=").strip('"')


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [_clean(cell) for cell in row]
            if sum(map(bool, names)) > 1 and "epoch" in (name.lower() for name in names):
                return number, delimiter, names
    raise FormatError(
        f"{path}: expected a CSVLogger file, with a header such as 'epoch,loss'; "
        f"found {''.join(lines[:1]).strip()!r:.80}."
    )


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """Tell the decimal mark from a number that reads only one way, as 0,25 does and 1,250 not."""
    for cell in cells:
        marks = re.findall("[,.]", cell)
        if marks and re.fullmatch(r"[-+0-9,.eE% ]+", cell) and not _GROUPED.fullmatch(cell):
            repeated = len(marks) > 1 and len(set(marks)) == 1
            return ",.".replace(marks[0], "") if repeated else marks[-1]
    return "," if delimiter == ";" and any("," in cell for cell in cells) else "."


def _number(cell: str, point: str) -> float | None:
    other = ",.".replace(point, "")
    digits = re.sub(rf"(?<=[0-9])[{other} '](?=[0-9]{{3}}(?![0-9]))", "", cell)
    if other in digits or (digits != cell and re.match(r"[-+]?0", cell)):
        return None
    try:
        number = digits.replace(point, ".").removesuffix("%").strip()
        return float(number) / 100 if cell.endswith("%") else float(number)
    except ValueError:
        return None
