"""Taking stored JSON apart without trusting it."""

import contextlib
import json
import struct
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

from trajstore._base import limits
from trajstore._base.too_new import TooNewError
from trajstore.errors import DamageError, FormatError, TrajstoreError

T = TypeVar("T")
REQUIRED = "!"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class Named(Protocol):
    name: str


class Fault(DamageError):
    """Damage to some bytes, raised before it is known which frames it affects."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason
        self.place: tuple[int, int | None] | None = None  # a table's offset, and the slot in it

    def __str__(self) -> str:
        name = self.args[0]
        return f"{name}: {self.reason}. 'trajstore recover {name} OUT.tar' saves what can be read."


@contextlib.contextmanager
def parsing(source: Named, what: str, offset: int | None) -> Iterator[None]:
    """Turn an error in parsing stored bytes into a `Fault` that says what and where.

    Bytes can match their checksum and still be nonsense, if someone made them so.
    """
    try:
        yield
    except TooNewError as error:
        raise FormatError(f"{source.name}: {error}") from None
    except TrajstoreError:
        raise
    except (*_MALFORMED, struct.error) as error:
        detail = ascii(str(error)[:200])[1:-1]
        where = "" if offset is None else f" at byte {offset}"
        raise Fault(source.name, f"malformed {what}{where} ({detail})") from None


def expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def natural(value: Any, most: int = 2**63 - 1) -> int:
    if not 0 <= expect(value, int) <= most:
        raise ValueError(f"expected a number from 0 to {most}, found {value}")
    return int(value)


def fields(value: Any) -> dict[str, Any]:
    """Return a copy of a stored JSON object; raise if it has a required field of a newer format."""
    for name in expect(value, dict):
        if name.startswith(REQUIRED):
            raise TooNewError(f"it uses {name[1:]!r}, which needs a newer trajstore. Upgrade it.")
    return dict(value)


def json_value(value: T) -> T:
    """Return free-form JSON unchanged; raise if it nests too deeply for recursive code to walk."""
    if limits.too_deep(value, 4 * limits.NESTING):
        raise ValueError("it nests too deeply")
    return value


def dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode("ascii")
