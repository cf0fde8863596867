"""A rank that fails, stays away or is killed."""

import errno
import functools
import os
import time

import numpy as np
import pytest
import torch

import trajstore
from tests.support import arrays, ranks
from trajstore import errors
from trajstore._frameworks.torch.distributed import channels


def outcome(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def source(step=0):
    return {f"w{n}": np.full(20_000, float(step + n)) for n in range(6)}


@pytest.mark.parametrize("failing", [0, 2])
def test_a_bad_value_on_one_rank_is_raised_on_all_and_the_run_goes_on(path, failing):
    def work():
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            bad = {"odd": object() if ranks.rank() == failing else 1}
            said = outcome(lambda: run.append(source() | bad))
            run.append(source(1))
        return said

    for rank, said in enumerate(ranks.run(3, work)):
        assert said.startswith("UsageTypeError") and "cannot store 'odd'" in said
        assert rank == failing or f"on rank {failing}" in said
    arrays.assert_holds(path, [source(1)])


@pytest.mark.parametrize(("failing", "tolerance"), [(0, None), (1, None), (1, 0.01)])
def test_a_full_disk_on_one_rank_costs_that_frame_on_all(path, failing, tolerance):
    def work():
        from trajstore._base import system

        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with trajstore.Trajectory(path, "w", sharded=True, tolerance=tolerance) as run:
            run.append(source(0))
            run.flush()
            write, system.write = system.write, full if ranks.rank() == failing else system.write
            run.append(source(1))
            said, system.write = outcome(run.flush), write
            run.append(source(2))
        return said

    for said in ranks.run(2, work):
        assert said.startswith("StorageError") and "frame '1'" in said and "No space" in said
    arrays.assert_holds(path, [source(0), source(2)])
    assert trajstore.Trajectory(path).stats()["update"][1, 0] == pytest.approx(2 * 20_000**0.5)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("how", ["raises", "drops it", "closes", "dies"])
def test_a_rank_that_leaves_hangs_no_other(path, failing, how):
    def work():
        channels.SILENT_SECONDS = 1.5
        run = trajstore.Trajectory(path, "w", sharded=True)
        run.append(source())
        run.flush()
        torch.distributed.barrier()
        if ranks.rank() != failing:
            said = outcome(functools.partial(run.append, source(1)))
            outcome(run.close)
            return said
        if how == "raises":
            with pytest.raises(ZeroDivisionError), run:
                1 / 0  # noqa: B018
        elif how == "dies":
            os.kill(os.getpid(), 9)
        elif how == "closes":
            outcome(run.close)
        del run
        return time.sleep(0.5)

    expected = {
        "raises": f"on rank {failing}: ZeroDivisionError",
        "drops it": f"on rank {failing}: it has",
        "closes": "every rank must make the same calls",
        "dies": "start the run again",
    }
    said = ranks.run(3, work, killed=how == "dies")
    assert all(expected[how] in one for rank, one in enumerate(said) if rank != failing), said
    arrays.assert_holds(path, [source()])


def test_what_differs_between_ranks_is_refused_or_warned_of(path):
    def work():
        own = float(ranks.rank())
        with trajstore.Trajectory(path, "w", sharded=True) as run:
            said = [
                outcome(lambda: run.append({"w": np.full(20_000, own)})),
                outcome(lambda: run.append({f"stage{own}": np.ones(20_000)})),
                outcome(lambda: run.append({"bias": np.full(3, own)})),
            ]
            run.append({"running_mean": np.full(20_000, own)})
            if own:
                run.attach("notes", b"of rank 1")
            return [*said, outcome(run.close)]

    for said in ranks.run(2, work):
        words = "no DTensors", "'stage0.0', 'stage1.0'", "only rank 0's", "notes"
        assert all(word in one for word, one in zip(words, said, strict=True)), said
    assert not trajstore.Trajectory(path)[-1]["running_mean"].any()


def test_opening_fails_on_all_if_it_fails_on_one(path):
    def work():
        apart = outcome(lambda: trajstore.Trajectory(f"{path}{ranks.rank()}", "w", sharded=True))
        return apart, outcome(lambda: trajstore.Trajectory(f"{path}0", "x", sharded=True))

    for apart, taken in ranks.run(2, work):
        assert "does not see the archive" in apart and taken.startswith("ExistingFileError")


def test_a_restore_that_fails_on_one_rank_changes_none(path):
    def work():
        with trajstore.Trajectory(path, "w", sharded=True, parity=False) as run:
            run.append(ranks.model("fsdp2"))
        if not ranks.rank():
            os.truncate(next(path.parent.glob("*.ranks/*/*/1.tar")), 3000)
        torch.distributed.barrier()
        before = ranks.whole(net := ranks.model("fsdp2", seed=1))
        said = outcome(lambda: trajstore.Trajectory(path, sharded=True).restore(net))
        arrays.assert_same_frame(ranks.whole(net), before)
        return said

    for said in ranks.run(2, work):
        assert "part of rank 1" in said


def train(path, stop, victim=None, writes=None, **options):
    from trajstore._base import system

    left, write, channels.SILENT_SECONDS = [writes], system.write, 0.5

    def mortal(descriptor, data, offset):
        left[0] -= 1
        if left[0] == 0:
            write(descriptor, data[: len(data) // 1024 * 512], offset)
            os.kill(os.getpid(), 9)
        return write(descriptor, data, offset)

    system.write = mortal if ranks.rank() == victim else write
    optimizer = ranks.adam(
        net := ranks.model("fsdp2" if torch.distributed.is_initialized() else None, width=32)
    )
    parts = {"model": net, "optimizer": optimizer}
    try:
        with trajstore.Recorder(path, parts, resume=True, **options) as recorder:
            for step in recorder.range(stop):
                recorder.log({"loss": ranks.train(net, optimizer, step)})
    except (errors.StorageError, RuntimeError):
        assert victim is not None
        return None
    return ranks.whole(net, optimizer)


def test_ranks_killed_in_any_write_leave_whole_frames_and_end_like_an_unbroken_run(path):
    unbroken = path.with_name("unbroken.tar")
    expected = ranks.run(2, lambda: train(unbroken, 5))[0]
    frames, draws, kills = list(trajstore.Trajectory(unbroken)), np.random.default_rng(0), 0
    while True:
        given = path, 5, kills % 2, int(draws.integers(3 + 2 * kills, 16 + 4 * kills))
        found = ranks.run(2, lambda given=given: train(*given, tolerance=0.01), killed=True)
        if path.exists():
            for frame, same in zip(trajstore.Trajectory(path), frames, strict=False):
                for name, bound in frame.bounds.items():
                    np.testing.assert_allclose(frame[name], same[name], 0, bound)
        if None not in found:
            break
        kills += 1
    assert kills > 5 and trajstore.verify(path).ok
    arrays.assert_same_frame(found[1], expected)
    run = trajstore.Trajectory(path)
    assert run.frames == [*"012345"] and run[-1].exact and not run[2].exact
    assert len(list(path.parent.glob("run.tar.ranks/*/state-*"))) <= 2


def test_a_run_goes_on_with_more_ranks_fewer_and_none(path):
    def resumed(stop):
        with pytest.warns(errors.TrajstoreWarning, match="random state is of") as warned:
            found = train(path, stop, tolerance=0.01)
        assert len(warned) == 1, [str(one.message) for one in warned]
        return found

    ranks.run(2, lambda: train(path, 2, tolerance=0.01))
    ranks.run(3, resumed, 2)
    ranks.run(3, resumed, 4)
    resumed(4), resumed(5)
    found = ranks.run(2, resumed, 6)[0]
    assert trajstore.Trajectory(path).frames == [*"0123456"]
    for name, expected in train(path.with_name("unbroken.tar"), 6).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4)


@pytest.mark.xdist_group("s3")
def test_ranks_write_to_a_bucket_and_go_on_from_it(bucket, path):
    def work(name, stop, options=bucket.options):
        return train(name, stop, storage_options=options)

    ranks.run(2, work, bucket.url, 2)
    found = ranks.run(2, work, bucket.url, 4)[1]
    arrays.assert_same_frame(found, ranks.run(2, train, path, 4)[0])
    for frame, expected in zip(bucket.open(), trajstore.Trajectory(path), strict=True):
        arrays.assert_same_frame(frame, dict(expected))
    assert trajstore.verify(bucket.url, storage_options=bucket.options).ok
    assert len({name.split("/")[2] for name in bucket.objects() if "/state-" in name}) == 1
