"""Rewriting an archive: into another container, with fewer frames or groups, or less exactly."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import limits
from trajstore._history import checks
from trajstore._history.history import overview
from trajstore._storage.location import Location
from trajstore._tools import (
    archive_outputs,
    copying,
    exact_frames,
    outputs,
    state_copies,
    thinning,
    tolerance_search,
)
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import FrameKey, Selection, view_of
from trajstore.trajectory.trajectory import KEYFRAME_INTERVAL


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
    every: int | None = None,
    last: int | None = None,
    best: int | None = None,
    metric: str = "val_loss",
    mode: str = "auto",
    log_spaced: int | None = None,
    tolerance: float | None = None,
    max_size: int | float | str | None = None,
    score: Callable[[Frame], Any] | None = None,
    within: float | None = None,
    exact: FrameKey | Selection | Mapping[str | None, FrameKey | Selection] = (),
    keyframe_interval: int = KEYFRAME_INTERVAL,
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
        out: The path or URL of the copy. Its suffix picks the container.
        groups: The names of the groups to copy, with None for the unnamed one. By default, all.
        every: Keep every n-th frame, starting with the first.
        last: Keep the last n frames.
        best: Keep the n frames with the best `metric`.
        metric: The metric for `best`.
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
        exact: Frames to keep, and to copy without error: a position, label or `Frame`, several of
            those, or a dict of them by group.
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
    counts = {"every": every, "last": last, "best": best, "log_spaced": log_spaced}
    rules = {k: checks.whole_number(source, k, n, 1) for k, n in counts.items() if n is not None}
    interval = checks.whole_number(
        out, "keyframe_interval", keyframe_interval, 1, limits.KEYFRAME_INTERVAL
    )
    goal = tolerance_search.goal(target, tolerance, max_size, score, within)
    tolerance = checks.tolerance(out, tolerance)
    archive_outputs.refuse_group_in_name(target)
    names, source_bytes = overview(origin)
    outputs.refuse_same(origin, target)
    chosen = [groups] if isinstance(groups, str) else groups
    with (
        archive_outputs.staged(origin, target, force, on_disk=bool(goal)) as staged,
        state_copies.open_with_states(origin, chosen, staged) as (first, runs, states),
    ):
        exact_at = exact_frames.find(source, runs, exact)
        branched_from = thinning.branch_parents(first, names) if rules else set()
        positions, left_out, also_kept = {}, {}, {}
        for group, run in runs.items():
            selected, labels = thinning.select(run, rules, metric, mode), run.frames
            added = dict.fromkeys(sorted(exact_at[group].difference(selected)), "exact")
            if rules:
                kept = [*selected, *added]
                added |= thinning.needed(
                    view_of(run).history, kept, branched_from, states.frame_ids()
                )
            positions[group] = sorted({*selected, *added})
            if added:
                also_kept[group or ""] = {labels[at]: added[at] for at in sorted(added)}
            if dropped := sorted(set(range(len(run))).difference(positions[group])):
                left_out[group or ""] = [labels[at] for at in dropped]
        plan = copying.CopyPlan(first, positions, interval, exact_at, states.size())
        if goal:
            choice = tolerance_search.write(plan, goal, staged, progress)
        else:
            choice = tolerance_search.Choice(tolerance)
            copying.write(plan, staged, tolerance, "convert", progress)
        states.move_beside(staged)
        is_empty = os.path.isdir(staged.address) and not os.listdir(staged.address)
        size = 0 if is_empty else overview(staged)[1]
        total = sum(map(len, runs.values()))
    return ConvertReport(
        plan.frames,
        total,
        size,
        source_bytes,
        left_out,
        also_kept,
        choice.tolerance,
        plan.state_bytes,
        choice.trials,
        choice.score_change,
        choice.why,
    )
