"""What a loop turns on and off in a model, and no state_dict holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._base.keys import without_wrappers
from trajstore._frameworks import flax


class TrainingFlags:
    """Tracks a model's flags, such as `training` and `requires_grad`, from when this is made.

    Only flags that changed since then are stored, so that the script still decides the rest.
    """

    def __init__(self, modules: Mapping[str, Any], nnx: Mapping[str, Any] | None = None) -> None:
        self._modules, self._nnx = modules, nnx or {}
        self._first = self._current()

    def _all(self) -> Iterator[tuple[str, Any, str]]:
        for key, module in self._modules.items():
            for name, one in module.named_parameters():
                yield f"{key}:{without_wrappers(name)}:requires_grad", one, "requires_grad"
            for name, one in module.named_modules():
                for switch in vars(one).keys() & {"training", "track_running_stats"}:
                    yield f"{key}:{without_wrappers(f'{name}.')}:{switch}", one, switch
        for key, root in self._nnx.items():
            for name, one in flax.modules(root):
                for switch in vars(one).keys() & {"deterministic", "use_running_average"}:
                    yield f"{key}:{name}:{switch}", one, switch

    def _current(self) -> dict[str, bool]:
        return {name: getattr(owner, switch) for name, owner, switch in self._all()}

    def changed(self) -> dict[str, bool]:
        return {name: on for name, on in self._current().items() if on != self._first.get(name)}

    def restore(self, changed: Mapping[str, bool]) -> None:
        for name, owner, switch in self._all() if changed else ():
            if name in changed:
                setattr(owner, switch, changed[name])
