"""Rewriting an archive: into another container, with fewer frames or groups, or less exactly."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import text
from trajstore._base.base_models import BaseChoice
from trajstore._formats import opening
from trajstore._history import base_choices, checks, needed
from trajstore._history.history import History, overview
from trajstore._storage.location import Location
from trajstore._tools import (
    adding_groups,
    archive_outputs,
    copying,
    named_frames,
    outputs,
    state_copies,
    thinning,
    tolerance_search,
)
from trajstore.errors import UsageError
from trajstore.trajectory.frame import Frame, unwrap
from trajstore.trajectory.frames import FrameKey, Selection
from trajstore.trajectory.open_run import Base, with_settings

NamedFrames = FrameKey | Selection | Mapping[str | None, FrameKey | Selection]


@dataclass(frozen=True)
class ConvertReport:
    """What `convert` did.

    Attributes:
        frames: The number of frames in the copy.
        source_frames: The number of frames that the copied groups have in the source.
        archive_bytes: The size of the copy.
        source_bytes: The size of the source.
        left_out: The labels of the frames that the copy lacks, by group. "" is the unnamed group.
        also_kept: Why each frame was kept that no rule chose, by group and then by label.
        tolerance: The tolerance that was given or chosen, or None for a lossless copy.
        state_bytes: The size of the state files beside the copy.
        trials: How many times the search for a tolerance wrote the copy.
        score_change: The most that any frame's `score` moved, or None if none was measured.
        choice: A sentence on which tolerance the search chose, and why.

    Example:
        report = trajstore.convert("run.tar", "small.tar", last=2)
        print(f"kept {report.frames} of {report.source_frames} frames")
    """

    frames: int
    source_frames: int
    archive_bytes: int
    source_bytes: int
    left_out: dict[str, list[str]] = field(default_factory=dict, hash=False)
    also_kept: dict[str, dict[str, str]] = field(default_factory=dict, hash=False)
    tolerance: float | None = None
    state_bytes: int = 0
    trials: int = 0
    score_change: float | None = None
    choice: str = ""


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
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
    score: Callable[[Frame], Any] | None = None,
    within: float | None = None,
    exact: NamedFrames = (),
    base: Base = None,
    max_memory: int | float | str | None = None,
    keyframe_interval: int | None = None,
    force: bool = False,
    progress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> ConvertReport:
    """Copy an archive: with fewer frames or groups, less exactly, or into another container.

    `every`, `last`, `best` and `log_spaced` each choose frames in each group. A frame is kept if
    any of them chooses it, and all are kept if none is given. The final frame, tagged frames, the
    parents of branches and the frames that a fit resumes from are always kept.

    Args:
        source: The path or URL of the archive, which is not changed.
        out: The path or URL of the copy. Its suffix picks the container. With "all.tar::name", the
            run is added to that archive as a group.
        groups: The names of the groups to copy, with None for the unnamed one. By default, all.
        frames: The frames to copy: a position, label or `Frame`, several of those, or a dict of
            them by group. Without one of the rules below, the copy has no others.
        every: Keep every n-th frame, starting with the first.
        last: Keep the last n frames.
        best: Keep the n frames with the best `metric`.
        metric: The metric for `best`. By default the one that `compare` would choose.
        mode: "min" if lower values are better, "max" if higher ones are, or "auto" to tell from the
            metric's name.
        log_spaced: Keep n frames, with gaps that grow by a steady factor.
        tolerance: How far a copied weight may be off, as a fraction of its tensor's root mean
            square. By default, the copy is lossless.
        max_size: In place of `tolerance`, a size in bytes or as text such as "2GB". The finest
            tolerance at which the copy and its state files fit is chosen.
        score: In place of `tolerance`, a function of a `Frame`, such as its accuracy. The coarsest
            tolerance that keeps each kept frame's score is chosen. With `max_size` too, the finest
            tolerance that fits must keep the score.
        within: How far `score` may move, up or down.
        exact: Frames to keep, and to copy without error, named as for `frames`.
        base: The base for the copy to stand on, as for `Trajectory`. By default it is the source's,
            and False makes a copy that needs none.
        max_memory: Frames of over 100 MB are copied in pieces, in about 400 MB. If this allows five
            times a frame, they are copied whole, which is faster with a `tolerance` or a rule.
        keyframe_interval: Store every n-th frame of the copy whole, as for `Trajectory`.
        force: Whether to replace an existing `out`.
        progress: Whether to show a progress bar.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Returns:
        A `ConvertReport`, which says what was left out.

    Example:
        trajstore.convert("run.tar", "small.tar", every=10, best=1, tolerance=1e-3, exact=-1)
    """
    origin, target = (Location.of(one, storage_options) for one in (source, out))
    source, out = origin.name, target.name
    rules = thinning.checked_rules(source, every=every, last=last, best=best, log_spaced=log_spaced)
    interval = checks.keyframe_interval(out, keyframe_interval)
    goal = tolerance_search.goal(target, tolerance, max_size, score, within)
    tolerance = checks.tolerance(out, tolerance)
    target, new_group = archive_outputs.split_group(target)
    origin = with_settings(origin, base)
    given: BaseChoice | bool | None = False if base is False else None
    if base is not None and base is not False:
        opening.require_packed(opening.features_by_name(target), out, "stand on a base")
        given = base_choices.open_chosen(target, unwrap(base) if isinstance(base, Frame) else base)
        outputs.refuse_replacing_base(given.name, target)
    most = None if max_memory is None else checks.max_memory(out, max_memory)
    names, source_bytes = overview(origin)
    outputs.refuse_same(origin, target)
    chosen = [groups] if isinstance(groups, str) else groups
    staging: contextlib.AbstractContextManager[Location] = contextlib.nullcontext(target)
    if new_group is None:
        staging = archive_outputs.staged(origin, target, force, on_disk=bool(goal))
    else:
        adding_groups.check_name(target, new_group)
        chosen = [_only_group(origin, chosen, out, has_goal=bool(goal))]
    with (
        staging as staged,
        state_copies.open_with_states(origin, chosen, staged) as (first, runs, states),
    ):
        exact_at = named_frames.find_exact(source, runs, exact)
        named = None if frames is None else named_frames.find(source, runs, frames)
        if named is not None and not any(named.values()):
            raise UsageError(f"{source}: `frames` names no frame, found {frames!r:.80}.")
        by_rule = {
            group: [
                *(named[group] if named else ()),
                *(thinning.select(run, rules, metric, mode) if rules or named is None else ()),
            ]
            for group, run in runs.items()
        }
        parents = needed.branch_parents(map(first.archive.group, names)) if rules else set()
        kept = thinning.choose(
            runs, by_rule, exact_at, (parents, states.frame_ids()) if rules else None
        )
        positions = {group: own for group, own in kept.positions.items() if own or named is None}
        if named is not None and not rules:
            kept_frames = (runs[group][at] for group in positions for at in positions[group])
            states = states.of_frames({unwrap(frame).info.id for frame in kept_frames})
        rest = states.size(), copying.KeptBases(target, given), states.frozen, most
        plan = copying.CopyPlan(
            first, positions, interval, exact_at, *rest, lists_dropped=not kept.left_out
        )
        choice, key = tolerance_search.Choice(tolerance), None
        if new_group is not None:
            key = adding_groups.add(plan, target, new_group, tolerance, force, progress)
        elif goal:
            choice = tolerance_search.write(plan, goal, staged, progress)
        else:
            copying.write(plan, staged, tolerance, "convert", progress)
        states.move_beside(staged, key)
        is_empty = os.path.isdir(staged.address) and not os.listdir(staged.address)
        size = 0 if is_empty else overview(staged)[1]
        total = sum(map(len, runs.values()))
    return ConvertReport(
        plan.frames,
        total,
        size,
        source_bytes,
        kept.left_out,
        kept.also_kept,
        choice.tolerance,
        plan.state_bytes,
        choice.trials,
        choice.score_change,
        choice.why,
    )


def _only_group(
    source: Location, groups: Iterable[str | None] | None, out: str, *, has_goal: bool
) -> str | None:
    """Return the run that is to be added to another archive."""
    if has_goal:
        raise UsageError(
            f"{out}: a run that is added to an archive takes a `tolerance`, and no `max_size` or "
            "`score`. Convert it by itself first."
        )
    if groups is None:
        with contextlib.closing(History.open(source, None)) as history:
            return history.group_name
    if len(named := list(groups)) != 1:
        raise UsageError(f"{out}: one group is added at a time, found {text.listing(named)}.")
    return named[0]
