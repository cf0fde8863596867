"""The frames that the rules for thinning a finished history choose."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from trajstore._analysis import best, selection
from trajstore._history import checks, needed
from trajstore.trajectory.frames import Frames, view_of


@dataclass
class Chosen:
    """The frames that stay, by group."""

    positions: dict[str | None, list[int]] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # labels; "" is the unnamed group
    also_kept: dict[str, dict[str, str]] = field(default_factory=dict)  # why, by label


def checked_rules(title: str, **counts: Any) -> dict[str, int]:
    return {k: checks.whole_number(title, k, n, 1) for k, n in counts.items() if n is not None}


def choose(
    runs: Mapping[str | None, Frames],
    by_rule: Mapping[str | None, Collection[int]],
    exact: Mapping[str | None, set[int]],
    unless_needed: tuple[Collection[str], Collection[str]] | None,
) -> Chosen:
    """Add to the frames that were asked for those that are `exact`, and those that are needed.

    `unless_needed` has the ids of the branches' parents and of the frames with state files.
    """
    chosen = Chosen()
    for group, run in runs.items():
        selected, labels = by_rule[group], run.frames
        added = dict.fromkeys(sorted(exact[group].difference(selected)), "exact")
        if unless_needed is not None:
            own = view_of(run).history.group
            added |= needed.needed(own, own.infos(), [*selected, *added], *unless_needed)
        chosen.positions[group] = kept = sorted({*selected, *added})
        if added:
            chosen.also_kept[group or ""] = {labels[at]: added[at] for at in sorted(added)}
        if dropped := sorted(set(range(len(run))).difference(kept)):
            chosen.left_out[group or ""] = [labels[at] for at in dropped]
    return chosen


def select(run: Frames, rules: dict[str, int], metric: str | None, mode: str) -> list[int]:
    everything = range(len(run))
    if not rules or not everything:
        return list(everything)
    chosen: set[int] = set()
    if "every" in rules:
        serials = view_of(run).history.group.serials()  # so that pruning again drops no more
        chosen.update(at for at, serial in enumerate(serials) if serial % rules["every"] == 0)
    if "last" in rules:
        chosen.update(everything[-rules["last"] :])
    if "best" in rules:
        history, positions = view = view_of(run)
        infos = view.infos()
        metric = best.usual_metric(history, infos, metric)
        ranked = best.ranked(history, positions, infos, metric, mode)
        chosen.update(itertools.islice(ranked, rules["best"]))
    if "log_spaced" in rules:
        chosen.update(selection.log_spaced(len(run), rules["log_spaced"]))
    return sorted(chosen)
