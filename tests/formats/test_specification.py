"""What trajstore writes, a reader made from docs/format.md alone reads back bit for bit."""

import ml_dtypes
import numpy as np
import pytest

import trajstore
from tests.support import arrays, spec_reader
from tests.support.arrays import DTYPES, assert_same_frame, drifting, random_bits, write

pytestmark = pytest.mark.usefixtures("each_codec")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def weights(frame):
    return {("weight", name): array for name, array in frame.items()}


def assert_reads(path, frames, group=None):
    """Return the features of the format that the reader met."""
    met = set()
    for (_, _, found), expected in zip(spec_reader.read(path, met)[group], frames, strict=True):
        assert_same_frame(found, weights(expected))
    return met


def round_trip(path, frames, **options):
    return assert_reads(path, write(path, frames, **options))


def unclosed(path, flushed, later=()):
    """The file as a crash would leave it: `flushed` is sealed, and `later` is not."""
    with trajstore.Trajectory(path, "w") as run:
        for frame in flushed:
            run.append(frame)
        run.flush()
        for frame in later:
            run.append(frame)
        if later:
            run.flush()
        data = path.read_bytes()
    # Cut off the second seal's trailer, which would vouch for the later frames.
    return data[: data.rindex(b"\x89TRAJEND")] if later else data


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(ml_dtypes.int4)], ids=str)
def test_every_dtype_keeps_its_bits_alone_and_as_a_delta(path, rng, dtype):
    shapes = {"matrix": (50, 41), "scalar": (), "empty": (0, 3)}
    first = {name: random_bits(rng, dtype, shape) for name, shape in shapes.items()}
    second = {**first, "matrix": first["matrix"].copy()}
    second["matrix"][7] = random_bits(rng, dtype, (41,))
    assert {("method", 2), ("modelled", 1), ("modelled", 9)} & round_trip(path, [first, second])


def test_text_of_fixed_and_of_any_length_is_read(path):
    frame = {
        "bytes": np.array([[b"", b"a\0"], [b"\xff" * 3000, b"b"]], object),
        "str": np.array(["", "naïve", "\ud800", "語" * 1000], object),
        "S": np.array([b"a", b"abc"] * 400),
        "U": np.array(["é", "語語語"] * 400),
    }
    round_trip(path, [frame, {name: array[::-1] for name, array in frame.items()}])


def steady(dtype):
    """Floats that move at a nearly constant speed, with all of their bits in use."""
    start, speed, *noise = np.random.default_rng(0).normal(size=(10, 6000))
    return [(start + 1e-3 * (step * speed + 0.01 * noise[step])).astype(dtype) for step in range(8)]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_drifting_floats_are_guessed_even_where_the_guess_is_tiny_or_overflows(path, dtype):
    word = np.finfo(dtype)
    steps = steady(word.dtype)
    for step, values in enumerate(steps):
        values[:3] = 0.0, -0.0, word.smallest_subnormal * step
        values[3] = word.max * min(1.0, step / 4)
        if word.bits == 32:  # Keeps the factor above 0, so that the guess before these overflows.
            values[4:20] = word.max * (step / 8)
        values[100:400] *= 2.0**-80 if word.bits == 32 else 2.0**-900
    met = round_trip(path, [{"w": values.view(dtype)} for values in steps])
    assert {("method", 3), ("residuals", 0)} <= met or ("modelled", 2) in met


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_drifting_floats_keep_their_infinities_and_nans(path, dtype):
    steps = steady(dtype)
    for step, values in enumerate(steps):
        values[step : step + 3] = np.inf, -np.inf, np.nan
    round_trip(path, [{"w": values} for values in steps])


def test_every_stream_mode_and_every_method_without_a_base_is_read(path, rng, each_codec):
    frame = {
        "noise": random_bits(rng, np.dtype("u1"), (20,)),
        "normal": rng.normal(size=20_000).astype("f4"),
        "small": rng.integers(0, 16, 20_000, "i4"),
        "pruned": (rng.normal(size=20_000) * (rng.random(20_000) < 0.05)).astype("f4"),
        "rare": (rng.integers(1, 256, 20_000) * (rng.random(20_000) < 0.02)).astype("u1"),
        "padded": np.zeros(100_000, "f4"),
    }
    met = round_trip(path, [frame])
    if each_codec == "kernel":
        assert {("codec", 2), ("codec", 3), ("codec", 5), ("modelled", 0)} <= met
        return
    assert {("stream", mode) for mode in range(4)} <= met
    assert {("codec", 2), ("codec", 3), ("method", 0), ("method", 1)} <= met


def test_large_tensors_are_read_chunk_by_chunk(path):
    met = round_trip(path, drifting(4, shapes={"large": (601, 500), "after": (900,)}))
    assert ("chunk", 2) in met
    assert {("method", 2), ("method", 3)} <= met or {("modelled", 1), ("modelled", 2)} <= met


