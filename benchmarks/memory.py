"""The memory that writing and each command add, on frames of 1 GB and of 10 GB."""

import contextlib
import io
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import trajstore
from benchmarks import peaks
from benchmarks.common import Setup, Table, size_of
from trajstore import _cli
from trajstore._base import on_disk
from trajstore._formats import safetensors

_TENSOR = 12_500_000  # values; a fifth of each frame is one larger tensor, as an embedding is
_CAP = 2 << 30  # on the address space of the processes that handle the largest frames


def measure(setup: Setup) -> Iterator[Table]:
    size = 150_000_000 if setup.quick else 1_000_000_000
    yield _writing(setup, size, 2 if setup.quick else 8)
    table = Table("memory_of_commands", "Added memory in MB, and seconds", plotted=False)
    _commands(table, setup.scratch / "default.tar", f"{size / 1e9:g} GB", None)
    if not setup.quick:
        _larger_than_the_cap(table, setup, 10 * size)
    yield table


def _sizes(frame_bytes: int) -> list[int]:
    count = frame_bytes // 4
    return [count // 5] + [_TENSOR] * (count * 4 // 5 // _TENSOR)


def write(path: Path, size: int, frames: int, seed: int, max_memory: str | None) -> None:
    """Log weights that drift with momentum, as under Adam."""
    random = np.random.default_rng(seed)
    model = {f"w{n}": random.standard_normal(one, "f4") for n, one in enumerate(_sizes(size))}
    pace = np.float32(1e-3) * random.standard_normal(_TENSOR // 10, "f4")
    noise = random.standard_normal(2 * len(pace), "f4") * np.float32(3e-4)
    peaks.start_now()
    with trajstore.Trajectory(path, "w", max_memory=max_memory) as run:
        for _ in range(frames):
            run.append(model)
            pace *= np.float32(0.9)
            pace += noise[random.integers(len(pace)) :][: len(pace)]
            for one in model.values():
                one.reshape(-1, len(pace))[:] += pace


def _writing(setup: Setup, size: int, frames: int) -> Table:
    table = Table("memory_of_writing", f"Writing frames of {size / 1e9:g} GB", plotted=False)
    for name, most in (("default", None), ("300MB", "300MB"), ("4GB", "4GB")):
        path, column = setup.scratch / f"{name}.tar", f"max_memory={most}"
        use = peaks.in_a_new_process(write, path, size, frames, setup.seed, most)
        table.add("added memory, MB", column, use.added / 1e6)
        table.add("seconds a frame", column, use.seconds / frames)
        table.add(
            "raw bytes over stored bytes", column, frames * 4 * sum(_sizes(size)) / size_of(path)
        )
        if most:
            path.unlink()
    return table


def command(arguments: list[str], cap: int | None) -> None:
    if cap:
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        status = _cli.main(arguments)
    if status:
        raise RuntimeError(f"{arguments}: {said.getvalue()}")


def _run(table: Table, row: str, column: str, arguments: list[str], cap: int | None) -> None:
    use = peaks.in_a_new_process(command, arguments, cap)
    table.add(row, f"{column}: MB", use.added / 1e6)
    table.add(row, f"{column}: s", use.seconds)


def _commands(table: Table, path: Path, column: str, cap: int | None) -> None:
    archive, out = str(path), path.with_name("out")
    commands = {
        "verify": ["verify", archive],
        "diff": ["diff", archive],
        "stats --distance": ["stats", archive, "--distance"],
        "export": ["export", archive, f"{out}/a.safetensors"],
        "average": ["average", archive, f"{out}/a.safetensors"],
        "convert": ["convert", archive, f"{out}/a.tar"],
        "recover": ["recover", archive, f"{out}/a.tar"],
        "convert --tolerance": ["convert", archive, f"{out}/a.tar", "--tolerance", "1e-3"],
    }
    if not cap:
        commands["… --max-memory 6GB"] = [*commands["convert --tolerance"], "--max-memory", "6GB"]
    for row, arguments in commands.items():
        out.mkdir()
        _run(table, row, column, arguments, cap)
        shutil.rmtree(out)


def _larger_than_the_cap(table: Table, setup: Setup, size: int) -> None:
    (setup.scratch / "default.tar").unlink()
    (folder := setup.scratch / "checkpoints").mkdir()
    block = np.random.default_rng(setup.seed).standard_normal(1 << 24, "f4")
    for step in range(2):
        tensors = {}
        for number, count in enumerate(_sizes(size)):
            scale = np.float32((1 + number / 1e3) * (1 + step / 1e5))
            tensors[f"w{number}"] = on_disk.of_elements(
                block.dtype,
                (count,),
                lambda start, stop, scale=scale: block[: stop - start] * scale,  # type: ignore[misc]
            )
        safetensors.write(tensors, f"{folder}/step-{step}.safetensors", None)
    path, column = setup.scratch / "large.tar", f"{size / 1e9:g} GB"
    _run(table, "import", column, ["import", str(folder), str(path)], _CAP)
    shutil.rmtree(folder)
    _commands(table, path, column, _CAP)
