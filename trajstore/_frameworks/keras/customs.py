"""Finding the user's own classes and functions in a model, and pickling each by itself."""

import contextlib
import functools
import inspect
import json
import site
import sys
import sysconfig
import threading
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trajstore._base import text
from trajstore._base.types import Custom, checksum
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.registry import to_array

PYTHON = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
_PLAIN = (bool, int, float, str, bytes, type(None))
_by_value_lock = threading.RLock()  # a signal's handler may append too
# A Lambda layer's config fields that can hold a function, and the attribute behind each.
LAMBDA_FIELDS = {"function": "function", "output_shape": "_output_shape", "mask": "mask"}


def lambda_name(layer_name: Any, field: str) -> str:
    return f"<lambda>.{layer_name}.{field}"


def find(roots: Iterable[Any]) -> list[Any]:
    """Find the non-Keras classes and functions that these objects are, or hold as settings."""
    found: dict[int, Any] = {}
    seen: set[int] = set()
    waiting = list(roots)[::-1]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            found[id(value)] = value
        elif isinstance(value, Mapping):
            waiting.extend(value.values())
        elif isinstance(value, list | tuple):
            waiting.extend(value)
        elif hasattr(type(value), "get_config"):
            found[id(type(value))] = type(value)
            waiting.extend(getattr(value, "__dict__", {}).values())
    return [thing for thing in found.values() if not which_keras.is_keras_own(thing)]


def namesakes(found: Iterable[tuple[str, Any]]) -> set[str]:
    """Return the names that stand for different things, such as two closures of one factory."""
    digests = defaultdict(set)
    for name, thing in found:
        digests[name, isinstance(thing, type) and thing.__module__].add(code_digest(thing))
    return {name for (name, _), different in digests.items() if len(different) > 1}


def record(title: str, name: str, thing: Any) -> Custom:
    pickled = None
    try:
        pickled = _pickle(thing)
    except Exception as error:
        text.warn(
            f"{title}: cannot pickle {name!r} ({text.first_line(error)}). The weights are stored "
            "all the same; to load the model, pass it in `extra_classes`."
        )
    module = str(thing.__module__)
    return Custom(name, module, thing.__qualname__, code_digest(thing), PYTHON, lambda: pickled)


def _pickle(thing: Any) -> bytes:
    """Pickle a class or function by value, unless it is in an installed package.

    The reader may not have the user's files.
    """
    import cloudpickle

    with _by_value_lock:
        already = cloudpickle.list_registry_pickle_by_value()
        names = {str(part.__module__).partition(".")[0] for part in _reachable(thing)} - already
        local = [sys.modules[name] for name in names if _is_local(name) and name != "__main__"]
        for module in local:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(thing, protocol=5))
        except Exception:
            if not local:
                raise
        finally:
            for module in local:
                cloudpickle.unregister_pickle_by_value(module)
    return bytes(cloudpickle.dumps(thing, protocol=5))


@functools.lru_cache(maxsize=1024)
def _is_local(package: str) -> bool:
    """Return whether a package is the user's own code: a script, a notebook or a project file."""
    module = sys.modules.get(package)
    if package in ("__main__", "__mp_main__"):
        return True
    if module is None or package in sys.stdlib_module_names or package == "trajstore":
        return False
    where = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    installed = {*sysconfig.get_paths().values(), *site.getsitepackages()} - {sys.prefix}
    return where is not None and not (
        {"site-packages", "dist-packages"} & set(Path(where).parts)
        or any(Path(where).is_relative_to(folder) for folder in installed if "lib" in folder)
    )


def _reachable(thing: Any) -> Iterator[Any]:
    """Yield a class or function, and the user's classes and functions that its code names."""
    seen, waiting = set(), [thing]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        for _, used in _members(value):
            if isinstance(used, type | types.FunctionType) and _is_local(
                which_keras.root_package(used)
            ):
                waiting.append(used)


def _members(thing: Any) -> list[tuple[str, Any]]:
    if isinstance(thing, type):
        members: list[tuple[str, Any]] = [("base", base) for base in thing.__bases__]
        for name, value in sorted(vars(thing).items()):
            value = getattr(value, "__func__", value.fget if isinstance(value, property) else value)
            if callable(value):
                members.append((name, inspect.unwrap(value)))
            elif not name.startswith("_"):
                members.append((name, value))
        return members
    code = thing.__code__
    names = sorted({name for one in _code_objects(code) for name in one.co_names})
    members = [(name, thing.__globals__[name]) for name in names if name in thing.__globals__]
    for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
        try:
            members.append((name, _as_stable_text(cell.cell_contents)))
        except ValueError:  # not assigned yet
            continue
    return members + [("default", _as_stable_text(value)) for value in thing.__defaults__ or ()]


def _as_stable_text(value: Any) -> Any:
    """Turn a function's captured array or container into text that can be digested.

    Any other value is returned as it is.
    """
    if isinstance(value, list | tuple | dict) or (
        hasattr(value, "dtype") and not hasattr(value, "assign")
    ):
        with contextlib.suppress(Exception):  # it holds something else
            return json.dumps(value, default=_numbers)
    return value


def _numbers(value: Any) -> int:
    # A layer's class has a `dtype` too, and as an array it is an address.
    if not hasattr(value, "dtype") or hasattr(value, "assign") or isinstance(value, type):
        raise TypeError
    return checksum(to_array(value).tobytes())


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


def code_digest(thing: Any) -> str:
    """Digest a class's or function's code, but not its file name or line numbers.

    The digest changes when what the code does may have changed.
    """
    parts: list[Any] = []
    for one in _reachable(thing):
        parts += [member for member in _members(one) if isinstance(member[1], _PLAIN)]
        if isinstance(one, types.FunctionType):
            for code in _code_objects(one.__code__):
                constants = [c for c in code.co_consts if isinstance(c, (*_PLAIN, tuple))]
                parts.append((code.co_code, code.co_names, constants))
    return f"{checksum(ascii(parts).encode()):016x}"