def test_sparse_updates_are_read_through_a_mask_or_the_rows_scales(path, rng):
    frames = [{"table": rng.normal(size=(500, 32)).astype("f4")}]
    for _ in range(4):
        table = frames[-1]["table"].copy()
        table[rng.integers(0, 500, 40)] += 0.01
        frames.append({"table": table})
    assert {("residuals", 1), ("rows", 1)} & round_trip(path, frames)


def test_unchanged_tensors_are_read_from_their_base_across_keyframes(path, rng):
    frozen = rng.normal(size=1000)
    frames = [{**frame, "frozen": frozen} for frame in drifting(7)]
    assert ("codec", 1) in round_trip(path, frames, keyframe_interval=3)


def test_one_array_under_two_names_is_read_as_an_alias(path):
    frames = [{**frame, "a tied": frame["kernel"]} for frame in drifting(3)]
    assert ("codec", 0) in round_trip(path, frames)


def test_labels_metrics_and_extras_come_with_their_frame(path):
    frame = {"b": np.arange(3.0), "B": np.arange(4), "é%": np.ones(2), "a/b": np.ones(5)}
    metrics = {"loss": 0.25, "worst": float("inf")}
    with trajstore.Trajectory(path, "w") as run:
        run.append(frame, label="époque", metrics=metrics, extras={"b": np.arange(7)})
    [(label, found_metrics, found)] = spec_reader.read(path)[None]
    assert (label, found_metrics) == ("époque", metrics)
    assert_same_frame(found, {**weights(frame), ("extra", "b"): np.arange(7)})


def test_groups_are_kept_apart_and_a_restarted_one_shows_only_its_new_frames(path):
    plain = write(path, drifting(2))
    write(path, drifting(3, seed=1), "a", group="restarted")
    kept = write(path, drifting(2, seed=2), "a", group="kept")
    anew = write(path, drifting(2, seed=3), "w", group="restarted")
    assert set(spec_reader.read(path)) == {None, "restarted", "kept"}
    for group, frames in {None: plain, "kept": kept, "restarted": anew}.items():
        assert_reads(path, frames, group)


def test_a_superseding_frame_takes_the_position_of_the_old_one(path):
    old, other, new, last = drifting(4)
    with trajstore.Trajectory(path, "w") as run:
        run.save_weights(old, "best")
        run.save_weights(other, "other")
        run.save_weights(new, "best")
        run.append(last, label="last")
        run.tag("chosen", 1)
    assert {("supplement", "supersede")} <= assert_reads(path, [new, other, last])
    assert [label for label, _, _ in spec_reader.read(path)[None]] == ["best", "other", "last"]


def test_a_long_history_is_read_through_inner_index_nodes(path):
    frames = [{"step": np.array([step])} for step in range(1150)]
    assert {("node", "leaf"), ("node", "inner")} <= round_trip(path, frames)


@pytest.mark.parametrize(("count", "has_root"), [(3, False), (70, True)])
def test_a_flushed_but_unclosed_archive_is_read_from_its_notes(path, count, has_root):
    frames = drifting(count)
    path.write_bytes(unclosed(path, frames))
    met = assert_reads(path, frames)
    assert ("page", spec_reader.NOTE) in met
    assert (("page", spec_reader.ROOT) in met) == has_root


def test_a_tail_cut_short_loses_only_its_own_frame(path):
    frames = drifting(4)
    data = unclosed(path, frames[:2], frames[2:])
    end = data.rindex(b"\x89TRAJEND") + 128
    for size, count in [(end, 4), (end - 1, 3), (end - 1000, 3)]:
        path.write_bytes(data[:size])
        assert_reads(path, frames[:count])


def flip(data, array):
    """Change one byte of a tensor that is stored raw."""
    changed = bytearray(data)
    changed[data.index(array.tobytes())] ^= 1
    return changed


def test_many_groups_and_stripes(path):
    for i in range(40):
        arrays.write(
            path, arrays.drifting(2, shapes={"w": (10 if i else 500_000,)}), "a", group=str(i)
        )
    met = set()
    assert list(spec_reader.read(path, met)) == list(map(str, range(40)))
    assert ("page", spec_reader.TREE) in met
    stripes = list(spec_reader.Archive(path.read_bytes(), met).stripes())
    assert [one.start for one in stripes] == [0, *(one.stop for one in stripes[:-1])]
    assert len(stripes) == 41 and path.stat().st_size - stripes[-1].stop < 2048


def test_a_torn_commit_ends_the_archive_though_a_whole_one_follows(path, rng):
    frames = [{"w": random_bits(rng, np.dtype("u1"), (20,))} for _ in range(4)]
    path.write_bytes(flip(unclosed(path, frames[:1], frames[1:]), frames[2]["w"]))
    assert ("commit", "torn") in assert_reads(path, frames[:2])


def test_a_fault_below_a_seal_is_damage(path, rng):
    [frame] = write(path, [{"w": random_bits(rng, np.dtype("u1"), (20,))}])
    path.write_bytes(flip(path.read_bytes(), frame["w"]))
    with pytest.raises(ValueError, match="damage"):
        spec_reader.read(path)
