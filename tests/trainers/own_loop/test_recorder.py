"""`Recorder`, in this process."""

import argparse
import collections
import math
import os

import numpy as np
import pytest
import torch
from torch import nn

import trajstore
from tests.support import arrays, training
from tests.support.same import assert_same, state_of
from trajstore.errors import ModelError, TrajstoreWarning, UsageError, UsageTypeError


def make(seed=0, frozen=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(200, 200), nn.Dropout(), nn.Linear(200, 8))
    model[0].requires_grad_(not frozen)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def step(parts):
    parts["optimizer"].zero_grad()
    (loss := parts["model"](torch.randn(4, 200)).square().mean()).backward()
    parts["optimizer"].step()
    return {"loss": loss}


def train(path, parts, epochs, **options):
    with trajstore.Recorder(path, parts, **options) as recorder:
        for _ in recorder.range(epochs):
            recorder.log(step(parts))
    return parts["model"].state_dict()


def state_files(path):
    return list(path.parent.glob(f"{path.name}.state-*"))


def test_frames_have_metrics_and_steps_and_the_last_is_exact(path):
    final = train(path, parts := make(), 5, period=2, tolerance=0.01, metadata={"seed": 0})
    with trajstore.Trajectory(path) as run:
        assert [(f.label, f.epoch, f.step, f.exact, list(f.metrics)) for f in run] == [
            ("0", None, None, False, []),
            *((str(n), n - 1, n, n == 5, ["loss"]) for n in (2, 4, 5)),
        ]
        assert run.metadata == {"seed": 0} and not run[-1].state
        assert_same(run[-1].tree("torch"), {"model": final})
        assert_same(run.restore(make(1)["model"]).state_dict(), final)
        with pytest.raises(ModelError, match=r"'optimizer'.*state=True looks in the state files"):
            run.restore(make(1))
        found = run.restore(make(1), state=True)["optimizer"].state_dict()
        assert_same(found, parts["optimizer"].state_dict())


def test_range_is_of_this_fit_and_labels_go_on(path):
    train(path, parts := make(), 2)
    train(path, parts, 2)
    with trajstore.Recorder(path, make(2), resume=True) as recorder:
        assert recorder.range(4) == range(2, 4) and list(recorder.range(1)) == []
        recorder.log(step=70)
    run = trajstore.Trajectory(path)
    assert run.frames == ["0", "1", "2", "3", "4", "5"]
    assert (run[-1].step, len(run.fits)) == (70, 2)


def test_weights_that_are_swapped_in_at_the_end_are_not_resumed_from(tmp_path, new_process):
    def script(name, epochs):
        new_process()
        with trajstore.Recorder(tmp_path / name, parts := make(), resume=True) as recorder:
            for _ in recorder.range(epochs):
                recorder.log(step(parts))
            trained = state_of(parts["model"])
            parts["model"][2].bias.data.zero_()
        return trained

    script("b.tar", 2), script("b.tar", 2)
    assert_same(script("b.tar", 3), script("a.tar", 3))
    assert trajstore.Trajectory(tmp_path / "b.tar").frames == ["0", "1", "2", "2.end", "3", "3.end"]


@pytest.mark.parametrize("swaps", [False, True])
def test_a_loop_that_breaks_between_frames(path, swaps):
    with trajstore.Recorder(path, parts := make(), period=10) as recorder:
        for _ in range(3):
            recorder.log(logs := step(parts))
        if swaps:
            parts["model"].load_state_dict(make(1)["model"].state_dict())
    last = trajstore.Trajectory(path)[-1]
    assert (last.label, last.metrics) == (("3.end", {}) if swaps else ("3", {"loss": logs["loss"]}))


