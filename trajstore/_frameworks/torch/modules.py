"""A module's `state_dict`, with what else is worth knowing of its entries."""

import contextlib
import inspect
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trajstore import _secrets
from trajstore._base import optional
from trajstore._base.keys import WRAPPER_STEPS
from trajstore._frameworks import registry, values
from trajstore._frameworks.torch import fixed, offloaded, pretrained
from trajstore._frameworks.torch.distributed import flat, shards, zero
from trajstore.errors import UsageError

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")


def _is_wrapper(module: Any) -> bool:
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    parallel = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
    return isinstance(module, (compiled, *parallel)) or zero.is_engine(module)


class TorchModule:
    def __init__(self, module: Any, in_shards: bool = False) -> None:
        self.module, self._is_flat = module, in_shards and flat.is_in(module)
        self._in_shards = in_shards

    @property
    def plain(self) -> Any:
        """The module without its compile, DataParallel, DDP, FSDP or DeepSpeed wrappers."""
        found = self.module
        while _is_wrapper(found) or flat.is_wrapper(found):
            found = next(found.children())
        return found

    def _wrappers(self) -> str:
        """Return the prefix that the module's wrappers put before every name."""
        found, start = self.module, ""
        while _is_wrapper(found):
            step, found = next(found.named_children())
            start += f"{step}."
        return start

    def of_the_plain_module(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a state_dict under the names that it has without the outer wrappers."""
        start = self._wrappers()
        return {name.removeprefix(start): value for name, value in state.items()}

    def require_readable(self, title: str) -> None:
        if why := zero.why_unreadable(self.module):
            raise UsageError(
                f"{title}: trajstore cannot read this DeepSpeed model, since {why}. Gather its "
                "state_dict, and `append` that on rank 0."
            )

    def is_sharded(self, title: str) -> bool:
        self.require_readable(title)
        classes = {base.__name__ for one in self.module.modules() for base in type(one).__mro__}
        is_spread = any(map(shards.is_distributed, self.module.parameters()))
        is_cut = flat.is_in(self.module) or zero.is_sharded(self.module)
        return is_spread or "FSDPModule" in classes or is_cut

    def state(self) -> Mapping[str, Any]:
        if self._is_flat:
            return flat.state_dict(self.module)
        # A class's own `state_dict(self)`, as one that leaves out a frozen part, takes no options.
        options = inspect.signature(self.module.state_dict).parameters.values()
        takes_it = any(one.name == "keep_vars" or one.kind is one.VAR_KEYWORD for one in options)
        found: dict[str, Any] = self.module.state_dict(**{"keep_vars": True} if takes_it else {})
        zero.put_in_values(found, self.module, self._in_shards)
        offloaded.put_in_stand_ins(found, self.module)
        return found

    def load(self, state: Any, **options: Any) -> Any:
        if self._is_flat:
            return flat.load_state_dict(self.module, state, **options)
        if zero.manages(self.module):
            return zero.load_state_dict(self.module, state, **options)
        return self.module.load_state_dict(state, **options)

    def owners(self, name: str) -> list[Any]:
        """List the modules on the way down to an entry, as far as its name leads."""
        found = [self.module]
        for step in name.split("."):
            if (child := found[-1]._modules.get(step)) is None:
                break
            found.append(child)
        return found

    def unwrapped(self, name: str) -> str:
        if not any(step in name for step in WRAPPER_STEPS):
            return name
        wrappers = {at for at, owner in enumerate(self.owners(name)) if _is_wrapper(owner)}
        steps = enumerate(name.split("."))
        return ".".join(
            step for at, step in steps if at not in wrappers or step not in WRAPPER_STEPS
        )

    def describe(self, unwraps: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the module's state_dict entries, and the fields of its node in the tree."""
        state, rename = self.state(), self.unwrapped if unwraps else str
        entries = {rename(name): value for name, value in state.items()}
        # A hook may hand out copies, so the module itself is asked which are parameters.
        parameters = self.module.named_parameters(remove_duplicate=False)
        trained = {rename(name): one.requires_grad for name, one in parameters}
        if self._is_flat:
            trained = {flat.plain_name(name): on for name, on in trained.items()}
            trained |= {
                rename(k): one.is_trained for k, one in flat.parameters(self.module).items()
            }
        for name, value in entries.items():
            if isinstance(value, torch.nn.Parameter):
                trained[name] = value.requires_grad
        # A quantized weight's scales are no more trained than it is.
        trained = dict.fromkeys(fixed.names_in(entries), False) | trained
        details: dict[str, Any] = {
            "frozen": [name for name in entries if trained.get(name) is False],
            "buffers": [name for name in entries if name not in trained],
            "empty": not entries,
            "deepspeed": zero.manages(self.module),
            "wrapped": "" if unwraps else self._wrappers(),
        }
        details = {name: value for name, value in details.items() if value}
        if (versions := getattr(state, "_metadata", None)) is not None:
            details["metadata"] = values.encode(
                {rename(path): one for path, one in versions.items()}
            )
        details |= pretrained.details(self.plain, self.of_the_plain_module(state))
        return entries, details | _of_lightning(self.plain)


def _of_lightning(model: Any) -> dict[str, Any]:
    """Return the hyperparameters that `load_from_checkpoint` needs, where they are plain data."""
    if not hasattr(type(model), "CHECKPOINT_HYPER_PARAMS_KEY"):
        return {}
    kept = {}
    for name, value in model.hparams.items():
        with contextlib.suppress(TypeError):
            values.encode(value, _small_array)
            kept[name] = value
    found = {
        "hyper_parameters": _secrets.masked(kept),
        "hparams_name": getattr(model, "_hparams_name", None),
    }
    return {
        "lightning": values.encode(found, _small_array),
        "left_out": sorted(map(str, model.hparams.keys() - kept.keys())),
    }


def _small_array(value: Any, place: str) -> Any:
    if value.nbytes > 1 << 16:
        raise TypeError("it is too large for the tree")
    return values.inline(registry.to_array(value))
