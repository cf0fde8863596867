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
        self.bytes_sent, self.pinned = 0, {}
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

        def is_pinned(self):
            return True

        def copy_(self, source, non_blocking):
            if self.untyped_storage().data_ptr() in cuda.pinned:
                cuda.bytes_sent += source.nbytes
            cuda.current.waiting.append(lambda: copy(self, source))
            return self

        def record_stream(self, stream):
            cuda.kept.append(stream)

    def empty(*shape, pin_memory=False, **options):
        assert pin_memory
        buffer = torch.zeros(*shape, **options).as_subclass(OnDevice)
        cuda.pinned[buffer.data_ptr()] = 1 << (buffer.nbytes - 1).bit_length()  # as PyTorch rounds
        return buffer

    class Pageable(torch.Tensor):
        def copy_(self, source, non_blocking):
            assert not non_blocking
            cuda.current.run()
            return copy(self, source.as_subclass(torch.Tensor))

    own = {"cuda": cuda, "empty": empty}
    own["from_numpy"] = lambda array: torch.from_numpy(array).as_subclass(Pageable)
    fake = types.SimpleNamespace(**vars(torch) | own)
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
    arrays, wait = (copier := gpu.Copier(None)).start(tensors, [None, None])
    assert not copier._blocks[0].any()  # the caller was not held up
    step()
    device.training.run()
    # With room on the device, the next step has not waited for the way to the host either.
    assert bool(copier._blocks[0].any()) == (device.kind != "roomy")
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


def frame_of(device, seed, sizes=(70_001, 33, 262_200, 5)):
    values = [np.random.default_rng([seed, size]).random(size, np.float32) for size in sizes]
    kind = type(device.tensor(0.0))
    return values, [torch.from_numpy(one).as_subclass(kind) for one in values]


@pytest.mark.parametrize("room", [None, 700_000, 0])
def test_one_arena_serves_every_frame_within_the_memory(device, monkeypatch, room):
    monkeypatch.setattr(gpu, "_BLOCK_BYTES", 1 << 16)
    size = sum(one.nbytes for one in frame_of(device, 0)[0])
    if room is not None:
        monkeypatch.setattr(gpu.Allowance, "for_values", 3 * size + room)
    copier, kept = gpu.Copier(None), []
    for seed in range(3):
        values, tensors = frame_of(device, seed)
        arrays, wait = copier.start(tensors, [None] * 4)
        wait(), kept.append((values, arrays))
    assert all(all(map(np.array_equal, *pair)) for pair in kept)
    wanted = size if room is None else room
    assert (
        0.95 * wanted <= sum(device.pinned.values()) <= (room if room is not None else 1.05 * size)
    )


def test_a_frame_that_is_taken_before_the_last_was_awaited_spoils_neither(device):
    copier, (first, tensors), (second, others) = (
        gpu.Copier(None),
        frame_of(device, 0),
        frame_of(device, 1),
    )
    begun = [copier.start(one, [None] * 4) for one in (tensors, others)]
    for (arrays, wait), values in zip(begun, (first, second), strict=True):
        wait()
        assert all(map(np.array_equal, arrays, values))
