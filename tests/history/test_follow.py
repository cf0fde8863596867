"""`follow` and `replay` on plain arrays, which are patched in place as PyTorch's tensors are."""

import subprocess
import sys
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import trajstore
from tests.support import arrays, processes, tuning
from trajstore._formats.base_models.finding import BaseFinder
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore.errors import DamageError, ModelError, TrajstoreError

pytestmark = pytest.mark.usefixtures("each_codec")
SMALL = {"wide": (300, 300), "bias": (200,)}
RUNS = {
    "sparse": lambda count: arrays.post_training(count),
    "trend": lambda count: arrays.post_training(count, shapes=SMALL, rate=5e-5),
    "dense": lambda count: arrays.drifting(count, shapes=SMALL),
}


def blank(frame):
    return {name: np.zeros_like(one) for name, one in frame.items()}


def wipe_chunks(path, frame):
    """Destroy a frame's values in the file, so that no reader can go through them again."""
    with open(path, "r+b") as file:
        for place in map(frame._stored.reader.place, range(len(frame))):
            for chunk in map(place.chunk, range(place.record.chunk_count)):
                file.seek(chunk.offset)
                file.write(b"\xaa" * chunk.length)


@pytest.fixture(params=["in the kernel", "in Python"])
def either_way(request, monkeypatch):
    if request.param == "in Python":
        monkeypatch.setattr(Decoder, "patch_in_kernel", lambda *arguments: arguments[-1])


@pytest.mark.parametrize("tolerance", [None, 1e-3])
@pytest.mark.parametrize("kind", RUNS)
def test_each_step_is_decoded_once_into_the_same_memory(path, either_way, kind, tolerance):
    frames = arrays.write(path, RUNS[kind](9), parity=False, tolerance=tolerance)
    truth = [dict(frame.items()) for frame in trajstore.Trajectory(path)]
    model = blank(frames[0])
    memory = dict(model)
    with trajstore.Trajectory(path) as run:
        for frame, same in run.replay(model=model):
            assert same is model and all(model[name] is memory[name] for name in model)
            arrays.assert_same_frame(model, truth[frame.index])
            if frame.index == 4:
                for earlier in run[:5]:
                    wipe_chunks(path, earlier)


@pytest.mark.parametrize("kind", RUNS)
def test_it_catches_up_and_mends_drift(path, either_way, kind):
    frames = RUNS[kind](14)
    model = blank(frames[0])
    with trajstore.Trajectory(path, "w", keyframe_interval=8) as writer:
        following = trajstore.Trajectory(path).follow(model, timeout=0)
        for newest, drifts in [(1, 0), (2, 0), (3, 1), (6, 0), (7, 1), (10, 0), (11, 1), (13, 1)]:
            for frame in frames[len(writer) : newest + 1]:
                writer.append(frame)
            if drifts:
                next(iter(model.values()))[::7] = 1e-4
            assert next(following).index == newest
            arrays.assert_same_frame(model, frames[newest])
        writer.append(frames[-1])
        model["bias"][3] = 9  # in a tensor that the step leaves as it was
        assert [frame.index for frame in following] == [14]
        arrays.assert_same_frame(model, frames[-1])


@pytest.mark.parametrize("order", [[5, 2, 8, 8, 3, 0, 7], [8, 7, 6]], ids=str)
@pytest.mark.parametrize("kind", RUNS)
def test_replay_in_any_order_and_on_a_base(path, either_way, kind, order):
    frames = RUNS[kind](9)
    base = tuning.save(frames[0], path.with_name("base.safetensors"))
    arrays.write(path, frames, keyframe_interval=4, base=base)
    for frame, model in trajstore.Trajectory(path).replay(order, blank(frames[0])):
        arrays.assert_same_frame(model, frames[frame.index])


def test_a_model_that_was_loaded_from_the_base_needs_no_base(path, either_way, monkeypatch):
    frames = arrays.post_training(4, shapes={"wide": (700, 500)})
    arrays.write(path, frames, base=tuning.save(frames[0], path.with_name("base.safetensors")))
    monkeypatch.setattr(BaseFinder, "read", mock.Mock(side_effect=AssertionError))
    model = {"wide": frames[0]["wide"].copy()}
    next(trajstore.Trajectory(path).follow(model))
    arrays.assert_same_frame(model, frames[-1])


@pytest.mark.filterwarnings("ignore:.*no compiled codec")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_it_holds_no_second_copy(path, each_codec, either_way, monkeypatch, dtype):
    monkeypatch.setattr("trajstore._frameworks.following._ROOM", 0)
    monkeypatch.setattr("trajstore._formats.packed.frames.patching._PIECE_BYTES", 512 << 10)
    frames = arrays.post_training(4, shapes={"w": (3000, 1400)}, rate=3e-5, dtype=dtype)
    model, peaks = blank(frames[0]), []
    with trajstore.Trajectory(path, "w") as writer:
        following = trajstore.Trajectory(path).follow(model, timeout=0)
        for frame in frames:
            writer.append(frame)
            writer.flush()
            tracemalloc.start()
            next(following)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    arrays.assert_same_frame(model, frames[-1])
    assert max(peaks) < (0.6 if each_codec == "kernel" else 0.9) * model["w"].nbytes


