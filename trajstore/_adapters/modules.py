"""The variables of a `tf.Module` or a PyTorch module, named by their path in the object."""

import sys
from typing import Any

from trajstore._adapters.binding import Binding, bind, escape, is_a


def module_bindings(value: Any) -> list[Binding] | None:
    """None if `value` is no such module."""
    if is_a(value, "torch.nn", "Module"):
        state = value.state_dict(keep_vars=True)
        return [bind(tensor, escape(name), name) for name, tensor in state.items()]
    if is_a(value, "tensorflow", "Module"):
        variable = sys.modules["tensorflow"].Variable
        found = value._flatten(predicate=lambda leaf: isinstance(leaf, variable), with_path=True)
        return [
            bind(leaf, "/".join(map(escape, path)), "/".join(map(str, path)))
            for path, leaf in found
        ]
    return None
