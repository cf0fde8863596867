"""`verify` checks an archive's state files, and `recover` writes them afresh and draws on them."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest

import trajstore
from trajstore._base.types import STATE
from trajstore._history.requests import About, Storing
from trajstore.errors import TrajstoreWarning

pytestmark = pytest.mark.usefixtures("no_sync")
ROLES = {"w": "weight", "slot": STATE, "new": "of a later release"}


def values(i):
    return {name: np.random.default_rng([i, len(name)]).normal(size=5000) for name in ROLES}


@pytest.fixture
def state(path):
    """The state file of the second of three frames."""

    def snapshot(i):
        made = run._run.capturer.snapshot(values(i))
        specs = tuple(replace(one, role=ROLES[one.name]) for one in made.schema.tensors)
        return replace(made, schema=replace(made.schema, tensors=specs))

    with trajstore.Trajectory(path, "w", keyframe_interval=1, parity=False) as run:
        path.chmod(0o600)
        for i in range(3):
            run._run.writer._parity = True  # for the state file only
            how = Storing(state=False, state_files=int(i == 1))
            run._run.writer.append(lambda i=i: snapshot(i), About(metrics={"n": i}), how)
    (found,) = path.parent.glob("run.tar.state-*")
    return found


def zero(path, start, size):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))


def assert_state_is_clean(out):
    (copy,) = out.parent.glob(f"{out.name}.state-*")
    assert trajstore.verify(out).ok and trajstore.verify(copy).ok
    assert copy.stat().st_mode & 0o777 == out.stat().st_mode & 0o777 == 0o600
    with trajstore.Trajectory(copy) as run:
        snapshot = run[0]._stored.snapshot()
        assert {one.name: one.role for one in snapshot.schema.tensors} == ROLES
        np.testing.assert_array_equal(snapshot.arrays, list(values(1).values()))
        assert run[0].metrics == {"n": 1}


@pytest.mark.parametrize("start", [0, 20_000])
def test_mendable_damage_is_found_and_left_behind(path, state, start):
    zero(state, start, 4096)
    damage = trajstore.verify(path).damage
    assert damage and all(one.mendable and state.name in one.message for one in damage)
    out = path.with_name("out.tar")
    assert trajstore.recover(path, out).lost == []
    assert_state_is_clean(out)
    next(path.parent.glob("out.tar.state-*")).unlink()
    with pytest.warns(TrajstoreWarning, match="mended"):
        trajstore.convert(path, out, force=True)
    assert_state_is_clean(out)


@pytest.mark.parametrize("how", ["zeroed", "cut", "emptied"])
def test_state_that_cannot_be_saved_is_told(path, state, how):
    if how == "zeroed":
        zero(state, 20_000, 60_000)
    else:
        state.write_bytes(state.read_bytes()[: 2048 if how == "cut" else 0])
    assert any(state.name in d.message and not d.mendable for d in trajstore.verify(path).damage)
    report = trajstore.recover(path, path.with_name("out.tar"))
    assert report.frames == 3 and [state.name in one.message for one in report.lost] == [True]
    assert not list(path.parent.glob("out.tar.state-*"))


@pytest.mark.parametrize("extent", ["its values", "its commit and the index"])
def test_lost_frame_is_made_again_from_its_state_file(path, state, extent):
    with tarfile.open(path) as archive:
        member = [one for one in archive if "tensors" in one.name][1]
        seal = archive.getmembers()[-1]
    if extent == "its values":
        zero(path, member.offset_data, 9000)
    else:
        zero(path, member.offset, member.size + 512)
        zero(path, seal.offset_data, seal.size)
    report = trajstore.recover(path, out := path.with_name("out.tar"))
    assert report.frames == 3 and not any(one.frame for one in report.lost)
    with trajstore.Trajectory(out) as run:
        assert [one.metrics["n"] for one in run] == [0, 1, 2] and not run[1].state
        np.testing.assert_array_equal(run[1]["w"], values(1)["w"])
    assert_state_is_clean(out)
