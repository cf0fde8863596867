"""Writing an output so that it appears whole or not at all, and replaces nothing by surprise."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from trajstore._base import system
from trajstore._base.paths import temporary_beside
from trajstore._history import state_files
from trajstore._storage import local, locations, urls
from trajstore.errors import ExistingFileError, TrajstoreError, UsageError


def refuse_same(source: str, out: str) -> None:
    a, b = locations.locate(source), locations.locate(out)
    if isinstance(a, urls.Url) or isinstance(b, urls.Url):
        return
    same = os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)
    if same or Path(a).is_relative_to(b) or Path(b).is_relative_to(a):
        raise UsageError(f"{out}: the output may not be, hold or lie in the input. Choose another.")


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
