"""A group holds one run. The loop here is plain NumPy, since the rule is the same for all."""

import json
import pickle

import numpy as np
import pytest

import trajstore
from tests.support import plain_runs, spec_reader
from tests.support.plain_runs import assert_resumes, parts, train
from tests.support.training import fit, small_model
from trajstore._cli import main
from trajstore._formats.packed.writer import PackedGroupWriter
from trajstore.errors import StorageError, TrajstoreWarning, UsageError


def two_runs(path, **options):
    train(path, 3, metadata={"rate": 1}, **options)
    return train(path, 2, parts(1), resume=False, metadata={"rate": 2}, **options)[0]


@pytest.mark.parametrize(
    ("group", "earlier", "options"),
    [(None, "earlier-1", {}), ("a", "a.earlier-1", {}), (None, "earlier-1", {"segmented": True})],
)
def test_a_fresh_start_is_a_new_run_and_both_resume(path, caplog, group, earlier, options):
    second = two_runs(path, group=group, **options)
    (line,) = caplog.messages
    assert f"The earlier one, with 4 frames, is kept as the group {earlier!r}" in line
    with trajstore.Trajectory(path) as run:
        assert (run.group, run.frames, run.group_metadata) == (group, [*"012"], {"rate": 2})
        np.testing.assert_array_equal(run[-1]["w"], second)
    assert trajstore.groups(path)[earlier].metadata == {"rate": 1}
    assert_resumes(path, 3, 4, group=earlier, **options)
    weights, trained = train(path, 3, parts(1), group=group, **options)
    assert trained == [2] and (weights == plain_runs.unbroken(3, parts(1))).all()
    assert trajstore.verify(path).ok


@pytest.mark.parametrize("tool", [trajstore.convert, trajstore.recover])
def test_copies_keep_both_runs_resumable(path, tool):
    two_runs(path)
    tool(path, copy := path.with_name("copy.tar"))
    assert {k: one.metadata["rate"] for k, one in trajstore.groups(copy).items()} == {
        None: 2,
        "earlier-1": 1,
    }
    assert_resumes(copy, 3, 4, group="earlier-1")
    assert train(copy, 3, parts(1))[1] == [2]


def test_recover_keeps_both_runs_when_the_renaming_is_lost(path):
    train(path, 3, parity=False)
    start = path.stat().st_size - 1024
    with trajstore.Recorder(path, own := parts(1), parity=False) as recorder:
        plain_runs.step(own, 0), recorder.log()
    data = path.read_bytes()
    stop = data.index(b"trajstore/g2/frames", start)
    path.write_bytes(
        data[:start] + bytes(stop - start) + data[stop : data.rindex(b"trajstore/notes")]
    )
    trajstore.recover(path, out := path.with_name("out.tar"))
    assert {k: one.frames for k, one in trajstore.groups(out).items()} == {
        None: 2,
        "recovered-0": 4,
    }


def test_a_kill_just_after_setting_aside_loses_nothing(path, monkeypatch):
    train(path, 3)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(PackedGroupWriter, "write_frame", lambda *_: 1 / 0)
        train(path, 2, parts(1), resume=False)
    assert train(path, 2, parts(1))[1] == [0, 1]
    assert_resumes(path, 3, 4, group="earlier-1")


def test_starting_a_group_anew_leaves_its_earlier_runs(path):
    two_runs(path, group="a")
    train(path, 1, parts(2), group="a", append=False, resume=False)
    assert train(path, 2, parts(2), group="a")[1] == [1]
    assert_resumes(path, 3, 4, group="a.earlier-1")
    assert len(plain_runs.state_files(path)) == 2


def test_two_models_that_train_in_turn_are_two_runs(path):
    first, second = parts(0), parts(1)
    for own in (first, second) * 2:
        train(path, 2, own, resume=False)
    frames = {name: len(frames) for name, frames in spec_reader.read(path).items()}
    assert frames == {None: 5, "earlier-1": 5}
    np.testing.assert_array_equal(
        trajstore.Trajectory(path, group="earlier-1")[-1]["w"], first["w"]
    )


def test_a_reader_and_a_branch_stay_with_their_run(path):
    train(path, 3)
    with trajstore.Trajectory(path) as run:
        sent, parent, own = pickle.dumps(run), run["2"], parts() | {"w": run["2"]["w"].copy()}
    train(path, 1, own, group="retry", parent=parent)
    train(path, 2, parts(1), resume=False)
    assert pickle.loads(sent).frames == [*"0123"]
    assert trajstore.groups(path)["retry"].parent == ("earlier-1", "2")


@pytest.mark.full  # for gtar
@pytest.mark.parametrize("name", ["run.zip", "run/"])
def test_keras_gtars_layout_sets_a_run_aside_too(tmp_path, keras, name):
    path = f"{tmp_path}/{name}"
    ends = [fit(small_model(keras), trajstore.Logger(path), epochs=n)[-1] for n in (2, 1)]
    for group, frames, end in zip(("earlier-1", None), ("012", "01"), ends, strict=True):
        with trajstore.Trajectory(path, group=group) as run:
            assert run.frames == [*frames] and (run.load().get_weights()[0] == end[0]).all()


def drawn(generator, size, pretrained):
    head = generator.normal(size=size).astype("f4")
    return {"head": head} | ({"base": np.sin(np.arange(500, dtype="f4"))} if pretrained else {})


def drift(own, generator):
    for weights in own.values():
        weights += 0.02 * generator.normal(size=weights.shape).astype("f4")


