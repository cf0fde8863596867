"""A base: weights that frames stand on, and that are kept outside their archive."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trajstore._base.on_disk import OnDisk

HUB, PATH, FRAME = KINDS = ("hub", "path", "frame")


@dataclass(frozen=True)
class BaseName:
    """Where a base is, as an archive records it."""

    kind: str
    name: str  # a Hub model's name; the path of a folder, a file or an archive
    revision: str | None = None  # a Hub model's commit; a frame's id
    label: str | None = None  # a frame's
    # The way to it from the archive's folder, which still holds after both were moved.
    relative: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.kind == FRAME:
            return f"frame {self.label!r} of {self.name!r}"
        return f"{self.name!r}" + (f" at revision {self.revision!r}" if self.revision else "")


@dataclass(frozen=True, eq=False)
class BaseChoice:
    """The base that a writer uses, opened."""

    name: BaseName
    tensors: Mapping[str, OnDisk]
    # As PEFT has it: only frozen tensors that equal the base's are left out, and no differences.
    only_frozen: bool = False
