"""How many threads a process takes."""

import os

import pytest

from trajstore._base import cores

QUOTAS = {
    "none": {"job/cpu.max": "max 100000"},
    "version 2": {"job/cpu.max": "max 100000", "cpu.max": "1550000 100000"},
    "version 1": {
        "cpu,cpuacct/job/cpu.cfs_quota_us": "1550000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize(
    ("quota", "own", "environment", "expected"),
    [
        ("none", 64, {}, 64),
        ("none", 64, {"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1"}, 8),
        ("none", 64, {"SLURM_STEP_TASKS_PER_NODE": "4(x16)"}, 16),
        ("none", 8, {"LOCAL_WORLD_SIZE": "8"}, 8),  # pinned to its share already
        ("none", 64, {"LOCAL_WORLD_SIZE": "200"}, 1),
        ("version 2", 64, {}, 16),
        ("version 1", 64, {"LOCAL_WORLD_SIZE": "8"}, 2),
    ],
)
def test_a_rank_takes_its_share_within_the_cgroup(
    tmp_path, monkeypatch, quota, own, environment, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in QUOTAS[quota].items()}
    files["proc/self/cgroup"] = "3:cpu,cpuacct:/job\n" if quota == "version 1" else "0::/job\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "getppid", lambda: 1)  # it may be 0 on Windows
    monkeypatch.setattr(cores, "_cores_of", lambda process: set(range(64 if process else own)))
    assert cores.share(tmp_path) == expected
