"""Finding the frames of an archive in stretches, when its catalogue is damaged or lost."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from trajstore._base.fields import GroupKey
from trajstore._base.types import FrameInfo
from trajstore._formats.packed import frame_rows, group_list
from trajstore._formats.packed.archive import PackedArchive
from trajstore._formats.packed.frame_rows import InStretch
from trajstore._formats.packed.log.index import FILES, GROUPS, Index, NewRow
from trajstore._formats.packed.log.mending import MendingSource
from trajstore._formats.packed.salvage.rebuilding import Loss, rebuild_index
from trajstore._formats.stretches import places
from trajstore._formats.stretches.reading import StretchedArchive, StretchFiles, named
from trajstore._storage import files
from trajstore._storage.continued import Continued
from trajstore._storage.remote import HEAD_BYTES
from trajstore.errors import DamageError

_TRAILER_START, _FIRST_COMMIT_BYTES = b"\x89TRAJEND", 1 << 16
_Owner = tuple[str | None, GroupKey]


def load_catalogue(archive: StretchedArchive, missing: list[str]) -> list[Loss]:
    """Give an archive what is left of its catalogue, and return what is not."""
    stored = archive.stored
    name = stored.folder.catalogue()
    if stored.folder.can_be_listed():
        present = [one for one in stored.folder.sizes() if one.startswith(places.CATALOGUE)]
        name = name if name in present else next(iter(present), None)
    if name is None:
        source, losses = stored.main.source, list[Loss]()
        (index := Index(stored.main.log)).add(_rows_without_a_catalogue(stored, losses))
    else:
        file = files.open_source(stored.folder.file(name), missing)
        source = mending = MendingSource(named(file, archive.name), warn=False)
        mending.mend_all(lambda _: None)
        index, losses = rebuild_index(source, lambda _: None)
    archive.catalogue_name = name or ""
    archive.catalogue = PackedArchive(
        source, stored.shared, index, joiner=archive.joiner, others=stored
    )
    return losses


def _rows_without_a_catalogue(stored: StretchFiles, losses: list[Loss]) -> Iterator[NewRow]:
    """List the frames as their own files do, in the order of their times."""
    main = stored.main
    losses.append(
        Loss(
            f"the catalogue in {stored.folder.location}. With it go the tags, the metadata, the "
            "models' descriptions, the metrics of dropped frames, and any frames whose files are "
            "not in that folder"
        )
    )
    frames: dict[GroupKey, list[FrameInfo]] = defaultdict(list)
    names: dict[GroupKey, str | None] = {}
    found = sorted(_frames_in_files(stored, losses), key=lambda one: one[1].time or 0)
    for (name, key), info in found:
        frames[key].append(info)
        names[key] = name
    # A run that was set aside has the name of the one after it.
    newest = {name: key for key, name in names.items()}
    for number, (key, infos) in enumerate(frames.items()):
        name = names[key] if newest[names[key]] == key else f"recovered-{number}"
        yield GROUPS, group_list.as_row(group_list.Entry(name, number, key), number)
        for info in {info.label: info for info in infos}.values():
            yield f"frames/{number}", frame_rows.as_row(info)
        if (before := main.group(names[key])).key == key:
            described = main.index.rows(f"descriptions/{before.number}")
            yield from ((f"descriptions/{number}", row) for row in described)
    yield from ((FILES, row) for row in main.index.rows(FILES))


def _frames_in_files(
    stored: StretchFiles, losses: list[Loss]
) -> Iterator[tuple[_Owner, FrameInfo]]:
    main = stored.main
    for group in map(main.group, main.group_names()):
        owner = places.owner_of(group.name)
        if owner or not places.is_name(group.name):  # else it has only frozen weights
            yield from ((owner or (group.name, group.key), info) for info in group.infos())
    for name in filter(places.is_name, stored.folder.sizes()):
        try:
            yield from _frames_in_stretch(stored, name)
        except DamageError:
            losses.append(Loss(f"the frames in {stored.folder.file(name)}, which is damaged"))


def _frames_in_stretch(stored: StretchFiles, name: str) -> list[tuple[_Owner, FrameInfo]]:
    with contextlib.closing(files.open_source(stored.folder.file(name))) as file:
        first = file.read(0, min(file.size(), _FIRST_COMMIT_BYTES))
        if (at := first.find(_TRAILER_START, HEAD_BYTES)) < 0:
            return []
        # A trailer has its own offset, counted as if the stretch went on from the archive's file.
        start = int.from_bytes(first[at + 24 : at + 32], "little") - at + HEAD_BYTES
        if not HEAD_BYTES <= start <= stored.main.size():
            raise DamageError("it does not go on from the archive's own file")
        source = MendingSource(Continued(stored.main.source, start, file), warn=False)
        archive = PackedArchive(source, stored.shared, warn=False)
        group = archive.group(archive.group_names()[-1])
        if (owner := places.owner_of(group.name)) is None:
            return []
        return [
            (owner, replace(one, location=InStretch(one.location, name, start, 0), may_move=True))
            for one in group.infos()
            if one.location.offset >= start
        ]
