"""The kernel's paths and the NumPy reader agree, on sound chunks and on damaged ones."""

import contextlib
import os
import threading
import tracemalloc
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import xxhash
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import trajstore
from tests.support import arrays, processes, spec_reader
from trajstore._base import moments
from trajstore._formats.codec import kinds, native, survey
from trajstore._formats.codec.encoding import Tensor, encode_frame
from trajstore._formats.codec.native import _kernel as kernel
from trajstore._formats.codec.reference import modelled
from trajstore._formats.packed.frames import decoder
from trajstore.errors import TrajstoreWarning

FLOATS = [dtype for dtype in arrays.DTYPES if kinds.kind_of(dtype.name) is not None]
PATHS = ["portable", "AVX2", "AVX-512"]  # the fastest stands in for one that cannot run here


@contextlib.contextmanager
def on(path):
    kernel.use(path)
    try:
        yield
    finally:
        kernel.use("fastest")


def encode(values, bases, allowed=0.0):
    """The chunk, what a reader must get, and the bases that it needs."""
    data, *flat = (one.copy().reshape(-1).view(np.uint8) for one in (values, *bases))
    tensor = Tensor(kinds.MODELLED, values.dtype.name, values.shape, data, flat, allowed)
    ((chunk, (noted,)),) = encode_frame([tensor])
    return bytes(chunk), data, flat[: noted["bases_used"]]


def decoded(dtype, chunk, size, bases):
    """What all the decoders make of it; None if they all refuse it."""
    found = set()
    for reader, path in (*((kernel, path) for path in PATHS), (modelled, "fastest")):
        out = np.empty(size, np.uint8)
        try:
            with on(path):
                reader.decode_chunk(kinds.kind_of(dtype.name), chunk, out, *bases)
            found.add(out.tobytes())
        except ValueError:
            found.add(None)
    assert len(found) == 1
    return found.pop()


def history(rng, dtype, shape, speed, wild):
    """Three frames, newest first. Rows and columns have their own speeds, and some stay."""
    shape = (*shape[:-1], shape[-1] * (2 if dtype.kind == "c" else 1))
    moves = speed * rng.normal(size=shape) * rng.lognormal(size=shape[-1])
    moves *= rng.lognormal(size=(shape[0], 1)) * (rng.random((shape[0], 1)) < 0.8)
    start, kept = rng.normal(size=shape), rng.random(shape) < rng.choice([0.3, 1, 1])
    frames = []
    for time in (2, 1, 0):
        values = (start + moves * (time + rng.normal(size=shape) / 9)) * kept
        values = values.view("c16").astype(dtype) if dtype.kind == "c" else values.astype(dtype)
        noise = arrays.random_bits(rng, dtype, values.shape)
        frames.append(np.where(rng.random(values.shape) < wild, noise, values))
    return frames


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(1, 70), st.sampled_from([1, 7, 16, 33, 200])),
    speed=st.sampled_from([0, 1e-7, 1e-3, 0.05, 1]),
    wild=st.sampled_from([0, 0, 0.02, 1]),
    allowed=st.sampled_from([0, 0, 1e-7, 1e-3, 0.1]),
    count=st.integers(0, 2),
)
def test_all_write_and_read_the_same(dtype, seed, shape, speed, wild, allowed, count):
    rng = np.random.default_rng(seed)
    values, *bases = history(rng, dtype, shape, speed, wild)
    allowed *= dtype.itemsize > 1 and dtype.kind != "c"
    chunk, expected, used = encode(values, bases[:count], allowed)
    for path in PATHS[:2]:
        with on(path):
            assert encode(values, bases[:count], allowed)[0] == chunk
    assert len(chunk) <= values.nbytes + 1
    assert decoded(dtype, chunk, values.nbytes, used) == expected.tobytes()
    moved = (expected != values.reshape(-1).view(np.uint8)).reshape(values.size, -1).any(1)
    if moved.any():
        error = expected.view(dtype)[moved].astype("f8") - values.reshape(-1)[moved].astype("f8")
        assert np.abs(error).max() <= allowed * (1 + 1e-6)
    damaged = bytearray(chunk)
    damaged[rng.integers(min(len(chunk), rng.choice([12, 100, 10**6])))] ^= 1 << rng.integers(8)
    decoded(dtype, bytes(damaged), values.nbytes, used)
    assert decoded(dtype, chunk[:-1], values.nbytes, used) is None


