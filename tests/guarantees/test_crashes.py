"""A frame is whole or absent."""

import os
import random
import signal
import subprocess
import sys
import tarfile
import textwrap
import time

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, processes
from trajstore._formats.packed.log.commits import FIRST_END
from trajstore._history import queue
from trajstore._storage.local import LockedFile

SECTOR = 512


@pytest.mark.full
def test_cut_at_every_byte(path, no_sync):
    faults.write_story(path)
    story = path.read_bytes()
    with tarfile.open(path) as archive:
        ends = [m.offset_data + m.size for m in archive if m.name.endswith("tensors.u8.uni")]
    for size in range(len(story), 0, -1):
        os.truncate(path, size)
        if size < FIRST_END:  # no crash leaves this: a new archive appears whole
            with pytest.raises(trajstore.TrajstoreError):
                trajstore.Trajectory(path)
            continue
        count = faults.count_whole_frames(path)
        assert count == sum(end <= size for end in ends)
        if faults.THOROUGH or size % 97 == 0 or size % SECTOR == 0:
            faults.assert_appending_goes_on(path, count)
            path.write_bytes(story[:size])


def record_disk(monkeypatch):
    """The list that each write, truncate and sync is then added to."""
    events = []
    for name in ("write", "truncate", "sync"):
        real = getattr(LockedFile, name)

        def recorded(file, *arguments, name=name, real=real):
            real(file, *arguments)
            events.append((name, *arguments))

        monkeypatch.setattr(LockedFile, name, recorded)
    return events


def after_power_cut(start, events, rng):
    """The file, if any of the sectors and size changes since the last sync never reached it."""
    last_sync = max((i for i, event in enumerate(events) if event[0] == "sync"), default=-1)
    disk, odds = bytearray(start), rng.choice([0.5, 0.9, 0.97])
    for i, (name, *arguments) in enumerate(events):
        lands = (lambda: True) if i < last_sync else (lambda: rng.random() < odds)
        if name == "truncate" and lands():
            disk = disk[: arguments[0]].ljust(arguments[0], b"\0")
        elif name == "write":
            offset, data = arguments
            for at in range(offset, offset + len(data), SECTOR):
                piece = data[at - offset :][:SECTOR]
                if lands():
                    disk = disk.ljust(at, b"\0")
                    disk[at : at + len(piece)] = piece
                elif rng.random() < 0.5:  # the size grew, but the data is lost
                    disk = disk.ljust(at + len(piece), b"\0")
    return disk


@pytest.mark.filterwarnings("ignore:.*torn by a power cut")
@pytest.mark.parametrize("parity", [True, False])
def test_power_cut_at_every_step(path, monkeypatch, no_sync, parity):
    trajstore.Trajectory(path, "w").close()
    start, promises, rng = path.read_bytes(), {}, random.Random(0)
    with monkeypatch.context() as patch:
        events = record_disk(patch)
        faults.write_story(path, lambda count: promises.update({len(events): count}), parity)
    counts = set()
    for step in range(len(events) + 1):
        promised = max(count for at, count in promises.items() if at <= step)
        for _ in range(200 if faults.THOROUGH else 12):
            path.write_bytes(after_power_cut(start, events[:step], rng))
            count = faults.count_whole_frames(path)
            assert count >= promised
            counts.add(count)
            faults.assert_appending_goes_on(path, count)
    assert counts == set(range(6))


@pytest.mark.filterwarnings("ignore:.*torn by a power cut")
def test_second_power_cut_cannot_bring_a_torn_tail_back(path, story, monkeypatch):
    with tarfile.open(path) as archive:
        *_, third, _, _, seal = archive
    torn = bytearray(story[: seal.offset])
    torn[third.offset_data : third.offset_data + SECTOR] = bytes(SECTOR)
    path.write_bytes(torn)
    other, rng = {**faults.FRAMES[2], "b": np.zeros(2, "f4")}, random.Random(0)
    events = record_disk(monkeypatch)
    arrays.write(path, [other], "a", keyframe_interval=3)
    for step in range(len(events)):
        for _ in range(20):
            path.write_bytes(after_power_cut(torn, events[:step], rng))
            with trajstore.Trajectory(path) as run:
                assert run.frames in (["0", "1"], ["0", "1", "2"])


def kill_at_random(code, path, rng, longest):
    """Runs the script until it has printed a line and a moment more. Returns its last number."""
    command = [sys.executable, "-c", textwrap.dedent(code), str(path)]
    with subprocess.Popen(command, env=processes.environment(), stdout=subprocess.PIPE) as child:
        first = child.stdout.readline()
        time.sleep(rng.uniform(0, longest))
        child.kill()
        lines = (first + child.stdout.read()).split()
    assert child.returncode == -signal.SIGKILL
    return int(lines[-1])


def test_killed_writer_loses_at_most_its_queue(path):
    code = """
        import os, sys, numpy as np, trajstore
        run = trajstore.Trajectory(sys.argv[1], "a")
        base = np.random.default_rng(0).normal(size=30_000).astype("f4")
        for i in range(len(run), 10**6):
            run.append({"w": base + np.float32(i / 1000)})
            if i % 20 == 0:
                run.flush()
            os.write(1, b"%d\\n" % (i + 1))
    """
    rng, base = random.Random(0), np.random.default_rng(0).normal(size=30_000).astype("f4")
    for _ in range(100 if faults.THOROUGH else 10):
        appended = kill_at_random(code, path, rng, 0.1)
        with trajstore.Trajectory(path) as run:
            assert len(run) >= max(appended - queue.MOST_FRAMES, (appended - 1) // 20 * 20 + 1)
    count = len(trajstore.Trajectory(path))
    arrays.assert_holds(path, ({"w": base + np.float32(i / 1000)} for i in range(count)))
    assert trajstore.verify(path).ok
    assert subprocess.run(["tar", "tf", path], capture_output=True).returncode == 0


@pytest.mark.full
def test_killed_fit_is_continued_to_the_same_weights(path, keras):
    from tests.support import training

    code = """
        import os, sys, keras, trajstore
        from tests.support.training import fit, small_model
        keras.utils.set_random_seed(0)
        model = small_model(keras, "sgd")
        if os.path.exists(sys.argv[1]) and len(run := trajstore.Trajectory(sys.argv[1])):
            run.restore(model)
        tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, _: os.write(1, b"%d\\n" % e))
        fit(model, trajstore.Logger(sys.argv[1]), tell, epochs=10**6)
    """
    rng = random.Random(0)
    for _ in range(10 if faults.THOROUGH else 2):
        kill_at_random(code, path, rng, 0.5)
    with trajstore.Trajectory(path) as run:
        assert run.frames == [str(i) for i in range(len(run))] and len(run.fits) > 1
        truth = training.fit(training.small_model(keras, "sgd"), epochs=len(run) - 1)
        for frame, weights in zip(run[1:], truth, strict=True):
            arrays.assert_same_list(run.get_weights(frame), weights)