def test_a_scheduler_after_log_gets_a_warning(path):
    scheduler = torch.optim.lr_scheduler.StepLR((parts := make())["optimizer"], 1)
    with (
        trajstore.Recorder(path, parts | {"scheduler": scheduler}, resume=True) as recorder,
        pytest.warns(TrajstoreWarning, match="end the loop with `log`") as warned,
    ):
        for _ in recorder.range(3):
            recorder.log(step(parts))
            scheduler.step()
    assert len(warned) == 1


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_a_frozen_base_is_written_once(tmp_path, path, tolerance):
    train(path, parts := make(frozen=True), 20, tolerance=tolerance)
    base = parts["model"][0].weight.nbytes
    train(short := tmp_path / "short.tar", make(frozen=True), 1, tolerance=tolerance)
    assert os.path.getsize(path) - os.path.getsize(short) < 19 * base / 10
    assert os.path.getsize(state_files(path)[0]) < base / 3
    trajstore.convert(path, tmp_path / "lossy.tar", tolerance=0.1, last=1)
    assert not trajstore.recover(path, tmp_path / "recovered.tar").lost
    assert trajstore.verify(path).ok
    expected = train(tmp_path / "unbroken.tar", make(frozen=True), 22)
    for name in ("run.tar", "lossy.tar", "recovered.tar"):
        assert_same(train(tmp_path / name, make(1, frozen=True), 22, resume=True), expected)


def test_a_frame_that_a_kill_cut_off_comes_back_from_its_state_file(tmp_path, path):
    train(path, make(frozen=True), 2)
    size = os.path.getsize(path)
    train(path, make(frozen=True), 3, resume=True)
    os.truncate(path, size)
    expected = train(tmp_path / "unbroken.tar", make(frozen=True), 4)
    assert_same(train(path, make(1, frozen=True), 4, resume=True), expected)
    assert trajstore.Trajectory(path).frames == ["0", "1", "2", "3", "4"]


def test_without_its_state_files(path):
    final = train(path, make(), 2)
    state_files(path)[0].unlink()
    with pytest.raises(ModelError, match="no training state"):
        train(path, make(1), 3, resume=True)
    source = {"model": make(1)["model"]}
    with (
        pytest.warns(TrajstoreWarning, match="not end bit for bit"),
        trajstore.Recorder(path, source, resume=True) as recorder,
    ):
        assert recorder.range(3) == range(2, 3)
        assert_same(source["model"].state_dict(), final)


def test_a_lazy_model_has_no_first_frame(path):
    def script(epochs):
        with trajstore.Recorder(path, model := nn.LazyLinear(2), resume=True) as recorder:
            for _ in recorder.range(epochs):
                model(torch.ones(3))
                recorder.log()
        return model.state_dict()

    assert_same(script(1), script(2))
    assert trajstore.Trajectory(path).frames == ["1", "2"]


def test_a_keras_model_in_a_loop_of_ones_own(tmp_path, keras):
    def script(name, epochs):
        keras.utils.set_random_seed(0)
        model = training.small_model(keras)
        with trajstore.Recorder(tmp_path / name, model, resume=True) as recorder:
            for _ in recorder.range(epochs):
                model.train_on_batch(np.random.rand(8, 4), np.random.rand(8, model.output_shape[1]))
                recorder.log()
        return model.get_weights()

    script("b.tar", 2)
    arrays.assert_same_list(script("b.tar", 4), script("a.tar", 4))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"periode": 2}, UsageTypeError, "no option 'periode'. Did you mean 'period'"),
        ({"period": 0}, UsageError, "`period` must be at least 1"),
        ({"resume": True, "keep_states": 0}, UsageError, "cannot go with"),
        ({"resume": True, "exclude": "model/0*"}, UsageError, "cannot go with"),
    ],
)
def test_bad_options(path, options, error, message):
    with pytest.raises(error, match=message):
        trajstore.Recorder(path, make(), **options)


def test_it_must_be_entered_and_lets_go_after_an_error(path):
    with pytest.raises(UsageTypeError, match="in a `with` block"):
        trajstore.Recorder(path, make()).log()
    with pytest.raises(ZeroDivisionError), trajstore.Recorder(path, make(), keep_states=0) as one:
        one.log({"loss": 1 / 0})
    trajstore.Trajectory(path, "a").close()
    assert not state_files(path)


