"""Writing an output so that it appears only once it is complete, and replaces nothing else.

An output is no more readable than its `sources`, or than the file that it replaces.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from trajstore._base import system
from trajstore._base.base_models import HUB, BaseName
from trajstore._storage import local, permissions, scratch
from trajstore._storage.location import Location
from trajstore.errors import ExistingFileError, TrajstoreError, UsageError

# Given a folder and the names of a new output's files, returns the names of the files in the
# folder that an earlier output of this kind had. It raises if the folder must not be written to.
Outdated = Callable[[str, Collection[str]], Collection[str]]


def refuse_same(source: Location, out: Location) -> None:
    if source != out and (source.is_url or out.is_url):
        return
    a, b = source.address, out.address
    same = os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)
    if same or Path(a).is_relative_to(b) or Path(b).is_relative_to(a):
        raise UsageError(f"{out}: the output may not be, hold or lie in the input. Choose another.")


def refuse_replacing_base(base: BaseName, out: Location) -> None:
    if base.kind == HUB or out.is_url or not os.path.lexists(out.address):
        return
    path, target = Path(base.name), Path(out.address)
    if path.is_relative_to(target) or (target.parent == path and target.suffix == ".safetensors"):
        raise UsageError(
            f"{out}: it holds the base that the archive stands on, {base}. Choose another name."
        )


def of_other_things(out: Location) -> ExistingFileError:
    return ExistingFileError(f"{out}: it is a folder of other things. Choose another name.")


@contextlib.contextmanager
def staged_file(out: Location, force: bool, sources: Sequence[Location]) -> Iterator[str]:
    """Yield where to write a file that is then moved to `out`."""
    path = local_path(out, force)
    if os.path.isdir(path) and os.listdir(path):
        raise of_other_things(out)
    with staging(out) as written:
        yield written
        restrict(written, path, sources)
        put_in_place(written, path, force)


@contextlib.contextmanager
def staged_folder(
    out: Location, force: bool, sources: Sequence[Location], outdated: Outdated
) -> Iterator[str]:
    """Yield where to make a folder whose files then go into `out`. Its other files stay."""
    path = local_path(out, force)
    # Inside it, since a folder may be a mount of its own.
    with staging(out, inside=os.path.isdir(path)) as written:
        yield written
        restrict(written, path, sources)
        if os.path.isdir(path):
            merge(out, written, path, outdated)
        else:
            put_in_place(written, path, force)


def local_path(out: Location, force: bool) -> str:
    """Return the output's path, unless it is a URL or is taken."""
    out.refuse_writing()
    path = out.address
    scratch.remove_abandoned(path)
    if os.path.lexists(path) and not force:
        raise ExistingFileError(
            f"{out}: it exists. Choose another name, or pass --force (in Python, force=True)."
        )
    return path


@contextlib.contextmanager
def staging(out: Location, *, inside: bool = False) -> Iterator[str]:
    """Yield a path with the output's name in a temporary folder, beside the output or inside it."""
    path, name = out.address, out.file_name
    with local.os_errors(out.name, "write it"), contextlib.ExitStack() as stack:
        if os.path.isfile(path) and (lock := local.lock_existing(path, out.name)):
            stack.callback(lock.close)  # nobody may be appending to what we replace
        neighbour = os.path.join(path, name) if inside else path
        written = os.path.join(
            stack.enter_context(scratch.folder_beside(neighbour, out.name)), name
        )
        try:
            yield written
        except TrajstoreError as error:  # the user knows the output by its own name only
            raise _renamed(error, written, out.name.rstrip("/")) from error.__cause__


def restrict(written: str, path: str, sources: Sequence[Location]) -> None:
    """Limit the permissions of a file, or of a folder with all in it, that is to go to `path`."""
    for one in (Path(written), *Path(written).rglob("*")):
        replaced = os.path.normpath(os.path.join(path, one.relative_to(written)))
        permissions.limit(str(one), replaced, *(source.address for source in sources))


def put_in_place(written: str, path: str, force: bool) -> None:
    """Move a file or a folder to `path`, where a file or an empty folder may be."""
    for file in [written] if os.path.isfile(written) else _paths_in(written):
        system.sync_path(file)
    if force and os.path.isdir(path):
        os.rmdir(path)
    elif force and os.path.isdir(written):
        local.discard(path)
    local.publish(written, path, replace=force)


def merge(out: Location, written: str, folder: str, outdated: Outdated) -> None:
    """Move the files of `written` into `folder`, and remove those that they make outdated."""
    names = files_in(written)
    removed = set(outdated(folder, names)).difference(names)
    weights = [name for name in removed if name.endswith((".safetensors", ".bin"))]  # shards
    for new in Path(written).rglob("*"):
        old = Path(folder, new.relative_to(written))
        if old.exists() and old.is_dir() != new.is_dir():
            kind = "a folder" if new.is_dir() else "a file"
            raise ExistingFileError(f"{out}: {old} is in the way of {kind}. Move it away.")
    for name in names:
        permissions.limit(
            os.path.join(written, name), *(os.path.join(folder, old) for old in weights)
        )
        system.sync_path(os.path.join(written, name))
    # A kill then leaves a folder that cannot be loaded, and not one that mixes two models' shards.
    indexes = [name for name in names if name.endswith(".index.json")]
    for name in (*indexes, *removed):
        with contextlib.suppress(FileNotFoundError):
            system.remove(os.path.join(folder, name))
    for new in sorted(one for one in Path(written).rglob("*") if one.is_dir()):
        Path(folder, new.relative_to(written)).mkdir(new.stat().st_mode & 0o777, exist_ok=True)
    for name in sorted(names, key=indexes.__contains__):
        local.publish(os.path.join(written, name), os.path.join(folder, name), replace=True)


def files_in(folder: str) -> list[str]:
    """List the files at any depth of a folder, by their relative paths with forward slashes."""
    return [Path(path).relative_to(folder).as_posix() for path in _paths_in(folder)]


def _paths_in(folder: str) -> list[str]:
    return [os.path.join(above, name) for above, _, names in os.walk(folder) for name in names]


def _renamed(error: TrajstoreError, old: str, new: str) -> TrajstoreError:
    error.args = tuple(str(part).replace(old, new) for part in error.args)
    if isinstance(error, ImportError):
        error.msg = error.args[0]
    return error