@pytest.mark.filterwarnings("ignore:.*the history jumps")
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("change", ["Ctrl-C", "pruning", "an average", "afresh", "a tiny model"])
def test_what_goes_on_from_a_run_and_what_starts_afresh(tmp_path, pretrained, change):
    for seed in range(8):
        path, generator = tmp_path / f"{seed}.tar", np.random.default_rng(seed)
        size = 4 if change == "a tiny model" else 200
        with trajstore.Recorder(path, own := drawn(generator, size, pretrained)) as recorder:
            for _ in recorder.range(4):
                drift(own, generator), recorder.log()
        if change == "Ctrl-C":
            drift(own, generator)
        elif change == "pruning":
            own = {name: one * (abs(one) > np.median(abs(one))) for name, one in own.items()}
        elif change == "an average":
            with trajstore.Trajectory(path) as run:
                own = {name: one.copy() for name, one in run.average(run[2:]).items()}
        else:
            own = drawn(generator, size, pretrained)
        with trajstore.Recorder(path, own):
            pass
        goes_on = change not in ("afresh", "a tiny model")
        assert trajstore.Trajectory(path)[-1].label == ("4.start" if goes_on else "0")


def test_what_was_trained_is_never_relabelled(path):
    train(path, 2, metadata={"rate": 0.1, "size": {"batch": 8, "width": 3}})
    assert trajstore.compare(path, "loss")[0].hyperparameters["size.batch"] == 8
    train(path, 3, metadata={"rate": 0.1, "size": {"batch": 16, "width": 3}, "new": True})
    with trajstore.Trajectory(path) as run:
        assert run.group_metadata == {"rate": 0.1, "size": {"batch": 8, "width": 3}, "new": True}
        assert [frame.metadata for frame in run[2:]] == [{}, {"size": {"batch": 16}}]
    best = [
        trajstore.compare(path, "loss", mode=mode)[0].hyperparameters for mode in ("max", "min")
    ]
    assert [(one["size.batch"], one["size.width"]) for one in best] == [(8, 3), (16, 3)]


def test_one_line_says_where_it_resumes_or_that_nothing_is_left(path, caplog, new_process):
    for epochs in (2, 3, 3):
        new_process()
        train(path, epochs, parts(epochs))  # so it is not seeded alike
    assert [line.partition(": ")[2] for line in caplog.messages] == [
        "frame '2' is restored, and training resumes from it.",
        "frame '3' is restored. It is the end of its training, so nothing is left to train.",
    ]


@pytest.mark.parametrize(("seed", "epochs"), [(0, 12), (1, 12), (1, 13), (0, 2)])
def test_a_second_model_never_gets_the_first_ones_result(path, seed, epochs):
    train(path, 12)
    before, own = plain_runs.contents(path.parent), parts(seed)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"another model has just trained.*`group` of its own"):
            train(path, epochs, own)
    np.testing.assert_array_equal(own["w"], parts(seed)["w"])
    assert plain_runs.contents(path.parent) == before


def test_a_cell_that_is_run_again_to_train_longer_resumes(path):
    train(path, 3)
    weights, trained = train(path, 5, parts(1))
    assert trained == [3, 4] and (weights == plain_runs.unbroken(5)).all()


def test_a_model_that_is_reset_is_a_second_one_but_the_trained_one_is_not(path):
    train(path, 3, own := parts())
    assert train(path, 3, own)[1] == [] and train(path, 4, own)[1] == [3]
    own["w"][:] = parts()["w"]
    with pytest.raises(UsageError, match="another model has just trained"):
        train(path, 4, own)


@pytest.mark.parametrize("breaks", ["first", "after log"])
def test_the_fold_after_one_that_stopped_early_is_refused(path, breaks):
    def fold():
        progress, own = {"waited": 0}, parts()
        with trajstore.Recorder(path, own | {"p": trajstore.State(progress)}, resume=True) as one:
            for epoch in one.range(9):
                if breaks == "first" and progress["waited"] == 2:
                    break
                plain_runs.step(own, epoch)
                progress["waited"] += 1
                one.log()
                if breaks != "first" and epoch == 1:
                    break

    if breaks == "first":
        fold()
    else:
        with pytest.warns(TrajstoreWarning, match="will train on"):
            fold()
    with pytest.raises(UsageError, match="another model has just trained"):
        fold()


def test_a_finished_run_is_not_handed_to_another_fold_in_a_new_process(path, new_process):
    train(path, 2, metadata={"fold": 0, "job_id": 17})
    new_process()
    assert train(path, 2, metadata={"fold": 0, "job_id": 18})[1] == []
    new_process()
    with pytest.raises(UsageError, match=r"finished, but metadata.fold was 0 and is 1"):
        train(path, 2, metadata={"fold": 1})


def test_info_and_log_show_earlier_runs_and_fits(path, capsys):
    train(path, 3)
    train(path, 2, own := parts(1), resume=False), train(path, 1, own, resume=False)
    assert main(["info", str(path)]) == main(["log", str(path)]) == 0
    shown = capsys.readouterr().out
    assert "earlier-1 (an earlier run, set aside)" in shown
    assert "2, whose first frames are '0', '3'" in shown
    assert " fit " in shown and f"trajstore log {path}::earlier-1" in shown
    main(["info", str(path), "--json"])
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert [(one["set_aside"], one["fits"]) for one in groups] == [
        (False, ["0", "3"]),
        (True, ["0"]),
    ]


def test_a_source_that_starts_with_a_number(path):
    train(path, 1, {"a": np.float32(1)} | parts())
    assert train(path, 2, {"a": np.float32(1)} | parts())[1] == [1]
