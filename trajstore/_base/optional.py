"""Packages that only some features need."""

import importlib
from types import ModuleType

from trajstore._base import text
from trajstore.errors import MissingPackageError


def load(module: str, purpose: str, package: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise MissingPackageError(
            f"{purpose} needs {package} ({text.first_line(error)}). Run: pip install '{package}'"
        ) from None
