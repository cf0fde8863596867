"""`import_checkpoints`, which makes one history of many checkpoints."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trajstore._checkpoints.importing import following, labelling
from trajstore._checkpoints.importing.adding import Adder, ImportReport
from trajstore._checkpoints.importing.job import ImportJob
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
) -> ImportReport:
    """Append checkpoints to an archive, skipping those that it already has.

    Args:
        sources: A file, a folder or a pattern, or a list of them. They are never changed.
        out: The archive's path or URL. It is created if need be.
        group: The group to append to. By default, the unnamed group.
        metrics: The path of a file that Keras's or Lightning's `CSVLogger` wrote.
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
    job = ImportJob(list(map(file_name, several)), location, metrics, order, state, progress)
    listing = None if follow else job.listing()
    options: dict[str, Any] = {"tolerance": tolerance, "base": base}
    with (
        Trajectory(out, "a", group, storage_options=storage_options, **options) as run,
        contextlib.closing(Adder(run, model, extra_classes)) as adder,
    ):
        if listing is None:
            following.FolderWatcher(job, adder).run(follow)
        else:
            job.add_all(listing, adder)
        run.flush()
        size = view_of(run).history.archive.size
    job.report.archive_bytes = size() if os.path.isdir(location.address) else files.size(location)
    return job.finished(adder)
