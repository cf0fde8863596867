"""From what a user gives as `base` to the base that a writer uses, or that a reader looks at."""

import contextlib
import os
import re
from dataclasses import replace
from typing import Any

from trajstore._base import text
from trajstore._base.base_models import FRAME, HUB, PATH, BaseChoice, BaseName
from trajstore._formats import opening
from trajstore._formats.base_models import files, finding
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage.location import Location, host_end
from trajstore.errors import BaseModelError, UsageError, UsageTypeError

_EXPECTED = "a Hub model's name, a folder, a .safetensors file or a frame of another archive"
_FRAME_ADDRESS = re.compile(r"(?:::(?P<group>.*?))?(?:@(?P<label>.*))?", re.DOTALL)


def name_of(archive: Location, given: Any) -> BaseName:
    """Tell what kind of base is meant, and pin a frame of an archive."""
    if isinstance(given, StoredFrame):
        return _of_frame(archive, given)
    if not isinstance(given, str | os.PathLike):
        raise UsageTypeError(
            f"{archive}: `base` is {_EXPECTED}, or False; found {text.brief(given)}."
        )
    typed = os.fsdecode(given)
    typed = typed if os.path.exists(os.path.expanduser(typed)) else typed.strip()
    if os.path.exists(path := os.path.expanduser(typed)) or path.endswith(".safetensors"):
        return BaseName(PATH, _absolute(path))
    for cut in reversed([match.start() for match in re.finditer("(?=::|@)", path)]):
        if os.path.isfile(path[:cut]) and (address := _FRAME_ADDRESS.fullmatch(path[cut:])):
            return _in_archive(archive, path[:cut], address["group"], address["label"])
    hub_name, _, revision = typed.removeprefix("hf://").partition("@")
    if isinstance(given, str) and files.HUB_NAME.fullmatch(hub_name):
        return BaseName(HUB, hub_name, revision or None)
    raise UsageError(f"{archive}: `base` is {_EXPECTED}; {typed!r} does not exist on this machine.")


def _absolute(path: str) -> str:
    """Keep a link to a file, whose target in the Hub's cache has a name that tells nothing."""
    folder, name = os.path.split(os.path.abspath(path))
    return (
        os.path.join(os.path.realpath(folder), name)
        if os.path.isfile(path)
        else os.path.realpath(path)
    )


def _in_archive(archive: Location, path: str, group: str | None, label: str | None) -> BaseName:
    with contextlib.closing(History.open(Location.of(path), group)) as history:
        if label is not None and (history.find(label) is not None or label[:1] != "#"):
            return _of_frame(archive, history.frame(history.position_of(label)))
        typed = "-1" if label is None else label[1:]
        position = int(typed) if re.fullmatch(r"[-+]?[0-9]{1,18}", typed) else label
        return _of_frame(archive, history.frame(history.index_in(position, len(history))))


def _of_frame(archive: Location, frame: StoredFrame) -> BaseName:
    if not isinstance(frame.origin, History):
        raise UsageError(f"{archive}: {frame.title} is in no archive, so it cannot be a base.")
    place = frame.origin.location
    if frame.info.may_move and not _is_tagged(frame.origin, frame.label):
        raise UsageError(
            f"{archive}: {frame.title} may yet fade or be dropped, as its archive has a quota. To "
            f"be a base it must stay: open that archive with mode 'a', and call "
            f"`run.tag('base', {frame.label!r})`."
        )
    return BaseName(
        FRAME, place.name if place.is_url else place.address, frame.info.id, frame.label
    )


def _is_tagged(history: History, label: str) -> bool:
    with contextlib.closing(history.reopened()) as now:
        return now.group.labelled(label) in now.group.tags().values()


def open_chosen(archive: Location, given: Any) -> BaseChoice:
    """Open the base that a user has asked a writer for."""
    name = name_of(archive, given)
    if (
        name.kind == PATH
        and os.path.isfile(name.name)
        and opening.id_in_header(Location.of(name.name))
    ):
        name = _in_archive(archive, name.name, None, None)
    refuse_itself(archive, name)
    try:
        if isinstance(given, StoredFrame) and isinstance(history := given.origin, History):
            frame = history.reopened().expected(given.index, given.info.id)
            return BaseChoice(name, {k: frame.reader.unread(at) for k, at in frame.slots.items()})
        return _open(name)
    except finding.UNREADABLE as error:
        way = f"`base` is {_EXPECTED}."
        if name.kind == HUB:
            revision = f" --revision {name.revision}" if name.revision else ""
            way = (
                "There is no such folder either. If it is a Hub model, get it with "
                f"'hf download {name.name}{revision}'."
            )
        why = text.first_line(error).rstrip(".")
        raise BaseModelError(f"{archive}: cannot use {name} as the base: {why}. {way}") from None


def refuse_itself(archive: Location, name: BaseName) -> None:
    if name.kind == FRAME and Location.of(name.name) == archive:
        raise UsageError(
            f"{archive}: a base is kept outside the archive. To go on from one of its own frames, "
            "pass that as `parent`."
        )


def open_own(name: BaseName) -> BaseChoice | None:
    """Open the base that a PEFT model was loaded from, or return None if it is not at hand."""
    with contextlib.suppress(*finding.UNREADABLE):
        if name.kind == PATH:
            name = replace(name, name=_absolute(name.name))
        return replace(_open(name), only_frozen=True)
    return None


def _open(name: BaseName) -> BaseChoice:
    if name.kind == HUB:
        name = replace(
            name, revision=os.path.basename(files.cached_folder(name.name, name.revision))
        )
    return BaseChoice(name, finding.open_base(name, opening.open_for_reading))


def seen_from(archive: Location, choice: BaseChoice) -> BaseChoice:
    """Add the way from an archive's folder to its base."""
    name, relative = choice.name, None
    if name.kind != HUB and not (archive.is_url or host_end(name.name)):
        with contextlib.suppress(ValueError):  # it is on another drive
            relative = os.path.relpath(name.name, os.path.dirname(archive.address))
    return replace(choice, name=replace(name, relative=relative and relative.replace(os.sep, "/")))


class WritersBase:
    """Chooses the base for a writer's frames: the one it was given, or a PEFT model's own."""

    def __init__(self, archive: Location, given: BaseChoice | bool | None = None) -> None:
        self._archive, self.is_refused = archive, given is False
        self._given = seen_from(archive, given) if isinstance(given, BaseChoice) else None
        self._own: dict[BaseName, BaseChoice | None] = {}

    def for_model(self, own: BaseName | None) -> BaseChoice | None:
        if self._given or self.is_refused or own is None:
            return self._given
        if own not in self._own:
            self._own[own] = (found := open_own(own)) and seen_from(self._archive, found)
            if found and own.kind == PATH:  # the Hub keeps its own, but this one may be tidied away
                text.tell(
                    f"{self._archive}: frozen weights that equal those in {own} are not stored, "
                    "so keep that folder. With base=False the archive holds them too."
                )
        return self._own[own]
