"""Choosing and ordering the branches and tags of a published history."""

import fnmatch
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trajstore._analysis import selection
from trajstore._base import text
from trajstore._checkpoints.importing import order
from trajstore.errors import NotFoundError, UsageError

_STEP = re.compile(
    r"(?i)(?:step|checkpoint|ckpt|iter)[-_]?"
    r"(?:([0-9]{1,9}(?:\.[0-9]+)?)([km])(?![a-z])|([0-9]{1,15}(?:[_,][0-9]{3}(?![0-9a-z]))*))"
)
_TOKENS = re.compile(r"(?i)tokens?[-_]?[0-9.]+[kmbt]?|(?<![a-z0-9])[0-9.]+[kmbt](?![a-z])")
_STAGE = re.compile(r"(?i)stage[-_]?([0-9]+)")


class Revision(NamedTuple):
    name: str
    commit: str
    label: str
    step: int | None


def matching(title: str, commits: Mapping[str, str], patterns: Sequence[str]) -> list[Revision]:
    """Return the revisions that match any pattern, in the order of training."""
    names: dict[str, None] = {}
    for pattern in patterns:
        if not (own := [name for name in commits if fnmatch.fnmatchcase(name, pattern)]):
            raise NotFoundError(
                f"{title}: no branch or tag matches {pattern!r}. It has: {text.listing(commits)}."
            )
        names |= dict.fromkeys(own)
    try:
        return [
            Revision(one, commits[one], label, step) for one, label, step in _in_order(list(names))
        ]
    except order.Ambiguous as reason:
        raise UsageError(
            f"{title}: the revisions' order is ambiguous: {reason}. Pick one run with a pattern, "
            "such as 'step*'."
        ) from None


def _in_order(names: list[str]) -> list[tuple[str, str, int | None]]:
    places = {name: place for name in names if (place := _place(name))}
    if not places and len(names) == 1:
        return [(names[0], names[0], None)]
    if not places:
        return [(names[at], label, None) for at, label in order.labels_in_order(names)]
    if others := [name for name in names if name not in places]:
        raise order.Ambiguous(f"these have no step in their names: {text.listing(others)}")
    names.sort(key=places.__getitem__)
    for a, b in itertools.pairwise(names):
        (stage, step), (next_stage, next_step) = places[a], places[b]
        if stage == next_stage and (step == next_step or _variant(a) != _variant(b)):
            raise order.Ambiguous(f"{a!r} and {b!r} are of different runs")
    # A later stage may count its steps anew.
    return [
        (name, str(step) if stage <= 1 else f"stage{stage}-step{step}", step)
        for name, (stage, step) in ((name, places[name]) for name in names)
    ]


def _place(name: str) -> tuple[int, int] | None:
    step, stage = _STEP.search(name), _STAGE.search(name)
    if not step:
        return None
    scale = {"k": 10**3, "m": 10**6}.get((step[2] or "").lower())
    count = round(float(step[1]) * scale) if scale else int(re.sub("[_,]", "", step[3]))
    return int(stage[1]) if stage else 0, count


def _variant(name: str) -> list[str]:
    """Return what a name says besides how far training has come, such as a phase or a seed."""
    return re.findall(r"[^\W_]+", _TOKENS.sub(" ", _STEP.sub(" ", name)))


def is_after(title: str, new: str, stored: str) -> bool:
    """Whether a revision comes after one that an archive has. Raise if it is of another run."""
    if not (_place(new) and _place(stored)):
        return True
    return matching(title, dict.fromkeys((new, stored), ""), ["*"])[-1].name == new


def thinned(revisions: list[Revision], every: int | None, log_spaced: int | None) -> list[Revision]:
    """Keep the revisions that either rule chooses, and the last."""
    if every is None and log_spaced is None:
        return revisions
    count = len(revisions)
    chosen = {count - 1, *(range(0, count, every) if every else ())}
    chosen.update(selection.log_spaced(count, log_spaced) if log_spaced else ())
    return [revisions[at] for at in sorted(chosen)]
