"""To a reader, a sharded history is one of whole tensors."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import trajstore
from tests.support import arrays, processes, ranks
from trajstore import errors
from trajstore._formats.sharded import parts


def values(step):
    """Rows of very different sizes, a tensor that stays, one that turns to NaN, and odd ones."""
    base, change = (np.random.default_rng(seed) for seed in (0, step + 1))
    rows = base.normal(size=(90, 200)) * np.logspace(-2, 2, 90)[:, None]
    found = {"rows": (rows * (1 + 0.01 * change.normal(size=rows.shape))).astype("f4")}
    found["columns"] = base.normal(size=(50, 301)) + step / 100
    found["still"] = base.normal(size=(40, 300)).astype("f4")
    found["spoiled"] = np.where(np.arange(7) < step - 2, np.nan, np.arange(7.0) + step)
    found["few"] = np.array([step, -3])
    found["complex"] = (np.arange(5) * (step + 1j)).astype("c8")
    return found | {"empty": np.zeros((0, 3)), "plain": np.arange(4.0) * step}


def write(path, steps, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    with trajstore.Trajectory(path, "a", sharded=True, **options) as run:
        for step in steps:
            source = values(step)
            for name in [*source][:-1]:
                cut = [Shard(int(name == "columns"))]
                source[name] = distribute_tensor(
                    torch.from_numpy(source[name]), mesh, cut, src_data_rank=None
                )
            run.append(source, extras={"note": "text"}, metrics={"loss": 1 / (step + 1)})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By three ranks, then two, then one process."""
    folder = tmp_path_factory.mktemp("sharded")
    ranks.run(3, write, folder / "run.tar", range(3))
    ranks.run(2, write, folder / "run.tar", range(3, 5))
    for name, steps in (("run.tar", [5]), ("one.tar", range(6))):
        with trajstore.Trajectory(folder / name, "a") as run:
            for step in steps:
                run.append(values(step), extras={"note": "text"}, metrics={"loss": 1 / (step + 1)})
    return folder


