"""A folder of checkpoints into one history."""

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
    storage_options: Mapping[str, Any] | None = None,
) -> ImportReport:
    """Append checkpoints (files, folders or patterns) to `out`, leaving out those that it has.

    `metrics` is a CSVLogger file. `order` is "number" (a file's own, or in its name), "given" or
    "time". `model` gives files of weights alone an architecture: each is loaded into it, and logged
    from there. `state` is whose training state comes along: the "last" checkpoint's, "all" (the
    default for TensorFlow's) or "none". The report's `left_out` has all that the archive lacks.

    With `follow`, it takes in each checkpoint that a trainer goes on to write: until Ctrl-C, or if
    `follow` is a function, for as long as that returns true.
    """
    location = Location.of(out, storage_options)
    if order not in labelling.ORDERS:
        raise UsageError(f"`order` must be 'number', 'given' or 'time', found {order!r}.")
    if state not in (None, "last", "all", "none"):
        raise UsageError(f"`state` must be 'last', 'all' or 'none', found {state!r}.")
    several = [sources] if isinstance(sources, str | os.PathLike) else sources
    job = ImportJob(list(map(file_name, several)), location, metrics, order, state, progress)
    listing = None if follow else job.listing()
    with (
        Trajectory(out, "a", group, tolerance=tolerance, storage_options=storage_options) as run,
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
