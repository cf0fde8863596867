import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trajstore
from tests.support import arrays, processes
from trajstore._formats.codec.reference import lossless


@pytest.mark.parametrize("dtype", arrays.DTYPES, ids=str)
@given(seed=st.integers(0, 2**32), size=st.integers(1, 3000), changed=st.floats(0, 1))
def test_any_bits_come_back_against_any_bases(dtype, seed, size, changed):
    rng = np.random.default_rng(seed)
    chain = [arrays.random_bits(rng, dtype, (size,))]
    for _ in range(2):
        noise = arrays.random_bits(rng, dtype, (size,))
        chain.insert(0, np.where(rng.random(size) < changed, noise, chain[0]))
    data, *bases = (one.view(np.uint8) for one in chain)
    for count in range(3):
        chunk, used = lossless.encode(data, dtype.name, bases[:count])
        out = np.empty_like(data)
        lossless.decode(chunk, dtype.name, bases[:used], out)
        arrays.assert_same_bits(out, data)


def test_steady_motion_costs_less_from_two_frames_than_from_one():
    frames = arrays.drifting(30, shapes={"w": (20_000,)})
    data, *bases = (frame["w"].view(np.uint8) for frame in frames[:-4:-1])
    sizes = [len(lossless.encode(data, "float32", bases[:count])[0]) for count in range(3)]
    assert sizes[2] < 0.95 * sizes[1] < 0.6 * sizes[0]


def test_unrelated_base_is_not_used():
    rng = np.random.default_rng(0)
    data, base = (rng.normal(size=20_000).astype("f4").view(np.uint8) for _ in range(2))
    assert lossless.encode(data, "float32", [base])[1] == 0


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.full
def test_decoding_is_the_same_where_denormals_are_flushed(path, dtype):
    frames = [
        {"w": frame["w"].astype(dtype)} for frame in arrays.drifting(8, shapes={"w": (4000,)})
    ]
    for frame in frames:
        frame["w"][::3] *= np.finfo(dtype).tiny * 2.0 ** (np.arange(1334) % 60 - 10)
        frame["w"][5] = 0
    arrays.write(path, frames)
    found = processes.script(
        """
        import sys, torch, trajstore
        assert torch.set_flush_denormal(True)
        print(trajstore.Trajectory(sys.argv[1])[-1]["w"].tobytes().hex())
        """,
        path,
    )
    assert found.stdout.strip() == frames[-1]["w"].tobytes().hex()


def test_unchanged_tensor_is_stored_once_also_across_keyframes(path):
    trunk = np.random.default_rng(0).normal(size=100_000).astype("f4")
    frames = [{"trunk": trunk, **frame} for frame in arrays.drifting(20, shapes={"head": (10,)})]
    arrays.write(path, frames[:10], keyframe_interval=4)
    arrays.write(path, frames[10:], "a", keyframe_interval=4)
    assert path.stat().st_size < trunk.nbytes
    arrays.assert_holds(path, frames)


def test_deltas_go_on_after_reopening(path, tmp_path):
    frames = arrays.drifting(10, shapes={"w": (50_000,)})
    for frame in frames:
        arrays.write(path, [frame], "a", parity=False)
    arrays.write(tmp_path / "once.tar", frames, parity=False)
    assert path.stat().st_size < 1.02 * (tmp_path / "once.tar").stat().st_size
    with trajstore.Trajectory(path) as run:
        arrays.assert_same_frame(run[7], frames[7])
