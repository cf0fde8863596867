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
    frames: int
    source_frames: int
    archive_bytes: int
    source_bytes: int
    # Both by group, "" being the unnamed one. The labels of the frames that the copy lacks:
    left_out: dict[str, list[str]] = field(default_factory=dict, hash=False)
    # And why each frame was kept that no rule chose.
    also_kept: dict[str, dict[str, str]] = field(default_factory=dict, hash=False)
    # The tolerance that was given or chosen; None for a lossless copy.
    tolerance: float | None = None
    state_bytes: int = 0  # of the state files beside the copy
    # Of a search: how often it wrote the copy, the most that a frame's score moved, and a sentence
    # on what it chose and why.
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
    """Copy `source` to `out`, whose name picks the container.

    `every`, `last`, `best` (by `metric`) and `log_spaced` each choose frames in each group; a frame
    is kept if any of them chooses it, and all are kept if none is given. The final frame, tagged
    frames, parents and what a fit resumes from are always kept. The report says what was left out.

    In place of a `tolerance`, `max_size` (bytes, or text such as "2GB") chooses the finest that
    fits, state files included; and `score` chooses the coarsest that keeps `score(frame)` of each
    kept frame `within` that much of the source's. With both, the finest that fits must keep the
    score. The `exact` frames are kept, and get no error; a dict names them by group.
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
