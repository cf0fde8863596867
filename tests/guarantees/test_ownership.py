"""A writer notices when the file is no longer its own, and no frame is lost."""

import errno
import fcntl
import os
import shutil

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, processes, training
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore.errors import StorageError, TrajstoreWarning

FRAMES = faults.FRAMES
OTHER_NODE = """
import fcntl, sys
fcntl.flock = lambda *_: None  # as on a mount whose locks do not leave the machine
from tests.support import arrays, faults
arrays.write(sys.argv[1], faults.FRAMES[4:], "a")
"""


def rescued(path):
    (found,) = path.parent.glob("run.rescued-*.tar")
    assert trajstore.verify(found).ok
    return found


def replace(path):
    os.replace(shutil.copy(path, path.with_name("copy")), path)


@pytest.mark.parametrize("more", [0, 2])
@pytest.mark.parametrize("how", ["replaced", "deleted", "renamed", "another node"])
def test_frames_of_both_writers_survive(path, how, more):
    run = trajstore.Trajectory(path, "w")
    run.append(FRAMES[0])
    run.flush()
    {
        "replaced": lambda: replace(path),
        "deleted": path.unlink,
        "renamed": lambda: path.rename(path.with_name("moved.tar")),
        "another node": lambda: processes.script(OTHER_NODE, path),
    }[how]()
    theirs = path.read_bytes() if path.exists() else None
    for frame in FRAMES[1 : 1 + more]:
        with pytest.raises(StorageError, match=r"run\.tar: .* are in .*run\.rescued"):
            run.append(frame)
            run.flush()
    with pytest.raises(StorageError, match="No frame is lost"):
        run.close()
    arrays.assert_holds(rescued(path), FRAMES[: 1 + more])
    assert theirs == (path.read_bytes() if path.exists() else None)
    if how == "another node":
        arrays.assert_holds(path, [FRAMES[0], *FRAMES[4:]])


def test_another_node_that_appends_in_the_middle_of_a_frame(path, monkeypatch):
    frames, finish = arrays.drifting(2, shapes={"big": (200_000,)}), Commit.finish

    def interrupted(*arguments, **fields):
        monkeypatch.undo()
        processes.script(OTHER_NODE, path)
        return finish(*arguments, **fields)

    with (
        pytest.raises(StorageError, match="another writer"),
        trajstore.Trajectory(path, "w") as run,
    ):
        run.append(frames[0])
        run.flush()
        monkeypatch.setattr(Commit, "finish", interrupted)
        run.append(frames[1])
    arrays.assert_holds(rescued(path), frames)
    arrays.assert_holds(path, [frames[0], *FRAMES[4:]])


def test_file_that_was_overwritten_in_place_is_left_alone(path):
    arrays.write(other := path.with_name("other.tar"), FRAMES)
    with pytest.raises(StorageError, match="overwrote"), trajstore.Trajectory(path, "w") as run:
        run.append(FRAMES[0])
        run.flush()
        shutil.copyfile(other, path)
        run.append(FRAMES[1])
    assert path.read_bytes() == other.read_bytes()


def test_fit_that_only_warns_goes_on_in_the_copy(path, keras):
    swap = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n == 1 and replace(path))
    with pytest.warns(TrajstoreWarning, match="replaced"):
        seen = training.fit(
            training.small_model(keras), swap, trajstore.Logger(path, on_error="warn")
        )
    arrays.assert_same_list(trajstore.Trajectory(rescued(path)).get_weights("3"), seen[-1])


def test_writing_under_smbs_locking_rules(tmp_path, path, monkeypatch):
    """There a lock is mandatory: no other descriptor of the file may read or write."""
    held, flock, close = {}, fcntl.flock, os.close

    def lock(fd, operation):
        flock(fd, operation)
        held[fd] = os.fstat(fd).st_ino

    def guarded(call):
        def checked(fd, *arguments):
            if fd not in held and os.fstat(fd).st_ino in held.values():
                raise OSError(errno.EACCES, "Permission denied")
            return call(fd, *arguments)

        return checked

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(os, "close", lambda fd: (held.pop(fd, None), close(fd))[1])
    for name in ("pread", "pwrite"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    for count in (2, 4):
        with trajstore.Trajectory(path, "a") as run:
            for frame in FRAMES[len(run) : count]:
                run.append(frame)
            arrays.assert_holds(path, FRAMES[:count])
    np.savez(tmp_path / "epoch_1.npz", w=np.ones(3))
    assert trajstore.import_checkpoints(tmp_path / "epoch_1.npz", path, group="i").added == ["1"]
    assert trajstore.convert(path, tmp_path / "out.tar").frames == 5
    arrays.write(path, FRAMES[:1])
    assert trajstore.verify(path).ok


def test_rescued_copy_is_as_private_as_the_archive(path):
    run = trajstore.Trajectory(path, "w")
    path.chmod(0o600)
    path.unlink()
    run.append(FRAMES[0])
    with pytest.raises(StorageError, match="No frame is lost"):
        run.close()
    assert rescued(path).stat().st_mode & 0o777 == 0o600