@pytest.mark.parametrize("dtype", [one for one in FLOATS if one.itemsize <= 4], ids=str)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([90, 1000, 4097, 30_000]),
    share=st.sampled_from([0, 0.001, 0.02]),
    reach=st.sampled_from([1, 1, 3, 2**31]),
    pattern=st.sampled_from(["anywhere", "small", "run"]),
)
def test_all_write_and_read_the_same_few_changes(dtype, seed, size, share, reach, pattern):
    rng = np.random.default_rng(seed)
    base = (rng.normal(size=size) * rng.lognormal(size=size)).astype(dtype)
    order = {
        "anywhere": rng.permutation(size),
        "small": np.argsort(np.abs(base.astype("f4")) * rng.random(size)),
        "run": np.arange(size)[::-1],
    }
    values, places = base.copy(), order[pattern][: int(share * size)]
    words = values.view(f"u{dtype.itemsize}")
    words[places] += rng.integers(-reach, reach + 1, places.size).astype(words.dtype)
    chunk, _, used = encode(values, [base])
    assert chunk[0] == kinds.SPARSE or share > 0.001
    for path in PATHS[:2]:
        with on(path):
            assert encode(values, [base])[0] == chunk
    assert decoded(dtype, chunk, values.nbytes, used) == values.tobytes()
    for _ in range(4):
        damaged = bytearray(chunk)
        damaged[rng.integers(min(len(chunk), rng.choice([6, 10**6])))] ^= 1 << rng.integers(8)
        decoded(dtype, bytes(damaged), values.nbytes, used)
    assert decoded(dtype, chunk[:-1], values.nbytes, used) is None


def test_sparse_chunk_counts_places_among_the_small_elements():
    base, values = (one["w"] for one in arrays.post_training(2, shapes={"w": (512, 512)}))
    count = np.count_nonzero(values != base)
    chunk = encode(values, [base])[0]
    assert chunk[0] == kinds.SPARSE
    assert 8 * len(chunk) < count * (np.log2(np.e * values.size / count) + 1)  # places and signs


@pytest.mark.parametrize(("dtype", "allowed"), [(ml_dtypes.bfloat16, 0), ("f2", 0), ("f4", 1e-4)])
def test_the_step_before_makes_a_step_smaller(dtype, allowed):
    frames = arrays.post_training(3, shapes={"w": (300, 300)}, rate=5e-5, dtype=dtype)
    before, last, values = (one["w"] for one in frames)
    if allowed:
        before, last = (np.round(one / (2 * allowed)) * (2 * allowed) for one in (before, last))
    chunk, expected, used = encode(values, [last, before], allowed)
    assert chunk[0] & 16 and len(chunk) < 0.98 * len(encode(values, [last], allowed)[0])
    assert decoded(values.dtype, chunk, values.nbytes, used) == expected.tobytes()
    assert decoded(values.dtype, chunk, values.nbytes, used[:1]) is None


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16], ids=["f16", "bf16"])
@pytest.mark.parametrize("allowed", [0, 1e-7, 3e-3, 50])
def test_every_short_float(dtype, allowed):
    every = np.arange(2**16, dtype="u2")
    values, *bases = ((every + np.uint16(3 * i)).view(dtype) for i in range(3))
    chunk, expected, used = encode(values, bases, allowed)
    assert decoded(values.dtype, chunk, values.nbytes, used) == expected.tobytes()
    assert len(chunk) < values.nbytes / 2


@pytest.mark.parametrize("path", PATHS)
def test_checksum_is_xxh3(path):
    data = np.random.default_rng(0).integers(256, size=70_001, dtype=np.uint8)
    pieces = [data[1 : 1 + size] for size in (*range(2200), 70_000)]
    with on(path):
        assert survey.digests(pieces) == list(map(xxhash.xxh3_64_intdigest, pieces))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (100, 0.1), (0, 1e-30), (0, 1e30)])
def test_statistics_are_numpys(path, dtype, offset, scale):
    frames = history(np.random.default_rng(0), dtype, (700, 211), 0.1, 0)[:2]
    with np.errstate(all="ignore"):
        frames = [
            (one.astype("c16" if dtype.kind == "c" else "f8") * scale + offset) for one in frames
        ]
        frames = [one.astype(dtype) for one in frames]
    arrays.write(path, [{"w": one} for one in frames])
    stats, expected = trajstore.Trajectory(path).stats(), moments.measure(frames[1], frames[0])
    for name in ("std", "min", "max", "update"):
        np.testing.assert_allclose(stats[name][1, 0], getattr(expected, name), rtol=1e-6)


