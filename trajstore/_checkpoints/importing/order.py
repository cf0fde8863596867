"""Ordering checkpoints by the number in their names, as people write them."""

import datetime
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from trajstore._base import text

_CLOCK = r"(?:[t_ -](?P<time>[0-9]{6}|[0-9]{2}[-_:.][0-9]{2}[-_:.][0-9]{2}))?(?![0-9])"
_YEAR = "(?:19|20)[0-9]{2}"
_TOKEN = re.compile(
    rf"(?P<date>{_YEAR}[-_.]?[01][0-9][-_.]?[0-3][0-9]|[0-3][0-9][-_.][0-3][0-9][-_.]{_YEAR})"
    rf"{_CLOCK}"
    # A metric's value is no counter: 0.35, 1e-05, nan.
    r"|(?P<value>[0-9](?:\.[0-9]+)?e[-+][0-9]+|[0-9]+\.[0-9]+e[0-9]+|(?<![a-z])(?:nan|inf)(?![a-z]))"
    r"|(?P<dotted>[0-9]+(?:\.(?![0-9](?:\.[0-9]+)?e[-+][0-9])[0-9]+)*)|(?P<word>[^\W\d_]+)"
)
_COARSE = {"epoch", "epochs", "ep", "e"}
_FINE = {"step", "steps", "iter", "iteration", "it", "batch", "b", "ckpt", "checkpoint", "update"}
_OTHER_RUN = {"fold", "run", "seed", "trial", "rank", "exp"}
_METRICS = {"acc", "accuracy", "loss", "lr", "auc", "map", "iou", "miou", "dice", "score", "psnr"}
_METRICS |= {"bleu", "wer", "ppl", "fid", "err", "error", "mse", "mae", "rmse", "reward", "val"}
_EXTRA = {"best", "last", "latest", "final"}
_DATE = "date"


class Ambiguous(Exception):
    pass


class SeveralRuns(Ambiguous):
    """The names are of several runs, so not even the files' own steps can order them."""


class _Count(NamedTuple):
    value: int
    word: str  # the one before it
    text: str


class _Name(NamedTuple):
    pattern: tuple[str, ...]
    counts: tuple[_Count, ...]


