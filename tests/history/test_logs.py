"""Metrics that were logged between frames."""

import math

import numpy as np
import pytest

import trajstore
from tests.support import processes
from trajstore import errors
from trajstore._formats import log_blocks
from trajstore._formats.log_blocks import Block, Entry
from trajstore._history import axes, metrics
from trajstore._trainers import waiting_logs
from trajstore.trajectory.frames import view_of


def train(path, count, *, fails_at=None, shift=0, **options):
    source = {"w": np.zeros(4)}
    with trajstore.Recorder(path, source, **{"period": 5, "resume": True} | options) as recorder:
        for at in recorder.range(count):
            if at == fails_at:
                raise KeyboardInterrupt
            source["w"] += 1
            evaluated = {"val_loss": abs(at - 6) + shift} if at % 3 == 0 else {}
            recorder.log({"loss": at + shift} | evaluated)


def logged(path, name="loss"):
    with trajstore.Trajectory(path) as run:
        values = run.logs[name]
        assert {len(one) for one in run.logs.values()} == {len(values)}
        return values[~np.isnan(values)].tolist()


def test_every_value_is_kept_and_best_says_what_has_no_frame(path, caplog):
    train(path, 20)
    assert logged(path) == logged(path, "epoch") == list(range(20))
    assert logged(path, "val_loss") == [6, 3, 0, 3, 6, 9, 12] and trajstore.verify(path).ok
    assert trajstore.Trajectory(path).best().label == "10"
    assert "It was 0 at a moment that has no frame, epoch 6" in caplog.text
    train(other := path.with_name("other.tar"), 5)
    with pytest.raises(errors.NotFoundError, match="only at moments that have no frame"):
        trajstore.Trajectory(other).best("val_loss")


@pytest.mark.parametrize("period", [5, 1, 2])
@pytest.mark.parametrize("seconds", [0, 10])
def test_a_resume_undoes_what_was_logged_after_its_frame(path, monkeypatch, period, seconds):
    monkeypatch.setattr(waiting_logs, "_SECONDS", seconds)
    with pytest.raises(KeyboardInterrupt):
        train(path, 20, fails_at=9)
    assert logged(path) == list(range(9))
    train(path, 20, shift=100, period=period)
    assert logged(path) == [*range(5), *range(105, 120)]


def test_a_kill_loses_nothing_up_to_the_last_frame(path):
    code = """
        import os, sys, numpy as np, trajstore
        source = {"w": np.zeros(4)}
        with trajstore.Recorder(sys.argv[1], source, period=5, resume=True) as recorder:
            for at in recorder.range(20):
                if at == int(sys.argv[2]):
                    trajstore.Trajectory(sys.argv[1]).close()  # which waits for the writer
                    os._exit(0)
                source["w"] += 1
                recorder.log({"loss": at})
    """
    processes.script(code, str(path), "13")
    assert logged(path) == list(range(10))
    processes.script(code, str(path), "99")
    assert logged(path) == list(range(20))


@pytest.mark.parametrize("tool", ["copy", "thin", "prune", "recover", "keep"])
def test_no_tool_loses_a_metric(path, tmp_path, tool):
    train(path, 300, **{"keep": trajstore.Keep(last=2)} if tool == "keep" else {})
    out = path if tool in ("prune", "keep") else tmp_path / "out.tar"
    if tool in ("copy", "thin"):
        trajstore.convert(path, out, last=2 if tool == "thin" else None)
    elif tool == "prune":
        trajstore.prune(path, last=2)
    elif tool == "recover":
        trajstore.recover(path, out)
    assert logged(out) == logged(out, "epoch") == list(range(300))


def test_a_value_takes_a_few_bytes(path, tmp_path):
    def size(archive, names):
        random = np.random.default_rng(0)
        with trajstore.Recorder(archive, {"w": np.zeros(4)}, period=10_000) as recorder:
            for _ in recorder.range(10_000):
                recorder.log(dict(zip(names, random.random(4, "f4"), strict=False)))
        return archive.stat().st_size

    assert (size(path, "abcd") - size(tmp_path / "none.tar", "")) / 40_000 < 10


def test_blocks_keep_every_bit_and_tell_nan_from_a_gap():
    values = [0.1, -0.0, math.inf, math.nan, 1e-320]
    entries = [Entry(at, None, 2**40, 1.5, {f"m{at % 7}": values[at % 5]}) for at in range(999)]
    rows = list(log_blocks.rows_of(Block("id", 0, "a", entries)))
    found = [entry for row in rows for entry in log_blocks.parse(row).entries]
    assert len(rows) > 1 and repr(found) == repr(entries)
    for change in ({"length": 10**9}, {"length": 1}, {"values": "AAAA"}, {"names": [1]}):
        with pytest.raises((ValueError, TypeError)):
            log_blocks.parse(rows[0] | change)


def test_no_command_picks_a_frame_of_nan_weights(path, tmp_path):
    with trajstore.Trajectory(path, "w") as run:
        for weight, score in ((1, 3), (2, 2), (np.nan, 1), (3, 4)):
            values = {"w": np.array([weight], float), "mask": np.array([-np.inf])}
            run.append(values, metrics={"eval_loss": score, "loss": -score})
        assert run.best().label == "1"
        with pytest.raises(errors.NotFoundError, match="has NaN weights"):
            run[2:3].best()
    assert trajstore.compare(path)[0].frame == "1"
    trajstore.convert(path, tmp_path / "best.tar", best=1)
    assert "2" not in trajstore.Trajectory(tmp_path / "best.tar").frames


def test_one_run_without_validation_does_not_change_the_metric():
    assert metrics.usual([["loss", "val_loss"]] * 11 + [["loss"]]) == "val_loss"
    assert metrics.usual([["loss", "val_loss"]] + [["loss"]] * 11) == "loss"


def test_a_metric_may_be_named_like_a_count(path):
    with trajstore.Recorder(path, {"w": np.zeros(1)}, period=2) as recorder:
        recorder.log({"epoch": 7}), recorder.log()
    assert logged(path, "epoch") == [0, 1] and logged(path, "metrics/epoch") == [7]


def test_a_fast_run_has_a_time_and_a_branch_lies_after_its_fork(path):
    train(path, 200, period=2)
    with trajstore.Trajectory(path) as run:
        assert "time" in axes.of_run(view_of(run).logged())
        source = dict(run["4"])
        with trajstore.Recorder(path, source, group="b", parent=run["4"], period=2) as recorder:
            for _ in range(4):
                recorder.log({"loss": 1})
    branch = view_of(trajstore.Trajectory(path, group="b")).logged()
    assert axes.of_run(branch)["epoch"][0].tolist() == [4, 5, 6, 7, 8]
