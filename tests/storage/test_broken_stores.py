"""Uploads that break off, lost segments, and writers that wake after a takeover."""

import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from tests.support.stores import Store
from trajstore._storage import connections, leases

FRAMES = arrays.drifting(6, shapes={"w": (400, 250)})


def write(url, **options):
    with trajstore.Trajectory(url, "w", **options) as run:
        for frame in FRAMES:
            run.append(frame), run.flush()


@pytest.mark.parametrize("arrives", [0, 100, 100_000])
def test_an_upload_that_breaks_off_is_sent_again(monkeypatch, arrives):
    monkeypatch.setattr(connections, "RETRY_SECONDS", (0,))
    whole, broken = Store.pipe_file, set()

    def breaking(store, path, data, **options):
        if len(data) <= arrives or path in broken or "/0000" not in path:
            return whole(store, path, data, **options)
        broken.add(path), whole(store, path, data[:arrives], **options)
        raise ConnectionResetError

    monkeypatch.setattr(Store, "pipe_file", breaking)
    write(url := Store.fresh())
    assert len(broken) >= len(FRAMES) and trajstore.verify(url).ok
    arrays.assert_holds(url, FRAMES)


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_bad_segment_costs_verify_few_more_requests(fault):
    def requests():
        Store.requests.clear()
        return trajstore.verify(url), len(Store.requests)

    write(url := Store.fresh())
    _, sound = requests()
    name = sorted(one for one in Store.store if one[-9:].isdigit())[2]
    data = Store.store.pop(name).getvalue()
    if fault == "damaged":
        Store().pipe_file(name, data[:9000] + bytes(4000) + data[13_000:])
    report, count = requests()
    assert report.damage and count < 4 * sound
    assert all(one.mendable for one in report.damage) == (fault == "damaged")


SLEEPER = """
    import os, signal, sys, numpy as np, trajstore
    from trajstore._storage import files, leases
    url, when, keep = sys.argv[1:]
    leases.BEAT_SECONDS, publish = 0.2, files.publish

    def sleep():
        os.kill(os.getpid(), signal.SIGSTOP)

    def publish_unchecked(*arguments, **options):
        leases.fences._checks.clear()  # as if it had been stopped just after the check
        sleep(), publish(*arguments, **options)

    source = {"w": np.zeros(8), "m": trajstore.State(np.zeros(8))}
    options = {"keep": trajstore.Keep(last=int(keep))} if int(keep) else {}
    with trajstore.Recorder(url, source, policy=lambda n, _: n in (5, 7), **options) as recorder:
        for epoch in recorder.range(7):
            if epoch == 6:
                trajstore.Trajectory(url).close()  # which waits for the writer
                files.publish = publish if when == "between frames" else publish_unchecked
                when == "between frames" and sleep()
            source["w"] += 1
            recorder.log()
"""


@pytest.mark.parametrize(
    ("when", "keep"), [("between frames", 0), ("between frames", 2), ("while publishing", 0)]
)
def test_a_writer_that_wakes_after_a_takeover_winds_nothing_back(path, monkeypatch, when, keep):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.2)

    def train(epochs):
        source = {"w": np.zeros(8), "m": trajstore.State(np.zeros(8))}
        with trajstore.Recorder(path.as_uri(), source, resume=True, period=50) as recorder:
            start = recorder.range(999)[0]
            for _ in recorder.range(epochs):
                source["w"] += 1
                recorder.log()
        return start, source["w"][0]

    def contents():
        return {one: one.read_bytes() for one in path.parent.rglob("*") if one.is_file()}

    command = [sys.executable, "-c", textwrap.dedent(SLEEPER), path.as_uri(), when, str(keep)]
    with subprocess.Popen(command, env=processes.environment(), stderr=subprocess.PIPE) as sleeper:
        try:
            os.waitid(os.P_PID, sleeper.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert train(100) == (5, 100)
            before = contents()
        finally:
            sleeper.send_signal(signal.SIGCONT)
        assert b"taken this archive over" in sleeper.communicate()[1] or when != "between frames"
    assert when != "between frames" or contents() == before
    assert train(150) == (100, 150)
    assert len([one for one in path.parent.glob("*.state-*") if one.is_file()]) == 1
