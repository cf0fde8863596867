"""A number of bytes, as people type it: 2GB, 1.5 GiB, 500M."""

import math
import numbers
import re
import unicodedata
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from trajstore._base import text
from trajstore.errors import UsageError, UsageTypeError

_PREFIXES = [("kilo", "kibi"), ("mega", "mebi"), ("giga", "gibi"), ("tera", "tebi")]
_UNITS = {"": 1, "b": 1, "byte": 1}
for _power, (_ten, _two) in enumerate(_PREFIXES, 1):
    _UNITS |= dict.fromkeys((_ten[0], f"{_ten[0]}b", f"{_ten}byte"), 1000**_power)
    _UNITS |= dict.fromkeys((f"{_two[0]}i", f"{_two[0]}ib", f"{_two}byte"), 1024**_power)
_SIZE = re.compile(r"\+?([0-9.,][0-9.,_' ]{0,40}?)(e[-+]?[0-9]{1,2})? ?([a-z]*)")
# One mark between groups of three digits, and perhaps another before a fraction.
_GROUPED = re.compile(r"([1-9][0-9]{0,2}([.,_' ])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_EXPECTED = "a number of bytes, or text such as '2GB' or '1.5 GiB'"
# No archive is smaller, so a bare number below it has lost its unit.
_LEAST_BARE = 1024


def parse(title: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise UsageTypeError(f"{title}: `{name}` is {_EXPECTED}; found {text.brief(value)}.")
    found = _SIZE.fullmatch(" ".join(unicodedata.normalize("NFKC", str(value)).lower().split()))
    unit = re.sub("bytes$", "byte", found[3]) if found else None
    # Neither Python's own numbers nor those with an exponent have their thousands marked.
    may_group = isinstance(value, str) and not (found and found[2])
    if not found or unit not in _UNITS or (digits := _plain_number(found[1], may_group)) is None:
        raise UsageError(f"{title}: `{name}` is {_EXPECTED}; found {text.brief(value)}.")
    if may_group and _UNITS[unit] > 1 and re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", found[1]):
        raise UsageError(
            f"{title}: `{name}` {value!r} is ambiguous, as {found[1][-4]!r} may mark thousands or "
            f"a fraction. Write {digits} or {_unambiguous(found[1])} before the unit."
        )
    count = math.floor(Decimal(digits + (found[2] or "")) * _UNITS[unit])
    if count < 1:
        raise UsageError(f"{title}: `{name}` must be more than 0 bytes, found {value!r}.")
    if not unit and count < _LEAST_BARE:
        raise UsageError(
            f"{title}: `{name}` {value!r} has no unit, and no archive is as small as "
            f"{text.plural(count, 'byte')}. Add one, such as 'MB' or 'GB'."
        )
    return count


def _plain_number(typed: str, may_group: bool) -> str | None:
    if may_group and (grouped := _GROUPED.fullmatch(typed)):
        return grouped[1].replace(grouped[2], "") + (f".{grouped[3]}" if grouped[3] else "")
    return typed.replace(",", ".") if re.fullmatch(r"[0-9]+[.,]?|[0-9]*[.,][0-9]+", typed) else None


def _unambiguous(fraction: str) -> str:
    """Respell a number that has three decimals, so that they cannot be read as thousands."""
    plain = fraction.replace(",", ".")
    return plain.rstrip("0").rstrip(".") if plain.endswith("0") else f"{plain}0"


def rounded_up(count: int) -> str:
    """Format a size in bytes, rounded up so that `parse` never reads back a smaller one."""
    return text.size(int(Context(3, ROUND_CEILING).create_decimal(count)))
