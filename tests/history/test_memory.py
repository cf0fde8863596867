"""Large frames go through memory in pieces, and come out as small ones do."""

import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajstore
from tests.support import spec_reader
from tests.support.tuning import bits, peak, pretrained, save, stored_bits, tuned, write
from trajstore._base import memory_use
from trajstore._cli import main
from trajstore._formats.packed.frames.encoder import FrameEncoder
from trajstore.errors import DamageError, StorageError, UsageError

LARGE = pretrained(size=300_000, count=2)


def mixed(frames=5):
    found = tuned(LARGE, frames)
    for at, frame in enumerate(found):
        frame["counts"] = np.arange(200_001) // (at + 1)
        frame["words"] = np.array([f"w{n % (at + 5)}" for n in range(70_001)], "U3")
        frame["tied"], frame["empty"] = frame["model.h.1.weight"], np.zeros((0, 3))
    return found


@pytest.fixture
def no_room(monkeypatch, in_pieces):
    monkeypatch.setattr(memory_use, "LEAST", 1)
    monkeypatch.setattr(memory_use.Allowance, "for_values", 0)
    monkeypatch.setattr(memory_use.Allowance, "batch_bytes", 512 << 10)


@pytest.mark.parametrize("tolerance", [None, 1e-3])
@pytest.mark.parametrize("with_base", [False, True])
def test_model_that_is_not_copied_is_stored_as_it_was(
    path, no_room, each_codec, tolerance, with_base
):
    frames, base = mixed(), save(LARGE, path.with_name("base.safetensors")) if with_base else None
    live = {name: one.copy() for name, one in frames[0].items()}
    with trajstore.Trajectory(
        path, "w", tolerance=tolerance, base=base, keyframe_interval=4
    ) as run:
        for frame in frames:
            for name in live:
                live[name][...] = frame[name]
            run.append(live)
            assert bits([live]) == bits([frame])
    assert trajstore.verify(path).ok
    with trajstore.Trajectory(path) as run:
        for frame, appended in zip(run, frames, strict=True):
            for name, bound in frame.bounds.items():
                if bound:
                    assert np.abs(frame[name] - appended[name]).max() <= bound < 1.1e-3
                else:
                    np.testing.assert_array_equal(frame[name], appended[name])
        assert run[-1].exact == (tolerance is None)
        moved = run[2]["tied"].astype("f8") - run[1]["tied"]
        assert run.stats("tied")["update"][2, 0] == pytest.approx(np.linalg.norm(moved), 1e-4)


def test_interrupted_append_stores_no_mixed_frame(path, no_room, monkeypatch):
    live, go_on = {"w": np.zeros(400_000, "f4")}, threading.Event()
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="training went on"):
        write_values = FrameEncoder.write_values
        patch.setattr(FrameEncoder, "write_values", lambda *a: (go_on.wait(), write_values(*a)))
        with trajstore.Trajectory(path, "w") as run:
            queue = run._run.writer._queue
            with monkeypatch.context() as interrupted:
                interrupted.setattr(queue, "drain", interrupt)
                with pytest.raises(KeyboardInterrupt):
                    run.append(live)
            live["w"] += 1
            go_on.set()
    assert len(trajstore.Trajectory(path)) == 0


def interrupt():
    raise KeyboardInterrupt


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(1, 6), st.sets(st.integers(0, 6), min_size=1), st.booleans())
def test_any_copy_in_pieces_has_the_same_frames(tmp_path_factory, before, after, chosen, is_lossy):
    folder, frames = tmp_path_factory.mktemp("copies"), tuned(pretrained(size=140_000, count=2), 7)
    path = write(
        folder / "a.tar", frames, keyframe_interval=before, tolerance=1e-3 * is_lossy or None
    )
    wanted, out = stored_bits(path), folder / "b.tar"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_use, "LARGE_FRAME", 0)
        patch.setattr(memory_use, "BATCH_BYTES", 512 << 10)
        trajstore.convert(path, out, frames=sorted(chosen), keyframe_interval=after)
    assert stored_bits(out) == [wanted[at] for at in sorted(chosen)]
    with trajstore.Trajectory(path) as old, trajstore.Trajectory(out) as new:
        assert max(frame._stored.reader.since_keyframe() for frame in new) < after
        assert [frame.bounds for frame in new] == [old[at].bounds for at in sorted(chosen)]
        np.testing.assert_allclose(
            new.stats()["update"], old[sorted(chosen)].stats()["update"], 1e-4
        )


