"""Arrays to store, and the strictest way to compare them."""

import ml_dtypes
import numpy as np

import trajstore

DTYPES = [
    *map(np.dtype, ("f2", "f4", "f8", "c8", "c16", "?")),
    *(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)),
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
]


def random_bits(rng, dtype, shape):
    """Every bit pattern is as likely as any: NaNs with payloads, denormals and all."""
    count = int(np.prod(shape)) * dtype.itemsize
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return raw.view(dtype).reshape(shape)


def drifting(count, seed=0, shapes=None):
    """Frames that move as weights in training do: a little, and with momentum."""
    rng = np.random.default_rng(seed)
    shapes = shapes or {"kernel": (40, 30), "bias": (30,)}
    values = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    speeds = dict.fromkeys(shapes, 0.0)
    frames = []
    for _ in range(count):
        frames.append(values)
        speeds = {n: 0.9 * speeds[n] + rng.normal(size=shape) * 1e-4 for n, shape in shapes.items()}
        values = {name: (values[name] + speeds[name]).astype("f4") for name in shapes}
    return frames


def write(path, frames, mode="w", **options):
    with trajstore.Trajectory(path, mode, **options) as run:
        for frame in frames:
            run.append(frame)
    return frames


def assert_same_bits(found, expected):
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.dtype == object:
        assert found.tolist() == expected.tolist()
    else:
        assert found.tobytes() == expected.tobytes()


def assert_same_frame(found, expected):
    assert list(found) == list(expected)
    for name, array in found.items():
        assert_same_bits(array, expected[name])


def assert_same_list(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same_bits(one, other)


def assert_holds(path, frames, **options):
    with trajstore.Trajectory(path, **options) as run:
        for found, expected in zip(run, frames, strict=True):
            assert_same_frame(found, expected)


def post_training(count, seed=0, shapes=None, rate=1e-6, dtype=ml_dtypes.bfloat16):
    """Float32 masters that move so little that few of their rounded values change."""
    rng = np.random.default_rng(seed)
    shapes = shapes or {"wide": (700, 500), "square": (200, 200), "bias": (200,)}
    masters = {name: rng.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    speeds = {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}
    frames = []
    for _ in range(count):
        frames.append({name: one.astype(dtype) for name, one in masters.items()})
        for name, one in masters.items():
            speeds[name] = 0.9 * speeds[name] + 0.4 * rng.standard_normal(one.shape, "f4")
            one += rate * speeds[name]
    return frames
