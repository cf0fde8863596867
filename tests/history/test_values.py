"""Every value comes back bit for bit."""

import ctypes

import numpy as np
import pytest

import trajstore
from tests.support import arrays
from trajstore.errors import UsageTypeError


@pytest.mark.parametrize("dtype", arrays.DTYPES, ids=str)
def test_every_dtype_in_every_shape(path, dtype):
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (3, 0, 2), (1,), (7, 9), (2, 3, 4, 50)]
    frames = [{str(s): arrays.random_bits(rng, dtype, s) for s in shapes} for _ in range(4)]
    arrays.assert_holds(path, arrays.write(path, frames))


def test_special_floats_inside_a_smooth_history(path):
    frames = arrays.drifting(6)
    special = np.array([0x7FC00123, 0xFF800001, 0x80000000, 0x7F800000, 0xFF800000, 1], "u4")
    for i, frame in enumerate(frames):
        frame["kernel"].view("u4")[i, :6] = special
    arrays.assert_holds(path, arrays.write(path, frames))


def test_strided_and_big_endian_input(path):
    base = arrays.random_bits(np.random.default_rng(0), np.dtype("f4"), (20, 30))
    swapped = base.byteswap().view(">f4")
    given = {
        "t": base.T,
        "s": base[::-2, 1::3],
        "big": swapped,
        "b": np.broadcast_to(base[0], (3, 30)),
    }
    arrays.write(path, [given])
    arrays.assert_holds(path, [{**given, "big": base}])


def test_tensor_of_several_chunks(path):
    frames = arrays.drifting(4, shapes={"w": (700, 401)})
    arrays.assert_holds(path, arrays.write(path, frames))


def test_text(path):
    frames = [
        {
            "bytes": np.array([b"", b"a\0", b"\xff" * 300 * n], object),
            "str": np.array([["é", "\ud800" * n]], object),
            "fixed": np.array(["ab", "ünï"]),
            "fixed bytes": np.array([b"ab"]),
        }
        for n in (1, 1, 2)
    ]
    arrays.assert_holds(path, arrays.write(path, frames))


def test_nested_sources_get_paths_for_names(path):
    one = np.ones(2)
    arrays.write(path, [{"a": {"b": one, 3: [one * 2, None]}, "n": 5, "l": [1.0, 2.0]}])
    expected = {"a/b": one, "a/3/0": one * 2, "n": 5, "l": [1.0, 2.0]}
    arrays.assert_holds(path, [expected])


def test_tied_tensor_is_stored_once_under_both_names(path):
    tied = np.random.default_rng(0).normal(size=50_000)
    arrays.assert_holds(path, arrays.write(path, [{"in": tied, "out": tied}]))
    assert path.stat().st_size < 1.1 * tied.nbytes


def test_changing_an_array_after_append_changes_nothing(path):
    live = np.zeros(100_000, "f4")
    with trajstore.Trajectory(path, "w") as run:
        for _ in range(5):
            run.append({"w": live})
            live += 1
    arrays.assert_holds(path, [{"w": np.full(100_000, i, "f4")} for i in range(5)])


def test_what_is_read_cannot_spoil_later_reads(path):
    frames = arrays.write(path, arrays.drifting(3))
    with trajstore.Trajectory(path) as run:
        with pytest.raises(ValueError, match="WRITEABLE"):
            run[1]["kernel"].flags.writeable = True
        run.get_weights(1)[0][...] = 0
        arrays.assert_same_frame(run[2], frames[2])


@pytest.mark.parametrize("reopened", [False, True])
def test_writing_into_what_a_writer_gave_spoils_no_frame(path, reopened):
    first, second = arrays.drifting(2)
    with trajstore.Trajectory(path, "w") as run:
        run.append(first)
        if reopened:
            run.close()
        with trajstore.Trajectory(path, "a") if reopened else run as writer:
            given = writer[0]["kernel"]
            # As `torch.from_numpy` does, which ignores that it is read-only.
            ctypes.memset(given.ctypes.data, 1, given.nbytes // 50)
            writer.append(second)
    arrays.assert_holds(path, [first, second])


@pytest.mark.parametrize(
    "bad",
    [object(), np.array(["2020-01-01"], "M8[D]"), np.zeros(2, "f4,i4"), np.ma.zeros(2), {len}],
)
def test_what_cannot_be_stored_is_refused_by_name(path, bad):
    with trajstore.Trajectory(path, "w") as run:
        with pytest.raises(UsageTypeError, match=r"run\.tar: cannot store 'odd'"):
            run.append({"fine": np.ones(2), "odd": bad})
        assert len(run) == 0
