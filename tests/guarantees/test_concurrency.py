"""Any number of readers, one writer."""

import errno
import fcntl
import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, processes
from trajstore._storage.local import LocalFile
from trajstore.errors import LockedError, TrajstoreWarning

WRITER = """
import sys, numpy as np, trajstore
with trajstore.Trajectory(sys.argv[1], "a") as run:
    print("open", flush=True)
    for i in range(int(input())):
        run.append({"w": np.full(3000 + i % 2 * 200_000, i, "f4")})
        if i % 50 == 0:
            run.flush()
"""


def start_writer(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(
        [sys.executable, "-c", WRITER, path], env=processes.environment(), **pipes
    )
    assert child.stdout.readline() == "open\n"
    return child


def test_readers_race_a_writer(path):
    total = 3000 if faults.THOROUGH else 300

    def follow(reopen):
        run, seen = trajstore.Trajectory(path), [0]
        while seen[-1] < total and writer.poll() in (None, 0):
            run = trajstore.Trajectory(path) if reopen else run
            run.refresh()
            assert len(run) >= seen[-1]
            seen.append(len(run))
            if len(run):
                assert (run[-1]["w"] == len(run) - 1).all()
        return len(set(seen))

    with start_writer(path) as writer, ThreadPoolExecutor(2) as pool:
        print(total, file=writer.stdin, flush=True)
        assert min(pool.map(follow, [True, False])) > 3


def test_refresh_costs_only_what_was_added(path, monkeypatch):
    arrays.write(path, [{"w": np.array(i)} for i in range(500)])
    run, reads, read = trajstore.Trajectory(path), [], LocalFile.read
    assert len(run.frames) == 500
    arrays.write(path, [{"w": np.array(7)}], "a")
    monkeypatch.setattr(LocalFile, "read", lambda *a: reads.append(a[2]) or read(*a))
    assert len(run) == 500
    run.refresh()
    assert (run.frames[-1], run[-1]["w"]) == ("500", 7)
    assert len(reads) < 20 and sum(reads) < 20_000
    arrays.write(path, [{"w": np.array(1)}])
    run.refresh()
    assert run.frames == ["0"]


def test_readers_open_nothing_for_writing_even_after_a_crash(path, story, monkeypatch):
    path.write_bytes(story[:-2500])
    path.chmod(0o444)
    modes, real = [], os.open
    monkeypatch.setattr(os, "open", lambda *a: modes.append(a[1] & os.O_ACCMODE) or real(*a))
    assert faults.count_whole_frames(path) >= 4
    trajstore.verify(path)
    assert set(modes) == {os.O_RDONLY} and path.read_bytes() == story[:-2500]


def test_one_reader_in_many_threads(path):
    frames = arrays.write(path, arrays.drifting(40, shapes={"a": (5000,), "b": (300,)}))
    order = random.Random(0).choices(range(40), k=400)
    with trajstore.Trajectory(path) as run, ThreadPoolExecutor(8) as pool:
        for i, found in zip(
            order, pool.map(lambda i: dict(run[str(i)].items()), order), strict=True
        ):
            arrays.assert_same_frame(found, frames[i])


def test_reader_is_pickled_or_forked_into_a_worker(path):
    frames = arrays.write(path, arrays.drifting(5, shapes={"w": (400_000,)}))
    run = trajstore.Trajectory(path)
    run[2]["w"]
    whole, view, frame = pickle.loads(pickle.dumps((run, run[1::2], run[2])))
    assert (whole.frames, view.frames, frame) == (run.frames, ["1", "3"], run[2])
    arrays.assert_same_frame(frame, frames[2])
    processes.script(
        """
        import multiprocessing, sys, trajstore
        run = trajstore.Trajectory(sys.argv[1], "a")
        expected = [float(frame["w"].sum()) for frame in run]
        def total(i):
            try:
                run.append({"w": 1})
            except trajstore.TrajstoreError:
                return float(run[i]["w"].sum())
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(total, range(5)) == expected
            run.close()
            trajstore.Trajectory(sys.argv[1], "a").close()  # the workers hold no lock
        """,
        path,
    )


@pytest.mark.parametrize("mode", "awx")
@pytest.mark.parametrize("group", [None, "other"])
def test_second_writer_changes_no_byte_and_a_dead_one_leaves_no_lock(path, story, mode, group):
    with start_writer(path) as writer:
        with pytest.raises(FileExistsError if mode == "x" else LockedError, match=r"run\.tar"):
            trajstore.Trajectory(path, mode, group)
        assert path.read_bytes() == story
        writer.kill()
    faults.assert_appending_goes_on(path, 5)


def test_in_one_process_each_group_has_one_writer(path):
    with trajstore.Trajectory(path, "a", "a") as a, trajstore.Trajectory(path, "w", "b") as b:
        for mode, group in (("a", "a"), ("w", "b"), ("w", None)):
            with pytest.raises(LockedError):
                trajstore.Trajectory(path, mode, group)
        for frame in faults.FRAMES:
            a.append(frame)
            b.append(frame)
    for group in "ab":
        arrays.assert_holds(path, faults.FRAMES, group=group)


def test_file_system_without_locks_is_warned_of(path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(TrajstoreWarning, match="no locks"):
        arrays.write(path, faults.FRAMES)
    arrays.assert_holds(path, faults.FRAMES)
