"""A model under FSDP2, in real processes: the pause, the memory, the size, and many ranks."""

import ctypes
import gc
import json
import multiprocessing
import os
import re
import socket
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.fsdp import fully_shard

import trajstore
from benchmarks.common import Setup, Table, seconds, size_of

Figures = dict[str, float]
_RANKS, _MANY = 2, 64


def measure(setup: Setup) -> Iterator[Table]:
    table = Table("sharded", f"FSDP2 on {_RANKS} ranks, each with one core", plotted=False)
    kinds = {"weights": (False, None), "with Adam's state": (True, None), "1e-3": (False, 1e-3)}
    for column, (with_state, tolerance) in list(kinds.items())[: 1 if setup.quick else None]:
        for row, value in _on_ranks(setup, _RANKS, _train, with_state, tolerance).items():
            table.add(row, column, value)
        own = _size(setup.scratch / "run.tar")
        one = trajstore.convert(
            setup.scratch / ("exact.tar" if tolerance else "run.tar"),
            setup.scratch / "one.tar",
            tolerance=tolerance,
            force=True,
        )
        table.add("size over one writer's", column, own / one.archive_bytes)
    yield table
    yield _many_ranks(setup)


def _size(archive: Path) -> int:
    return archive.stat().st_size + size_of(Path(f"{archive}.ranks"))


def _on_ranks(setup: Setup, count: int, work: Callable[..., Figures], *arguments: Any) -> Figures:
    """Of each figure, the largest that any rank has."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [
        context.Process(target=_rank, args=(setup, rank, count, port, work, arguments))
        for rank in range(count)
    ]
    for step in ("start", "join"):
        for one in ranks:
            getattr(one, step)()
    if any(one.exitcode for one in ranks):
        raise RuntimeError("a rank has failed")
    found = [json.loads((setup.scratch / f"{rank}.json").read_text()) for rank in range(count)]
    return {name: max(one[name] for one in found) for name in found[0]}


def _rank(setup: Setup, rank: int, count: int, port: int, work: Any, arguments: Any) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TRAJSTORE_THREADS="1")
    torch.set_num_threads(1)
    torch.manual_seed(setup.seed)
    store = distributed.TCPStore("127.0.0.1", port, count, not rank)
    if count == _MANY:  # they train nothing, so they need no connections but to the store
        import torch.testing._internal.distributed.fake_pg as _  # noqa: F401
    backend = "fake" if count == _MANY else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count)
    (setup.scratch / f"{rank}.json").write_text(json.dumps(work(setup, *arguments)))


def _model(quick: bool) -> Any:
    width, layers = (64, 1) if quick else (1024, 8)  # which makes 403 MB
    block = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(block, layers, enable_nested_tensor=False)
    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    for layer in (*model.layers, model):
        fully_shard(layer, mesh=mesh)
    return model


def _memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def _train(setup: Setup, with_state: bool, tolerance: float | None) -> Figures:
    """Real steps of AdamW. Each method follows one, and finishes before the next."""
    model, folder = _model(setup.quick), setup.scratch
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    source = {"model": model, "optimizer": optimizer} if with_state else model
    times: dict[str, list[float]] = {"append": [], "async_save": [], "written": []}

    def step() -> None:
        model(torch.randn(1, 32, model.layers[0].linear1.in_features)).sum(
            1
        ).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        distributed.barrier()

    def save() -> Any:
        state = get_state_dict(model, optimizer) if with_state else get_model_state_dict(model)
        return dcp.async_save({"state": state}, checkpoint_id=folder / "dcp")

    with (
        trajstore.Trajectory(folder / "run.tar", "w", sharded=True, tolerance=tolerance) as run,
        trajstore.Trajectory(folder / "exact.tar", "w", sharded=True) as exact,
    ):
        for _ in range(2 if setup.quick else 8):
            step()
            times["append"].append(seconds(lambda: run.append(source)))
            times["written"].append(times["append"][-1] + seconds(run.flush))
            if tolerance:
                exact.append(source)
                exact.flush()
            step()
            start, saving = time.perf_counter(), save()
            times["async_save"].append(time.perf_counter() - start)
            saving.result()
    ours, theirs, written = (statistics.median(own[1:]) for own in times.values())
    shard = sum(one.to_local().nbytes for one in model.parameters()) * (1 + 2 * with_state)
    return {
        "a rank's shard, MB": shard / 1e6,
        "pause, ms": 1e3 * ours,
        "pause over async_save's": ours / theirs,
        "written by a rank, MB/s": shard / 1e6 / written,
        "added memory over the shard": _added_memory(setup, source, model, tolerance) / shard,
    }


def _added_memory(setup: Setup, source: Any, model: Any, tolerance: float | None) -> int:
    """The peak while frames follow each other without a break. The weights move in place."""
    ctypes.CDLL(None).malloc_trim(0)  # or what was freed before would be used, and not counted
    Path("/proc/self/clear_refs").write_text("5")
    before, options = _memory("VmRSS"), {"tolerance": tolerance, "append": False}
    with trajstore.Recorder(setup.scratch / "memory.tar", source, **options) as recorder:
        for _ in range(2 if setup.quick else 6):
            for one in (parameter.detach().to_local() for parameter in model.parameters()):
                one.add_(torch.randn(one.shape[-1]), alpha=1e-4)
            recorder.log()
    return _memory("VmHWM") - before


def _write_pieces(setup: Setup) -> Figures:
    from torch.distributed.tensor import DTensor, Shard

    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    shape = (8, 64) if setup.quick else (128, 1024)
    torch.manual_seed(setup.seed + mesh.get_local_rank())
    source = {f"w{n}": DTensor.from_local(torch.randn(shape), mesh, [Shard(0)]) for n in range(12)}
    with trajstore.Trajectory(setup.scratch / "many.tar", "w", sharded=True) as run:
        for _ in range(2 if setup.quick else 6):
            for one in source.values():
                one.to_local().add_(torch.randn(one.to_local().shape), alpha=1e-3)
            run.append(source)
    return {}


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _many_ranks(setup: Setup) -> Table:
    count, path = 4 if setup.quick else _MANY, setup.scratch / "many.tar"
    table = Table("many_ranks", f"Reading a history that {count} ranks wrote", plotted=False)
    _on_ranks(setup, count, _write_pieces)
    whole = _size(path)
    works: dict[str, Callable[[Any], object]] = {
        "opening": len,
        "stats": lambda run: run.stats(),
        "one row of a tensor": lambda run: run[-1]._stored.reader.read_elements(3, 0, 64),
        "one tensor of 12": lambda run: run[-1]["w3"],
        "the last frame": lambda run: dict(run[-1].items()),
    }
    for name, work in works.items():
        trajstore.Trajectory(path).stats()  # which imports what is needed
        gc.collect()
        files, before, start = len(os.listdir("/proc/self/fd")), _bytes_read(), time.perf_counter()
        with trajstore.Trajectory(path) as run:
            work(run)
            table.add(name, "ms", 1e3 * (time.perf_counter() - start))
            table.add(name, "% of the history read", 100 * (_bytes_read() - before) / whole)
            table.add(name, "files opened", len(os.listdir("/proc/self/fd")) - files)
    one = trajstore.convert(path, setup.scratch / "one.tar", force=True).archive_bytes
    table.add("size over one writer's", "ratio", whole / one)
    frames = len(trajstore.Trajectory(path))
    table.add("size over one writer's", "kB a rank and frame", (whole - one) / count / frames / 1e3)
    return table
