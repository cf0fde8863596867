"""Writing an output so that it appears whole or not at all, and replaces nothing by surprise."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trajstore._base import system
from trajstore._base.paths import temporary_beside
from trajstore._formats import opening
from trajstore._history import state_files
from trajstore._storage import local, locations, objects, urls
from trajstore._storage.segments import UNFINISHED
from trajstore.errors import ExistingFileError, StorageError, TrajstoreError, UsageError


def refuse_same(source: str, out: str) -> None:
    a, b = locations.locate(source), locations.locate(out)
    if a != b and (isinstance(a, urls.Url) or isinstance(b, urls.Url)):
        return
    same = os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)
    if same or Path(a).is_relative_to(b) or Path(b).is_relative_to(a):
        raise UsageError(f"{out}: the output may not be, hold or lie in the input. Choose another.")


@contextlib.contextmanager
def staged_archive(out: str, force: bool, *, on_disk: bool) -> Iterator[str]:
    """It may go to a bucket: directly, or from the temporary folder if it must be `on_disk`."""
    urls.refuse_writing(out, is_archive=True)
    if not isinstance(path := locations.locate(out), urls.Url):
        with staged(out, force, ("keras",)) as written:
            yield written
        return
    if not opening.features_by_name(out).state:
        raise UsageError(f"{path.shown}: keras_gtar's layout cannot go to a URL. Write a .tar.")
    name, written = path.shown, urls.with_suffix(path, UNFINISHED)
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
            file = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "copy.tar")
            yield file
            for one in (file, *(state.path for state in state_files.beside(file, ""))):
                locations.upload(one, urls.with_suffix(written, one.removeprefix(file)), name)
        else:
            yield written
        for state in state_files.beside(written, ""):
            final = urls.with_suffix(path, state.path.removeprefix(written))
            locations.publish(state.path, final, name, replace=True)
        with opening.replacing(path, name):
            locations.publish(written, path, name, replace=force)


def _remove_with_states(path: str) -> None:
    with contextlib.suppress(StorageError):
        for one in (*locations.starting_with(path, ".state-"), path):
            locations.remove(one)


@contextlib.contextmanager
def staged(out: str, force: bool, folder_marks: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields where to write. A folder is replaced only if it holds one of `folder_marks`.

    State files that are written beside it come along.
    """
    urls.refuse_writing(out)
    path = locations.locate(out)
    if os.path.lexists(path) and not force:
        raise ExistingFileError(f"{out}: it exists. Choose another name, or pass --force.")
    if os.path.isdir(path) and os.listdir(path) and not {*os.listdir(path)} & {*folder_marks}:
        raise ExistingFileError(f"{out}: it is a folder of other things. Choose another name.")
    stage = temporary_beside(path)
    written = os.path.join(stage, os.path.basename(path))
    with local.os_errors(out, "write it"), contextlib.ExitStack() as stack:
        if os.path.isfile(path) and (lock := local.lock_existing(path, out)):
            stack.callback(lock.close)  # nobody may be appending to what we replace
        os.makedirs(stage)
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        try:
            yield written + "/" * out.endswith("/")
        except TrajstoreError as error:  # the user knows the output by its own name only
            raise _renamed(error, written, out.rstrip("/")) from error.__cause__
        if os.path.isfile(written):
            system.sync_path(written)
        with opening.replacing(path, out), locations.replacing(path):
            _publish(written, path, force)


def _publish(written: str, path: str, force: bool) -> None:
    states = state_files.beside(written, "")
    # Those of a replaced copy go only if the new one has them too, so that no state is lost.
    owners = {(one.group_mark, one.frame_id) for one in states if force and os.path.lexists(path)}
    old = [one for one in state_files.beside(path, "") if (one.group_mark, one.frame_id) in owners]
    with contextlib.ExitStack() as undo:
        # They go first, so that the archive never lacks them. Their names hold its new id.
        for file in states:
            undo.callback(local.discard, moved := path + file.path.removeprefix(written))
            local.publish(file.path, moved, replace=True)
        if force and os.path.lexists(path) and (os.path.isdir(path) or os.path.isdir(written)):
            os.rename(path, f"{written}.old")
        local.publish(written, path, replace=force)
        undo.pop_all()
    for file in old:
        local.discard(file.path)


def _renamed(error: TrajstoreError, old: str, new: str) -> TrajstoreError:
    error.args = tuple(str(part).replace(old, new) for part in error.args)
    if isinstance(error, ImportError):
        error.msg = error.args[0]
    return error