def test_scales_of_rows_and_columns_and_steady_motion_are_used():
    values, *bases = history(np.random.default_rng(0), np.dtype("f4"), (256, 256), 1e-4, 0)
    sizes = [len(encode(values, bases[:count])[0]) for count in range(3)]
    assert sizes[2] < 0.9 * sizes[1] < 0.6 * sizes[0]
    order = np.random.default_rng(0).permutation(values.size)
    values, *bases = (one.reshape(-1)[order].reshape(256, 256) for one in (values, *bases))
    assert sizes[2] < 0.9 * len(encode(values, bases)[0])


@pytest.mark.parametrize("tolerance", [None, 1e-3])
def test_any_number_of_threads_writes_the_same(tmp_path, monkeypatch, tolerance):
    frames = arrays.drifting(3, shapes={"big": (2100, 2100), "a": (300, 300), "b": (9,)})
    found = set()
    for threads in ("1", "3", "24"):
        monkeypatch.setenv("TRAJSTORE_THREADS", threads)
        arrays.write(tmp_path / "run.tar", frames, tolerance=tolerance, parity=False)
        with trajstore.Trajectory(tmp_path / "run.tar") as run:
            found.add(xxhash.xxh3_64_intdigest(b"".join(run[-1].values())))
    assert len(found) == 1
    assert tolerance or found == {xxhash.xxh3_64_intdigest(b"".join(frames[-1].values()))}


def test_calls_from_several_threads_do_not_mix():
    frames = [
        history(np.random.default_rng(i), np.dtype("f4"), (300, 400), 0.01, 0) for i in range(4)
    ]
    expected, found = [encode(one[0], one[1:])[0] for one in frames], [set() for _ in frames]

    def work(i):
        found[i].update(encode(frames[i][0], frames[i][1:])[0] for _ in range(30))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == [{one} for one in expected]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_has_threads_of_its_own(path, monkeypatch):
    monkeypatch.setenv("TRAJSTORE_THREADS", "3")
    frames = arrays.write(path, arrays.drifting(2, shapes={"w": (900, 900)}))
    if not (child := os.fork()):
        same = (trajstore.Trajectory(path)[-1]["w"] == frames[-1]["w"]).all()
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def only_the_kernel(monkeypatch):
    monkeypatch.setattr(decoder.Decoder, "read", mock.Mock(side_effect=AssertionError))


