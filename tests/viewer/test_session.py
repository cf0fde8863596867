import numpy as np

import trajstore
from tests.support import arrays, processes
from trajstore._cli import main
from trajstore._viewer.session import Session


def test_superseded_frame_is_noticed_beside_a_new_one(path):
    frames = arrays.write(path, arrays.drifting(4))
    session = Session(str(path), None)
    assert not session.answer("survey", {})["findings"]
    with trajstore.Trajectory(path, "a") as run:
        run.save_weights({name: array * np.nan for name, array in frames[2].items()}, "2")
        run.append(frames[3])
    session.answer("overview", {})
    assert session.answer("survey", {})["findings"][0]["frame"] == "2"


def test_old_archive_does_not_start_over_at_each_look():
    session = Session(str(processes.ROOT / "tests/legacy/dense.zip"), None)
    version = session.answer("overview", {})["version"]
    assert session.answer("overview", {"known": version}) == {"version": version}
    assert session.answer("values", {"frame": 1, "tensor": "dense/kernel"})["index"] == 1


def test_tensors_of_middle_frames_are_listed_and_counters_are_no_change(path):
    frames = [{"bn.weight": [3.0, 4], "bn.count": 5 * i} for i in range(3)]
    frames[1]["mid"] = 1.0
    arrays.write(path, [{name: np.array(value) for name, value in one.items()} for one in frames])
    session = Session(str(path), None)
    assert session.answer("survey", {})["marks"][0][1:] == [0, 0]
    assert session.answer("overview", {})["tensors"][-1]["name"] == "mid"


def test_report_of_a_damaged_archive_says_where(path, tmp_path):
    arrays.write(path, arrays.drifting(4), parity=False)
    data = bytearray(path.read_bytes())
    data[trajstore.Trajectory(path)[3]._stored.reader.table.chunks[0].offset] ^= 1
    path.write_bytes(data)
    assert main(["view", str(path), "--html", str(tmp_path / "out.html")]) == 0
    assert "frame '3', 'kernel': checksum mismatch" in (tmp_path / "out.html").read_text()
