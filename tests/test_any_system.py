"""What leans on the operating system. test_windows.py runs these on Windows too."""

import contextlib
import csv
import gc
import io
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from trajstore import errors
from trajstore._base import system
from trajstore._cli import main
from trajstore._history.state_files.reading import StateFiles
from trajstore._storage import local
from trajstore._storage.location import file_name

FRAMES = arrays.drifting(6)
LEGACY = processes.ROOT / "tests/legacy"
# Appends a frame for each line that it is sent.
WRITER = """
import sys, trajstore
from tests.support import arrays
run = trajstore.Trajectory(sys.argv[1], "a")
for frame, _ in zip(arrays.drifting(6), sys.stdin):
    run.append(frame)
    run.flush()
    print(flush=True)
"""


@contextlib.contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=processes.environment(), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def append_one(writer):
    writer.stdin.write(b"\n")
    writer.stdin.flush()
    assert writer.stdout.readline(), writer.stderr.read()


def test_another_process_is_read_live_and_keeps_writers_out_until_it_is_killed(path, tmp_path):
    arrays.write(tmp_path / "other.tar", FRAMES[:1])
    with started("-c", WRITER, path) as writer:
        append_one(writer)
        with trajstore.Trajectory(path) as reader:
            append_one(writer)
            reader.refresh()
            arrays.assert_same_frame(reader[1], FRAMES[1])
        for mode in "aw":
            with pytest.raises(errors.LockedError):
                trajstore.Trajectory(path, mode)
        with pytest.raises(errors.LockedError):
            trajstore.convert(tmp_path / "other.tar", path, force=True)
        shutil.copyfile(path, tmp_path / "copy.tar")  # other programs can read all of it too
        arrays.assert_holds(tmp_path / "copy.tar", FRAMES[:2])
        append_one(writer)
    arrays.write(path, FRAMES[3:], "a")
    arrays.assert_holds(path, FRAMES)
    assert trajstore.verify(path).ok


def test_writer_is_read_live_in_its_own_process(path):
    with trajstore.Trajectory(path, "x") as run:
        for count, frame in enumerate(FRAMES, 1):
            run.append(frame)
            arrays.assert_holds(path, FRAMES[:count])


@pytest.mark.parametrize("tool", [None, trajstore.convert, trajstore.recover])
def test_reader_outlives_a_replacement(path, tmp_path, tool):
    arrays.write(path, FRAMES[:3])
    arrays.write(tmp_path / "new.tar", FRAMES[3:])
    with trajstore.Trajectory(path) as reader:
        tool(tmp_path / "new.tar", path, force=True) if tool else arrays.write(path, FRAMES[3:])
        arrays.assert_holds(path, FRAMES[3:])
        arrays.assert_same_frame(reader[2], FRAMES[2])
        reader.refresh()
        arrays.assert_same_frame(reader[2], FRAMES[5])
    gc.collect()  # on Windows, the old file may stay for as long as a frame of it does
    assert sorted(os.listdir(tmp_path)) == ["new.tar", "run.tar"]


@pytest.mark.parametrize("fate", ["replaced", "moved", "deleted"])
def test_writer_notices_that_its_file_is_gone(path, tmp_path, fate):
    run = trajstore.Trajectory(path, "w")
    run.append(FRAMES[0])
    run.flush()
    if fate == "deleted":
        system.remove(str(path))
    else:
        path.rename(tmp_path / "old.tar")
    if fate == "replaced":
        arrays.write(path, FRAMES[3:])
    with pytest.raises(errors.StorageError, match="replaced, moved or deleted"), run:
        run.append(FRAMES[1])
    (rescued,) = tmp_path.glob("run.rescued-*.tar")
    arrays.assert_holds(rescued, FRAMES[:2])


def test_state_files_are_pruned_while_one_is_open(path, tmp_path):
    states = []
    with trajstore.Recorder(path, FRAMES[0]) as recorder:
        for frame in FRAMES[1:4]:
            with trajstore.Trajectory(path) as run:
                files, last = StateFiles(run._history), run[-1]._stored.info.id
                assert files.frame_ids() == {last}
                states.append(files.read(last))
            recorder.log(source=frame)
    arrays.assert_same_frame(states[0], FRAMES[0])
    for state in states:
        state.origin.archive.close()
    assert len(os.listdir(tmp_path)) == 2


