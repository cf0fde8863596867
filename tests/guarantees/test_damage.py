"""No silent wrong value; `verify` finds all damage, and `recover` saves all else."""

import json
import os
import tarfile

import numpy as np
import pytest

import trajstore
from tests.support import arrays, faults, training
from trajstore._cli import main
from trajstore._formats import tar
from trajstore.errors import DamageError, UsageError


def flips(path, story, every=1):
    """Leaves the file with each byte changed in turn."""
    for offset in range(0, len(story), 1 if faults.THOROUGH else every):
        changed = bytearray(story)
        changed[offset] ^= 1 << offset % 8
        with open(path, "r+b") as file:
            file.write(changed)
            file.truncate()
        yield offset, changed


def readable_frames(path):
    """Asserts that all which reads is right and that nothing is silently missing."""
    good, errors = [], []
    try:
        with trajstore.Trajectory(path) as run:
            assert len(run) >= 5
            for i in range(5):
                try:
                    arrays.assert_same_frame(run[i], faults.FRAMES[i])
                    assert (run[i].label, run[i].metrics) == (str(i), {"loss": i})
                    good.append(i)
                except DamageError as error:
                    errors.append(str(error))
            assert run.handle.readStr("notes.txt") == "mine"
    except DamageError as error:
        errors.append(str(error))
    return good, errors


@pytest.mark.full
def test_flip_every_byte(path, story):
    harmful = 0
    for _ in flips(path, story):
        _, errors = readable_frames(path)
        harmful += bool(errors)
        for error in errors:
            assert "run.tar" in error and "trajstore recover" in error
            assert "frame" in error or "record" in error or "files" in error
    assert 0.1 < harmful / len(story) < 0.9


@pytest.mark.full
def test_appender_never_takes_damage_for_the_end(path, story):
    with tarfile.open(path) as archive:
        sealed = archive.getmembers()[-1].offset
    for _, changed in flips(path, story, every=13):
        good, _ = readable_frames(path)
        try:
            with trajstore.Trajectory(path, "a") as run:
                run.append(faults.FRAMES[5], "5")
        except DamageError:
            assert path.read_bytes()[:sealed] == changed[:sealed]
            continue
        assert path.read_bytes()[:sealed] == changed[:sealed]
        assert readable_frames(path)[0] == good
        arrays.assert_same_frame(trajstore.Trajectory(path)[5], faults.FRAMES[5])


@pytest.mark.full
def test_verify_sees_every_flip_and_recover_saves_the_rest(path, story):
    out, members_end = path.with_name("out.tar"), len(story) - tar.BLOCK
    for offset, changed in flips(path, story, every=29):
        good, _ = readable_frames(path)
        report = trajstore.verify(path)
        assert report.notes if offset >= members_end else not report.ok, offset
        recovered = trajstore.recover(path, out, force=True)
        hit = {one.frame for one in report.damage} - {None}
        with trajstore.Trajectory(out) as run:
            assert run.frames == [str(i) for i in range(5) if str(i) not in hit], offset
            assert {str(i) for i in good} <= set(run.frames) and recovered.frames == len(run)
            for frame in run:
                arrays.assert_same_frame(frame, faults.FRAMES[int(frame.label)])
                assert frame.metrics == {"loss": int(frame.label)}
        assert path.read_bytes() == changed


def test_recover_without_header_trailers_or_index(path, keras):
    model = training.small_model(keras)
    seen = training.fit(model, trajstore.Logger(path, group="fit", parity=False))
    with trajstore.Trajectory(path, "a", "fit", parity=False) as run:
        run.save(model, "1")
        run.tag("good", "2")
    data = bytearray(path.read_bytes())
    with tarfile.open(path) as archive:
        for member in archive:
            data[member.offset : member.offset_data] = bytes(512)
            end = member.offset_data + member.size
            if member.name.endswith(".uni"):
                data[end - 128 : end] = bytes(128)
            if member.name.endswith(("format", "seal.u8.uni")):
                data[member.offset : end] = bytes(end - member.offset)
    path.write_bytes(data)
    out = path.with_name("out.tar")
    doubt, tag, hole = trajstore.recover(path, out).lost  # what was zeroed may have moved the tag
    assert doubt.group == "fit" and "possibly restarted" in doubt.message
    assert "'good'" in tag.message and "frame '2'" in tag.message and "bytes 0 to" in hole.message
    with trajstore.Trajectory(out, group="fit") as run:
        assert (run.frames, run["2"].step) == (["0", "1", "2", "3"], 8)
        arrays.assert_same_list(run.get_weights("1"), seen[2])
        np.testing.assert_array_equal(run.load()(training.X), model(training.X))


def test_damaged_model_costs_no_weights(path, keras):
    seen = training.fit(training.small_model(keras), trajstore.Logger(path, parity=False))
    path.write_bytes(path.read_bytes().replace(b'"relu"', b'"selu"'))
    with pytest.raises(DamageError, match=r"frame '3'.*JSON"):
        trajstore.Trajectory(path).load()
    (lost,) = trajstore.recover(path, out := path.with_name("out.tar")).lost
    assert "a model" in lost.message
    arrays.assert_same_list(trajstore.Trajectory(out).get_weights(), seen[-1])


def test_commands(path, story, capsys):
    out = str(path.with_name("out.tar"))
    assert main(["verify", str(path)]) == 0
    assert "5 frames, no damage" in capsys.readouterr().out
    offset = trajstore.Trajectory(path)[1]._stored.reader.table.chunks[0].offset
    path.write_bytes(story[:offset] + b"?" + story[offset + 1 :])
    assert main(["verify", str(path)]) == 1
    assert "frames '1', '2'; tensors 'w': checksum mismatch" in capsys.readouterr().out
    assert main(["recover", str(path), out, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["frames"], [one["frame"] for one in report["lost"]]) == (3, ["1", "2"])
    assert main(["recover", str(path), out]) == 2
    with pytest.raises(UsageError, match="input"):
        trajstore.recover(path, path, force=True)
    os.truncate(path, offset + 1)
    assert main(["verify", str(path)]) == 1
    assert "cut short" in capsys.readouterr().out


def test_damage_is_mendable_just_when_nothing_is_lost(path, story):
    with tarfile.open(path) as archive:
        members = archive.getmembers()
    for offset in (*(one.offset + 5 for one in members), len(story) - 1000):
        path.write_bytes(story[:offset] + b"?" + story[offset + 1 :])
        assert {one.mendable for one in trajstore.verify(path).damage} == {True}, offset
    for offset, _ in flips(path, story, every=211):
        if all(one.mendable for one in trajstore.verify(path).damage):
            assert trajstore.recover(path, path.with_name("out.tar"), force=True).lost == [], offset
