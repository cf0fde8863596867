"""`import_checkpoints`, which makes one history of many checkpoints."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trajstore._checkpoints.importing import following, hub, labelling
from trajstore._checkpoints.importing.adding import Adder, ImportReport
from trajstore._checkpoints.importing.job import ImportJob
from trajstore._checkpoints.importing.revisions import thinned
from trajstore._history import checks
from trajstore._storage import files
from trajstore._storage.location import Location, file_name
from trajstore.errors import UsageError
from trajstore.trajectory import Trajectory
from trajstore.trajectory.frames import view_of
from trajstore.trajectory.open_run import Base

PathName = str | os.PathLike[str]


def import_checkpoints(
    sources: PathName | Iterable[PathName],
    out: PathName,
    *,
    group: str | None = None,
    metrics: PathName | None = None,
    order: str = "number",
    tolerance: float | None = None,
    model: Any = None,
    extra_classes: Any = None,
    progress: bool = False,
    state: str | None = None,
    follow: bool | Callable[[], bool] = False,
    base: Base = None,
    storage_options: Mapping[str, Any] | None = None,
    revisions: str | Iterable[str] | None = None,
    every: int | None = None,
    log_spaced: int | None = None,
    include: str | Iterable[str] | None = None,
) -> ImportReport:
    """Append checkpoints to an archive, skipping those that it already has.

    Args:
        sources: A file, a folder or a pattern, or a list of them. They are never changed. Or a
            model on the Hub, as "hf://org/model".
        out: The archive's path or URL. It is created if need be.
        group: The group to append to. By default, the unnamed group.
        metrics: The path of a file that Keras's or Lightning's `CSVLogger` wrote, or of
            TensorBoard's event file or folder.
        order: How to order the checkpoints: "number" by the epoch or step in each file or its name,
            "given" as in `sources`, or "time" by when they were written.
        tolerance: How far a stored weight may be off, as for `Trajectory`. By default, frames are
            exact.
        model: A Keras model that gives its architecture to files that hold only weights. Each file
            is loaded into it, so its weights change.
        extra_classes: The model's custom classes and functions, as a list or a dict by name.
        progress: Whether to show a progress bar.
        state: Which checkpoints keep their training state: "last", "all" or "none". The default is
            "all" for TensorFlow's checkpoints, and "last" for others.
        follow: True to go on importing what a trainer writes until Ctrl-C, or a function that
            returns false when it is time to stop.
        base: Weights that are kept elsewhere, as for `Trajectory`. Only differences are stored.
        storage_options: Options for fsspec, such as credentials, if `out` is a URL.
        revisions: For the Hub, patterns such as "step*" for the branches and tags to import. By
            default, only `main`.
        every: Import only every n-th of those, and the last.
        log_spaced: Import only n of those, densest at the start.
        include: For the Hub, patterns for the tensors to import. By default, all.

    Returns:
        An `ImportReport`. Check its `left_out` before you delete the checkpoints.

    Example:
        report = trajstore.import_checkpoints("checkpoints/", "imported.tar")
        print(report.added, report.left_out)
    """
    location = Location.of(out, storage_options)
    if order not in labelling.ORDERS:
        raise UsageError(f"`order` must be 'number', 'given' or 'time', found {order!r}.")
    if state not in (None, "last", "all", "none"):
        raise UsageError(f"`state` must be 'last', 'all' or 'none', found {state!r}.")
    several = [sources] if isinstance(sources, str | os.PathLike) else sources
    typed = list(map(file_name, several))
    job = ImportJob(typed, location, metrics, order, state, progress)
    published, chosen, listing = None, [], None
    if any(one.startswith(hub.START) for one in typed):
        if len(typed) > 1 or metrics or follow or state not in (None, "none") or order != "number":
            raise UsageError(
                f"{typed[0]}: a model on the Hub is imported by itself, and without `metrics`, "
                "`follow`, `state` or `order`."
            )
        counts = [
            None if count is None else checks.whole_number(typed[0], name, count, 1)
            for name, count in (("every", every), ("log_spaced", log_spaced))
        ]
        published = hub.HubImport(typed[0], _patterns(include))
        chosen = thinned(published.revisions(_patterns(revisions)), *counts)
    elif any(one is not None for one in (revisions, every, log_spaced, include)):
        raise UsageError(
            "`revisions`, `every`, `log_spaced` and `include` are for a source such as "
            "hf://org/model. Choose local checkpoints with a pattern, or thin with `convert`."
        )
    elif not follow:
        listing = job.listing()
    options: dict[str, Any] = {"tolerance": tolerance, "base": base}
    with (
        Trajectory(out, "a", group, storage_options=storage_options, **options) as run,
        contextlib.closing(Adder(run, model, extra_classes)) as adder,
    ):
        if published:
            job.report = published.add_all(chosen, adder, progress)
        elif listing is None:
            following.FolderWatcher(job, adder).run(follow)
        else:
            job.add_all(listing, adder)
        run.flush()
        size = view_of(run).history.archive.size
    job.report.archive_bytes = size() if os.path.isdir(location.address) else files.size(location)
    return job.report if published else job.finished(adder)


def _patterns(given: str | Iterable[str] | None) -> list[str] | None:
    return None if given is None else [given] if isinstance(given, str) else list(given)