def test_damage_is_found_and_recovered_from(path, tmp_path):
    arrays.write(path, FRAMES)
    data = bytearray(path.read_bytes())
    data[3000] ^= 1
    path.write_bytes(data)
    assert main(["verify", str(path)]) == 1
    assert trajstore.recover(path, tmp_path / "out.tar").frames == len(FRAMES)
    arrays.assert_holds(tmp_path / "out.tar", FRAMES)


def test_folder_has_one_writer_and_keeps_no_trace_of_it(tmp_path):
    with contextlib.closing(local.lock_directory(str(tmp_path), "folder")) as lock:
        for _ in range(2):
            with pytest.raises(errors.LockedError):
                local.lock_directory(str(tmp_path), "folder")
        assert lock.is_at(str(tmp_path))
    local.lock_directory(str(tmp_path), "folder").close()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["dense.tar", "dense.zip", "dense.sqlite", "dense_dir"])
def test_keras_gtar_archives_are_read_and_converted(name, path, tmp_path):
    source = tmp_path / f"größe #1 {name}"
    (shutil.copytree if name == "dense_dir" else shutil.copyfile)(LEGACY / name, source)
    trajstore.convert(source, path)
    for archive in (source, path):
        with np.load(LEGACY / f"{name}.npz") as truth, trajstore.Trajectory(archive) as run:
            assert run.frames == truth["labels"].tolist()
            for label in run.frames:
                expected = [truth[f"w/{label}/{k}"] for k in range(len(run.at(label)))]
                arrays.assert_same_list(run.get_weights(label), expected)


def test_checkpoints_go_out_and_come_back(path, tmp_path):
    arrays.write(path, FRAMES[:2])
    with trajstore.Trajectory(path) as run:
        for frame in run:
            (folder := tmp_path / f"epoch{frame.label}").mkdir()
            for force in (False, True):
                trajstore.export(frame, folder / "model.npz", force=force)
    out = tmp_path / "back.tar"
    assert main(["import", str(tmp_path / "epoch*" / "model.npz"), str(out)]) == 0
    arrays.assert_holds(out, FRAMES[:2])


def test_command_takes_any_name_and_prints_any_text(tmp_path):
    (folder := tmp_path / "données @ 実験").mkdir()
    with trajstore.Trajectory(path := folder / "run.tar", "w", "折1") as run:
        run.append(FRAMES[0], "é→", metrics={"損失": 1})
        run.append(FRAMES[1], "b", metrics={"損失": 2})
    assert main(["diff", f"{path}::折1@é→", f"{path}::折1@min:損失"]) == 0
    with started("-m", "trajstore", "log", f"{path}::折1", "--csv") as command:
        printed = command.communicate()[0].decode()
    assert printed.count(os.linesep) == 3 and printed.count("\r") <= 3
    rows = csv.DictReader(io.StringIO(printed, newline=""))
    assert [(row["label"], float(row["損失"])) for row in rows] == [("é→", 1), ("b", 2)]


def test_command_is_silent_when_its_reader_leaves(path):
    arrays.write(path, FRAMES)
    with started("-m", "trajstore", "log", path) as command:
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 0)


def test_final_separator_asks_for_a_folder(tmp_path):
    assert file_name(f"{tmp_path}{os.sep}") == f"{tmp_path}/"


def test_offsets_beyond_32_bits(path):
    far = (5 << 30) + 7
    with contextlib.closing(local.create(str(path), "far", [b"near"], replace=False)) as file:
        file.write(far, b"far away")
        file.truncate(far + 3)
        assert (file.size(), file.read(far, 9), file.read(0, 8)) == (
            far + 3,
            b"far",
            b"near\0\0\0\0",
        )
        with pytest.raises(errors.StorageError):
            file.read(-1, 1)
        file.truncate(0)
