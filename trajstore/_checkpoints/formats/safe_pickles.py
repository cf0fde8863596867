"""Plain data that `torch.load(weights_only=True)` refuses unless it is told of it."""

import argparse
import pathlib
import types
from typing import Any

import numpy as np


def plain_classes() -> list[Any]:
    """List harmless classes for `torch.serialization.safe_globals`.

    None of them runs code or holds arbitrary objects.
    """
    makers: list[Any] = [np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]]
    found = [np.ndarray, np.dtype, argparse.Namespace, types.SimpleNamespace]
    found += [
        getattr(np.dtypes, name)
        for name in np.dtypes.__all__
        if not name.startswith(("Object", "Void"))
    ]
    # Under the names that other versions and systems write, too.
    named = [
        (one, f"numpy.{core}.multiarray.{one.__name__}")
        for one in makers
        for core in ("core", "_core")
    ]
    own = type(pathlib.Path())
    for module in ("pathlib", "pathlib._local"):
        for pure in (pathlib.PurePosixPath, pathlib.PureWindowsPath):
            concrete = own if issubclass(own, pure) else pure
            named += [
                (pure, f"{module}.{pure.__name__}"),
                (concrete, f"{module}.{pure.__name__[4:]}"),
            ]
    return [*found, *named]