def test_tools_give_in_pieces_what_they_give_whole(path, request):
    write(path, frames := mixed())

    def results(name):
        copy, saved, small = (path.with_name(f"{name}-{n}.tar") for n in range(3))
        trajstore.convert(path, copy)
        trajstore.convert(path, small, tolerance=1e-2, every=2)
        assert not trajstore.recover(path, saved).lost and trajstore.verify(small).ok
        assert stored_bits(copy) == stored_bits(saved) == bits(frames)
        assert len(spec_reader.read(copy)[None]) == len(frames)
        mean = path.with_name(f"{name}.npz")
        assert main(["average", str(path), str(mean)]) == 0
        with trajstore.Trajectory(path) as run:
            changes, held = run.diff(0, -1), run.average(decay=0.5)
            figures = dict(run[::2].stats())
        deltas = {k: one.delta for k, one in pickle.loads(pickle.dumps(changes)).items()}
        exact = bits([np.load(mean), held, deltas])
        sizes = [one.stat().st_size for one in (copy, saved, small)]
        return exact, [[*sizes, changes.l2, changes.relative, changes.changed], *figures.values()]

    whole = results("whole")
    request.getfixturevalue("in_pieces")
    pieces = results("pieces")
    assert pieces[0] == whole[0]
    np.testing.assert_allclose(pieces[1][0], whole[1][0], 1e-2)
    for ours, theirs in zip(pieces[1][1:], whole[1][1:], strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_damage_within_a_large_tensor_is_found_and_not_copied(path, in_pieces):
    frames = tuned(LARGE, 3)
    write(path, frames, parity=False)
    with open(path, "r+b") as file:
        file.seek(1_800_000)
        file.write(b"damage")
    hit = [(one.frame, one.tensors) for one in trajstore.verify(path).damage if one.frame]
    assert hit == [(label, ("model.h.1.weight",)) for label in "012"]
    with pytest.raises(DamageError, match=r"h\.1\.weight"):
        trajstore.convert(path, path.with_name("copy.tar"))
    write(path, frames[-1:], "a", max_memory="32MB")
    assert bits(trajstore.Trajectory(path)[-1:]) == bits(frames[-1:])


@pytest.mark.full
@pytest.mark.parametrize("tensors", [1, 40])
def test_peaks_stay_far_below_a_frame(path, tensors, monkeypatch):
    for name, value in {"LARGE_FRAME": 0, "BATCH_BYTES": 1 << 20, "FOR_TOOLS": 32_000_000}.items():
        monkeypatch.setattr(memory_use, name, value)
    monkeypatch.setattr("trajstore._formats.packed.frames.recent.ON_TRIAL_BYTES", 4 << 20)
    monkeypatch.setattr("trajstore._checkpoints.formats.checkpoint.IN_MEMORY_BYTES", 0)
    live, size = pretrained(size=30_000_000 // tensors, count=tensors), 120_000_000

    def train():
        with trajstore.Trajectory(path, "w", max_memory="40MB") as run:
            for _ in range(3):
                run.append(live)
                for one in live.values():
                    one *= np.float32(1.001)

    assert peak(train) < 40_000_000
    a, out = str(path), str(path.with_name("out"))
    for command in (
        ["verify", a],
        ["diff", a],
        ["stats", a, "--distance"],
        ["convert", a, f"{out}1.tar"],
        ["convert", a, f"{out}2.tar", "--tolerance", "0.01"],
        ["recover", a, f"{out}3.tar"],
        ["export", a, f"{out}.safetensors"],
        ["import", f"{out}.safetensors", f"{out}4.tar"],
        ["average", a, f"{out}.npz"],
    ):
        statuses = []
        assert peak(lambda: statuses.append(main(command))) < size / 2, command  # noqa: B023
        assert statuses == [0]
    import safetensors.numpy

    exported = safetensors.numpy.load_file(f"{out}.safetensors")
    assert bits([exported]) == stored_bits(f"{out}4.tar") == stored_bits(path)[-1:]


def test_reader_keeps_little_until_it_reads_a_second_frame(path, decoded, monkeypatch):
    monkeypatch.setattr("trajstore._formats.packed.frames.recent.ON_TRIAL_BYTES", 200_000)
    with trajstore.Trajectory(write(path, tuned(pretrained(count=20), 6))) as run:
        recent = run._history.group.decoder.recent
        for name in run[2]:
            run[2][name]
        assert recent.size() <= 200_000
        dict(run[3].items()), decoded.clear(), dict(run[4].items())
        assert len(decoded) == 19  # one step for each tensor that moves


def test_max_memory_is_checked(path):
    with pytest.raises(UsageError, match="at least 32"):
        trajstore.Trajectory(path, "w", max_memory="1MB")
    assert not path.exists()


@pytest.mark.parametrize("version", [1, 2])
def test_free_memory_is_within_the_tightest_cgroup(tmp_path, version):
    names = memory_use._CGROUP_FILES["" if version == 2 else "memory"]
    top = "sys/fs/cgroup" + "/memory" * (version == 1)
    files = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"}
    files["proc/self/cgroup"] = (
        "0::/job/step\n" if version == 2 else "4:memory:/job/step\n3:cpu:/\n"
    )
    for folder, limit in (("job", "5000000"), ("job/step", "max")):
        contents = {names[0]: limit, names[1]: "3000000", "memory.stat": f"{names[2]} 1000000"}
        files |= {f"{top}/{folder}/{name}": f"{one}\n" for name, one in contents.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert memory_use.free_bytes(tmp_path) == 3_000_000


def test_keras_base_that_is_frozen_is_in_no_state_file(path, keras, new_process):
    def train(epochs):
        new_process()
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(512, trainable=False), keras.layers.Dense(1)
        model, x = keras.Sequential([keras.Input((256,)), *layers]), np.eye(256, dtype="f4")
        model.compile("adam", "mse")
        logger = trajstore.Logger(path, resume=True, keep_states=9)
        model.fit(x, x[:, :1], epochs=epochs, verbose=0, shuffle=False, callbacks=[logger])
        return [one.tobytes() for one in model.get_weights()]

    train(1)
    resumed = train(2)
    trajstore.convert(path, path.with_name("small.tar"), tolerance=0.01)
    sizes = [one.stat().st_size for one in path.parent.glob("*.state-*")]
    assert len(sizes) >= 4 and max(sizes) < 100_000
    assert (
        trajstore.Trajectory(path.with_name("small.tar")).load(state=True).optimizer.iterations
        == 16
    )
    path = path.with_name("unbroken.tar")
    assert resumed == train(2)