def test_a_damaged_frame_leaves_the_model_at_the_one_before(path, either_way):
    frames = arrays.write(path, RUNS["sparse"](4), parity=False)
    model = blank(frames[0])
    with trajstore.Trajectory(path) as run, open(path, "r+b") as file:
        file.seek(run[2]._stored.reader.place(0).chunk(1).offset)
        file.write(b"\xaa" * 9)
        file.flush()
        with pytest.raises(DamageError, match=r"frame '2'.*wide"):
            list(run.replay(model=model))
        arrays.assert_same_frame(model, frames[1])
        with pytest.raises(DamageError, match="left with a part"):
            next(run.follow(blank(frames[0])))


@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize("event", ["reopened", "replaced", "deleted", "pruned", "quota"])
def test_it_goes_on_through_what_a_writer_does(path, event, segmented):
    frames = arrays.post_training(9, shapes=SMALL)
    arrays.write(path, frames[:3], segmented=segmented)
    following = trajstore.Trajectory(path).follow(model := blank(frames[0]), timeout=60)
    assert next(following).label == "2"
    options = {"keep": trajstore.Keep(last=1)} if event == "quota" else {}
    for stop in (6, 9):
        if event == "pruned":
            trajstore.prune(path, last=1)
        if event == "deleted":
            path.unlink()
        mode = "w" if event in ("replaced", "deleted") else "a"
        arguments = path, frames[stop - 3 : stop], mode
        writer = threading.Timer(0.05, arrays.write, arguments, options | {"segmented": segmented})
        writer.start()
        while not np.array_equal(model["wide"], frames[stop - 1]["wide"]):
            next(following)
            assert any(np.array_equal(model["wide"], one["wide"]) for one in frames[:stop])
        writer.join()
        arrays.assert_same_frame(model, frames[stop - 1])


WRITER = """
import sys, trajstore
from tests.support import arrays
with trajstore.Trajectory(sys.argv[1], "a", keep=eval(sys.argv[2])) as run:
    frames = arrays.post_training(40, shapes={"wide": (300, 300), "bias": (200,)})
    for step in range(len(run.logs["step"]), 40):
        run.append(frames[step], step=step)
"""


@pytest.mark.parametrize("keep", ["None", "trajstore.Keep(last=1)"])
def test_it_follows_another_process_that_is_killed_and_run_again(path, keep):
    frames = arrays.post_training(40, shapes=SMALL)
    arrays.write(path, [])
    command, model = [sys.executable, "-c", WRITER, path, keep], blank(frames[0])
    writer, is_first = subprocess.Popen(command, env=processes.environment()), True
    with trajstore.Trajectory(path) as run:
        for frame in run.follow(model, timeout=120):
            arrays.assert_same_frame(model, frames[frame.step])
            if frame.step == 39:
                break
            if is_first:
                writer.kill()
                writer.wait()
                writer, is_first = subprocess.Popen(command, env=processes.environment()), False
    assert writer.wait() == 0 and frame.step == 39


def test_without_a_model_it_yields_frames_until_the_timeout(path):
    frames = arrays.write(path, arrays.drifting(3))
    with trajstore.Trajectory(path) as run, mock.patch("time.sleep") as sleep:
        (frame,) = run.follow(timeout=0.02)
        arrays.assert_same_frame(frame, frames[2])
        assert sleep.called
        for bad in (-1, float("nan"), "3", True):
            with pytest.raises(TrajstoreError, match="timeout"):
                run.follow(timeout=bad)


def test_a_model_that_does_not_fit_is_left_alone(path):
    frames = arrays.write(path, arrays.drifting(2))
    model = blank(frames[0]) | {"bias": np.zeros(4, "f4")}
    with pytest.raises(ModelError, match="bias"):
        next(trajstore.Trajectory(path).follow(model))
    assert not model["kernel"].any()


def test_keras_model_follows_a_fit_with_its_exact_end(path, keras):
    from tests.support import training

    trained, worker = training.small_model(keras), training.small_model(keras)
    arrays.write(path, [])
    following, seen = trajstore.Trajectory(path).follow(worker, timeout=0), []

    def look(epoch, logs):
        seen.append(frame := next(following))
        arrays.assert_same_list(worker.get_weights(), list(frame.values()))

    watcher = keras.callbacks.LambdaCallback(on_epoch_end=look)
    training.fit(trained, trajstore.Logger(path, tolerance=1e-2), watcher, epochs=3)
    list(following)
    assert [frame.label for frame in seen] == ["1", "2", "3"]
    arrays.assert_same_list(worker.get_weights(), trained.get_weights())


@pytest.mark.parametrize("max_size", [None, "10MB"])
def test_a_frame_that_supersedes_an_earlier_one_is_the_newest(path, keras, max_size):
    from tests.support import training

    trained, worker = training.small_model(keras), training.small_model(keras)
    with trajstore.Trajectory(path, "w", max_size=max_size) as writer:
        following = trajstore.Trajectory(path).follow(worker, timeout=0)
        for label in "abac":
            trained.set_weights([one + 1 for one in trained.get_weights()])
            writer.save(trained, label)
            assert next(following).label == label
            arrays.assert_same_list(worker.get_weights(), trained.get_weights())
