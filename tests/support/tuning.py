"""Plain arrays that stand for a pretrained model and its fine-tuning."""

import json
import tracemalloc

import ml_dtypes
import numpy as np

import trajstore


def pretrained(seed=0, size=20_000, count=3):
    random = np.random.default_rng(seed)
    return {f"h.{n}.weight": random.standard_normal((size // 100, 100), "f4") for n in range(count)}


def save(weights, path):
    """Writes a .safetensors file by itself, since that package does not load under Wine."""
    header, data = {}, b""
    for name, one in weights.items():
        kind = {"bfloat16": "BF16", "bool": "BOOL"}.get(one.dtype.name)
        kind = kind or f"{one.dtype.kind.upper()}{8 * one.itemsize}"
        place = [len(data), len(data := data + one.tobytes())]
        header[name] = {"dtype": kind, "shape": one.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data)
    return path


def tuned(weights, frames=4, seed=1, dtype="float32"):
    """The first tensor is frozen, a few values of the others move, and the head is new."""
    random = np.random.default_rng(seed)
    now = {name: one.copy() for name, one in weights.items()}
    now["head"], found = random.standard_normal(7, "f4"), []
    for _ in range(frames):
        kind = getattr(ml_dtypes, dtype, dtype)
        found.append({f"model.{name}": one.astype(kind) for name, one in now.items()})
        for one in list(now.values())[1:]:
            one += (random.random(one.shape, "f4") < 0.02) * np.float32(0.05)
    return found


def write(path, frames, mode="w", group=None, **options):
    with trajstore.Trajectory(path, mode, group, **options) as run:
        for frame in frames:
            run.append(frame)
    return path


def bits(frames):
    return [
        {name: (one.dtype, one.shape, one.tobytes()) for name, one in frame.items()}
        for frame in frames
    ]


def stored_bits(path, group=None, **options):
    with trajstore.Trajectory(path, group=group, **options) as run:
        return bits(run)


def peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
