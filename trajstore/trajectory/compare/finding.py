"""Opening and naming the runs that a user gives as paths, patterns or open runs."""

import contextlib
import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trajstore._base import text
from trajstore._history.groups import Groups
from trajstore._history.history import History
from trajstore._history.state_files import names as state_names
from trajstore._storage.connections import Connection, has_neighbours
from trajstore._storage.location import Location, file_name, host_end
from trajstore.errors import MissingFileError, NotFoundError, UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame
from trajstore.trajectory.frames import Frames, view_of

Source = str | os.PathLike[str] | Frames
Runs = Source | Iterable[Source] | Mapping[Any, Source]
Options = Mapping[str, Any] | None
UNNAMED = "(unnamed)"


class Run(NamedTuple):
    name: str
    frames: Frames


def groups(archive: str | os.PathLike[str], *, storage_options: Options = None) -> Groups:
    """Return an archive's `Groups`, without opening any one of them.

    Args:
        archive: The archive's path or URL.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Example:
        for name, group in trajstore.groups("sweep.tar").items():
            print(name, group.frames, group.metadata)
    """
    with contextlib.closing(open_archive(file_name(archive), storage_options)) as history:
        return Groups(history.archive)


def open_archive(name: str, options: Options = None) -> History:
    return History.open(Location.of(name, options), None, first=True)


def archives(typed: Sequence[str], options: Options = None) -> list[tuple[str, str | None]]:
    """Expand each `ARCHIVE[::GROUP]` to `(file, group)` pairs. Both parts may be patterns."""
    return _without_side_files([found for one in typed for found in _expand(one, options)])


def _expand(typed: str, options: Options) -> list[tuple[str, str | None]]:
    path, group = _split(typed)
    return [(name, group) for name in _matches(path, options)]


def _without_side_files(found: list[tuple[str, str | None]]) -> list[tuple[str, str | None]]:
    """Drop the state files that a shell's `run*` matches along with their archive."""
    owners = {name: state_names.owner(name) for name, _ in found}
    beside = {name for name, owner in owners.items() if owner != name and owner in owners}
    return [(name, group) for name, group in found if name not in beside]


def _split(typed: str) -> tuple[str, str | None]:
    start = host_end(typed)
    cuts = [at for at in range(start, len(typed)) if typed.startswith("::", at)] + [len(typed)]
    cut = next((at for at in reversed(cuts) if _exists(typed[:at])), cuts[0])
    return typed[:cut], typed[cut + 2 :] if cut < len(typed) else None


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _matches(path: str, options: Options) -> list[str]:
    if (url := Location.of(path, options)).is_url:
        if "*" not in path or not has_neighbours(url):
            return [path]
        found = Connection(url, skips_cache=True).matches()
    elif _exists(path) or not glob.has_magic(path):
        return [path]
    else:
        found = sorted(glob.glob(os.path.expanduser(path), recursive=True), key=text.in_order)
    if not (found := [one for one in found if state_names.owner(one) == one]):
        raise MissingFileError(f"{url}: no archive fits this pattern.")
    return found


def matching(history: History, pattern: str | None) -> list[str | None]:
    """Return the groups that match a pattern. An empty pattern matches the unnamed group."""
    names = history.archive.group_names()
    if pattern is None:
        return names
    if pattern in names:
        return [pattern]
    if found := [one for one in names if text.matches(one or "", pattern)]:
        return found
    raise NotFoundError(
        f"{history.name}: there is no group {pattern!r}. Groups: "
        f"{text.listing(one for one in names if one is not None)}."
    )


def names_for(runs: Sequence[tuple[str, str | None]]) -> list[str]:
    """Name each `(archive, group)` by as much of both as tells it from the others."""
    paths = [path.replace(os.sep, "/").rstrip("/") for path, _ in runs]
    if len(set(paths)) == 1:
        if len(runs) > 1 or runs[0][1] is not None:
            return distinct([UNNAMED if group is None else group for _, group in runs])
        return [paths[0].rpartition("/")[2]]
    skipped = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    pairs = zip(paths, runs, strict=True)
    return distinct([p[skipped:] + ("" if g is None else f"::{g}") for p, (_, g) in pairs])


def distinct(names: list[str]) -> list[str]:
    found: dict[str, None] = {}
    counts: Counter[str] = Counter()
    for name in names:
        own = name
        while own in found:
            counts[name] += 1
            own = f"{name} ({counts[name] + 1})"
        found[own] = None
    return list(found)


@contextlib.contextmanager
def opened(runs: Runs, options: Options = None) -> Iterator[list[Run]]:
    """Open and name the runs, and close afterwards those that were opened here.

    An archive stands for all its groups.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(runs, Mapping) and not isinstance(runs, Frame):
            every = [(str(key), _open([one], options, stack)) for key, one in runs.items()]
            views = [view for _, own in every for view in own]
            names = distinct(
                [
                    key if len(own) == 1 else f"{key}::{name}"
                    for key, own in every
                    for name in _names(own)
                ]
            )
        else:
            is_many = isinstance(runs, Iterable) and not isinstance(
                runs, str | bytes | Frames | Frame
            )
            views = _open(list(runs) if is_many else [runs], options, stack)  # type: ignore[arg-type]
            names = _names(views)
        if not views:
            raise UsageError("there are no runs: expected archives, patterns or open runs.")
        yield list(map(Run, names, views))


def _names(views: list[Frames]) -> list[str]:
    return names_for(
        [(view_of(one).history.name, view_of(one).history.group_name) for one in views]
    )


def _open(sources: list[Any], options: Options, stack: contextlib.ExitStack) -> list[Frames]:
    for one in sources:
        if not isinstance(one, str | os.PathLike | Frames):
            raise UsageTypeError(
                "expected archives, patterns like 'runs/*.tar', or open runs; "
                f"found {text.brief(one)}."
            )
    typed = [file_name(one) for one in sources if not isinstance(one, Frames)]
    expanded = {one: _expand(one, options) for one in typed}
    wanted = set(_without_side_files([found for own in expanded.values() for found in own]))
    histories: dict[Location, History] = {}
    views: dict[Any, Frames] = {}
    for one in sources:
        if isinstance(one, Frames):
            views[id(one)] = one
            continue
        for name, pattern in filter(wanted.__contains__, expanded[file_name(one)]):
            if (path := Location.of(name, options)) not in histories:
                histories[path] = stack.enter_context(
                    contextlib.closing(open_archive(name, options))
                )
            for group in matching(histories[path], pattern) or [None]:
                views.setdefault((path, group), Frames(histories[path].of_group(group), None))
    return list(views.values())
