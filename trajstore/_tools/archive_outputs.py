"""Writing a new archive with its state files, and putting both in the place of an old one."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import replace

from trajstore._formats import opening
from trajstore._history.state_files import names
from trajstore._history.state_files.replacing import replacing
from trajstore._storage import local, locations, objects, permissions, scratch, urls
from trajstore._storage.segments import UNFINISHED
from trajstore._tools import outputs
from trajstore.errors import ExistingFileError, StorageError, UsageError


def refuse_group_in_name(out: str) -> None:
    """Refuse `all.tar::a`. A folder that exists may have "::" in its name."""
    folder = os.path.dirname(out.rstrip("/"))
    start = len(folder) if os.path.isdir(os.path.expanduser(folder)) else urls.host_end(out)
    _, separator, group = out[start:].partition("::")
    if separator:
        raise UsageError(
            f"{out}: expected the name of a new archive, but {separator + group!r} names a group, "
            "and a copy cannot be added to an archive as one. Leave that out. To copy only one "
            "group, name it with the source."
        )


@contextlib.contextmanager
def staged(source: str, out: str, force: bool, *, on_disk: bool) -> Iterator[str]:
    """Yield where to write a copy of `source`. State files that are written beside it come along.

    It may go to a bucket: directly, or from the temporary folder if it must be `on_disk`.
    """
    urls.refuse_writing(out, is_archive=True)
    if isinstance(path := locations.locate(out), urls.Url):
        with _staged_for_a_bucket(path, force, on_disk) as written:
            yield written
        return
    path, is_folder = outputs.local_path(out, force), out.endswith("/")
    with contextlib.ExitStack() as stack:
        old_members = _members_of_folder(out, path, is_folder)
        if old_members:
            stack.callback(local.lock_directory(path, out).close)
        written = stack.enter_context(outputs.staging(out, path))
        yield written + "/" * is_folder
        outputs.restrict(written, path, [locations.locate(source)])
        if old_members and is_folder:
            outputs.merge(out, written, path, lambda *_: old_members)
            _remove_empty_folders(path, old_members)
            return
        for member in old_members:
            os.unlink(os.path.join(path, member))
        _remove_empty_folders(path, old_members)
        with _replacing_states(written, path, out), opening.replacing(path, out):
            for file in names.named_after(written):  # first, so that the archive never lacks them
                permissions.copy(written, file.path)
                local.publish(file.path, replace(file, archive_path=path).path, replace=True)
            with locations.replacing(path):
                outputs.put_in_place(written, path, force)


def _members_of_folder(out: str, path: str, stays_a_folder: bool) -> list[str]:
    """List the files of the archive that a folder holds. Any other folder is refused."""
    if not os.path.isdir(path) or not os.listdir(path):
        return []
    files = outputs.files_in(path)
    members = opening.members_of_directory(files)
    if not members or (len(members) < len(files) and not stays_a_folder):
        raise outputs.of_other_things(out)
    return members


def _remove_empty_folders(top: str, members: Collection[str]) -> None:
    steps = (member.split("/") for member in members)
    folders = {tuple(one[:depth]) for one in steps for depth in range(1, len(one))}
    for folder in sorted(folders, key=len, reverse=True):
        with contextlib.suppress(OSError):  # it has other files
            os.rmdir(os.path.join(top, *folder))


def _replacing_states(
    written: str, path: str, name: str
) -> contextlib.AbstractContextManager[None]:
    """The old archive's states go, but for those of groups for which the new one brings none."""
    groups = {file.group_mark for file in names.named_after(written)}
    new_id = opening.id_at(written, name) if groups else None
    return replacing(path, name, new_id, is_spared=lambda file: file.group_mark not in groups)


@contextlib.contextmanager
def _staged_for_a_bucket(path: urls.Url, force: bool, on_disk: bool) -> Iterator[str]:
    name, written = path.shown, urls.with_suffix(path, UNFINISHED)
    if not opening.features_by_name(path).state:
        raise UsageError(f"{name}: keras_gtar's layout cannot go to a URL. Write a .tar.")
    if not force and locations.exists(path, name):
        raise ExistingFileError(f"{name}: it exists. Choose another name, or pass --force.")
    if objects.at(path, name).starting_with("/") and not locations.exists(path, name):
        raise ExistingFileError(
            f"{name}: it is a folder. Name the archive, as in {name.rstrip('/')}/run.tar."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(locations.take_lease(path, name).release)
        _remove_with_states(written)  # what a kill has left
        stack.callback(_remove_with_states, written)
        if on_disk:
            file = os.path.join(stack.enter_context(scratch.folder(name)), "copy.tar")
            yield file
            for one in (file, *(state.path for state in names.named_after(file))):
                locations.upload(one, urls.with_suffix(written, one.removeprefix(file)), name)
        else:
            yield written
        with _replacing_states(written, path, name), opening.replacing(path, name):
            for state in names.named_after(written):
                final = replace(state, archive_path=path).path
                locations.publish(state.path, final, name, replace=True)
            locations.publish(written, path, name, replace=force)


def _remove_with_states(path: str) -> None:
    with contextlib.suppress(StorageError):
        for one in (*(file.path for file in names.named_after(path)), path):
            locations.remove(one)
