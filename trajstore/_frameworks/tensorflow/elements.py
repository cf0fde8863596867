"""A dataset's elements as flat arrays, and its `element_spec` as text."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, text
from trajstore._base.types import Schema, Snapshot, TensorSpec
from trajstore._history.naming import unique_names
from trajstore.errors import DamageError, MissingPackageError, UsageTypeError

try:
    import tensorflow as tf
    from tensorflow.core.protobuf import struct_pb2
    from tensorflow.python.data.ops import dataset_ops
    from tensorflow.python.data.util import structure
    from tensorflow.python.saved_model import nested_structure_coder
except ImportError as error:
    raise MissingPackageError(
        f"datasets need TensorFlow ({text.first_line(error)}). Run: pip install tensorflow"
    ) from None


class Elements:
    """Converts a dataset's elements to arrays and back. Ragged and sparse ones go in parts."""

    def __init__(self, title: str, spec: Any) -> None:
        self._spec = spec
        self.specs = tf.nest.flatten(spec, expand_composites=True)
        self._names = list(_names(spec, ()))
        for name, one in zip(self._names, self.specs, strict=True):
            if not (isinstance(one, tf.TensorSpec) and one.dtype.is_numpy_compatible):
                raise UsageTypeError(
                    f"{title}: cannot store {name!r}, which is no tensor. Turn nested "
                    "datasets into tensors first, as with `flat_map` and `batch`."
                )
            if one.dtype.is_quantized:
                raise UsageTypeError(
                    f"{title}: cannot store {name!r}, a {one.dtype.name}. Bitcast it."
                )
        if not self.specs:
            raise UsageTypeError(f"{title}: the dataset's elements hold no tensors.")
        try:
            encoded = nested_structure_coder.encode_structure(spec)
        except (TypeError, nested_structure_coder.NotEncodableError) as error:
            raise UsageTypeError(
                f"{title}: cannot store the `element_spec` ({text.first_line(error)}). Use tuples, "
                "and dicts with str keys."
            ) from None
        self.text = base64.b64encode(encoded.SerializeToString(deterministic=True)).decode()

    @classmethod
    def from_text(cls, title: str, stored: str) -> "Elements":
        try:
            proto = struct_pb2.StructuredValue.FromString(base64.b64decode(stored))
            return cls(title, nested_structure_coder.decode_proto(proto))
        except Exception as error:
            raise DamageError(
                f"{title}: cannot read its `element_spec` ({text.first_line(error)})."
            ) from None

    def flatten(self, element: Any) -> tuple[Any, ...]:
        flat = tf.nest.flatten(element, expand_composites=True)
        return tuple(tensor for tensor in flat if tensor is not None)

    def packed(self, flat: Any) -> Any:
        """Turn a dataset of flat tuples of tensors into one of elements with their structure."""

        def pack(*tensors: Any) -> Any:
            element = tf.nest.pack_sequence_as(self._spec, tensors, expand_composites=True)
            return tuple(structure.to_tensor_list(self._spec, element))

        # `map` alone would turn the rows of a ragged tensor into plain ones, which do not batch.
        encoded = flat.map(tf.autograph.experimental.do_not_convert(pack))
        return dataset_ops._RestructuredDataset(encoded, self._spec)

    def snapshot(self, tensors: Sequence[Any]) -> Snapshot:
        arrays = [np.asarray(t.numpy(), object if t.dtype == tf.string else None) for t in tensors]
        specs = [
            TensorSpec(str(slot), name, dtypes.name_of(array), array.shape)
            for slot, (name, array) in enumerate(zip(self._names, arrays, strict=True))
        ]
        return Snapshot(Schema(tuple(unique_names(specs))), tuple(arrays))


def _names(spec: Any, path: tuple[str, ...]) -> Iterator[str]:
    """Yield a name for each tensor in an `element_spec`, in the order of `tf.nest.flatten`."""
    if isinstance(spec, Mapping):
        children = [(key, spec[key]) for key in sorted(spec)]
    elif isinstance(spec, tuple | list):
        children = list(zip(getattr(spec, "_fields", range(len(spec))), spec, strict=True))
    elif (parts := tf.nest.flatten(spec, expand_composites=True)) and parts[0] is spec:
        yield "/".join(path) or "value"
        return
    else:
        children = list(enumerate(parts))
    for step, child in children:
        yield from _names(child, (*path, str(step)))