def varied_frames():
    shapes = {"big": (500, 300), "w": (40, 50), "tiny": (3,), "frozen": (30, 30)}
    frames = arrays.drifting(9, shapes=shapes)
    for i, frame in enumerate(frames):
        frame.update(frozen=frames[i // 6]["frozen"], tied=frame["w"], step=np.array(i))
        frame.update(short=frame["w"].astype(ml_dtypes.bfloat16), wide=frame["w"].astype("f8"))
    return frames


@pytest.mark.parametrize("order", [range(9), range(8, -1, -1), [5, 2, 8, 8, 3, 0, 7]], ids=str)
def test_kernel_follows_chains_by_itself(path, only_the_kernel, order):
    frames = arrays.write(path, varied_frames(), keyframe_interval=7)
    with trajstore.Trajectory(path) as run:
        for i in order:
            arrays.assert_same_list(list(run[i].values()), list(frames[i].values()))
            assert not run[i]["big"].flags.writeable


def test_kernel_decodes_each_frame_once_when_they_come_in_order(path, only_the_kernel):
    frames = arrays.write(path, varied_frames(), parity=False)
    with trajstore.Trajectory(path) as run, open(path, "r+b", buffering=0) as file:
        for frame, expected in zip(run, frames, strict=True):
            arrays.assert_same_list(list(frame.values()), list(expected.values()))
            for place in map(frame._stored.reader.place, range(len(frame))):
                for chunk in map(place.chunk, range(place.record.chunk_count)):
                    os.pwrite(file.fileno(), bytes(chunk.length), chunk.offset)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_forged_records_give_the_right_values_or_none(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "forged.tar"
    frames = arrays.drifting(4, shapes={"w": (40, 50), "v": (40, 50), "tiny": (3,)})
    if not path.exists():
        arrays.write(path, frames)
    with trajstore.Trajectory(path) as run:
        tables = [frame._stored.reader.table for frame in run]
        for at, byte in changes:
            records, chunks, bases = (table := tables[at % 4]).parts
            both = bytearray(records + chunks)
            both[at // 4 % len(both)] = byte if at % 3 else byte % 6
            assume(1 not in both[: len(records) : 60])  # which truly says: the same as before
            table.parts = bytes(both[: len(records)]), bytes(both[len(records) :]), bases
        arrays.assert_same_list(list(run[3].values()), list(frames[3].values()))


def test_frame_that_codes_to_little_takes_no_more_memory(path, monkeypatch):
    monkeypatch.setenv("TRAJSTORE_THREADS", "2")
    frame = np.random.default_rng(0).random(16_000_000, "f4")
    tracemalloc.start()
    with trajstore.Trajectory(path, "w") as run:
        for i in range(4):
            frame[i] = 2
            run.append({"w": frame})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * frame.nbytes


def test_arrays_that_do_not_fit_are_refused():
    chunk, data, _ = encode(np.linspace(0, 1, 500, dtype="f4"), [])
    for kind, out, bases in [
        (kinds.F32, data[:-1], ()),
        (kinds.F32, data, (data[4:],)),
        (kinds.F32, np.empty(kinds.CHUNK_BYTES + 4, np.uint8), ()),
        (6, data, ()),
    ]:
        with pytest.raises(ValueError, match="size"):
            kernel.decode_chunk(kind, chunk, out, *bases)
    with pytest.raises(ValueError, match="room"):
        kernel.encode(
            [(kinds.F32, data, None, None, None, 0, 1, 0, 0, 0, None, None)], data.copy(), 1
        )


@pytest.mark.parametrize("tolerance", [None, 1e-3])
def test_with_and_without_the_kernel_in_turn(path, monkeypatch, tolerance):
    frames, met = arrays.drifting(12, shapes={"w": (90, 70), "b": (200,)}), set()
    for turn in range(4):
        monkeypatch.setattr(native, "kernel", None if turn % 2 else kernel)
        arrays.write(path, frames[3 * turn : 3 * turn + 3], "a", tolerance=tolerance)
    stored = [
        {"w": one["weight", "w"], "b": one["weight", "b"]}
        for *_, one in spec_reader.read(path, met)[None]
    ]
    assert {("codec", 3), ("codec", 5)} <= met
    for one, truth in zip(stored, frames, strict=True):
        assert np.abs(one["w"] - truth["w"]).max() <= 1.1 * (tolerance or 0)
    for reader in (None, kernel):
        monkeypatch.setattr(native, "kernel", reader)
        arrays.assert_holds(path, stored)
        arrays.assert_same_frame(trajstore.Trajectory(path)[-1], stored[-1])


@pytest.mark.parametrize("action", ["write", "read"])
def test_slow_path_warns_once_and_only_of_a_large_frame(path, monkeypatch, action):
    small, large = ({"w": np.ones(size, "i4")} for size in (1000, 5_000_000))
    arrays.write(path, [small, large])
    monkeypatch.setattr(native, "kernel", None)
    monkeypatch.setattr(native, "_has_warned", False)

    def use(number):
        if action == "read":
            return trajstore.Trajectory(path)[number]["w"]
        return arrays.write(path, [(small, large)[number]])

    use(0)
    with pytest.warns(TrajstoreWarning, match=f"{path.name}.*C compiler"):
        use(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        use(1)


def test_version_names_the_codec():
    assert (
        f"(compiled codec, {kernel.use()})"
        in processes.python("-m", "trajstore", "--version").stdout
    )
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo") as file:
            assert kernel.use().startswith("AVX") == (" avx2 " in file.read())


def test_copy_of_any_size_and_alignment_touches_nothing_beside_it():
    data = np.random.default_rng(0).integers(1, 256, 5000, np.uint8)
    for start in range(65):
        for size in (0, 1, 31, 63, 64, 65, 127, 128, 4099):
            out, wanted = np.zeros((2, 5000), np.uint8)
            wanted[start : start + size] = data[3 : 3 + size]
            kernel.copy(out[start : start + size], data[3 : 3 + size], 2)
            assert (out == wanted).all()
    with pytest.raises(ValueError, match="different sizes"):
        kernel.copy(out[:10], data[:11], 2)