@pytest.fixture
def path(made, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run.tar"


def part(path, rank):
    return next(path.parent.glob(f"run.tar.ranks/*/*/{rank}.tar"))


@pytest.mark.filterwarnings("ignore:.*(NaN|finite)")
def test_every_analysis_gives_what_it_does_for_one_writer(path):
    run, one = trajstore.Trajectory(path), trajstore.Trajectory(path.with_name("one.tar"))
    for found, expected in zip(run, one, strict=True):
        assert found.extras["note"] == "text"
        arrays.assert_same_frame(found, dict(expected))
    np.testing.assert_equal(run.series("columns"), one.series("columns"))
    assert str(run.diff(1, 4)).splitlines()[1:] == str(one.diff(1, 4)).splitlines()[1:]
    for figure in ("mean", "std", "min", "max", "zeros", "non_finite", "norm", "update"):
        np.testing.assert_allclose(run.stats()[figure], one.stats()[figure], 1e-5, 1e-7)
    assert [str(found) for found in run.doctor()] == [str(found) for found in one.doctor()] != []
    arrays.assert_same_frame(run[:3].average(), dict(one[:3].average()))
    np.testing.assert_allclose(run[:3].pca().coordinates, one[:3].pca().coordinates)
    reader = run[1]._stored.reader
    for start, stop in ((0, 1), (299, 7000), (15000, 15050), (9, 9)):
        expected = values(1)["columns"].reshape(-1)[start:stop]
        arrays.assert_same_bits(reader.read_elements(1, start, stop), expected)


def test_the_commands_and_the_viewer_need_no_framework(path):
    code = """
        import sys, trajstore
        from trajstore._cli import main
        for command in ("info", "log", "diff", "stats", "verify"):
            assert main([command, "run.tar"]) == 0
        assert main(["export", "run.tar@1", "out.safetensors"]) == 0
        assert main(["convert", "run.tar", "c.tar"]) == 0
        assert main(["view", "run.tar", "--html", "report.html"]) == 0
        assert "torch" not in sys.modules
    """
    processes.script(code, cwd=path.parent)
    arrays.assert_same_bits(load_file(path.with_name("out.safetensors"))["rows"], values(1)["rows"])
    shutil.rmtree(f"{path}.ranks")
    arrays.assert_same_bits(
        trajstore.Trajectory(path.with_name("c.tar"))[4]["rows"], values(4)["rows"]
    )


def test_the_tolerance_is_of_the_whole_tensor(tmp_path):
    ranks.run(3, lambda: write(tmp_path / "run.tar", range(3), tolerance=0.01))
    for step, frame in enumerate(trajstore.Trajectory(tmp_path / "run.tar")):
        assert frame.tolerance == 0.01
        for name in ("rows", "columns"):
            given = values(step)[name].astype("f8")
            allowed, error = 0.01 * np.sqrt(np.mean(given**2)), np.abs(frame[name] - given)
            assert 0.9 * allowed < error.max() <= frame.bounds[name] <= allowed
    first = values(0)["rows"][:30]  # the first rank's rows are tiny, and are coded as coarsely
    assert np.abs(trajstore.Trajectory(tmp_path / "run.tar")[0]["rows"][:30] - first).max() > 0.05


def test_only_the_parts_that_are_needed_are_opened(path, monkeypatch):
    opened, frame = [], parts.Parts.frame
    monkeypatch.setattr(parts.Parts, "frame", lambda *a: opened.append(a[2]) or frame(*a))
    run = trajstore.Trajectory(path)[:3]
    assert list(run[1]) and run.best("loss").label == "2" and run.stats()["update"].size
    assert opened == []
    run[1]["plain"], run[1]._stored.reader.read_elements(0, 17_000, 18_000)
    assert opened == [0, 2]


def test_damage_to_a_part_is_mended(path):
    data = bytearray(part(path, 1).read_bytes())
    data[9000] ^= 1
    part(path, 1).write_bytes(data)
    report = trajstore.verify(path)
    assert "1.tar" in report.damage[0].message and all(one.mendable for one in report.damage)
    with pytest.warns(errors.TrajstoreWarning, match="mend"):
        for step, frame in enumerate(trajstore.Trajectory(path)):
            arrays.assert_same_bits(frame["rows"], values(step)["rows"])


@pytest.mark.parametrize("harm", ["missing", "cut short", "another's"])
def test_a_lost_part_is_named_and_costs_only_its_frames(path, harm):
    if harm == "missing":
        part(path, 2).unlink()
    elif harm == "cut short":
        os.truncate(part(path, 2), 3000)
    else:
        shutil.copy(part(path, 1), part(path, 2))
    with pytest.raises(errors.DamageError, match=r"run\.tar: frame '0' .* rank 2, .*2\.tar"):
        trajstore.Trajectory(path)[0]["columns"]
    assert {one.frame for one in trajstore.verify(path).damage} >= {"0", "1", "2"}
    report = trajstore.recover(path, saved := path.with_name("saved.tar"))
    assert [one.frame for one in report.lost] == ["0", "1", "2"]
    assert trajstore.Trajectory(saved).frames == ["3", "4", "5"]


def test_the_parts_go_with_a_renamed_archive_and_with_a_replaced_one(path):
    moved = path.rename(path.with_name("moved.tar"))
    with pytest.raises(errors.DamageError, match=r"Keep the folder .*moved\.tar\.ranks"):
        trajstore.Trajectory(moved)[0]["rows"]
    arrays.write(path, [{"n": 1}]), arrays.write(path, [{"n": 2}])  # those are not this one's
    os.rename(f"{path}.ranks", f"{moved}.ranks")
    assert trajstore.verify(moved).ok
    arrays.write(moved, [{"n": 1}])
    assert not os.path.exists(f"{moved}.ranks")
