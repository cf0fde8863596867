"""A signal's handler may append and close, and Ctrl-C may come, between any two lines."""

import signal
import subprocess
import sys
import textwrap

import pytest

import trajstore
from tests.support import processes

# A trace function interrupts the n-th line that runs, just as a handler would: for each n in turn.
EVERY_LINE = """
import faulthandler, itertools, os, shutil, sys, threading, numpy as np, trajstore
from trajstore.errors import UsageError
os.fsync = lambda fd: None
folder, what, stride = sys.argv[1], sys.argv[2], int(sys.argv[3])
size = 300_000 if what == "read" else 200
def frame(i):
    return {"w": np.arange(size, dtype="f4") + i}

def interrupt(n, handler, work):
    lines = itertools.count()
    def trace(*_):
        if next(lines) == n:
            sys.settrace(None)
            handler()
        return trace
    sys.settrace(trace)
    try:
        work()
    except (KeyboardInterrupt, UsageError, SystemExit):
        pass
    sys.settrace(None)
    return next(lines) > n

for n in itertools.count(0, stride):
    faulthandler.dump_traceback_later(60, exit=True)
    run, closed = trajstore.Trajectory(path := f"{folder}/run.tar", "w"), []
    run.append(frame(0))
    def save_and_close():
        try:
            run.append(frame(9), "saved")
            closed.append("saved")
        except UsageError:  # it was closing
            pass
        run.close()
        shutil.copy(path, f"{folder}/at exit.tar")
        raise SystemExit
    def ctrl_c():
        raise KeyboardInterrupt
    def work():
        run.append(frame(1), "1")
        closed.append("1")
        if what == "read":
            run[0]["w"], run.frames
        run.close()
    if what == "append":
        def work():
            run.append(frame(1))
        if not interrupt(n, lambda: run.append(frame(2)), work):
            break
        assert sorted(f["w"][0] for f in run) == [0, 1, 2] and run.frames == list("012"), n
    elif what == "ctrl-c":
        if not interrupt(n, ctrl_c, work):
            break
        if not closed and "1" not in run:
            run.append(frame(1), "1")
        run.close()
        assert trajstore.Trajectory(path).frames == ["0", "1"], n
    else:
        if not interrupt(n, save_and_close, work):
            break
        assert {"0", *closed} <= set(trajstore.Trajectory(f"{folder}/at exit.tar").frames), n
    run.close()
    assert trajstore.verify(path).ok
print(n)
"""


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("what", ["close", "append", "ctrl-c", "read"])
def test_interruption_at_every_line(tmp_path, what, stride):
    stride *= 5 if what == "read" else 1
    assert int(processes.script(EVERY_LINE, tmp_path, what, stride).stdout) > 200


@pytest.mark.parametrize("name", ["run.tar", pytest.param("run.zip", marks=pytest.mark.full)])
def test_real_sigterm_while_appending(tmp_path, name):
    code = """
        import signal, sys, numpy as np, trajstore
        run = trajstore.Trajectory(sys.argv[1], "w")
        def pre_empted(*_):
            run.append({"w": np.ones(3)}, "last")
            run.close()
            sys.exit(7)
        signal.signal(signal.SIGTERM, pre_empted)
        while True:
            run.append({"w": np.zeros(3)})
            print(flush=True)
    """
    for lines in range(1, 60, 20):
        command, path = [sys.executable, "-c", textwrap.dedent(code)], tmp_path / name
        options = {"env": processes.environment(), "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, path], **options) as child:
            child.stdout.read(lines)
            child.send_signal(signal.SIGTERM)
            assert child.wait(60) == 7
        frames = trajstore.Trajectory(path).frames
        assert frames[-1] == "last" and len(frames) > lines
