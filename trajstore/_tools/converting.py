"""Rewriting an archive: into another container, or with fewer frames or groups."""

import contextlib
import glob
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from trajstore._base import progress as progress_bar
from trajstore._base import text
from trajstore._base.types import Description, ModelPart
from trajstore._formats import opening
from trajstore._history import checks
from trajstore._history.history import History, overview
from trajstore._history.state_files import StateFiles
from trajstore._storage import local, locations
from trajstore._tools import outputs, thinning
from trajstore.trajectory import KEYFRAME_INTERVAL, Trajectory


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
    keyframe_interval: int = KEYFRAME_INTERVAL,
    force: bool = False,
    progress: bool = False,
) -> ConvertReport:
    """Copy `source` to `out`, whose name picks the container.

    `every`, `last`, `best` (by `metric`) and `log_spaced` each choose frames in each group; a frame
    is kept if any of them chooses it, and all are kept if none is given. The final frame, tagged
    frames, parents and what a fit resumes from are always kept. The report says what was left out.
    """
    source, out = checks.file_name(source), checks.file_name(out)
    counts = {"every": every, "last": last, "best": best, "log_spaced": log_spaced}
    rules = {k: checks.whole_number(source, k, n, 1) for k, n in counts.items() if n is not None}
    names, source_bytes = overview(source)
    chosen = names if groups is None else [groups] if isinstance(groups, str) else list(groups)
    outputs.refuse_same(source, out)
    kept = total = 0
    left_out: dict[str, list[str]] = {}
    also_kept: dict[str, dict[str, str]] = {}
    branched_from = thinning.branch_parents(source, names) if rules else set()
    with outputs.staged(out, force, ("keras",)) as staged:
        for group in dict.fromkeys(chosen):
            with (
                Trajectory(source, group=group) as run,
                Trajectory(
                    staged, "a", run.group, tolerance=tolerance, keyframe_interval=keyframe_interval
                ) as copy,
            ):
                selected = thinning.select(run, rules, metric, mode)
                needed = thinning.needed(run._history, selected, branched_from) if rules else {}
                positions, labels = sorted({*selected, *needed}), run.frames
                if needed:
                    also_kept[run.group or ""] = {labels[at]: why for at, why in needed.items()}
                if dropped := sorted(set(range(len(run))).difference(positions)):
                    left_out[run.group or ""] = [labels[at] for at in dropped]
                for at in progress_bar.track(positions, "convert", progress):
                    copy._writing().copy(frame := run._history.frame(at), frame.snapshot())
                copy_notes(run._history, copy)
                models = run._history.group.descriptions()
                copy_models(models[-1:] if len(run) else models, copy)
                kept, total = kept + len(positions), total + len(run)
        with Trajectory(source, group=next(iter(names), None)) as run:
            _copy_records(run, staged)
            path, source_id = run._history.path, run._history.archive.id
    copy_state_files(str(path), source_id, out)
    size = overview(out)[1] if os.path.isfile(out) or os.listdir(out) else 0
    return ConvertReport(kept, total, size, source_bytes, left_out, also_kept)


def copy_notes(history: History, copy: Trajectory) -> list[str]:
    """Tags, and how far the group's training has come. Returns the tags whose frames it lacks."""
    writer, group, left_out = copy._writing(), history.group, []
    for tag, position in group.tags().items():
        if (at := copy._history.group.labelled(group.info(position).label)) is None:
            left_out.append(tag)
        else:
            writer.write_tag(tag, at)  # even one that a later label hides
    newest = group.info(group.newest()).fields.counts if len(group) else None
    if any(counts := group.progress().at_least(newest)):
        writer.write_progress(counts)
    return left_out


def copy_models(descriptions: list[Description], copy: Trajectory) -> None:
    """Those that no frame has brought along."""
    known = {one.fingerprint for one in copy._history.group.descriptions()}
    if not len(copy) or copy._history.archive.features.own_schemas:
        for one in (one for one in descriptions if one.fingerprint not in known):
            copy._writing().write_model(ModelPart("", one, {}, None))


def copy_state_files(source: str, source_id: str, out: str) -> None:
    """Those of the frames that `out` has, so that a fit can resume from it."""
    path = locations.locate(out)
    if not glob.glob(f"{glob.escape(source)}.state-*"):
        return
    if not os.path.isfile(path) or not opening.is_packed(path, out):
        text.warn(
            f"{out}: keras_gtar's layout holds no training state, so a fit cannot resume from "
            "this copy. Write a .tar for that."
        )
        return
    with contextlib.closing(opening.open_for_reading(path, out)) as copy:
        for group in copy.group_names():
            ids = {info.id for info in copy.group(group).infos()}
            with local.os_errors(out, "copy its training states"):
                StateFiles(source, source_id, group).copy_to(StateFiles(path, copy.id, group), ids)


def _copy_records(run: Trajectory, out: str) -> None:
    archive = run._history.archive
    with Trajectory(out, "a") as copy:
        for path in archive.record_paths(own=False):
            copy._writing().write_record(path, archive.read_record(path) or b"", copied=True)
