"""FSDP1, which keeps parameters in flat buffers. Its model and optimizer are given as plain ones.

All of this is collective: it goes through the sharded state dicts of FSDP itself.
"""

import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from trajstore._frameworks.marks import State
from trajstore._frameworks.torch.distributed import shards

_STEPS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    is_trained: bool
    identity: tuple[int, int]
    wrapper: Any


def _package() -> Any:
    return sys.modules.get("torch.distributed.fsdp")


def is_wrapper(module: Any) -> bool:
    return isinstance(module, getattr(_package(), "FullyShardedDataParallel", ()))


def is_in(module: Any) -> bool:
    """Return whether FSDP1 wraps any of a module on several ranks.

    On one rank, its state_dict is like any other.
    """
    found = filter(is_wrapper, module.modules() if _package() else ())
    return any(one.world_size > 1 for one in found)


def is_flattened(parameter: Any) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def plain_name(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in _STEPS)


def parameters(model: Any) -> dict[str, Parameter]:
    """Return the parameters in FSDP1's flat buffers, named and ordered as before wrapping."""
    by_module: dict[int, dict[str, Parameter]] = {}
    for wrapper in filter(is_wrapper, model.modules()):
        if (flat := wrapper._flat_param) is None:
            continue
        for at, (name, module, _) in enumerate(flat._param_infos):
            is_trained = (flat._params[at] if flat._params else flat).requires_grad
            own = Parameter(tuple(flat._shapes[at]), is_trained, (id(flat), at), wrapper)
            by_module.setdefault(id(module), {})[name] = own
        for name, module, _, first_name, first, _ in flat._shared_param_infos:
            by_module.setdefault(id(module), {})[name] = by_module[id(first)][first_name]
    return {
        plain_name(f"{path}.{name}".lstrip(".")): one
        for path, module in model.named_modules(remove_duplicate=False)
        for name, one in by_module.get(id(module), {}).items()
    }


@contextlib.contextmanager
def _in_shards(model: Any) -> Iterator[Any]:
    package = _package()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of these very calls, and of ShardedTensor
        warnings.filterwarnings(
            "ignore", module=r"torch\.distributed"
        )  # or each frame repeats them
        fsdp = package.FullyShardedDataParallel
        with fsdp.state_dict_type(model, package.StateDictType.SHARDED_STATE_DICT):
            yield fsdp


def _current(value: Any) -> Any:
    return shards.of_older_kind(value) if shards.is_older_kind(value) else value


def _own(slot: Any) -> Any:
    """Return an optimizer's slot as it is to be stored, copying it if it is a scalar.

    The parameters of one buffer share a step count, which each must later increment for itself.
    """
    return copy.deepcopy(slot) if getattr(slot, "ndim", None) == 0 else _current(slot)


def state_dict(model: Any) -> Any:
    with _in_shards(model):
        state, known = model.state_dict(), parameters(model)
        for name, value in state.items():
            state[name] = value = _current(value)
            if name in known and shards.is_distributed(value):  # each is a copy, even of a tie
                value.trajstore_identity = known[name].identity
    return state


def load_state_dict(model: Any, state: Any, **options: Any) -> Any:
    with _in_shards(model):
        for name, own in model.state_dict().items():
            if name in state and shards.is_older_kind(own):
                target = shards.of_older_kind(own)
                shards.local(target).copy_(shards.local(shards.placed_like(target, state[name])))
                state[name] = own
        return model.load_state_dict(state, **options)


def model_of(optimizer: Any, source: Any) -> Any:
    """Return the FSDP1 module in `source` that an optimizer trains, or None."""
    source = source.value if isinstance(source, State) else source
    if isinstance(source, Mapping | list | tuple):
        children = source.values() if isinstance(source, Mapping) else source
        found = (model_of(optimizer, one) for one in children)
        return next((one for one in found if one is not None), None)
    if not (isinstance(source, sys.modules["torch.nn"].Module) and is_in(source)):
        return None
    trained = {id(one) for group in optimizer.param_groups for one in group["params"]}
    return source if trained <= set(map(id, source.parameters())) else None


class Optimizer:
    """An FSDP1 optimizer, with its state keyed by the parameters' positions without FSDP."""

    def __init__(self, optimizer: Any, model: Any) -> None:
        self._optimizer, self._model, self._known = optimizer, model, parameters(model)
        self._named = {plain_name(name): one for name, one in model.named_parameters()}
        names = {id(one): name for name, one in self._named.items()}
        self.groups = [self._names(group["params"], names) for group in optimizer.param_groups]
        self._order = [name for group in self.groups for name in group]

    def _names(self, group: list[Any], names: dict[int, str]) -> list[str]:
        buffers = {id(one) for one in group if hasattr(one, "_param_infos")}
        firsts = {one.identity: name for name, one in reversed(self._known.items())}
        inside = [
            name
            for name, one in self._known.items()
            if one.identity[0] in buffers and firsts[one.identity] == name
        ]
        return inside + [names[id(one)] for one in group if id(one) not in buffers]

    def shapes(self) -> list[list[int] | None]:
        every = self._named | self._known
        return [list(every[name].shape) for name in self._order]

    def like(self, at: int, shape: tuple[int, ...]) -> Any:
        own = self._known.get(self._order[at])
        if own is None or not shape or shape != own.shape:
            return None
        return shards.by_rows(shape, own.wrapper.process_group, own.wrapper.compute_device.type)

    def state_dict(self) -> dict[str, Any]:
        with _in_shards(self._model) as fsdp:
            found, numbers = fsdp.optim_state_dict(self._model, self._optimizer), self._numbers()
            state = {
                numbers[name]: {slot: _own(one) for slot, one in sorted(slots.items())}
                for name, slots in found["state"].items()
            }
        groups = zip(found["param_groups"], self.groups, strict=True)
        own = [group | {"params": [numbers[name] for name in names]} for group, names in groups]
        return {"state": dict(sorted(state.items())), "param_groups": own}

    def _numbers(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self._order)}

    def load_state_dict(self, value: Mapping[str, Any]) -> None:
        state = {self._order[at]: slots for at, slots in value["state"].items()}
        groups = zip(value["param_groups"], self.groups, strict=True)
        named = {"state": state, "param_groups": [one | {"params": names} for one, names in groups]}
        with _in_shards(self._model) as fsdp:
            own = fsdp.optim_state_dict_to_load(self._model, self._optimizer, named)
        self._optimizer.load_state_dict(own)
