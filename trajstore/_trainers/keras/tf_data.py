"""What a tf.data pipeline is made of, as far as resuming and telling datasets apart need that."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from trajstore._base.types import checksum

RANDOM_OPERATIONS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")
_SHUFFLING = ("ShuffleDataset", "RandomDataset", "ShuffleAndRepeatDataset")
# These start their inputs only as they are read, and perhaps several times in one pass.
_RESTARTING = ("RepeatDataset", "ConcatenateDataset", "DirectedInterleaveDataset")
_SELECTING = {"Take": ["_count"], "Skip": ["_count"], "Shard": ["_num_shards", "_index"]}
_UNKNOWN_SIZE, _TEXT_BYTES = 256, 1024  # guesses, for an axis and for a string


def is_dataset(value: Any) -> bool:
    data = getattr(sys.modules.get("tensorflow"), "data", None)
    can_be_taken_apart = hasattr(value, "_inputs") and hasattr(value, "_functions")
    return isinstance(value, getattr(data, "Dataset", ())) and can_be_taken_apart


def steps(dataset: Any) -> Iterator[Any]:
    """Yield a dataset and all that it is made from, each once."""
    waiting = {id(dataset): dataset}
    for step in (queue := [dataset]):
        yield step
        for source in step._inputs():
            if id(source) not in waiting:
                waiting[id(source)] = source
                queue.append(source)


def _is_a(step: Any, *kinds: str) -> bool:
    return any(base.__name__.lstrip("_") in kinds for base in type(step).__mro__)


def _functions(dataset: Any) -> list[Any]:
    return [one.function for step in steps(dataset) for one in step._functions()]


def _nodes(dataset: Any) -> Iterator[Any]:
    for function in _functions(dataset):
        graph = function.graph.as_graph_def()
        yield from graph.node
        yield from (node for inner in graph.library.function for node in inner.node_def)


def sources(dataset: Any) -> list[Any]:
    """List the tensors that a pipeline slices, such as examples or the names of files."""
    sliced = (step for step in steps(dataset) if _is_a(step, "TensorSliceDataset"))
    return [tensor for step in sliced for tensor in getattr(step, "_tensors", ())]


def digest_of_constants(dataset: Any) -> str:
    """Digest the floats in a pipeline's functions, such as a factor on the labels."""
    tf, found = sys.modules["tensorflow"], []
    for node in _nodes(dataset):
        if node.op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_floating:
            found.append(tf.make_ndarray(node.attr["value"].tensor).astype("f4").reshape(-1)[:64])
    return f"{checksum(b''.join(sorted(one.tobytes() for one in found))):016x}"


def selections(dataset: Any) -> list[str]:
    """Describe the steps that pick a part of the data, as for one fold."""
    found = []
    for step in steps(dataset):
        for kind, names in _SELECTING.items():
            if _is_a(step, f"{kind}Dataset"):
                numbers = (str(int(getattr(step, name, 0))) for name in names)
                found.append(f"{kind.lower()}({', '.join(numbers)})")
    return found


def variables(dataset: Any) -> list[Any]:
    """List the variables of a pipeline's functions, such as a RandomFlip's random state."""
    found = (one for function in _functions(dataset) for one in function.variables)
    return list({id(one): one for one in found}.values())


def shuffles(dataset: Any) -> bool:
    return any(_is_a(step, *_SHUFFLING) for step in steps(dataset))


def caches(dataset: Any) -> bool:
    return any(_is_a(step, "CacheDataset") for step in steps(dataset))


def shuffles_once_a_pass(dataset: Any) -> bool:
    """Whether making an iterator moves each shuffle's seed on just as reading it through does."""
    restarting = (step for step in steps(dataset) if _is_a(step, *_RESTARTING))
    return not any(map(shuffles, restarting))


def runs_python(dataset: Any) -> bool:
    return any(node.op in ("PyFunc", "EagerPyFunc") for node in _nodes(dataset))


def draws_without_a_state(dataset: Any) -> bool:
    """Whether it uses tf.random, whose draws start over with each iterator."""
    return any(node.op.startswith(RANDOM_OPERATIONS) for node in _nodes(dataset))


def buffered_bytes(dataset: Any) -> float:
    """Estimate how much an iterator holds in its shuffle buffers and caches."""
    tf, total = sys.modules["tensorflow"], 0.0
    for step in steps(dataset):
        is_cache = _is_a(step, "CacheDataset") and not step._filename.numpy()
        if is_cache or _is_a(step, "ShuffleDataset"):
            length = int(step.cardinality())
            count = min(
                length if length >= 0 else math.inf,
                math.inf if is_cache else int(step._buffer_size),
            )
            if count < 0:  # a shuffle of everything
                count = length if length >= 0 else math.inf
            total += count * sum(map(_bytes_of, tf.nest.flatten(step.element_spec)))
    return total


def _bytes_of(spec: Any) -> int:
    shape, dtype = getattr(spec, "shape", None), getattr(spec, "dtype", None)
    sizes = shape.as_list() if shape is not None and shape.rank is not None else [None, None]
    each = dtype.size if dtype is not None and dtype.name != "string" else _TEXT_BYTES
    return int(each * math.prod(_UNKNOWN_SIZE if size is None else size for size in sizes))
