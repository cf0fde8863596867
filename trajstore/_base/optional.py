"""Packages that only some features need."""

import importlib
import sys
from types import ModuleType
from typing import Any

from trajstore._base import text
from trajstore.errors import MissingPackageError


class Later:
    """A stand-in that imports a package on first use, so its adapter can be imported without it."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a tool that looks through modules must not import it
            raise AttributeError(name)
        return getattr(sys.modules.get(self._package) or load(self._package, "this object"), name)


def load(module: str, purpose: str, package: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise MissingPackageError(
            f"{purpose} needs {package} ({text.first_line(error)}). Run: pip install '{package}'"
        ) from None
