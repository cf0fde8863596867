"""Fuzzes one of our parsers with atheris, in the current folder: fuzz.py TARGET [libFuzzer flags]

Checksums and page compression are switched off, or no changed byte would get past them.
"""

import contextlib
import os
import resource
import sys
import types
import warnings
from pathlib import Path

import atheris
import numpy as np
import xxhash

xxhash.xxh3_64_intdigest = lambda data: 0
xxhash.xxh3_64 = lambda: types.SimpleNamespace(update=lambda data: None, intdigest=lambda: 0)
os.fsync = lambda fd: None
warnings.simplefilter("ignore")

with atheris.instrument_imports(include=["trajstore"]):
    import trajstore
    from trajstore._checkpoints.importing import csv_log, order
    from trajstore._formats import keras_files
    from trajstore._formats.codec import kinds, native
    from trajstore._formats.codec.encoding import Tensor, encode_frame
    from trajstore._formats.codec.reference import bounded, lossless, modelled, streams
    from trajstore._formats.gtar import archive as _classic  # noqa: F401
    from trajstore._formats.gtar import zip as _zip  # noqa: F401
    from trajstore._formats.packed.log import pages
    from trajstore._tools import recovering, verifying

from tests.support import arrays, processes  # noqa: E402

INPUT = Path("input")
BASES = [frame["w"].view(np.uint8) for frame in arrays.drifting(3, shapes={"w": (1024,)})]


def read_all(data):
    INPUT.write_bytes(data)
    with contextlib.suppress(trajstore.TrajstoreError):
        verifying.verify(INPUT)
    with contextlib.suppress(trajstore.TrajstoreError), trajstore.Trajectory(INPUT) as run:
        _ = run.metrics, run.fits, run.handle.getRecordTypes()
        for frame in run[:6]:
            _ = repr(frame), frame.metadata, frame.parent, frame.bounds, dict(frame.extras)
        _ = str(run.diff(0, -1)), run.series("w", 1)
        for ask in (run[:6].doctor, run[:6].stats, run[:6].average, run[:6].pca):
            with contextlib.suppress(trajstore.TrajstoreError):
                repr(ask(progress=False))


def recover(data):
    """It may refuse the input as a whole. Whatever it writes must read back."""
    INPUT.write_bytes(data)
    try:
        report = recovering.recover(INPUT, "out.tar", force=True)
    except trajstore.errors.FormatError:
        return
    checked = verifying.verify("out.tar")
    assert checked.ok and checked.frames == report.frames, (checked, report)


def decode_chunk(data):
    for kind in (kinds.F32, kinds.BF16):
        with contextlib.suppress(ValueError):
            modelled.decode_chunk(kind, data, np.empty(4096, np.uint8), *BASES[:2])
    for codec in (lossless, bounded):
        for dtype in ("float32", "bfloat16"):
            with contextlib.suppress(ValueError):
                codec.decode(data, dtype, BASES[:2], np.empty(4096, np.uint8))


def read_csv(data):
    INPUT.write_bytes(data)
    with contextlib.suppress(trajstore.TrajstoreError):
        csv_log.read(INPUT)


def read_names(data):
    keras_files.pickled_names(data)
    keras_files.weight_names(data, [(0, 0), (1, 0)])
    with contextlib.suppress(order.Ambiguous):
        order.labels_in_order(data.decode("latin-1").split() or ["1"])


def packed_seed():
    arrays.write("inner.tar", [{"w": 1}], parity=False)
    with trajstore.Trajectory("seed.tar", "w", tolerance=0.1) as run:
        for i, frame in enumerate(arrays.drifting(3, shapes={"w": (1024,), "b": (100,)})):
            more = {"tied": frame["b"], "text": np.array(["é"], object)}
            run.append(frame | more, metrics={"loss": i}, metadata={"i": i}, extras={"e": [i]})
        run.tag("t", 0)
        run.save_weights(frame, "1")
        run.handle.writeStr("notes.txt", "mine")
        run.attach("inner", Path("inner.tar").read_bytes())
    return Path("seed.tar").read_bytes()


def stored_frame(data):
    """A zstd frame that has no checksum and compresses nothing, so a changed byte gets through."""
    size = len(data).to_bytes(4, "little")
    return b"\x28\xb5\x2f\xfd\xa0" + size + (len(data) << 3 | 1).to_bytes(3, "little") + data


def seeds(target):
    legacy = processes.ROOT / "tests" / "legacy"
    if target != "chunk":
        native.kernel = None  # its checksums cannot be switched off; fuzz_kernel.c is for it
    if target in ("packed", "salvage"):
        pages.streams = types.SimpleNamespace(compress=stored_frame, decompress=streams.decompress)
        return [packed_seed()]
    if target == "chunk":
        chunks = [lossless.encode(BASES[2], "float32", BASES[:count])[0] for count in range(3)]
        for count, error in ((0, 0), (2, 0), (2, 1e-4)):
            tensor = Tensor(
                kinds.MODELLED, "float32", (32, 32), BASES[2].copy(), BASES[:count], error
            )
            chunks += [bytes(chunk) for chunk, _ in encode_frame([tensor])]
        return [*chunks, bounded.encode(BASES[2].copy(), "float32", BASES[:2], 1e-4)[0]]
    if target == "zip":
        return [(legacy / "custom.zip").read_bytes(), (legacy / "killed.zip").read_bytes()[:4000]]
    if target == "tar":
        return [(legacy / "lstm.tar").read_bytes()[:16_000]]
    if target == "csv":
        return [b"epoch,loss\n0,0.5\n1,NA\n", b'sep=;\nepoch;loss\n0;"1.250,5"\n']
    return [b"(dVA\ncm\nA\ns.", b"e1_0.5 e2_0.4", b'{"class_name":"A","config":{"layers":[]}}']


TARGETS = {"salvage": recover, "chunk": decode_chunk, "csv": read_csv, "names": read_names}
target = sys.argv.pop(1)
Path("corpus").mkdir()
for number, seed in enumerate(seeds(target)):
    Path("corpus", str(number)).write_bytes(seed)


def keep_length(data, max_size, seed):
    """An archive is all offsets, so a mutation that shifts its bytes finds nothing."""
    rng = np.random.default_rng(seed)
    filled = np.flatnonzero(np.frombuffer(data, np.uint8))
    if not filled.size or rng.random() < 0.05:
        return atheris.Mutate(data, max_size)
    at = rng.choice(filled)
    piece = data[at : at + rng.choice([1, 4, 16])]
    return data[:at] + atheris.Mutate(piece, len(piece)).ljust(len(piece)) + data[at + len(piece) :]


options = {"custom_mutator": keep_length} if target in ("packed", "salvage", "zip", "tar") else {}
with open("/proc/self/statm") as status:
    in_use = int(status.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
atheris.Setup([*sys.argv, "corpus"], TARGETS.get(target, read_all), **options)
atheris.Fuzz()
