import collections
import pathlib

import numpy as np
import pytest

from trajstore._frameworks import packed_values


def test_values_come_back_with_their_types():
    value = {
        (1, "a"): [None, True, 2**70, -0.0, float("inf"), "é\ud800", b"\0\xff", b"x" * 20000],
        2: (np.float32(0.1), np.float64(0.1), np.int8(-1), np.bool_(True), np.zeros((0, 3))),
        "sets": [{1}, frozenset({"a"}), collections.deque([1.5], 3), pathlib.Path("a/b")],
        "dict": [collections.OrderedDict(a=1), collections.Counter("aab"), {}],
        "arrays": [np.arange(9000, dtype="int16"), np.array(["a", "bc"]), np.array(1.5)],
    }
    packed = packed_values.pack(value)
    assert len(packed) == 3 and repr(packed_values.unpack(packed)) == repr(value)


def test_arrays_are_copied_at_once():
    array = np.zeros(9000)
    packed = packed_values.pack(array)
    array += 1
    assert not packed_values.unpack(packed).any()


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="it holds a value of type range"):
        packed_values.pack({"a": [range(3)]})
