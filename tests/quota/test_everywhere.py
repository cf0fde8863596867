"""A quota in each trainer, on several ranks and in a bucket."""

import numpy as np
import pytest
import torch

import trajstore
from tests.support import plain_runs, quotas, ranks, torch_runs
from tests.support.same import assert_same
from trajstore import Keep


@pytest.mark.parametrize(
    ("script", "options", "kills"),
    [
        ("own", {"ours": {"keep": {"last": 1}}, "ranks": 2}, [14]),
        ("lightning", {"ours": {"keep": {"last": 1}, "when": "post_batch"}}, [8, 13]),
        ("transformers", {"ours": {"max_size": "1.3MB", "period": 1}, "width": 64}, [9, 5]),
        ("transformers", {"ours": {"keep": {"best": 1}}, "width": 32, "peft": True}, [9]),
    ],
    ids=str,
)
def test_a_killed_run_ends_like_one_without_a_quota(tmp_path, script, options, kills):
    plain = {k: v for k, v in options["ours"].items() if k not in ("keep", "max_size")}
    unbroken = torch_runs.outcome(tmp_path / "a", script, **options | {"ours": plain})
    for batches in kills:
        torch_runs.outcome(tmp_path / "b", script, kill=batches, **options)
    resumed = torch_runs.outcome(tmp_path / "b", script, **options)
    assert 0 < resumed.batches < unbroken.batches
    assert (resumed.ends, resumed.warned) == (unbroken.ends, unbroken.warned)
    with (
        trajstore.Trajectory(tmp_path / "a" / "run.tar") as whole,
        trajstore.Trajectory(tmp_path / "b" / "run.tar") as run,
    ):
        assert len(run) < len(whole) or not all(frame.exact for frame in run)
        for name in ("step", *{"loss", "val_loss", "eval_loss"} & whole.logs.keys()):
            np.testing.assert_array_equal(run.logs[name], whole.logs[name])
        for frame in run:
            for name, true in whole.at(frame.label).items():
                assert np.abs(frame[name] - true).max() <= frame.bounds[name]
    again = torch_runs.outcome(tmp_path / "b", script, **options)
    assert (again.batches, again.ends) == (0, unbroken.ends)


def train_sharded(path, steps, **options):
    optimizer = ranks.adam(net := ranks.model("fsdp2", width=48))
    with trajstore.Recorder(path, {"model": net, "optimizer": optimizer}, **options) as recorder:
        for step in recorder.range(steps):
            ranks.train(net, optimizer, step)
            recorder.log({"val_loss": quotas.loss(step + 1, best=5)})
    return ranks.whole(net)


@pytest.mark.parametrize("options", [{"max_size": 1_200_000}, {"keep": Keep(last=2)}], ids=str)
def test_sharded_frames_fade_and_go(tmp_path, options):
    path, plain = tmp_path / "quota" / "run.tar", tmp_path / "plain.tar"

    def work():
        train_sharded(path, 18, resume=True, **options)
        assert_same(train_sharded(path, 30, resume=True, **options), train_sharded(plain, 30))
        return True

    with quotas.sampling(path.parent) as sizes:
        assert ranks.run(2, work) == [True, True]
    assert max(sizes) <= options.get("max_size", 1_000_000)
    with trajstore.Trajectory(path) as run, trajstore.Trajectory(plain) as whole:
        assert run.at("5").exact and run.at("30").exact
        assert "keep" in options or not all(frame.exact for frame in run)
        assert run.frames == ["5", "29", "30"] if "keep" in options else len(run) > 20
        for frame in run:
            for name, true in whole.at(frame.label).items():
                error = np.abs(frame[name] - true).max()
                assert error <= frame.bounds[name] <= 0.1001 * quotas.rms(true)
    assert trajstore.verify(path).ok
    trajstore.prune(path, last=1)
    assert trajstore.verify(path).ok and len(quotas.steps(path)) <= 3


def test_in_a_bucket(bucket):
    frames, peaks = quotas.walk(24), []

    def measure(method, path):
        if method == "DELETE" or (method == "POST" and "delete" in path):
            peaks.append(sum(bucket.objects().values()))

    bucket.fault, options = measure, {"storage_options": bucket.options}
    quotas.write(bucket.url, frames[:8], max_size=500_000, **options)
    with bucket.open() as reader:
        quotas.write(bucket.url, frames, "a", 8, max_size=500_000, **options)
        for frame in reader:
            quotas.assert_true(frame, frames)
        reader.refresh()
        assert reader[-1].label == "23"
    assert len(quotas.assert_sound(bucket.url, frames, exact=[17, 23], **options)) > 12
    assert 350_000 < max(peaks) <= 500_000
    trajstore.prune(bucket.url, last=1, **options)
    assert quotas.assert_sound(bucket.url, frames, 0, **options) == [0, 17, 23]
    assert sum(bucket.objects().values()) < 250_000
    quotas.write(bucket.url, frames[:1], max_size=460_000, **options)
    quotas.write(bucket.url, frames[:1], **options)
    assert not any("stretches" in name for name in bucket.objects())


def test_a_run_in_a_bucket_is_pruned_and_resumes(bucket):
    options = {"storage_options": bucket.options}
    plain_runs.train(bucket.url, 12, plain_runs.parts(size=12_000), **options)
    trajstore.prune(bucket.url, max_size="600kB", **options)
    assert sum(bucket.objects().values()) <= 600_000
    options["keep"] = Keep(last=2)
    weights, trained = plain_runs.train(bucket.url, 14, plain_runs.parts(size=12_000), **options)
    assert trained == [12, 13]
    np.testing.assert_array_equal(weights, plain_runs.unbroken(14, plain_runs.parts(size=12_000)))


def test_frozen_weights_are_stored_once_however_often_frames_are_replaced(path, disk):
    model = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.Linear(500, 2))
    model[0].requires_grad_(False)
    with trajstore.Recorder(path, model, keep=Keep(last=2)) as recorder:
        for _ in range(12):
            model[1].weight.data += 1
            recorder.log()
    assert disk.peak < 1.3e6 and disk.written < 2e6
    with trajstore.Trajectory(path) as run:
        assert run.frames == ["11", "12"]
        np.testing.assert_array_equal(run[0]["0.weight"], model[0].weight)
