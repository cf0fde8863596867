"""Each checkpoint's label and place: from what it says of itself, and from the names."""

import contextlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trajstore._base import text
from trajstore._checkpoints.formats.checkpoint import Progress
from trajstore._checkpoints.importing import order as ordering
from trajstore._checkpoints.importing.found import FoundCheckpoint
from trajstore.errors import UsageError

ORDERS = ("number", "given", "time")


@dataclass(frozen=True)
class Labelled:
    found: FoundCheckpoint
    progress: Progress
    label: str

    @property
    def place(self) -> tuple[int, int] | None:
        epoch, step = self.progress.epoch, self.progress.step
        return None if epoch is None and step is None else (epoch or 0, step or 0)


def label(
    found: Sequence[FoundCheckpoint],
    peek: Callable[[FoundCheckpoint], Progress],
    order: str,
    earlier: Sequence[str],
    is_live: bool = False,
) -> tuple[list[Labelled], list[Labelled]]:
    """Return the labelled checkpoints in order, and those that have no place among them.

    `earlier` has the names of the checkpoints that the archive holds. In a folder that `is_live`,
    one name may stand for one checkpoint after another.
    """
    every = [Labelled(one, peek(one), one.name) for one in found]
    if order == "time":
        every.sort(key=lambda one: one.found.stamps()[0][1])
    if order != "number":
        return every, []
    if len(runs := sorted({"/".join(one.run) for one in found})) > 1:
        raise UsageError(
            f"the checkpoints are of several runs, in {text.listing(runs)}. Import each folder "
            "into a group of its own; or if one went on from the other, name both folders."
        )
    _refuse_other_histories(every)
    numbered = [one for one in every if ordering.is_numbered(one.label)]
    series = [one for one in numbered if not ordering.is_extra(one.label)]
    series = series or [
        one for one in numbered if len(numbered) > 1 or ordering.is_counted(one.label)
    ]
    if len(every) == 1 and not series and not (is_live and every[0].place):
        return every, []
    if not series and all(one.place for one in every):
        series = _without_copies(every)
    try:
        placed = _in_order(series or every, earlier)
    except ordering.Ambiguous as reason:
        raise UsageError(
            f"the checkpoints' order is ambiguous: {reason}. Pick one run with a pattern such as "
            "'folder/epoch_*', or pass --order given or --order time."
        ) from None
    names = {one.found.name for one in placed}
    return _with_extras(placed, [one for one in every if one.found.name not in names])


def _refuse_other_histories(every: list[Labelled]) -> None:
    """Raise unless each Trainer checkpoint's log goes on from the log of the one before."""
    runs: list[list[Labelled]] = []
    logged = (one for one in every if one.progress.history)
    for one in sorted(logged, key=lambda one: one.progress.step or 0):
        own = next((run for run in reversed(runs) if goes_on(run[-1].progress, one.progress)), None)
        own.append(one) if own else runs.append([one])
    if len(runs) > 1:
        named = "; ".join(text.listing([one.found.name for one in run]) for run in runs)
        example = " ".join(shlex.quote(str(one.found.path)) for one in runs[0][:2])
        raise UsageError(
            f"the checkpoints are of {len(runs)} runs, since their trainer_state.json files "
            f"disagree: {named}. Name the folders of one run, as in: trajstore import {example} "
            "run.tar. To keep all, import each run into a group of its own."
        )


def goes_on(earlier: Progress, later: Progress) -> bool:
    # As text, so that NaN equals NaN.
    return all(repr(later.history.get(key)) == repr(one) for key, one in earlier.history.items())


def _without_copies(every: list[Labelled]) -> list[Labelled]:
    """Drop a "best" or "last" checkpoint that is of the same moment as another."""
    ranked = sorted(every, key=lambda o: ("best" in o.label.lower(), ordering.is_extra(o.label)))
    firsts = {one.place: one for one in reversed(ranked)}
    return [one for one in every if firsts[one.place] is one or not ordering.is_extra(one.label)]


def _in_order(series: list[Labelled], earlier: Sequence[str]) -> list[Labelled]:
    places = {one.place for one in series}
    own = sorted(series, key=lambda one: one.place or ())
    can_tell = None not in places and len(places) == len(series)
    try:
        by_name = _by_name(series, earlier)
    except ordering.Ambiguous as reason:
        if not can_tell or isinstance(reason, ordering.SeveralRuns):
            raise
    else:
        if not can_tell or [one.found for one in by_name] == [one.found for one in own]:
            return by_name
    spellings: list[Callable[[Progress], object]] = [
        lambda one: one.epoch,
        lambda one: one.step,
        lambda one: f"{one.epoch}-{one.step}",
    ]
    spell = next(f for f in spellings if len({f(one.progress) for one in own} - {None}) == len(own))
    return [Labelled(one.found, one.progress, str(spell(one.progress))) for one in own]


def _by_name(series: list[Labelled], earlier: Sequence[str]) -> list[Labelled]:
    names, pairs = [one.label for one in series], None
    # With the earlier ones, a single new name still shows which of its numbers counts.
    before = [one for one in earlier if one not in names and ordering.is_numbered(one)]
    with contextlib.suppress(ordering.Ambiguous):
        pairs = ordering.labels_in_order(names + [n for n in before if not ordering.is_extra(n)])
    return [
        Labelled(series[at].found, series[at].progress, own)
        for at, own in pairs or ordering.labels_in_order(names)
        if at < len(series)
    ]


def _with_extras(
    placed: list[Labelled], extras: list[Labelled]
) -> tuple[list[Labelled], list[Labelled]]:
    """Add each extra, such as last.ckpt, whose own epoch or step gives it a new label.

    Return the series, and the extras that are left over.
    """
    left = []
    for extra in extras:
        own = _label_like(placed, extra.progress)
        if own is None or any(own == one.label or extra.place == one.place for one in placed):
            left.append(extra)
        else:
            more = Labelled(extra.found, extra.progress, own)
            placed = sorted([*placed, more], key=lambda one: one.place or ())
    return placed, left


def _label_like(placed: list[Labelled], progress: Progress) -> str | None:
    for unit, shift in (("step", 0), ("epoch", 0), ("epoch", 1), ("step", 1)):
        numbers = [getattr(one.progress, unit) for one in placed]
        fits = (
            n is not None and str(n + shift) == one.label
            for n, one in zip(numbers, placed, strict=True)
        )
        if getattr(progress, unit) is not None and all(fits):
            return str(getattr(progress, unit) + shift)
    return None
