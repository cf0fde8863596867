"""Damage is never taken for the end, and a writer destroys nothing that might be data."""

import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes
from trajstore._formats.packed.log import appender
from trajstore.errors import DamageError, TrajstoreWarning

pytestmark = pytest.mark.usefixtures("no_sync")
FRAMES = [{"w": np.full(4, i, "f4")} for i in range(12)]


def killed(path, count):
    """Returns the bytes of an archive that was never flushed, and its frames' members."""
    with trajstore.Trajectory(path.with_name("live.tar"), "w") as run:
        for frame in FRAMES[:count]:
            run.append(frame)
        len(run)
        shutil.copy(run.filename, path)
    with tarfile.open(path) as archive:
        return bytearray(path.read_bytes()), [m for m in archive if "tensors" in m.name]


@pytest.mark.parametrize("synced", [True, False])
def test_one_bad_byte_after_a_kill_costs_one_frame(path, monkeypatch, synced):
    monkeypatch.setattr(appender, "_SYNC_COMMITS", 11 if synced else 99)
    data, members = killed(path, 10)
    data[members[3].offset_data] ^= 255
    path.write_bytes(data)
    arrays.write(path, FRAMES[10:11], "a")
    with trajstore.Trajectory(path) as run:
        assert [frame["w"][0] for frame in run if frame.label != "3"] == [0, 1, 2, *range(4, 11)]
        with pytest.raises(DamageError, match="frame '3'"):
            run[3]["w"]


def test_lost_sector_is_damage_once_the_writer_has_synced_by_itself(path, monkeypatch):
    monkeypatch.setattr(appender, "_SYNC_COMMITS", 11)
    data, members = killed(path, 10)
    data[members[3].offset_data : members[3].offset_data + 512] = bytes(512)
    path.write_bytes(data)
    for mode in "ra":
        with pytest.raises(DamageError, match="trajstore recover"):
            trajstore.Trajectory(path, mode)
    assert path.read_bytes() == data
    assert trajstore.recover(path, path.with_name("out.tar")).frames == 9


def test_what_may_be_torn_is_warned_of_and_kept(path):
    data, members = killed(path, 10)
    data[members[3].offset : members[3].offset_data + 99] = bytes(611)
    path.write_bytes(data)
    assert not trajstore.verify(path).ok
    with pytest.warns(TrajstoreWarning, match="left out, but kept"):
        arrays.write(path, FRAMES[11:], "a")
    arrays.assert_holds(path, [*FRAMES[:3], FRAMES[11]])
    assert path.read_bytes()[members[3].offset_data : len(data)] == data[members[3].offset_data :]
    assert trajstore.verify(path).ok
    assert subprocess.run(["tar", "tf", path], capture_output=True).stderr == b""
    lost = trajstore.recover(path, out := path.with_name("out.tar")).lost
    assert [one.message[:9] for one in lost] == [f"frame '{i}'" for i in range(4, 10)]
    path.write_bytes(path.read_bytes()[: int(lost[-1].message.split()[-2])])
    trajstore.recover(path, out, force=True)
    arrays.assert_same_frame(trajstore.Trajectory(out)["9"], FRAMES[9])


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize("tail", ["after the end marker", "a member that is cut short"])
def test_bytes_of_unknown_origin_are_kept(path, tail, old_layout):
    arrays.write(path, FRAMES[:1])
    if old_layout:
        shutil.copy(processes.ROOT / "tests/legacy/lstm.tar", path)
    count, added = len(trajstore.Trajectory(path)), b"my only copy"
    with tarfile.open(path) as archive:
        archive.getmembers()
        data = path.read_bytes()[: archive.offset]
    (info := tarfile.TarInfo("thesis.tex")).size = 99_999
    added = bytes(1024) + added if "marker" in tail else info.tobuf() + added
    path.write_bytes(data + added)
    with trajstore.Trajectory(path, "a") as run:
        run.handle.writeStr("notes.txt", "mine")
    with tarfile.open(path) as archive:
        (kept,) = (archive.extractfile(one).read() for one in archive if "set-aside" in one.name)
    assert (kept[-512:] + kept[:-512]).startswith(added)
    assert len(trajstore.Trajectory(path)) == count and trajstore.verify(path).ok


@pytest.mark.full
@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_member_of_8_gib_stays_whole(path, form):
    arrays.write(path, FRAMES[:1])
    (info := tarfile.TarInfo("data.bin")).size = 8 << 30
    with open(path, "r+b") as file:  # sparse
        file.seek(-1024, 2)
        file.write(info.tobuf(form))
        file.truncate(file.tell() + info.size + 1024)
    arrays.write(path, FRAMES[1:2], "a", parity=False)
    arrays.assert_holds(path, FRAMES[:2])
    with tarfile.open(path) as archive:
        assert archive.getmember("data.bin").size == 8 << 30 and "seal" in archive.getnames()[-1]
