"""Weights that are kept outside the archive, and tensors that groups share."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest

import trajstore
from tests.support.tuning import bits, pretrained, save, stored_bits, tuned, write
from trajstore._cli import main
from trajstore.errors import BaseModelError, UsageError, UsageTypeError

WEIGHTS = pretrained()
ONE_TENSOR = 80_000


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base").mkdir()
    return save(WEIGHTS, tmp_path / "base/model.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize("interval", [1, 3, 32])
def test_only_differences_take_room_also_in_keyframes(path, base, dtype, interval):
    frames = tuned(WEIGHTS, 5, dtype=dtype)
    write(path, frames, base=base.parent, keyframe_interval=interval)
    whole = write(path.with_name("whole.tar"), frames, keyframe_interval=interval)
    assert stored_bits(path) == bits(frames) and trajstore.verify(path).ok
    assert path.stat().st_size < 0.45 * whole.stat().st_size
    with trajstore.Trajectory(path) as run, trajstore.Trajectory(whole) as other:
        for figure in ("norm", "update", "zeros", "distance"):
            np.testing.assert_allclose(run.stats()[figure], other.stats()[figure], 1e-5)
        assert run.diff(0, -1).relative == pytest.approx(other.diff(0, -1).relative, 1e-5)
        assert bits([pickle.loads(pickle.dumps(run[-1]))]) == bits(frames[-1:])


def test_tolerance_holds_on_a_base(path, base):
    frames = tuned(WEIGHTS)
    with trajstore.Trajectory(write(path, frames, base=base, tolerance=1e-2)) as run:
        for frame, given in zip(run, frames, strict=True):
            for name, values in given.items():
                assert np.abs(frame[name] - values).max() <= frame.bounds[name] < 0.011


def test_renamed_tensors_are_found_by_their_values(path, base):
    renamed = {f"other{n}": one for n, one in enumerate(reversed(WEIGHTS.values()))}
    assert stored_bits(write(path, [renamed], base=base)) == bits([renamed])
    assert path.stat().st_size < ONE_TENSOR / 4


def test_folder_of_shards(path, tmp_path):
    files = {name: f"model-{n}.safetensors" for n, name in enumerate(WEIGHTS)}
    for name, file in files.items():
        save({name: WEIGHTS[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert stored_bits(write(path, [WEIGHTS], base=tmp_path)) == bits([WEIGHTS])
    assert path.stat().st_size < ONE_TENSOR / 4


@pytest.mark.parametrize("spelling", ["frame", "{}@1", "{}::a@#-1", "{}"])
def test_frame_of_another_archive(path, spelling):
    first = write(path.with_name("first.tar"), [pretrained(5), WEIGHTS], group="a")
    with trajstore.Trajectory(first) as run:
        given = run[1] if spelling == "frame" else spelling.format(first)
        write(path, frames := tuned(WEIGHTS), base=given)
    assert stored_bits(path) == bits(frames) and path.stat().st_size < ONE_TENSOR
    with pytest.raises(UsageError, match="pass that as `parent`"):
        trajstore.Trajectory(first, "w", base=f"{first}@1")
    with pytest.raises(UsageError, match="holds the base"):
        trajstore.convert(path, first, force=True)
    first.rename(moved := path.with_name("moved.tar"))
    write(first, [WEIGHTS, WEIGHTS], group="a")
    with pytest.raises(BaseModelError, match=r"frame '1' of .* does not have that frame"):
        stored_bits(path)
    assert stored_bits(path, base=moved) == bits(frames)


def test_archive_that_became_its_own_base_is_refused(path):
    first = write(path.with_name("first.tar"), [WEIGHTS])
    trajstore.convert(first, path, base=first)
    os.replace(path, first)
    with pytest.raises(BaseModelError, match="cannot be used"):
        stored_bits(first)


@pytest.mark.parametrize("harm", ["missing", "changed", "cut", "reshaped"])
def test_missing_or_changed_base_never_gives_a_value(path, base, harm, capsys, monkeypatch):
    write(path, frames := tuned(WEIGHTS), base=base.parent)
    kept = shutil.copytree(base.parent, path.with_name("elsewhere"))
    if harm == "missing":
        shutil.rmtree(base.parent)
    elif harm == "cut":
        os.truncate(base, 1000)
    else:
        other = {name: one.copy() for name, one in WEIGHTS.items()}
        for one in other.values():
            one[-1, -1] += 1
        save(other if harm == "changed" else {k: v.T.copy() for k, v in other.items()}, base)
    with trajstore.Trajectory(path) as run:
        for name in ("model.h.0.weight", "model.h.1.weight"):
            with pytest.raises(BaseModelError, match=r"run\.tar: .*the base '.*base'.*`base=`"):
                run[-1][name]
            with pytest.raises(BaseModelError):
                run.series(name, (0, 0))
        np.testing.assert_array_equal(run[-1]["model.head"], frames[-1]["model.head"])
        assert np.isfinite(run.stats()["norm"]).all()
    report = trajstore.verify(path)
    assert not (report.ok or report.damage) and len(report.unusable_bases) == len(report.bases) == 1
    assert main(["verify", str(path)]) == 1 and main(["info", str(path)]) == 0
    assert capsys.readouterr().out.count(repr(str(base.parent))) >= 3
    for tool in (trajstore.convert, trajstore.recover):
        with pytest.raises(BaseModelError):
            tool(path, path.with_name("out.tar"))
        assert not path.with_name("out.tar").exists()
    assert stored_bits(path, base=kept) == bits(frames) and trajstore.verify(path, base=kept).ok
    monkeypatch.setenv("TRAJSTORE_BASE", str(kept))
    assert stored_bits(path) == bits(frames)


def test_base_is_found_after_both_were_moved(tmp_path, base):
    (tmp_path / "runs").mkdir()
    write(tmp_path / "runs/run.tar", frames := tuned(WEIGHTS), base=base)
    for name in ("runs", "base"):
        shutil.move(tmp_path / name, tmp_path / "new" / name)
    assert stored_bits(tmp_path / "new/runs/run.tar") == bits(frames)


def test_copies_keep_the_base_take_one_or_do_without(path, base):
    write(path, frames := tuned(WEIGHTS), base=base)
    kept, saved, whole, again = (path.with_name(f"{n}.tar") for n in range(4))
    trajstore.convert(path, kept)
    trajstore.recover(path, saved)
    assert main(["convert", str(path), str(whole), "--no-base"]) == 0
    assert main(["convert", str(whole), str(again), "--base", str(base)]) == 0
    for one in (kept, saved, again):
        assert stored_bits(one) == bits(frames) and one.stat().st_size < ONE_TENSOR
    with pytest.raises(UsageError, match="holds the base"):
        trajstore.export(trajstore.Trajectory(path)[-1], base, force=True)
    base.unlink()
    assert stored_bits(whole) == bits(frames) and trajstore.verify(whole).bases == []


@pytest.mark.parametrize("second", ["False", "missing", "another group"])
def test_later_frames_need_no_base_that_they_were_not_given(path, base, second):
    frames, group = tuned(WEIGHTS), "b" if second == "another group" else "a"
    write(path, frames[:2], group="a", base=base)
    if second == "missing":
        base.unlink()
    write(path, frames[2:], "a", group, base=False if second == "False" else None)
    base.unlink(missing_ok=True)
    assert bits(trajstore.Trajectory(path, group=group)[-2:]) == bits(frames[2:])


def test_appending_again_adds_no_second_list_of_the_base(path, base):
    frames = tuned(WEIGHTS)
    for frame in frames:
        write(path, [frame], "a", base=base)
    assert stored_bits(path) == bits(frames) and path.stat().st_size < ONE_TENSOR
    assert trajstore.Trajectory(path)._history.archive.index.count("base_models") == 1


def test_import_stands_on_a_base_and_says_that_it_must_stay(path, tmp_path):
    (folder := tmp_path / "steps").mkdir()
    for step, frame in enumerate(frames := tuned(WEIGHTS)):
        save(frame, folder / f"step-{step}.safetensors")
    report = trajstore.import_checkpoints(folder, path, base=folder / "step-0.safetensors")
    assert stored_bits(path) == bits(frames) and report.archive_bytes < ONE_TENSOR
    assert len(report.left_out) == 1 and "step-0.safetensors: its weights" in report.left_out[0]


def test_unusable_base_is_refused_before_anything_changes(path, tmp_path):
    before = write(path, [WEIGHTS]).read_bytes()
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.bin").write_bytes(b"PK" * 100)
    for given, kind, words in [
        (tmp_path / "empty", BaseModelError, "has no model.safetensors"),
        (tmp_path / "model.bin", BaseModelError, "no safetensors file"),
        (tmp_path / "absent", UsageError, "does not exist"),
        ("nobody/nothing", BaseModelError, "no such folder either.*hf download nobody/nothing"),
        (True, UsageTypeError, "or False"),
    ]:
        with pytest.raises(kind, match=words):
            trajstore.Trajectory(path, "w", base=given)
    assert path.read_bytes() == before


def test_groups_share_equal_tensors_but_not_damage(path):
    write(path, tuned(WEIGHTS), "a", "first")
    alone = path.stat().st_size
    for seed in (1, 2):
        write(path, frames := tuned(WEIGHTS, seed=seed), "a", f"seed {seed}")
        assert stored_bits(path, f"seed {seed}") == bits(frames)
    assert path.stat().st_size < alone + ONE_TENSOR
    with open(path, "r+b") as file:  # more than parity mends
        file.seek(5000)
        file.write(b"x" * 40_000)
    write(path, frames, "a", "later")
    assert stored_bits(path, "later") == bits(frames)
