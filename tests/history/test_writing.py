import gc
import os
import tarfile
import threading

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from trajstore import errors
from trajstore._formats.packed.writer import PackedGroupWriter
from trajstore._history import queue

ONE = {"w": np.ones(3)}


def test_modes(path):
    with pytest.raises(FileNotFoundError, match=r"run\.tar"):
        trajstore.Trajectory(path)
    arrays.write(path, [ONE], "x")
    with pytest.raises(FileExistsError, match="mode 'a'"):
        trajstore.Trajectory(path, "x")
    arrays.write(path, [ONE], "a")
    reader = trajstore.Trajectory(path)
    arrays.write(path, [ONE], "w")
    assert (len(reader), len(trajstore.Trajectory(path))) == (2, 1)
    arrays.assert_same_frame(reader[1], ONE)
    with pytest.raises(errors.UsageError, match="mode='a'"):
        reader.append(ONE)
    reader.close()  # on Windows, the old file may need a name for as long as it is open
    assert os.listdir(path.parent) == ["run.tar"]


def test_reading_without_a_group_takes_the_only_one_or_lists_them(path):
    arrays.write(path, [ONE], "a", group="run1")
    assert trajstore.Trajectory(path).group == "run1"
    arrays.write(path, [ONE, ONE], "a", group="run10")
    with pytest.raises(KeyError, match="'run1', 'run10'"):
        trajstore.Trajectory(path)
    with pytest.raises(KeyError, match=r"no group 'run'.*'run1', 'run10'"):
        trajstore.Trajectory(path, group="run")
    assert len(trajstore.Trajectory(path, group="run1")) == 1


def test_no_name_becomes_a_path(path):
    nasty = ["../../x", "/etc/x", "a\0b", "ü" * 300, "\ud800", "frames/0/weight"]
    for name in nasty:
        with trajstore.Trajectory(path, "a", group=name) as run:
            run.append({name: np.ones(2)}, name)
    for name in nasty:
        assert list(trajstore.Trajectory(path, group=name).at(name)) == [name]
    with tarfile.open(path) as archive:
        for member in archive.getnames():
            assert member.startswith("trajstore/") and member.isascii() and ".." not in member


def test_default_label_is_the_position_or_the_next_free_number(path):
    with trajstore.Trajectory(path, "w") as run:
        for label in (None, "2", None, None):
            run.append(ONE, label)
        assert run.frames == ["0", "2", "3", "4"]
        with pytest.raises(TypeError, match="pass '7'"):
            run.append(ONE, 7)
        run.save_weights(ONE, 0)
        assert len(run) == 4


def test_metrics_metadata_and_extras_come_back(path):
    metadata = {"note": "é", "rate": np.float32(0.5), "sizes": np.arange(2)}
    with trajstore.Trajectory(path, "w") as run:
        run.append(ONE, metrics={"loss": np.float32(2)}, metadata=metadata, extras={"w": [7, 8]})
        metadata["note"] = "changed"
        with pytest.raises(TypeError, match=r"'loss'.*extras"):
            run.append(ONE, metrics={"loss": np.ones(2)})
        with pytest.raises(TypeError, match="JSON"):
            run.append(ONE, metadata={"a": object()})
    (frame,) = trajstore.Trajectory(path)
    assert frame.metrics == {"loss": 2.0}
    assert frame.metadata == {"note": "é", "rate": 0.5, "sizes": [0, 1]}
    assert (frame.extras["w"].tolist(), frame["w"].tolist()) == ([7, 8], [1, 1, 1])


def test_tag_works_as_a_label_and_can_move(path):
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(3):
            run.append(ONE)
        run.tag("good", 0)
        run.tag("good", "1")
        with pytest.raises(ValueError, match="label"):
            run.tag("2", 0)
        with pytest.raises(ValueError, match="taken"):
            run.append(ONE, "good")
    assert trajstore.Trajectory(path).at("good").label == "1"


def test_append_returns_before_writing_until_the_queue_is_full(path, monkeypatch):
    gate, write = threading.Event(), PackedGroupWriter.write_frame
    monkeypatch.setattr(PackedGroupWriter, "write_frame", lambda *a: gate.wait(60) and write(*a))
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(queue.MOST_FRAMES):
            run.append(ONE)
        one_more = threading.Thread(target=run.append, args=(ONE,))
        one_more.start()
        one_more.join(0.2)
        assert one_more.is_alive()
        gate.set()
        one_more.join()
        assert run.frames == [str(i) for i in range(queue.MOST_FRAMES + 1)]


def test_background_failure_is_raised_by_the_next_call(path, monkeypatch):
    with trajstore.Trajectory(path, "w") as run:
        with monkeypatch.context() as patch:
            patch.setattr(PackedGroupWriter, "write_frame", lambda *_: 1 / 0)
            run.append(ONE, "lost")
            run._run.writer._queue.drain()
        with pytest.raises(errors.StorageError, match="frame 'lost': ZeroDivisionError"):
            run.append(ONE, "next")
        run.append(ONE, "lost")
    assert trajstore.Trajectory(path).frames == ["lost"]


@pytest.mark.parametrize("ending", ["pass", "raise ValueError", "sys.exit(3)", "del run"])
def test_frames_survive_a_script_that_never_closes(path, ending):
    code = f"""
        import sys, trajstore
        from tests.support import arrays
        run = trajstore.Trajectory(sys.argv[1], "w")
        for frame in arrays.drifting(6, shapes={{"w": (300_000,)}}):
            run.append(frame)
        {ending}
    """
    assert "trajstore" not in processes.script(code, path, check=False).stderr
    arrays.assert_holds(path, arrays.drifting(6, shapes={"w": (300_000,)}))
    with tarfile.open(path) as archive:
        assert archive.getnames()[-1].endswith("parity.u8.uni")


def test_dropped_writer_gives_up_the_file(path):
    trajstore.Trajectory(path, "a").append(ONE)
    gc.collect()
    arrays.write(path, [ONE], "a")
    assert trajstore.Trajectory(path).frames == ["0", "1"]


def test_closed_archive_says_so(path):
    arrays.write(path, [ONE])
    with trajstore.Trajectory(path, "a") as writer, trajstore.Trajectory(path) as reader:
        frame = reader[0]
    assert frame.label == "0"
    for use in (lambda: frame["w"], lambda: len(reader), lambda: writer.append(ONE), writer.flush):
        with pytest.raises(errors.UsageError, match="closed"):
            use()
    writer.close()


def test_each_group_has_its_own_metadata_until_it_starts_anew(path):
    for name in "ab":
        with trajstore.Trajectory(path, "a", name) as run:
            run.append({"w": 1})
            run.update_metadata({"fold": name}, group=True)
    with trajstore.Trajectory(path, "w", "b") as run:
        assert run.group_metadata == run.metadata == {}
    assert trajstore.Trajectory(path, group="a").group_metadata == {"fold": "a"}
