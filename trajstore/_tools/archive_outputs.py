"""Writing a new archive with its state files, and putting both in the place of an old one."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import replace

from trajstore._formats import opening
from trajstore._formats.stretches import places as stretch_places
from trajstore._formats.stretches.places import Folder
from trajstore._history import leftovers
from trajstore._history.state_files import names
from trajstore._history.state_files.replacing import replacing
from trajstore._storage import files, local, objects, permissions, scratch
from trajstore._storage.location import Location, host_end
from trajstore._storage.segments import UNFINISHED
from trajstore._tools import outputs
from trajstore.errors import ExistingFileError, UsageError


def split_group(out: Location) -> tuple[Location, str | None]:
    """Split `all.tar::a` into archive and group. A folder that exists may be named with "::"."""
    folder = os.path.dirname(out.name.rstrip("/"))
    start = len(folder) if os.path.isdir(os.path.expanduser(folder)) else host_end(out.name)
    path, separator, group = out.name[start:].partition("::")
    if not separator:
        return out, None
    address = out.address.removesuffix(separator + group) if out.is_url else out.name[:start] + path
    return Location.of(address, out.options), group


def refuse_group_in_name(out: Location) -> None:
    if (group := split_group(out)[1]) is not None:
        raise UsageError(
            f"{out}: expected the name of a new archive, but {'::' + group!r} names a group. Leave "
            "that out. `convert` adds a sound archive to another as a group."
        )


@contextlib.contextmanager
def staged(source: Location, out: Location, force: bool, *, on_disk: bool) -> Iterator[Location]:
    """Yield where to write a copy of `source`. State files that are written beside it come along.

    It may go to a bucket: directly, or from the temporary folder if it must be `on_disk`.
    """
    out.refuse_writing(is_archive=True)
    if out.is_url:
        with _staged_for_a_bucket(out, force, on_disk) as copy:
            yield copy
        return
    path, is_folder = outputs.local_path(out, force), out.name.endswith("/")
    with contextlib.ExitStack() as stack:
        old_members = _members_of_folder(out, path, is_folder)
        if old_members:
            stack.callback(local.lock_directory(path, out.name).close)
        written = stack.enter_context(outputs.staging(out))
        yield (copy := Location(written, out.name))
        outputs.restrict(written, path, [source])
        if old_members and is_folder:
            outputs.merge(out, written, path, lambda *_: old_members)
            _remove_empty_folders(path, old_members)
            return
        for member in old_members:
            os.unlink(os.path.join(path, member))
        _remove_empty_folders(path, old_members)
        with _replacing_states(copy, out), opening.replacing(out), files.replacing(out):
            for state in names.named_after(copy):  # first, so that the archive never lacks them
                old, new = state.location, replace(state, archive=out).location
                permissions.copy(written, old.address)
                local.publish(old.address, new.address, replace=True)
            _move_stretches(copy, out)
            outputs.put_in_place(written, path, force)


def _move_stretches(copy: Location, out: Location) -> None:
    if stretch_places.may_have_any(copy) and (archive_id := opening.id_at(copy)):
        old, new = (Folder(one, archive_id).location.address for one in (copy, out))
        for file in outputs.files_in(old):
            permissions.copy(copy.address, os.path.join(old, file))
        os.makedirs(os.path.dirname(new), exist_ok=True)
        local.publish(old, new, replace=True)


def _members_of_folder(out: Location, path: str, stays_a_folder: bool) -> list[str]:
    """List the files of the archive that a folder holds. Any other folder is refused."""
    if not os.path.isdir(path) or not os.listdir(path):
        return []
    present = outputs.files_in(path)
    members = opening.members_of_directory(present)
    if not members or (len(members) < len(present) and not stays_a_folder):
        raise outputs.of_other_things(out)
    return members


def _remove_empty_folders(top: str, members: Collection[str]) -> None:
    steps = (member.split("/") for member in members)
    folders = {tuple(one[:depth]) for one in steps for depth in range(1, len(one))}
    for folder in sorted(folders, key=len, reverse=True):
        with contextlib.suppress(OSError):  # it has other files
            os.rmdir(os.path.join(top, *folder))


def _replacing_states(copy: Location, out: Location) -> contextlib.AbstractContextManager[None]:
    """Delete the old archive's state files, except in groups for which the copy has none."""
    groups = {state.group_mark for state in names.named_after(copy)}
    new_id = opening.id_at(copy) if groups or stretch_places.may_have_any(copy) else None
    return replacing(out, new_id, is_spared=lambda state: state.group_mark not in groups)


@contextlib.contextmanager
def _staged_for_a_bucket(out: Location, force: bool, on_disk: bool) -> Iterator[Location]:
    opening.require_packed(opening.features_by_name(out), out, "go to a URL")
    if not force and files.exists(out):
        raise ExistingFileError(
            f"{out}: it exists. Choose another name, or pass --force (in Python, force=True)."
        )
    if objects.at(out).starting_with("/") and not files.exists(out):
        raise ExistingFileError(
            f"{out}: it is a folder. Name the archive, as in {out.name.rstrip('/')}/run.tar."
        )
    copy = out.with_suffix(UNFINISHED)
    with contextlib.ExitStack() as stack:
        stack.callback(files.take_lease(out).release)
        leftovers.remove(out, is_segmented=True)
        stack.callback(leftovers.remove_unfinished_copy, out)
        if on_disk:
            folder = stack.enter_context(scratch.folder(out.name))
            yield (file := Location(os.path.join(folder, "copy.tar"), out.name))
            files.upload(file, copy)
            for state in names.named_after(file):
                files.upload(state.location, replace(state, archive=copy).location)
        else:
            yield copy
        with _replacing_states(copy, out), opening.replacing(out):
            for state in names.named_after(copy):
                files.publish(state.location, replace(state, archive=out).location, replace=True)
            files.publish(copy, out, replace=force)
