"""Which of a base's tensors each weight of a frame began as."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from trajstore._base.keys import WRAPPER_STEPS
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import TensorSpec
from trajstore._formats.base_models.finding import can_cast

# PEFT puts these between a layer and the weight that it had.
_ADDED_STEPS = (*WRAPPER_STEPS, "base_layer", "original_module", "_checkpoint_wrapped_module")
_Steps = tuple[str, ...]


def _steps(name: str) -> _Steps:
    return tuple(step for step in re.split("[./]", name) if step not in _ADDED_STEPS)


def by_name(specs: Sequence[TensorSpec], base: Mapping[str, OnDisk]) -> dict[str, str]:
    """Map weights' names to the base's, where one name is the other with a prefix.

    A wrong match costs only room, since values are compared before anything is left out.
    """
    whole: dict[_Steps, list[str]] = defaultdict(list)
    endings: dict[_Steps, list[str]] = defaultdict(list)
    for name in base:
        whole[steps := _steps(name)].append(name)
        for start in range(1, len(steps) - 1):
            endings[steps[start:]].append(name)
    found = {}
    for spec in specs:
        steps = _steps(spec.name)
        tails = [steps[start:] for start in range(len(steps))]
        lists = [whole.get(tail, ()) for tail in tails] + [endings.get(one, ()) for one in tails]
        for names in lists:
            if len(fitting := [name for name in names if can_cast(base[name], spec)]) == 1:
                found[spec.name] = fitting[0]
                break
    return found


def by_shape(
    specs: Sequence[TensorSpec], base: Mapping[str, OnDisk], named: Mapping[str, str]
) -> list[tuple[str, str]]:
    """List the base's other tensors that a weight without a match may equal, each with a dtype."""
    kinds: dict[tuple[int, ...], dict[str, TensorSpec]] = defaultdict(dict)
    for spec in (one for one in specs if one.name not in named):
        kinds[spec.shape][spec.dtype] = spec
    taken = set(named.values())
    return [
        (name, dtype)
        for name, tensor in base.items()
        if name not in taken
        for dtype, spec in kinds.get(tensor.shape, {}).items()
        if can_cast(tensor, spec)
    ]
