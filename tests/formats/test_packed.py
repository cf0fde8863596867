import subprocess
import tarfile

import numpy as np
import pytest

import trajstore
from tests.support import arrays, training
from trajstore._base import threads
from trajstore._base.types import STATE, Schema, Snapshot, TensorSpec
from trajstore._formats import frame_json
from trajstore._formats.packed.frames import encoder, tables
from trajstore._formats.packed.log import commit_writer
from trajstore._storage.local import LocalFile
from trajstore.errors import DamageError, FormatError, TrajstoreWarning


@pytest.mark.full
def test_tar_tarfile_and_gtar_see_the_same_members(path, keras):
    import gtar

    model = training.small_model(keras)
    training.fit(model, trajstore.Logger(path))
    training.fit(model, trajstore.Logger(path, group="other/é"))
    with tarfile.open(path) as archive:
        members = {one.name: archive.extractfile(one).read() for one in archive}
    assert sum(name.endswith("tensors.u8.uni") for name in members) == 8
    assert keras.models.model_from_json(members["keras/model.json"]).count_params() == 49
    listed = subprocess.run(["tar", "tf", path], capture_output=True, text=True, check=True)
    assert (listed.stdout.split(), listed.stderr) == (list(members), "")
    with gtar.GTAR(str(path), "r") as archive:
        for name, content in members.items():
            assert archive.readBytes(name) == content
            assert subprocess.check_output(["tar", "xOf", path, name]) == content
        assert not [one for one in archive.getRecordTypes() if one.getName() == "weight"]


@pytest.mark.full
def test_members_that_gtar_appended_are_kept(path):
    import gtar

    frames = arrays.drifting(4)
    arrays.write(path, frames[:2])
    with gtar.GTAR(str(path), "a") as archive:
        archive.writeStr("notes.txt", "mine")
    arrays.assert_holds(path, frames[:2])
    arrays.write(path, frames[2:], "a")
    arrays.assert_holds(path, frames)
    with gtar.GTAR(str(path), "r") as archive:
        assert archive.readStr("notes.txt") == "mine"


@pytest.mark.full
def test_torn_frame_that_gtar_filled_with_zeros_stays_absent(path):
    import gtar

    frames = arrays.write(path, arrays.drifting(3))
    with tarfile.open(path) as archive:
        last = [one for one in archive if one.name.endswith("tensors.u8.uni")][-1]
    path.write_bytes(path.read_bytes()[: last.offset_data + 100])
    with gtar.GTAR(str(path), "a") as archive:
        archive.writeStr("notes.txt", "mine")
    with pytest.warns(TrajstoreWarning, match="damaged, or torn"):  # the bytes do not tell which
        arrays.assert_holds(path, frames[:2])
        arrays.write(path, frames[2:], "a")
    arrays.assert_holds(path, frames)
    with tarfile.open(path) as archive:
        assert archive.extractfile("notes.txt").read() == b"mine"


def test_huge_frame_spans_members(path, monkeypatch):
    monkeypatch.setattr(commit_writer, "MEMBER_BYTES", 600_000)
    monkeypatch.setattr(threads, "wave_bytes", lambda: 1)
    frames = arrays.write(path, arrays.drifting(2, shapes={"w": (500_000,)}))
    monkeypatch.undo()
    arrays.assert_holds(path, frames)
    with tarfile.open(path) as archive:
        assert "trajstore/g0/frames/2/part1.u8.uni" in archive.getnames()


@pytest.mark.full
def test_opening_costs_the_same_at_any_length(tmp_path, monkeypatch):
    reads, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *a: reads.append(a[2]) or read(*a))
    costs = []
    for count in (10, 2500):
        arrays.write(tmp_path / "run.tar", [{"w": np.array(i)} for i in range(count)])
        reads.clear()
        with trajstore.Trajectory(tmp_path / "run.tar") as run:
            assert run[-1]["w"] == count - 1
            costs.append(len(reads))
            assert run.frames == [str(i) for i in range(count)]
    assert costs[1] <= costs[0] + 2
    assert len(reads) < 100


def test_supplement_adds_and_replaces_but_is_no_base(path):
    frames = arrays.drifting(3)
    kernel, slots = frames[0]["kernel"] * 2, np.ones(2, "f4")
    specs = (
        TensorSpec("kernel", "kernel", "float32", kernel.shape),
        TensorSpec("m", "m", "float32", (2,), STATE),
    )
    with trajstore.Trajectory(path, "w") as run:
        run.append(frames[0])
        len(run)
        run._run.writer.group.write_values(0, Snapshot(Schema(specs), (kernel, slots)), None)
        run.append(frames[1])
    arrays.assert_holds(path, [{**frames[0], "kernel": kernel}, frames[1]])
    arrays.assert_same_frame(trajstore.Trajectory(path)[0].state, {"m": slots})


def test_damage_names_the_frame_the_tensor_and_what_depends_on_it(path):
    frames = arrays.write(path, arrays.drifting(8), keyframe_interval=4, parity=False)
    offset = trajstore.Trajectory(path)[1]._stored.reader.table.chunks[0].offset
    data = bytearray(path.read_bytes())
    data[offset + 50] ^= 1
    path.write_bytes(data)
    with trajstore.Trajectory(path) as run:
        with pytest.raises(
            DamageError, match=rf"frame '1', 'kernel': checksum.*{offset}.*'1', '2', '3'\."
        ):
            run[3]["kernel"]
        arrays.assert_same_bits(run[3]["bias"], frames[3]["bias"])
        arrays.assert_same_frame(run[4], frames[4])


def test_unknown_field_is_ignored_unless_it_is_required(path, monkeypatch):
    row = frame_json.info_row
    for field in ("later", "!later"):
        monkeypatch.setattr(frame_json, "info_row", lambda info, f=field: {**row(info), f: 1})
        with trajstore.Trajectory(path, "a") as run:
            run.append({"w": 1}, field)
    with trajstore.Trajectory(path) as run:
        assert run[0]["w"] == 1
        with pytest.raises(FormatError, match=r"run\.tar: it uses 'later'.*newer"):
            run[1]


def test_unknown_codec_is_an_error(path, monkeypatch):
    pack = tables.pack_table
    with monkeypatch.context() as patch:
        patch.setattr(
            tables, "pack_table", lambda h, r, *rest: r["codec"].fill(77) or pack(h, r, *rest)
        )
        patch.setattr(encoder.FrameEncoder, "committed", lambda *_: None)
        arrays.write(path, [{"w": 1}])
    with pytest.raises(FormatError, match=r"run\.tar: it uses codec 77"):
        trajstore.Trajectory(path)[0]["w"]