def test_a_metric_that_never_came_gets_a_warning(path):
    with pytest.warns(TrajstoreWarning, match="cannot monitor 'val_loss': the metrics were 'loss'"):
        train(path, make(), 3, monitor="val_loss")
    assert trajstore.Trajectory(path).frames == ["0", "3"]


def test_state_that_grows_and_shrinks_is_resumed_in_place(tmp_path, new_process):
    def script(name, epochs):
        new_process()
        seen, last = set(), collections.deque(maxlen=2)
        settings, pair = argparse.Namespace(done=0), ([], {"left": 0})
        kept = {"best": None, "lowest": math.inf, "todo": dict.fromkeys("abcd", 1), "outputs": []}
        kept |= {"counts": collections.Counter(), "losses": collections.defaultdict(list)}
        own = {"seen": seen, "last": last, "settings": settings, "pair": pair, "kept": kept}
        source = (parts := make()) | {"own": trajstore.State(own)}
        with trajstore.Recorder(tmp_path / name, source, resume=True) as recorder:
            for epoch in recorder.range(epochs):
                loss = step(parts)["loss"].detach()
                seen.add(epoch), last.append(epoch), pair[0].append(epoch), kept["todo"].popitem()
                settings.done += 1
                kept["counts"][epoch % 2] += 1
                kept["losses"][f"of {epoch}"].append(loss.item())
                kept["outputs"].append(torch.rand(epoch + 1))
                kept |= {"best": state_of(parts["model"]), "lowest": min(kept["lowest"], loss)}
                recorder.log()
        return seen, last, settings, pair, kept

    script("b.tar", 2)
    assert_same(script("b.tar", 2), script("c.tar", 2))
    assert_same(script("b.tar", 3), script("a.tar", 3))
    assert trajstore.Trajectory(tmp_path / "b.tar").frames == ["0", "1", "2", "3"]


def test_what_the_loop_unfroze_stays_so_and_passes_without_a_log_count(tmp_path):
    def script(name, epochs):
        with trajstore.Recorder(tmp_path / name, parts := make(0, True), resume=True) as recorder:
            for epoch in recorder.range(epochs):
                if epoch == 1:
                    parts["model"].requires_grad_().eval()
                logs = step(parts)
                if epoch % 2:
                    recorder.log(logs)
        return parts["model"].state_dict()

    script("b.tar", 2)
    assert_same(script("b.tar", 4), script("a.tar", 4))
    assert trajstore.Trajectory(tmp_path / "b.tar").frames == ["0", "2", "4"]


def test_logging_within_a_pass_is_not_resumed(path):
    def script():
        with trajstore.Recorder(path, parts := make(), resume=True) as recorder:
            for _ in recorder.range(2):
                recorder.log(step(parts)), recorder.log(step(parts))

    with pytest.warns(TrajstoreWarning, match="several times in one pass"):
        script()
    with pytest.raises(UsageError, match="cannot tell which passes are done"):
        script()


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("optimizer", "the Adam optimizer is not in the source"),
        ("scheduler", "scheduler is not in the source"),
        ("counts late", "changed after `log`"),
        ("breaks", "will train on if the script is run again"),
    ],
)
def test_a_slip_that_would_spoil_resuming_gets_a_warning(path, slip, message):
    parts, progress = make(), {"waited": 0}
    parts["scheduler"] = torch.optim.lr_scheduler.StepLR(parts["optimizer"], 1)
    source = {key: one for key, one in parts.items() if key != slip}
    source["progress"] = trajstore.State(progress)
    with (
        pytest.warns(TrajstoreWarning, match=message) as warned,
        trajstore.Recorder(path, source, resume=True) as recorder,
    ):
        for _ in recorder.range(3):
            recorder.log(step(parts))
            progress["waited"] += slip == "counts late"
            if slip == "breaks":
                break
    assert len(warned) == 1
