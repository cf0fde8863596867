"""Relative paths that come from users and archives, and temporary ones."""

import os

from trajstore.errors import UsageError


def stays_inside(path: str) -> bool:
    """Whether it is a plain relative path, which no tool would unpack outside its folder."""
    steps = path.split("/")
    plain = path.isprintable() and "\\" not in path and len(path) < 4096
    return plain and all(step not in ("", ".", "..") and len(step.encode()) < 256 for step in steps)


def temporary_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".trajstore-{os.urandom(6).hex()}")


def bad_path(name: str, path: str) -> UsageError:
    return UsageError(
        f"{name}: expected a relative path for a record, such as 'notes/run.json', with no '..' "
        f"(and under 100 bytes in a keras_gtar .tar); found {path!r:.200}."
    )
