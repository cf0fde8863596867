"""All that `recover` writes is what was last stored, and all that it leaves out is reported."""

import random
import re
import shutil

import numpy as np
import pytest

import trajstore
from tests.support import faults, golden, processes
from trajstore._formats.packed.log import appender, index
from trajstore._storage.location import Location
from trajstore.errors import UsageError

pytestmark = pytest.mark.usefixtures("no_sync")


class Story:
    """A random history, and where in the file each thing was last stored."""

    def __init__(self, path, rng):
        self.path, self.rng, self.last, self.versions = path, rng, {}, []
        self.discarded, self.restart = [], None
        self.inner = path.with_name("inner.tar")
        with trajstore.Trajectory(self.inner, "w", parity=False) as run:
            run.append({"w": np.full(4, -1.0)}, "stranger")
            run.tag("t0")
            run.attach("a0", b"a stranger's")
        path.unlink(missing_ok=True)
        parity = rng.random() < 0.3
        for _ in range(rng.randint(1, 4)):
            group, mode = rng.choice([(None, "a"), ("g", "a"), ("g", "a"), ("g", "w")])
            with trajstore.Trajectory(path, mode, group, keyframe_interval=3, parity=parity) as run:
                if mode == "w":
                    self.last = {key: one for key, one in self.last.items() if key[1] != "g"}
                    self.discarded = [one for one in self.versions if one[0][1] == "g"]
                    len(run)
                    self.restart = path.stat().st_size - 1024
                for _ in range(rng.randint(1, 14)):
                    self.step(run)
                len(run)
                unclosed = path.read_bytes()
        if rng.random() < 0.3:
            path.write_bytes(unclosed)

    def step(self, run):
        kind = self.rng.choice(["append"] * 3 + ["supersede", "tag", "attach", "nest", "metadata"])
        number, name = len(self.versions), str(self.rng.randrange(2))
        frame = {"w": np.arange(self.rng.choice([4, 300]), dtype="f8") + number}
        if kind == "append" or not len(run):
            run.append(frame, metrics={"n": number})
            key, value = ("frame", run.group, run[-1].label), frame["w"].tolist()
        elif kind == "supersede":
            run.save_weights(frame, label := self.rng.choice(run.frames))
            key, value = ("frame", run.group, label), frame["w"].tolist()
        elif kind == "tag":
            run.tag(f"t{name}", value := self.rng.choice(run.frames))
            key = ("tag", run.group, f"t{name}")
        elif kind == "metadata":
            run.update_metadata(value := {"n": number})
            key = ("record", None, "metadata")
        else:
            run.attach(
                f"a{name}", value := self.inner.read_bytes() if kind == "nest" else b"%d" % number
            )
            key = ("record", None, f"a{name}")
        len(run)
        self.last[key] = (value, self.path.stat().st_size)
        self.versions.append((key, value))

    def damage(self):
        data = bytearray(self.path.read_bytes())
        for _ in range(self.rng.randint(1, 4)):
            at, size = self.rng.randrange(len(data)), self.rng.choice([0, 0, 100, 512, 4096])
            if size:
                data[at : at + size] = bytes(len(data[at : at + size]))
            else:  # among the bytes that are not padding
                data[
                    self.rng.choice(np.flatnonzero(np.frombuffer(data, "u1")).tolist() or [0])
                ] ^= 4
        if self.restart and self.rng.random() < 0.5:  # from the restart's own commit on
            hit = slice(self.restart - 1536, self.restart + self.rng.choice([0, 2048, 10**6]))
            data[hit] = bytes(len(data[hit]))
        self.path.write_bytes(data)
        return any(data[:1024]) or b"TRAJEND" in data


def found_in(path):
    found, groups = {}, trajstore._history.history.overview(Location.of(path))[0]
    for group in groups or [None]:
        with trajstore.Trajectory(path, group=group) as run:
            found |= {("frame", group, frame.label): frame["w"].tolist() for frame in run}
            found |= {("tag", group, tag): run[tag].label for tag in ("t0", "t1") if tag in run}
            found |= {("record", None, name): data for name, data in run.attachments.items()}
            found |= {("record", None, "metadata"): run.metadata} if run.metadata else {}
    return found


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 300), marks=pytest.mark.full)])
def test_random_damage_to_random_histories(path, monkeypatch, seeds):
    monkeypatch.setattr(appender, "ROOT_EVERY", 7)
    monkeypatch.setattr(index, "_LISTS_IN_ROOT", 4)
    out, saved, stored = path.with_name("out.tar"), 0, 0
    for seed in range(seeds.start * 20, seeds.stop * 20) if faults.THOROUGH else seeds:
        story = Story(path, random.Random(seed))
        assert trajstore.recover(path, out, force=True).lost == [], seed
        assert found_in(out) == {key: value for key, (value, _) in story.last.items()}, seed
        if not story.damage():
            continue
        lost, found = trajstore.recover(path, out, force=True).lost, found_in(out)
        told = " ".join(one.message for one in lost)
        holes = [
            range(int(a), int(b) + 1025) for a, b in re.findall(r"bytes (\d+) to (\d+) can", told)
        ]
        doubted = {one.group for one in lost if "possibly restarted" in one.message}
        for key, value in found.items():
            if key[0] == "frame" and (key, value) in story.discarded:
                assert key[1] in doubted, (seed, key)
            if key not in story.last or story.last[key][0] != value:
                # Only a frame can be older than the last, and only if all trace of that is gone.
                assert key[0] == "frame" or (key[0] == "tag" and "recovered" in str(key[1])), (
                    seed,
                    key,
                )
                assert holes and any(
                    key[::2] == k[::2] and v == value for k, v in story.versions
                ), seed
        for key, (value, end) in story.last.items():
            if found.get(key) != value:
                named = (
                    key[2] in [one.frame for one in lost] if key[0] == "frame" else key[2] in told
                )
                assert named or "its name is lost" in told or any(end in hole for hole in holes), (
                    seed,
                    key,
                    lost,
                )
        saved, stored = saved + len(found), stored + len(story.last)
    assert 0.6 < saved / stored < 1


