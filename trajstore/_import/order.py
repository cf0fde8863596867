"""Ordering checkpoints by the number in their names, as people write them."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from trajstore._base import text

# A metric's value is no counter: 0.35, 1e-05, nan.
_TOKEN = re.compile(
    r"(?P<value>[0-9]+\.[0-9]+(?:e[-+]?[0-9]+)?|[0-9]e-[0-9]+|(?<![a-z])(?:nan|inf)(?![a-z]))"
    r"|(?P<count>[0-9]+)|(?P<word>[^\W\d_]+)"
)
_COARSE = {"epoch", "epochs", "ep", "e"}
_FINE = {"step", "steps", "iter", "iteration", "it", "batch", "b", "ckpt", "checkpoint", "update"}
_OTHER_RUN = {"fold", "run", "seed", "trial", "rank", "exp"}


class Ambiguous(Exception):
    pass


class _Name(NamedTuple):
    pattern: tuple[str, ...]
    counts: tuple[int, ...]
    words: tuple[str, ...]  # the word before each count


def _parse(name: str) -> _Name:
    pattern: list[str] = []
    counts, words = [], []
    for token in _TOKEN.finditer(name.lower()):
        if token["count"]:
            counts.append(int(token["count"]))
            words.append(pattern[-1] if pattern else "")
        pattern.append(token["word"] or ("#" if token["count"] else "#.#"))
    return _Name(tuple(pattern), tuple(counts), tuple(words))


def is_numbered(name: str) -> bool:
    return bool(_parse(name).counts)


def labels_in_order(names: Sequence[str]) -> list[tuple[int, str]]:
    """For each name, first to last: its position in `names`, and its label."""
    parsed = [_parse(name) for name in names]
    if not all(one.counts for one in parsed):
        raise Ambiguous(f"these have no epoch or step in their names: {text.listing(names)}")
    kinds = {one.pattern: name for one, name in zip(parsed, names, strict=True)}
    if len(kinds) > 1:
        raise Ambiguous(f"they are named in different ways, such as {text.listing(kinds.values())}")
    words, columns = parsed[0].words, list(zip(*(one.counts for one in parsed), strict=True))
    varying = [i for i, column in enumerate(columns) if len(set(column)) > 1]
    if other := [words[i] for i in varying if words[i] in _OTHER_RUN]:
        raise Ambiguous(f"they are of more than one {other[0]}: {text.listing(names)}")
    named = [i for kind in (_COARSE, _FINE) for i, word in enumerate(words) if word in kind]
    counters = [i for i in named if i in varying] or varying or named[:1] or [len(words) - 1]
    keys = [tuple(one.counts[i] for i in counters) for one in parsed]
    order = sorted(range(len(names)), key=keys.__getitem__)
    for a, b in itertools.pairwise(order):
        if keys[a] == keys[b]:
            raise Ambiguous(f"{names[a]!r} and {names[b]!r} have the same number")
        if counters[0] not in named and any(x > y for x, y in zip(keys[a], keys[b], strict=True)):
            raise Ambiguous(f"one number puts {names[a]!r} first, and another {names[b]!r}")
    # A date or a time counts up too, but people mean the small number.
    distinct = [i for i in counters if len(set(columns[i])) == len(names)]
    if distinct and counters[0] not in named:
        distinct.sort(key=lambda i: max(columns[i]))
    shown = distinct[:1] or counters
    return [(at, "-".join(str(parsed[at].counts[i]) for i in shown)) for at in order]
