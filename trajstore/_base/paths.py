"""Relative paths that come from users and archives."""

from trajstore.errors import UsageError


def stays_inside(path: str) -> bool:
    """Whether it is a plain relative path, which no tool would unpack outside its folder."""
    steps = path.split("/")
    plain = path.isprintable() and "\\" not in path and len(path) < 4096
    return plain and all(step not in ("", ".", "..") and len(step.encode()) < 256 for step in steps)


def bad_path(name: str, path: str) -> UsageError:
    return UsageError(
        f"{name}: expected a relative path for a record, such as 'notes/run.json', with no '..' "
        f"(and under 100 bytes in a keras_gtar .tar); found {path!r:.200}."
    )
