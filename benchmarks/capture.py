"""How long PyTorch's training waits for a frame, on the CPU and on a GPU if there is one."""

import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import trajstore
from benchmarks.common import Setup, Table, seconds

_PERIOD = 5.0  # seconds between the frames of a whole run


def _model(quick: bool, device: str) -> Any:
    width, layers = (64, 2) if quick else (1024, 21)  # which makes 1.06 GB
    block = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return torch.nn.TransformerEncoder(block, layers, enable_nested_tensor=False).to(device)


def measure(setup: Setup) -> Iterator[Table]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    pauses = Table("capture", "Time that PyTorch's training waits for a frame, ms (median)")
    for device in ("cpu", *["cuda"] * torch.cuda.is_available()):
        torch.manual_seed(setup.seed)
        model = _model(setup.quick, device)
        times = _pauses(model, device, setup.scratch, 2 if setup.quick else 7)
        for name, took in times.items():
            pauses.add(name, device, 1e3 * took)
        for name in list(times)[1:]:
            pauses.add(f"append over {name}", device, times["append"] / times[name])
        if device == "cuda":
            yield _whole_run(model, setup)
    yield pauses


def _pauses(model: Any, device: str, folder: Path, rounds: int) -> dict[str, float]:
    """The methods take turns. Each has finished its work in the background before the next."""
    state = model.state_dict()
    buffers = [torch.zeros(one.shape, pin_memory=device == "cuda") for one in state.values()]

    def into_buffers() -> None:
        for buffer, tensor in zip(buffers, state.values(), strict=True):
            buffer.copy_(tensor, non_blocking=True)

    with trajstore.Trajectory(folder / f"{device}.tar", "w") as run:
        methods: dict[str, Callable[[], Any]] = {
            "append": lambda: run.append(model),
            "a copy into new memory": lambda: [one.to("cpu", copy=True) for one in state.values()],
            "a copy into reused memory" + ", pinned" * (device == "cuda"): into_buffers,
            "torch.save": lambda: torch.save(model.state_dict(), folder / "model.pt"),
            "async_save": lambda: dcp.async_save(model.state_dict(), checkpoint_id=folder / "dcp"),
        }
        times: dict[str, list[float]] = {name: [] for name in methods}
        for _ in range(rounds + 2):
            for one in state.values():
                one.add_(torch.rand(one.shape[-1], device=device), alpha=1e-4)
            for name, method in methods.items():
                _wait_for(device)
                start, result = time.perf_counter(), method()
                _wait_for(device)
                times[name].append(time.perf_counter() - start)
                getattr(result, "result", run.flush)()
                del result
            shutil.rmtree(folder / "dcp")
    return {name: statistics.median(own[2:]) for name, own in times.items()}


def _wait_for(device: str) -> None:
    """Until the next step could start: the stream that trains, not those beside it."""
    if device == "cuda":
        torch.cuda.current_stream().synchronize()


def _whole_run(model: Any, setup: Setup) -> Table:
    table = Table("gpu_run", f"A run on the GPU with a frame every {_PERIOD:.0f} s", plotted=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    x = torch.randn(16, 256, model.layers[0].linear1.in_features, device="cuda")

    def train(steps: int, after: Callable[[], object] = lambda: None) -> None:
        for _ in range(steps):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            after()
        torch.cuda.synchronize()

    steps = int((2 if setup.quick else 60) * 10 / seconds(lambda: train(10), 2))
    plain = seconds(lambda: train(steps))
    table.add("no frames", "ms a step", 1e3 * plain / steps)
    sources = {"weights": model, "weights and state": {"model": model, "optimizer": optimizer}}
    for name, source in sources.items():
        options = {"seconds": _PERIOD, "keep_states": int(source is not model), "append": False}
        with trajstore.Recorder(setup.scratch / "run.tar", source, **options) as recorder:
            took = seconds(lambda r=recorder: train(steps, r.log))
        table.add(name, "ms a step", 1e3 * took / steps)
        table.add(name, "% slower", 100 * (took / plain - 1))
    return table
