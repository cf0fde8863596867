"""Finding a base on this machine, and reading tensors from it that are checked by their digests."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from trajstore._base import dtypes, on_disk, text
from trajstore._base.base_models import FRAME, HUB, PATH, BaseName
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT, TensorSpec, checksum
from trajstore._formats.base_models import files
from trajstore._formats.protocol import ArchiveReader
from trajstore._storage.location import Location, host_end
from trajstore.errors import BaseModelError

VARIABLE = "TRAJSTORE_BASE"
OpenArchive = Callable[[Location], ArchiveReader]
# What opening or reading any file that an archive names can raise.
UNREADABLE = (OSError, ImportError, ValueError, TypeError, LookupError, AttributeError)
_MOST_NESTED = 8  # a base that is a frame may have a base itself
_depth = contextvars.ContextVar("depth", default=0)


def open_base(name: BaseName, open_archive: OpenArchive) -> Mapping[str, OnDisk]:
    if name.kind == HUB:
        return files.open_path(files.cached_folder(name.name, name.revision))
    if name.kind == PATH:
        return files.open_path(name.name)
    archive = open_archive(Location.of(name.name))
    for group in map(archive.group, archive.group_names()):
        position = group.labelled(name.label or "")
        if position is not None and name.revision == (info := group.info(position)).id:
            frame = group.open(info)
            specs = enumerate(frame.schema.tensors)
            return {one.name: frame.unread(at) for at, one in specs if one.role == WEIGHT}
    raise ValueError("the archive does not have that frame")


def can_cast(tensor: OnDisk, spec: TensorSpec) -> bool:
    names = tensor.dtype.name, spec.dtype
    are_floats = all(dtypes.is_float(name) and "complex" not in name for name in names)
    is_number = dtypes.is_number(spec.dtype) and spec.nbytes > 0
    return is_number and tensor.shape == spec.shape and (are_floats or names[0] == names[1])


class BaseFinder:
    """Reads the bases of one archive."""

    def __init__(self, archive: Location, open_archive: OpenArchive) -> None:
        self._archive, self._open_archive = archive, open_archive
        self._opened: dict[BaseName, Mapping[str, OnDisk]] = {}
        self._checked: dict[tuple[BaseName, str, int], OnDisk] = {}

    def reopen(self) -> "BaseFinder":
        """Return a finder for a forked process, which must not share open files' positions."""
        return BaseFinder(self._archive, self._open_archive)

    def close(self) -> None:
        self._opened, self._checked = {}, {}

    def open(self, name: BaseName) -> tuple[BaseName, Mapping[str, OnDisk]]:
        """Return the first place where a base can be opened, with its tensors."""
        problems: list[str] = []
        for found in self._each_opened(name, problems):
            return found
        raise self._error(name, "its frames stand", problems)

    def read(self, name: BaseName, spec: TensorSpec, digest: int, span: range) -> np.ndarray:
        """Return a range of a tensor's bytes. The whole tensor must have this digest."""
        is_whole, key = len(span) == spec.nbytes, (name, spec.key, digest)
        problems: list[str] = []
        if not is_whole and (known := self._checked.get(key)):
            with contextlib.suppress(*UNREADABLE):
                return _bytes(known, span)
        with self._nested(name):
            for place, tensors in self._each_opened(name, problems):
                try:
                    if spec.name not in tensors or not can_cast(tensors[spec.name], spec):
                        raise ValueError(f"it has no such tensor of shape {spec.shape}")
                    tensor = replace(on_disk.cast(tensors[spec.name], spec.dtype), digest=None)
                    data = _bytes(tensor, span)
                    own = checksum(data) if is_whole else on_disk.digest_of(tensor, spec.dtype)
                    if own != digest:
                        raise ValueError("it has changed: that tensor has other values now")
                except UNREADABLE as error:
                    self._opened.pop(place, None)  # it may be put right before the next try
                    problems.append(_problem(name, place, error))
                else:
                    self._checked[key] = tensor
                    return data
        raise self._error(name, f"it needs {spec.name!r}, and so stands", problems)

    @contextlib.contextmanager
    def _nested(self, name: BaseName) -> Iterator[None]:
        if _depth.get() >= _MOST_NESTED:
            raise BaseModelError(f"{self._archive}: its base, {name}, stands on it in turn.")
        before = _depth.set(_depth.get() + 1)
        try:
            yield
        finally:
            _depth.reset(before)

    def _each_opened(
        self, name: BaseName, problems: list[str]
    ) -> Iterator[tuple[BaseName, Mapping[str, OnDisk]]]:
        for place, is_a_guess in self._places(name).items():
            try:
                if (tensors := self._opened.get(place)) is None:
                    tensors = self._opened[place] = open_base(place, self._open_archive)
            except UNREADABLE as error:
                problems += [] if is_a_guess else [_problem(name, place, error)]
            else:
                yield place, tensors

    def _places(self, name: BaseName) -> dict[BaseName, bool]:
        """Return where to look, in order, and for each place whether it is only a guess."""
        told = [self._archive.base] if self._archive.base else []
        told += [
            BaseName(PATH, os.path.expanduser(path))
            for path in os.environ.get(VARIABLE, "").split(os.pathsep)
            if path
        ]
        places = {_as_archive(place, name): False for place in told}
        if name.kind == HUB:
            # Any revision will do whose tensors have the digests.
            return {**places, name: False, replace(name, revision=None): True}
        if _is_local(name.name):
            places.setdefault(name, False)
        if not self._archive.is_url:
            folder = os.path.dirname(self._archive.address)
            for way in filter(None, (name.relative, os.path.basename(name.name))):
                if _is_local(path := os.path.normpath(os.path.join(folder, way))):
                    places.setdefault(replace(name, name=path), True)
        return places

    def _error(self, name: BaseName, subject: str, problems: list[str]) -> BaseModelError:
        way = "Put it back"
        if name.kind == HUB and files.HUB_NAME.fullmatch(name.name):
            revision = f" --revision {name.revision}" if (name.revision or "").isalnum() else ""
            way = f"Get it with 'hf download {name.name}{revision}'"
        found = "; ".join(problems) or "it is not on this machine"
        return BaseModelError(
            f"{self._archive}: {subject} on the base {name}, which cannot be used: "
            f"{text.printable(found)}. {way}, or say where it is now with `base=` or the "
            f"environment variable {VARIABLE}. What does not stand on it can still be read."
        )


def _as_archive(place: BaseName, name: BaseName) -> BaseName:
    """Let an archive's path alone stand for the frame that was recorded."""
    is_archive = place.kind == PATH and os.path.isfile(place.name)
    if name.kind == FRAME and is_archive and not place.name.endswith(".safetensors"):
        return replace(name, name=place.name)
    return place


def _is_local(path: str) -> bool:
    """Whether opening a path that an archive names contacts no other machine."""
    return not host_end(path) and not path.replace("\\", "/").startswith("//")


def _problem(name: BaseName, place: BaseName, error: Exception) -> str:
    return ("" if place == name else f"as {place}, ") + text.first_line(error).rstrip(".")


def _bytes(tensor: OnDisk, span: range) -> np.ndarray:
    size = tensor.dtype.itemsize
    if len(span) == tensor.nbytes:
        return tensor.read().reshape(-1).view(np.uint8)
    return on_disk.elements_of(tensor)(span.start // size, span.stop // size).view(np.uint8)
