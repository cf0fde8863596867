"""Making an archive smaller where it lies."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base import text
from trajstore._formats import checked, opening
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.stretches.reading import StretchedArchive
from trajstore._history import checks, metrics, needed
from trajstore._history.history import History
from trajstore._history.quota import rules as quota_rules
from trajstore._history.quota import usage
from trajstore._history.quota.rules import MAX_TOLERANCE, Quota, Rules
from trajstore._history.state_files.reading import StateFiles
from trajstore._storage.location import Location
from trajstore._tools import (
    archive_outputs,
    copying,
    named_frames,
    pruning_stretches,
    state_copies,
    thinning,
    tolerance_search,
)
from trajstore._tools.converting import NamedFrames
from trajstore._tools.named_frames import Runs
from trajstore._tools.tolerance_search import Goal
from trajstore.errors import DamageError, UsageError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import view_of
from trajstore.trajectory.open_run import Base, with_settings


@dataclass(frozen=True)
class PruneReport:
    """What `prune` did, or with `dry_run` would do.

    Attributes:
        frames: The number of frames that stay.
        source_frames: The number of frames before.
        source_bytes: What all of the archive's files took before.
        freed_bytes: The room that was won. In a dry run it is an estimate: what the dropped frames
            take now, or what lies above `max_size` if that is more.
        dropped: The labels of the frames that go, by group. "" is the unnamed group. A dry run
            cannot tell which further ones `max_size` would drop.
        also_kept: Why each frame stays that no rule chose, by group and then by label.
        tolerance: The largest tolerance of any frame afterwards; 0 if all are exact.

    Example:
        report = trajstore.prune("run.tar", last=2, dry_run=True)
        print(report.dropped, report.freed_bytes)
    """

    frames: int
    source_frames: int
    source_bytes: int
    freed_bytes: int
    dropped: dict[str, list[str]] = field(default_factory=dict, hash=False)
    also_kept: dict[str, dict[str, str]] = field(default_factory=dict, hash=False)
    tolerance: float = 0.0


@dataclass(frozen=True)
class _Request:
    groups: list[str | None] | None
    frames: NamedFrames
    rules: dict[str, int]
    metric: str | None
    mode: str
    exact: NamedFrames
    tolerance: float | None
    goal: Goal | None  # for a search, which only a `score` asks for
    quota: Quota
    interval: int | None
    progress: bool

    @property
    def thins(self) -> bool:
        return bool(self.rules) or self.frames is not None


def prune(
    archive: str | os.PathLike[str],
    *,
    groups: Iterable[str | None] | None = None,
    frames: NamedFrames = None,
    every: int | None = None,
    last: int | None = None,
    best: int | None = None,
    metric: str | None = None,
    mode: str = "auto",
    log_spaced: int | None = None,
    tolerance: float | None = None,
    max_size: int | float | str | None = None,
    max_tolerance: float = MAX_TOLERANCE,
    score: Callable[[Frame], Any] | None = None,
    within: float | None = None,
    exact: NamedFrames = (),
    base: Base = None,
    max_memory: int | float | str | None = None,
    keyframe_interval: int | None = None,
    dry_run: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> PruneReport:
    """Make an archive smaller in place, with fewer frames or less exact ones.

    The rules choose frames as for `convert`. A frame that is dropped keeps its metrics, in
    `run.logs`. The latest frame, the best, tagged frames, the parents of branches and the frames
    that a fit resumes from always stay, as exact as they are. An archive that is being written is
    refused.

    Args:
        archive: The archive's path or URL.
        groups: The groups to prune, with None or "" for the unnamed one. By default, all. The
            others stay as they are.
        frames: Frames that stay: a position, label or `Frame`, several of those, or a dict of them
            by group.
        every: Keep every n-th frame, starting with the first.
        last: Keep the last n frames.
        best: Keep the n frames with the best `metric`.
        metric: The metric for `best`. By default the one that `compare` would choose.
        mode: "min" if lower values are better, "max" if higher ones are, or "auto" to tell from the
            metric's name.
        log_spaced: Keep n frames, with gaps that grow by a steady factor.
        tolerance: How far a weight may be off, as a fraction of its tensor's root mean square.
        max_size: In place of `tolerance`, the most that all of the archive's files may take, in
            bytes or as text such as "2GB". Frames fade and are then dropped, as for `Trajectory`.
        max_tolerance: The coarsest that `max_size` may make a frame.
        score: In place of `tolerance`, a function of a `Frame`, such as its accuracy. The coarsest
            tolerance that keeps each frame's score is chosen.
        within: How far `score` may move, up or down.
        exact: Frames that stay, as exact as they are, named as for `frames`.
        base: Where the archive's base is now, if it has been moved.
        max_memory: The most memory that it may add, as for `convert`.
        keyframe_interval: Store every n-th frame whole, as for `Trajectory`.
        dry_run: Whether to change nothing, and only report.
        progress: Whether to show a progress bar.
        storage_options: Options for fsspec, such as credentials, if `archive` is a URL.

    Returns:
        A `PruneReport`.

    Example:
        trajstore.prune("run.tar", every=10, last=3)
    """
    location = with_settings(Location.of(archive, storage_options), base, max_memory)
    name = location.name
    goal = tolerance_search.goal(location, tolerance, max_size, score, within)
    quota = quota_rules.checked(
        name, None if score else max_size, max_tolerance, None, None, "auto"
    )
    if base is False:
        raise UsageError(
            f"{name}: `prune` cannot make an archive independent of its base. Use `convert` with "
            "base=False for that."
        )
    chosen_groups = [groups] if isinstance(groups, str) else groups or ()
    request = _Request(
        None if groups is None else [one or None for one in chosen_groups],
        frames,
        thinning.checked_rules(name, every=every, last=last, best=best, log_spaced=log_spaced),
        metric,
        mode,
        exact,
        checks.tolerance(name, tolerance),
        goal if score else None,
        replace(quota, is_quiet=True),
        checks.keyframe_interval(name, keyframe_interval),
        progress,
    )
    if not (request.thins or request.tolerance or goal):
        raise UsageError(
            f"{name}: say what to keep, such as last=3, or give a `tolerance` or `max_size`."
        )
    location.refuse_writing(is_archive=True)
    with copying.open_groups(location, None) as (first, runs):
        _refuse_unfit(first)
        named_frames.find_exact(name, _pruned(first, runs, request), request.exact)  # to warn
        chosen, before = _choose(first, runs, request)[0], usage.of_all_files(location)
        labels = {group or "": run.frames for group, run in runs.items()}
        counts = sum(map(len, chosen.positions.values())), sum(map(len, runs.values()))
        freed = max(_bytes_left_out(runs, chosen), before - (quota.max_size or before))
        report = PruneReport(
            *counts, before, freed, chosen.left_out, chosen.also_kept, _tolerance(runs)
        )
        in_stretches = _goes_by_stretch(first, request)
    if dry_run:
        return report
    (_prune_stretches if in_stretches else _write_anew)(location, request)
    with copying.open_groups(location, None) as (_, runs):
        now = {group or "": set(run.frames) for group, run in runs.items()}
        gone = {
            group: [one for one in own if one not in now.get(group, ())]
            for group, own in labels.items()
        }
        return replace(
            report,
            frames=sum(map(len, runs.values())),
            freed_bytes=before - usage.of_all_files(location),
            dropped={group: own for group, own in gone.items() if own},
            tolerance=_tolerance(runs),
        )


def _goes_by_stretch(history: History, request: _Request) -> bool:
    return not request.goal and pruning_stretches.has_all_frames(history.archive)


def _refuse_unfit(history: History) -> None:
    archive = history.archive
    for features in (archive.features, opening.features_by_name(history.location)):
        opening.require_packed(features, history.name, "be pruned in place")
    listed = archive.catalogue if isinstance(archive, StretchedArchive) else archive
    assert isinstance(listed, PackedArchive)
    if listed.log.may_hide_frames(size := listed.size()) or listed.log.zeroed_from(size):
        raise DamageError(
            f"{history.name}: damage may hide some of its frames, and pruning would delete those "
            f"for good. First run 'trajstore recover {history.name} OUT.tar'."
        )


def _tolerance(runs: Runs) -> float:
    return max(
        (info.tolerance or 0 for run in runs.values() for info in view_of(run).infos()), default=0
    )


def _bytes_left_out(runs: Runs, chosen: thinning.Chosen) -> int:
    total = 0
    for name, run in runs.items():
        group, kept = view_of(run).history.group, set(chosen.positions[name])
        total += sum(
            group.stored_bytes(one) or 0 for at, one in enumerate(group.infos()) if at not in kept
        )
    return total


def _pruned(first: History, runs: Runs, request: _Request) -> Runs:
    if request.groups is None:
        return runs
    names = (first.of_group(one).group_name for one in request.groups)
    return {name: runs[name] for name in names}


def _choose(
    first: History, runs: Runs, request: _Request
) -> tuple[thinning.Chosen, dict[str | None, set[int]]]:
    """Return the frames that stay, and the positions of those that stay as exact as they are."""
    pruned = _pruned(first, runs, request)
    exact = named_frames.find(first.name, pruned, request.exact)
    by_rule: dict[str | None, set[int]] = named_frames.find(first.name, pruned, request.frames)
    parents = needed.branch_parents(view_of(run).history.group for run in runs.values())
    with_state = {
        one for run in runs.values() for one in StateFiles(view_of(run).history).frame_ids()
    }
    best: dict[str | None, set[int]] = {}
    first_ones: dict[str | None, set[int]] = {name: set() for name in runs}
    in_stretches = _goes_by_stretch(first, request)
    for name, run in runs.items():
        infos = view_of(run).infos()
        if name not in pruned:
            by_rule[name] = exact[name] = set(range(len(run)))
        elif request.rules or not request.thins:
            by_rule[name] |= set(thinning.select(run, request.rules, request.metric, request.mode))
        judged_by = Rules()
        if "best" in request.rules:
            metric = request.metric or metrics.usual([metrics.columns(infos)])
            judged_by = Rules(None, metric, request.mode)
        if in_stretches:  # the archive's own file is never rewritten, so no room would be won
            first_ones[name] = {at for at, info in enumerate(infos) if not info.may_move}
        with checked.parsing(first.archive, "index row", None):
            own = Rules.parse(view_of(run).history.group.rules())
        # Its writer's metric counts too, and in place of the usual one.
        judges = (judged_by, own) if judged_by.monitor else (own,)
        best[name] = {ranking[0] for one in judges for ranking in one.rankings(infos) if ranking}
    asked = {name: exact[name] | best[name] | first_ones[name] for name in runs}
    chosen = thinning.choose(runs, by_rule, asked, (parents, with_state))
    for name, run in runs.items():
        group, reasons = view_of(run).history.group, chosen.also_kept.get(name or "", {})
        for why, positions in (("the best", best[name]), ("the first", first_ones[name])):
            labels = (group.info(at).label for at in positions - exact[name])
            reasons |= {label: why for label in labels if reasons.get(label) == "exact"}
        asked[name] |= needed.needed(group, group.infos(), (), parents, with_state).keys()
    return chosen, asked


def _ids(runs: Runs, positions: Mapping[str | None, Iterable[int]]) -> frozenset[str]:
    infos = {name: view_of(run).infos() for name, run in runs.items()}
    return frozenset(infos[name][at].id for name, own in positions.items() for at in own)


def _prune_stretches(location: Location, request: _Request) -> None:
    with pruning_stretches.locked(location, request.quota) as keeper:
        with copying.open_groups(location, None) as (first, runs):
            chosen, exact = _choose(first, runs, request)
            kept, keeper.spared = _ids(runs, chosen.positions), _ids(runs, exact)
        keeper.interval = request.interval
        pruning_stretches.prune(keeper, kept, request.tolerance, request.progress)


class _NoGain(Exception):
    """Leaves the staging of a copy without putting that in the archive's place."""


