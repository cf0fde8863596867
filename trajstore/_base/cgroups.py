"""The folders in which Linux keeps the limits of this process."""

import functools
from pathlib import Path


@functools.cache  # every frame asks, and a process stays in its cgroups
def folders(root: Path, controller: str) -> list[Path]:
    """List the cgroups that may limit a controller such as "memory", of either version."""
    try:
        lines = (root / "proc/self/cgroup").read_bytes().decode(errors="replace").splitlines()
    except OSError:
        return []
    return [
        folder
        for _, controllers, path in (line.split(":", 2) for line in lines)
        if not controllers or controller in controllers.split(",")
        for level in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents)
        if (folder := root / "sys/fs/cgroup" / controllers / level).is_dir()
    ]
