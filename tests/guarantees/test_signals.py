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


# The framework is imported after the archive is opened, which is the harder order.
WATCH_IMPORTS = """
import importlib, sys, numpy as np, trajstore
run = trajstore.Trajectory(sys.argv[1], "w", tolerance=1e-3 if ".tar" in sys.argv[1] else None)
exec(sys.argv[2])
before = set(sys.modules)
for i in range(3):
    run.append(source, **options)
    run.flush()
run.close()
assert not (new := sorted(set(sys.modules) - before)), new
"""
ARRAYS = """
source = {"w": np.linspace(0, 1, 600_000), "t": np.array(["a"]), "b": b"b", "n": [1, 2]}
options = dict(metrics={"loss": np.float32(1)}, metadata={"a": np.ones(2)}, extras={"e": 1})
"""
KERAS = """
import keras
class Own(keras.layers.Dense):
    pass
source = keras.Sequential([keras.Input((2,)), Own(2), keras.layers.Dropout(0.1)])
source.compile("adam", "mse")
source.optimizer.build(source.trainable_variables)
options = {"state": ".tar" in sys.argv[1]}
"""
TORCH = "import torch; source, options = torch.nn.Linear(2, 2).to(torch.bfloat16), {}"
JAX = "import jax; source, options = {'w': jax.numpy.ones(3, 'bfloat16')}, {}"


@pytest.mark.parametrize(
    ("name", "setup", "backend"),
    [
        pytest.param("run.tar", ARRAYS, None, id="arrays"),
        pytest.param("run.tar", KERAS, "tensorflow", id="keras"),
        pytest.param("run.zip", KERAS, "tensorflow", id="zip", marks=pytest.mark.full),
        pytest.param("run.sqlite", KERAS, "tensorflow", id="sqlite", marks=pytest.mark.full),
        pytest.param("run.tar", TORCH, None, id="torch", marks=pytest.mark.full),
        pytest.param("run.tar", JAX, None, id="jax", marks=pytest.mark.full),
    ],
)
def test_nothing_is_imported_inside_append_flush_or_close(tmp_path, name, setup, backend):
    """A handler that appended during an import would find half a module."""
    processes.script(WATCH_IMPORTS, tmp_path / name, setup, keras=backend)


def test_handler_may_append_while_a_framework_is_being_imported(path):
    path.with_name("torch.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    code = """
        import signal, sys, trajstore
        with trajstore.Trajectory(sys.argv[1], "w") as run:
            signal.signal(signal.SIGTERM, lambda *_: run.append({"w": 1}, "pre-empted"))
            import torch
    """
    processes.script(code, path, cwd=path.parent)
    assert trajstore.Trajectory(path).frames == ["pre-empted"]
