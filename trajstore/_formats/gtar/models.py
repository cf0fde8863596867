"""The group's one model: its JSON and its pickled classes."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from trajstore._base.types import Custom, Description, ModelPart, Training, checksum
from trajstore._formats import checked, frame_json, keras_files
from trajstore._formats.frame_json import IDENTITY
from trajstore._formats.gtar import paths
from trajstore._formats.gtar.group_members import GroupMembers


def read_description(group: GroupMembers) -> Description | None:
    config, ours = group.read(paths.MODEL), group.json(paths.DESCRIPTION)
    with group.parsing(paths.MODEL):
        if ours and ours["config"] == (config and checksum(config)):
            details, customs = frame_json.details(ours["details"]), _customs(group, ours)
            return Description(
                str(ours["fingerprint"]), config.decode() if config else None, details, customs
            )
        return keras_files.describe(config.decode(), _their_classes(group)) if config else None


def read_part(group: GroupMembers, description: Description, notes: dict[str, Any]) -> ModelPart:
    with group.parsing(paths.DESCRIPTION):
        stored = notes.get("training")
        training = (
            Training(frame_json.details(stored["details"]), _customs(group, stored))
            if stored
            else None
        )
        frozen = frame_json.frozen(notes.get("frozen", keras_files.AS_CONFIGURED))
    return ModelPart("", description, frozen, training)


def _customs(group: GroupMembers, stored: dict[str, Any]) -> tuple[Custom, ...]:
    return tuple(
        Custom(
            pickle=functools.partial(group.read, _pickle_path(row["name"])),
            **{field: checked.expect(row[field], str) for field in IDENTITY},
        )
        for row in stored["customs"]
    )


def _their_classes(group: GroupMembers) -> tuple[Custom, ...]:
    found = keras_files.pickled_names(group.read(paths.CLASSES) or b"")
    start = group.prefix + paths.ONE_CLASS
    for name in (name[len(start) :] for name in group.store.versions() if name.startswith(start)):
        own = keras_files.pickled_names(group.read(paths.ONE_CLASS + name) or b"", alone=name)
        found[name] = own.get(name, ("__main__", name))
    return tuple(
        Custom(name, *where, "", "", functools.partial(group.read, paths.ONE_CLASS + name))
        for name, where in found.items()
        if where[0].partition(".")[0] not in ("keras", "tf_keras", "tensorflow")
    )


def _pickle_path(name: str) -> str:
    return paths.ONE_CLASS + re.sub(r"[^A-Za-z0-9_]", "_", name)


def custom_rows(customs: tuple[Custom, ...]) -> list[dict[str, str]]:
    return [{field: getattr(custom, field) for field in IDENTITY} for custom in customs]


def pickle_members(customs: tuple[Custom, ...]) -> Iterator[tuple[str, bytes]]:
    for custom in customs:
        if pickled := custom.pickle():
            yield _pickle_path(custom.name), pickled


def description_members(description: Description) -> Iterator[tuple[str, bytes]]:
    config = description.config.encode() if description.config else None
    if config:
        yield paths.MODEL, config
    yield paths.CLASSES, _classes_by_name(description.customs)
    yield from pickle_members(description.customs)
    ours = {
        "config": config and checksum(config),
        "fingerprint": description.fingerprint,
        "details": description.details,
        "customs": custom_rows(description.customs),
    }
    yield paths.DESCRIPTION, checked.dump(ours)


def _classes_by_name(customs: tuple[Custom, ...]) -> bytes:
    """Build the pickled dict of classes that keras_gtar loads.

    It is spelled out in pickle's text protocol, since we have only the classes' names.
    """
    items = (
        f"V{one.qualname}\nc{one.module}\n{one.qualname}\ns"
        for one in customs
        if one.qualname.isidentifier() and f"{one.module}{one.qualname}".isascii()
    )
    return f"(d{''.join(items)}.".encode()
