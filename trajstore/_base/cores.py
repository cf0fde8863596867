"""How many cores this process may keep busy."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path

from trajstore._base import cgroups

# In which launchers say how many ranks this machine has: torchrun's, DeepSpeed's, Open MPI's,
# MPICH's and Slurm's. The first that is set counts, since one launcher may start another.
_RANKS_HERE = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
_ranks_met_here = 1


def note_ranks_here(count: int) -> None:
    """Note how many ranks were met on this machine, which not every launcher says."""
    global _ranks_met_here
    _ranks_met_here = max(_ranks_met_here, count)


def share(root: Path = Path("/")) -> int:
    """Return this rank's share of the cores, within its affinity and its cgroups' quotas."""
    own, ranks = _cores_of(0), max(_ranks_by_launcher(), _ranks_met_here)
    # A launcher that pins each rank to cores of its own has divided them already.
    for_all = own | _cores_of(os.getppid()) if ranks > 1 else own
    return max(min(len(own), math.ceil(min(len(for_all), _quota(root)) / ranks)), 1)


def _cores_of(process: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return set(os.sched_getaffinity(process))
    except OSError:  # the parent has just ended
        return set()


def _ranks_by_launcher() -> int:
    values = filter(None, map(os.environ.get, _RANKS_HERE))
    number = re.match("[0-9]+", next(values, ""))  # Slurm's may read "8(x4)"
    return int(number[0]) if number else 1


@functools.cache
def _quota(root: Path) -> float:
    """Return how many cores' time the tightest cgroup allows."""
    quotas = [math.inf]
    for folder in cgroups.folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # the other version's, or "max"
                words = b" ".join((folder / name).read_bytes() for name in names).split()
                allowed, period = map(int, words)
                quotas.append(allowed / period if allowed > 0 else math.inf)
    return min(quotas)
