"""The dicts that frames and runs hand out, which warn that changing them stores nothing."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

from trajstore.errors import TrajstoreWarning


def _with_a_warning(change: Any) -> Any:
    def method(self: "Copy", *arguments: Any, **named: Any) -> Any:
        if advice := vars(self).pop("advice", None):
            warnings.warn(advice, TrajstoreWarning, stacklevel=2)
        return change(self, *arguments, **named)

    return method


class Copy(dict[str, Any]):
    advice: str
    __setitem__, __ior__, update, setdefault = map(
        _with_a_warning, (dict.__setitem__, dict.__ior__, dict.update, dict.setdefault)
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def of(values: Mapping[str, Any], title: str, what: str, way: str) -> dict[str, Any]:
    copy = Copy(values)
    copy.advice = (
        f"{title}: `{what}` is a copy, so this change is not stored. To store it, call `{way}` on "
        f"a Trajectory opened with mode='a'. For a copy to change, take `dict({what})`."
    )
    if represent := sys.modules.get("yaml.representer"):  # which refuses a dict's subclasses
        for kind in (represent.SafeRepresenter, represent.Representer):
            kind.add_representer(Copy, kind.represent_dict)
    return copy
