"""Adding a run to another archive, as a group that appears only once it is whole."""

import contextlib
import os
import re
from collections.abc import Iterator

from trajstore._base import progress as progress_bar
from trajstore._formats import opening
from trajstore._history import attachments, checks, earlier_runs
from trajstore._history.history import History
from trajstore._storage.location import Location
from trajstore._tools import copying
from trajstore.errors import ExistingFileError, TrajstoreError, UsageError
from trajstore.trajectory.open_run import OpenRun


def check_name(out: Location, name: str) -> None:
    if not name:
        raise UsageError(f"{out}: expected a group's name after '::'.")
    checks.group_name(out.name, name)
    opening.require_packed(opening.features_by_name(out), out, "take in another archive's run")


def add(
    plan: copying.CopyPlan,
    out: Location,
    name: str,
    tolerance: float | None,
    force: bool,
    progress: bool,
) -> str:
    """Append the plan's only group to an archive under `name`, and return the new group's key."""
    (group,), key = plan.positions, f"{name}.unfinished-{os.urandom(4).hex()}"
    with OpenRun(out, "a", key, plan.options(tolerance)) as copy:
        archive, names = copy.history.archive, copy.history.archive.group_names()
        opening.require_packed(archive.features, out, "take in another archive's run")
        if name in names and not force:
            raise ExistingFileError(
                f"{out}: it has a group {name!r}. Choose another name, or pass --force (in Python, "
                "force=True), which keeps the one that is there as an earlier run."
            )
        with _dropping_on_error(copy, key):
            with progress_bar.counter(plan.frames, "convert", progress) as advance:
                for _ in copying.write_group(plan, group, copy):
                    advance(1)
            killed = re.compile(rf"{re.escape(name)}\.unfinished-[0-9a-f]{{8}}")
            renamed: list[tuple[str, str | None]] = [
                (one, None) for one in names if one and killed.fullmatch(one)
            ]
            if name in names:
                renamed.append((name, earlier := earlier_runs.next_name(name, names)))
                own = attachments.metadata_of_group(archive, name)
                attachments.write_group_metadata(copy.writer, earlier, own)
            _add_records(plan.source.of_group(group), copy, name)
            copy.writer.wait()
        copy.writer.rename_groups([*renamed, (key, name)])
    return key


@contextlib.contextmanager
def _dropping_on_error(copy: OpenRun, name: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(TrajstoreError):
            copy.writer.rename_groups([(name, None)])
        raise


def _add_records(source: History, copy: OpenRun, name: str) -> None:
    """Make the source's metadata the group's, and add its other records without replacing any."""
    archive, ours = source.archive, copy.history.archive
    own = attachments.metadata_of_group(archive, source.group_name)
    attachments.write_group_metadata(
        copy.writer, name, attachments.metadata_of_archive(archive) | own
    )
    for path in archive.record_paths(own=False):
        if not attachments.is_metadata(path):
            data, known = attachments.record_to_copy(archive, path), ours.read_record(path)
            if known != data:
                new_path = path if known is None else attachments.path_within(name, path)
                copy.writer.write_record(new_path, data, copied=True)
