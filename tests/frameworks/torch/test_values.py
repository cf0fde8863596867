"""What `torch.load(weights_only=True)` carries comes back with the same types."""

import argparse
import collections
import fractions
import io
import pathlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import trajstore
from tests.support.same import assert_same
from trajstore._formats.codec import native
from trajstore.errors import UsageError, UsageTypeError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")


def torch_values():
    x = torch.randn(4, 4).relu()
    scales, zeros = torch.rand(4).double() + 0.1, torch.arange(4)
    return {
        "plain": [
            None,
            True,
            -0.0,
            float("nan"),
            2**100,
            -(2**63),
            1j,
            "é",
            b"\0",
            bytearray(b"a"),
        ],
        "numbers": [(0.9, 0.999), [1, 2.5, True], [[1, 2], [3]], [(1, 2), (3, 4)], [2**63, -1], ()],
        "containers": [{1, 2}, collections.Counter([3, 3]), collections.OrderedDict(b=1, a=[]), {}],
        "keys": {1: 2, "a/b": 3, "": 4, (1, "x"): 5, None: 6, 0.5: 7, False: 8},
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3]), torch.per_tensor_affine],
        "tensors": [
            x,
            x.T,
            x[:0],
            torch.tensor(3),
            x.bool(),
            x.to(torch.float8_e4m3fn),
            x.bfloat16(),
        ],
        "odd dtypes": [
            x.to(torch.complex32),
            x.to(torch.uint16),
            torch.zeros(2, dtype=torch.bits8),
        ],
        "gradients": [
            nn.Parameter(x.clone()),
            nn.Parameter(x.clone(), False),
            x.clone().requires_grad_(),
        ],
        "sparse": [x.to_sparse(), x.to_sparse_csr(), x.to_sparse_csc(), x.to_sparse_bsr((2, 2))],
        "quantized": [
            *(torch.quantize_per_tensor(x, 0.1, 3, one) for one in (torch.quint8, torch.quint4x2)),
            torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8),
        ],
        "nested": torch.nested.nested_tensor([x[0], x[1, :2]]),
        "state_dict": nn.BatchNorm1d(2).state_dict(),
        "python": random.getstate(),
    }


def other_values():
    return {
        "numpy": [np.float32(0.1), np.int8(1), np.bool_(True), np.arange(3), np.str_("a")],
        "lists": [[np.float32(1), np.float32(2)], collections.deque([1.5], 3), np.dtype("f2")],
        "random": [np.random.get_state(), np.random.default_rng(0).bit_generator.state],
        "arguments": argparse.Namespace(rate=0.1, out=pathlib.Path("a/b"), sizes=(1, 2)),
    }


class Holder(nn.Module):
    def __init__(self, value=None):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


class Counter:
    """Any class with PyTorch's two methods."""

    __init__, state_dict, load_state_dict = (
        lambda self, value=None: setattr(self, "value", value),
        Holder.get_extra_state,
        Holder.set_extra_state,
    )


def test_torch_itself_carries_these():
    torch.save(value := torch_values(), file := io.BytesIO())
    file.seek(0)
    assert_same(torch.load(file, weights_only=True), value)


@pytest.mark.parametrize("mark", [lambda one: one, trajstore.State])
def test_tree_gives_them_back(stored, mark):
    value = torch_values() | other_values()
    found = stored({"all": mark(value)})[0].tree("torch")["all"]
    assert_same(found, value)
    assert found["state_dict"]._metadata == value["state_dict"]._metadata
    assert found["tensors"][1].stride() == (1, 4)


@pytest.mark.parametrize("kind", [Holder, Counter])
def test_as_extra_state_and_as_an_objects_state(stored, kind):
    value = torch_values() | other_values()
    for one in (value, *value.values(), *value["plain"], *value["numbers"], np.arange(2)):
        assert_same(stored({"o": kind(one)}).restore({"o": kind()})["o"].value, one)


def test_restore_replaces_plain_values_with_their_stored_types(stored):
    random.gauss(0, 1)  # which leaves a float where a fresh state has None
    value = {"python": random.getstate(), "best": 0.5, "none": None, "losses": [1.0, 2.0]}
    value |= other_values()
    random.seed(1)
    target = {"python": random.getstate(), "best": None, "none": 3, "losses": []} | other_values()
    assert_same(stored(value).restore(target), value)


@pytest.mark.parametrize("source", [lambda one: one, Holder, Counter, lambda one: {1: [one]}])
@pytest.mark.parametrize("value", [fractions.Fraction(1, 3), print, Counter])
def test_any_other_class_is_refused_by_name(path, source, value):
    with trajstore.Trajectory(path, "w") as run:
        with pytest.raises(UsageTypeError, match=f"cannot store 'o.*{type(value).__name__}"):
            run.append({"o": source(value)})
        assert not len(run)


def test_tree_in_numpy_and_from_numpy(stored):
    model = nn.Linear(2, 3)
    frame = stored({"model": model, "sizes": (torch.Size([1]), 2.5), "kind": torch.int8})[0]
    weights = collections.OrderedDict((k, v.numpy()) for k, v in model.state_dict().items())
    assert_same(frame.tree()["model"], weights)
    frame.tree()["model"]["bias"][:] = 0
    frame.tree("torch")["model"]["bias"].zero_()
    assert_same(frame["model/bias"], weights["bias"])
    assert_same(stored(dict(weights))[0].tree("torch"), dict(model.state_dict()))
    with pytest.raises(UsageError, match="`framework` is one of 'numpy', 'torch', 'jax'"):
        frame.tree("pytorch")


def test_two_tensors_are_one_only_when_that_is_certain(stored):
    z, x = torch.randn(3, dtype=torch.complex64), torch.randn(2, 2)
    value = {"z": z, "conj": z.conj(), "imag": z.imag, "neg": z.conj().imag, "x": x, "t": x.T}
    value |= {"bits": x.view(torch.int32), "same": x.detach()}
    frame = stored(value)[0]
    assert_same(frame.tree("torch"), value)
    assert [one.name for one in frame._stored.specs() if one.alias_of is not None] == ["same"]


def test_tensors_without_an_address_are_not_tied(stored):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to("lazy")
    assert {one.data_ptr() for one in model.parameters()} == {0}
    expected = collections.OrderedDict((k, v.cpu()) for k, v in model.state_dict().items())
    assert_same(stored(model)[0].tree("torch"), expected)


def test_sparse_tensors_are_averaged_only_where_their_places_agree(path):
    with trajstore.Trajectory(path, "w") as run:
        for row in ([1.0, 0.0], [3.0, 0.0], [0.0, 5.0]):
            run.append({"s": torch.tensor(row).to_sparse()})
        assert run[:2].average().tree("torch")["s"].to_dense().tolist() == [2, 0]
        with pytest.raises(UsageError, match="'s/indices' differs"):
            run.average()


@pytest.mark.parametrize("kernel", [native.kernel, None], ids=["compiled", "numpy"])
def test_large_tensors_on_one_thread(stored, monkeypatch, kernel):
    monkeypatch.setattr(native, "kernel", kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, z = torch.randn(301, 257), torch.randn(20_001, dtype=torch.complex64)
    source = {"x": x, "rows": x[1:], "turned": x.T, "half": x.bfloat16(), "mask": x > 0}
    source |= {"z": z, "conjugate": z.conj()}
    target = {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in source.items()}
    stored(source).restore(target)
    assert all(torch.equal(target[name], one) for name, one in source.items())