def _parse(name: str, *, as_version: bool = False, day_first: bool = True) -> _Name:
    """Split a name into its words and its counts.

    `as_version` reads "vgg16.01" as a model's name and a count, not as a decimal number.
    """
    pattern: list[str] = []
    counts = []
    for token in _TOKEN.finditer(name := name.lower()):
        word = pattern[-1] if pattern else ""
        if token["date"] and (date := _date(token["date"], token["time"], day_first)):
            counts.append(_Count(int(date.replace("-", "")), _DATE, date))
            pattern.append("#")
        elif token["date"] or token["dotted"]:
            numbers = re.findall("[0-9]+", token[0])
            is_glued = name[: token.start()][-1:].isalpha() and word not in _METRICS
            whole = len(numbers) if token["date"] else len(numbers) % 2
            if as_version and is_glued and not token["date"]:
                whole = 1 + (len(numbers) - 1) % 2
            for at, number in enumerate(numbers[:whole]):
                counts.append(_Count(int(number), "#" if at else word, str(int(number))))
            pattern += ["#"] * whole + ["#.#"] * ((len(numbers) - whole) // 2)
        else:
            pattern.append(token["word"] or "#.#")
    return _Name(tuple(pattern), tuple(counts))


def _date(typed: str, time: str | None, day_first: bool) -> str | None:
    digits = re.sub("[^0-9]", "", typed)
    if re.match("[0-9]{2}[^0-9]", typed):
        day, month = digits[:2], digits[2:4]
        digits = digits[4:] + (month + day if day_first else day + month)
    clock = re.sub("[^0-9]", "", time or "")
    try:
        datetime.datetime.strptime(digits + clock, "%Y%m%d" + "%H%M%S" * bool(clock))
    except ValueError:
        return None
    return f"{digits}-{clock}" if clock else digits


def is_numbered(name: str) -> bool:
    return bool(_parse(name, as_version=True).counts)


def is_extra(name: str) -> bool:
    """Return whether a name stands outside the series, as "resnet18_best" or "last-v1" does."""
    return bool(_EXTRA.intersection(_parse(name).pattern))


def is_counted(name: str) -> bool:
    """Return whether a word in the name marks one of its numbers as an epoch or a step."""
    return any(one.word in _COARSE | _FINE for one in _parse(name).counts)


def numbers_of(name: str) -> tuple[int, ...]:
    return tuple(one.value for one in _parse(name).counts)


def labels_in_order(names: Sequence[str]) -> list[tuple[int, str]]:
    """Sort the names, and return each one's position in `names` with its label."""
    readings, reasons = [], []
    for day_first in (True, False):
        try:
            parsed = _parse_all(names, day_first)
            dates = sum(count.word == _DATE for one in parsed for count in one.counts)
            readings.append((dates, _in_order(names, parsed)))
        except Ambiguous as reason:
            reasons.append(reason)
    if not readings:
        raise reasons[0]
    best = [pairs for dates, pairs in readings if dates == max(one for one, _ in readings)]
    if [at for at, _ in best[0]] != [at for at, _ in best[-1]]:
        raise Ambiguous(f"their dates may have the day or the month first: {text.listing(names)}")
    return best[0]


def _parse_all(names: Sequence[str], day_first: bool) -> list[_Name]:
    plain, versioned = (
        [_parse(name, as_version=how, day_first=day_first) for name in names]
        for how in (False, True)
    )
    if len({tuple(count.value for count in one.counts) for one in plain}) == len(names) and all(
        one.counts for one in plain
    ):
        return plain
    # Only a number that is the same in all can be part of the model's name, and 0 never is.
    firsts = {one.counts[0].value if one.counts else 0 for one in versioned}
    return versioned if len(firsts) == 1 and firsts != {0} else plain


def _in_order(names: Sequence[str], parsed: list[_Name]) -> list[tuple[int, str]]:
    if not all(one.counts for one in parsed):
        raise Ambiguous(f"these have no epoch or step in their names: {text.listing(names)}")
    kinds = {one.pattern: name for one, name in zip(parsed, names, strict=True)}
    if len(kinds) > 1:
        raise SeveralRuns(
            f"they are named in different ways, such as {text.listing(kinds.values())}"
        )
    words = [count.word for count in parsed[0].counts]
    columns = list(zip(*([count.value for count in one.counts] for one in parsed), strict=True))
    varying = [i for i, column in enumerate(columns) if len(set(column)) > 1]
    if other := [words[i] for i in varying if words[i] in _OTHER_RUN]:
        raise SeveralRuns(f"they are of more than one {other[0]}: {text.listing(names)}")
    if varying and not (varying := [i for i in varying if words[i] not in _METRICS]):
        raise Ambiguous(f"only a metric differs between {text.listing(names)}")
    named = [i for kind in (_COARSE, _FINE) for i, word in enumerate(words) if word in kind]
    last = max(range(len(words)), key=lambda i: (words[i] not in (_DATE, *_METRICS), i))
    counters = [i for i in named if i in varying] or varying or named[:1] or [last]
    keys = [tuple(columns[i][at] for i in counters) for at in range(len(names))]
    order = sorted(range(len(names)), key=keys.__getitem__)
    for a, b in itertools.pairwise(order):
        if keys[a] == keys[b]:
            raise Ambiguous(f"{names[a]!r} and {names[b]!r} have the same number")
        if counters[0] not in named and any(x > y for x, y in zip(keys[a], keys[b], strict=True)):
            raise Ambiguous(f"one number puts {names[a]!r} first, and another {names[b]!r}")
    distinct = [i for i in counters if len(set(columns[i])) == len(names)]
    if len(distinct) > 1 and counters[0] not in named:
        distinct = [
            _counter(names, [i for i in distinct if words[i] != _DATE] or distinct, columns)
        ]
    shown = distinct[:1] or counters
    return [(at, "-".join(parsed[at].counts[i].text for i in shown)) for at in order]


def _counter(names: Sequence[str], rising: list[int], columns: list[tuple[int, ...]]) -> int:
    """Choose the label among several rising numbers: an epoch before a step, time or score."""
    first, smallest = rising[0], min(rising, key=lambda i: max(columns[i]))

    def growth(i: int) -> float:
        return 1 - min(columns[i]) / max(columns[i])

    (a, b), (c, d) = ((min(columns[i]), max(columns[i])) for i in (first, smallest))
    is_its_epoch = any(a * (d + start) == b * (c + start) for start in (0, 1))
    if first != smallest and not is_its_epoch and growth(first) > growth(smallest):
        return first
    if growth(smallest) < 0.1 and max(map(growth, rising)) > 0.4 and first == smallest:
        raise Ambiguous(f"either of two numbers may be the one that counts: {text.listing(names)}")
    return smallest
