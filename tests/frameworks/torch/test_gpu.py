"""The order of a copy off a GPU, on streams that run as late as they may."""

import contextlib
import types

import numpy as np
import pytest
import torch

import trajstore
from trajstore._frameworks.torch import gpu


class Stream:
    def __init__(self):
        self.waiting = []

    def run(self, until=None):
        while self.waiting and (until is None or until in self.waiting):
            self.waiting.pop(0)()

    def record_event(self):
        self.waiting.append(mark := lambda: None)
        return types.SimpleNamespace(synchronize=lambda: self.run(mark))

    def wait_event(self, event):
        self.waiting.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Device:
    """Stands for `torch.cuda`. Work that is put on a stream is done only once it is waited for."""

    OutOfMemoryError = torch.cuda.OutOfMemoryError

    def __init__(self, free, fails):
        self.training = self.current = Stream()
        self.free, self.fails, self.clones, self.kept = free, fails, 0, []
        self.bytes_sent = 0
        self.Stream = lambda device: Stream()
        self.current_stream = lambda device: self.current
        self.mem_get_info = lambda device: (self.free, 0)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


@pytest.fixture(params=["roomy", "full", "out of memory"])
def device(request, monkeypatch):
    cuda = Device(100 if request.param == "full" else 10**6, request.param == "out of memory")
    copy = torch.Tensor.copy_

    class OnDevice(torch.Tensor):
        is_cuda = True

        def to(self, dtype, copy=False, memory_format=None):
            if not copy:
                return self if dtype == self.dtype else self._cast(dtype)
            if cuda.fails and cuda.clones:
                raise cuda.OutOfMemoryError
            cuda.clones += 1
            return self._cast(dtype)

        def _cast(self, dtype):
            return torch.zeros_like(self, dtype=dtype).copy_(self, non_blocking=True)

        def copy_(self, source, non_blocking):
            if getattr(self, "is_host", False):
                cuda.bytes_sent += source.nbytes
            cuda.current.waiting.append(lambda: copy(self, source))
            return self

        def record_stream(self, stream):
            cuda.kept.append(stream)

    def empty(*shape, pin_memory=False, **options):
        assert pin_memory
        buffer = torch.zeros(*shape, **options).as_subclass(OnDevice)
        buffer.is_host = True
        return buffer

    fake = types.SimpleNamespace(**vars(torch) | {"cuda": cuda, "empty": empty})
    monkeypatch.setattr(gpu, "torch", fake)
    gpu._side_stream.cache_clear()
    cuda.tensor, cuda.kind = (
        lambda *values: torch.tensor(values).as_subclass(OnDevice),
        request.param,
    )
    yield cuda
    gpu._side_stream.cache_clear()


def test_values_are_those_between_the_two_steps(device):
    tensors = [device.tensor(*[1.0] * 20), device.tensor(*[5.0] * 20)]

    def step():
        device.training.waiting.append(lambda: [one.add_(1) for one in tensors])

    step()
    arrays, wait = gpu.start_copies(tensors)
    assert not np.any(arrays)  # the caller was not held up
    step()
    device.training.run()
    # With room on the device, the next step has not waited for the way to the host either.
    assert np.any(arrays) == (device.kind != "roomy")
    wait()
    assert [set(one) for one in arrays] == [{2}, {6}]
    assert len(device.kept) == 2 and device.training not in device.kept
    assert device.clones == {"roomy": 2, "full": 0, "out of memory": 1}[device.kind]


def test_the_writer_waits_for_the_copies(device, path):
    weight = device.tensor(1.0, 2.0, *[0.0] * 30)
    with trajstore.Trajectory(path, "w") as run:
        run.append({"w": weight, "tied": weight, "host": torch.ones(1)})
        assert run[0]["w"][:2].tolist() == run[0]["tied"][:2].tolist() == [1, 2]
    assert len(device.kept) == 1


def test_weights_are_cast_before_they_leave_the_device(device, path):
    with trajstore.Trajectory(path, "w", dtype=torch.bfloat16) as run:
        run.append({"w": device.tensor(1.001, *[2.0] * 63)})
        assert run[0]["w"][:2].tolist() == [1, 2]
    assert device.bytes_sent == 2 * 64
