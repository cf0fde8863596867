import collections
import copy

import numpy as np
import torch


def assert_same(found, expected, at="the value"):
    """In its types too, all the way down."""
    assert type(found) is type(expected), f"{at}: {type(found)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert_same(list(found), list(expected), f"the keys of {at}")
        for key in expected:
            assert_same(found[key], expected[key], f"{at}[{key!r}]")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(found) == len(expected), at
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{at}[{number}]")
    elif isinstance(expected, torch.Tensor):
        for name in ("dtype", "layout", "requires_grad"):
            assert getattr(found, name) == getattr(expected, name), f"{at}.{name}"
        assert_same(*map(_contents, (found, expected)), at)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), at
        assert found.tobytes() == expected.tobytes(), at
    else:
        assert repr(found) == repr(expected) or found == expected, at


def _contents(tensor):
    tensor = tensor.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [str(tensor.qscheme()), tensor.dequantize()]
    dense = tensor.to_dense().resolve_conj().resolve_neg().contiguous()
    return [tuple(dense.shape), dense.reshape(-1).view(torch.uint8).numpy()]


def state_of(owner):
    return copy.deepcopy(owner.state_dict())