def _write_anew(location: Location, request: _Request) -> None:
    """Under the archive's lock, write what stays beside it, and put that in its place."""
    with (
        contextlib.suppress(_NoGain),
        archive_outputs.staged(location, location, True, on_disk=bool(request.goal)) as staged,
        state_copies.open_with_states(location, None, staged) as (first, runs, states),
    ):
        before, (chosen, exact) = usage.of_all_files(location), _choose(first, runs, request)
        most = request.quota.max_size
        if not (chosen.left_out or request.tolerance or request.goal or (most and before > most)):
            raise _NoGain
        rest = states.size(), copying.KeptBases(location), states.frozen, location.max_memory
        plan = copying.CopyPlan(first, chosen.positions, request.interval, exact, *rest, True)
        if most:
            records = (
                first.archive.read_record(one) or b""
                for one in first.archive.record_paths(own=False)
            )
            elsewhere = plan.state_bytes + int(1.1 * sum(map(len, records)))
            plan = replace(
                plan, quota=replace(request.quota, exact=_ids(runs, exact), elsewhere=elsewhere)
            )
        if request.goal:
            tolerance_search.write(plan, request.goal, staged, request.progress)
        else:
            copying.write(plan, staged, request.tolerance, "prune", request.progress)
        states.move_beside(staged)
        with contextlib.closing(opening.open_for_reading(staged)) as copy:
            after = copy.size() + plan.state_bytes
        if after >= before:
            text.warn(
                f"{location}: it stays as it was, since it would take {text.size(after)} in place "
                f"of {text.size(before)}. Frames that have an error grow when they are copied "
                "exactly, or with no coarser `tolerance` than they have."
            )
            raise _NoGain