@pytest.mark.parametrize("extent", ["its note", "all that follows"])
def test_lost_restart_of_a_group(path, extent):
    for group, label in (("other", "kept"), ("b", "discarded"), ("b", "current")):
        start = path.stat().st_size - 1024 if path.exists() else 0
        with trajstore.Trajectory(path, "w", group, parity=False) as run:
            run.append({"w": 0}, label)
            len(run)
            data = bytearray(path.read_bytes())  # killed, so no index knows of the restart
    hit = slice(start, start + 1024 if extent == "its note" else None)
    data[hit] = bytes(len(data[hit]))
    path.write_bytes(data)
    lost = trajstore.recover(path, out := path.with_name("out.tar")).lost
    doubted = [one.group for one in lost if "possibly restarted" in one.message]
    with trajstore.Trajectory(out, group="b") as run:
        assert list(run.groups) == ["other", "b"]
        if extent == "its note":
            assert run.frames == ["current"] and "b" not in doubted
        else:
            assert "b" in doubted


def test_root_whose_trailer_is_lost_covers_no_later_commit(path):
    for label in "ab":
        start = path.stat().st_size - 1024 if path.exists() else 0
        with trajstore.Trajectory(path, "a", parity=False) as run:
            run.append({"w": 0}, label)
            len(run)
            stop = path.stat().st_size - 1024
            run.append({"w": 1}, f"after {label}")
            len(run)
            data = path.read_bytes()
    path.write_bytes(data[: start - 128].ljust(stop, b"\0") + data[stop:])
    report = trajstore.recover(path, path.with_name("out.tar"))
    assert report.frames == 3 and f"to {stop} cannot be read" in report.lost[0].message


def test_lost_note_moves_nothing_back(path):
    with trajstore.Trajectory(path, "w", parity=False) as run:
        for i in range(3):
            run.append({"w": i})
            run.tag("best")
            run.attach("scaler", b"v%d" % i)
    data, out = path.read_bytes(), path.with_name("out.tar")
    notes = [found.start() for found in re.finditer(rb"\x01\x01\0\0....\x28\xb5", data, re.S)]
    for at in notes:
        path.write_bytes(data[: at + 20] + b"??" + data[at + 22 :])
        assert trajstore.recover(path, out, force=True).lost == []
        with trajstore.Trajectory(out) as run:
            assert (run["best"].label, run.attachments["scaler"]) == ("2", b"v2")
    assert len(notes) == 10


def test_all_of_format_1_is_saved(path):
    source = processes.ROOT / "tests/golden/features-1/history.tar"
    assert trajstore.recover(source, path).lost == []
    assert golden.contents(path) == golden.contents(source)


def test_label_may_not_be_a_tag_but_one_that_is_survives(path):
    with trajstore.Trajectory(path, "w") as run:
        run.append({"w": 0})
        run.tag("best")
        with pytest.raises(UsageError, match="'best' is a tag"):
            run.save_weights({"w": 1}, "best")
        run.append({"w": 1}, "old")
        run._run.writer.write_tag("old", 0)  # as an earlier release allowed
    for tool in (trajstore.convert, trajstore.recover):
        tool(path, out := path.with_name("out.tar"), force=True)
        assert [trajstore.Trajectory(out)[name]["w"] for name in ("best", "old")] == [0, 1]


def test_frames_that_keras_gtars_layout_leaves_out_are_told(tmp_path):
    folder = shutil.copytree(processes.ROOT / "tests/legacy/dense_dir", tmp_path / "old")
    (folder / "keras/layer/0/weight/0/frames/0/weight.f32.uni").write_bytes(b"torn")
    report = trajstore.recover(folder, tmp_path / "out.tar")
    assert (report.frames, [one.frame for one in report.lost]) == (1, ["0"])
