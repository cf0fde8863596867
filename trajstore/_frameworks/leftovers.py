"""What is asked of a restore, and what it could not match."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trajstore._base import dtypes, text
from trajstore._history.stored import StoredFrame


class Patches(NamedTuple):
    """The tensors of a target that a restore leaves to be patched in place."""

    pairs: list[tuple[Any, int]]  # each with its slot in the frame
    # If they are all that there is to restore: a function whose result changes with the target.
    layout: Callable[[], Hashable] | None


@dataclass(frozen=True)
class RestoreOptions:
    part: str | None = None
    state: bool = False
    strict: bool = True
    rename: Callable[[str], str | None] | None = None
    cast: bool = False
    assign: bool = False
    resumes: bool = False  # then a number in the target gives way to the array that it became
    before_changing: Callable[[], None] = lambda: None  # raises if another rank has failed
    patch: Callable[[StoredFrame, Patches], None] | None = None

    def dtype_misfit(self, stored: str, own: str, original: str | None = None) -> str | None:
        """`original` is the type that the stored one was cast from, if it was."""
        if own in (stored, original):
            return None
        found = f"{stored} in the frame, {own} in the target"
        loses_part = stored.startswith("complex") and not own.startswith("complex")
        if not (dtypes.is_number(stored) and dtypes.is_number(own)) or loses_part:
            return found
        return None if self.cast else f"{found}; pass cast=True to convert"


@dataclass
class Leftovers:
    """What `restore(strict=False)` could not match. It is false if everything matched.

    Attributes:
        missing: The names of the target's tensors that the frame lacks.
        unexpected: The names of the frame's tensors that the target lacks.
        mismatched: How each tensor differs that both have but that does not fit, by name.
        restored: The target, or its new copy if it is immutable.

    Example:
        if leftovers := run.restore(model, strict=False):
            print(leftovers.missing, leftovers.unexpected, leftovers.mismatched)
    """

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    restored: Any = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)


def add(left: Leftovers, more: Leftovers) -> None:
    left.missing += more.missing
    left.unexpected += more.unexpected
    left.mismatched |= more.mismatched


def describe(left: Leftovers) -> str:
    problems = {
        "Not alike": [f"{name}: {how}" for name, how in left.mismatched.items()],
        "Not in the frame": left.missing,
        "Not in the target": left.unexpected,
    }
    return " ".join(f"{kind}: {text.listing(names)}." for kind, names in problems.items() if names)
