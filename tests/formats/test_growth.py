"""Ten times as much costs ten times as much. Bytes read and written stand for time here."""

import os
import random

import pytest

import trajstore
from trajstore._storage.local import LocalFile


@pytest.fixture
def reads(monkeypatch):
    sizes, read = [], LocalFile.read
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(LocalFile, "read", lambda *a: sizes.append(a[2]) or read(*a))
    return sizes


@pytest.mark.parametrize("kind", ["group", "branch", "frame"])
def test_each_sitting_costs_the_same(path, reads, kind):
    costs = []
    for i in range(400):
        group, parent = None if kind == "frame" else f"g{i}", None
        if kind == "branch" and i:
            parent = trajstore.Trajectory(path, group=f"g{i - 1}")[0]
        with trajstore.Trajectory(path, "a", group, parent=parent, parity=False) as run:
            run.append({"w": i})
            run.tag("latest")
            run.update_metadata({"i": i})
        costs.append((sum(reads), path.stat().st_size))
    early, late = ([b - a for a, b in zip(costs[i], costs[i + 39], strict=True)] for i in (40, 360))
    assert late[0] < 1.4 * early[0] and late[1] < 1.4 * early[1]
    assert trajstore.Trajectory(path, group=group and "g7")["latest"]["w"] == (7 if group else 399)


@pytest.mark.parametrize("numbered", [True, False])
def test_finding_a_label_reads_a_few_pages(path, reads, numbered):
    rng = random.Random(0)
    labels = [str(i) if numbered else rng.randbytes(4).hex() for i in range(4000)]
    with trajstore.Trajectory(path, "w") as run:
        for label in labels:
            run.append({}, label)
    for position in rng.sample(range(4000), 20):
        reads.clear()
        with trajstore.Trajectory(path) as run:
            assert run.at(labels[position]).index == position and "other" not in run
        assert len(reads) < 20 and sum(reads) < 25_000
