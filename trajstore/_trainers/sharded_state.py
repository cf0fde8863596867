"""A trainer's sharded model and optimizers: their state as it is stored, and putting it back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trajstore._base import text
from trajstore._base.keys import unescape, without_wrappers
from trajstore._base.nesting import LOOP
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.torch import optimizers
from trajstore._frameworks.torch.distributed import channels, own_pieces, shards
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder
from trajstore.errors import ModelError

# In the state of Lightning's loop, or of Trainer's: an optimizer's number, and a parameter's.
_SLOT = re.compile(rf"{LOOP}/(?:checkpoint/optimizer_states/(\d+)|optimizer)/state/(\d+)/")


def is_sharded(title: str, source: Any) -> bool:
    if channels.started_package() is None:
        return False
    walk = Walk(title, source, is_target=True)
    modules = (one.of for one in walk.receivers if isinstance(one.of, TorchModule))
    is_spread = any(shards.is_distributed(one.value) for one in walk.bindings)
    return is_spread or any(one.is_sharded(title) for one in modules)


class Trained:
    """A model and its optimizers, whose state has the form that it would without sharding."""

    def __init__(self, model: Any, given: Sequence[Any]) -> None:
        self._model = TorchModule(model, in_shards=True)
        self._optimizers: list[Stateful] = [
            optimizers.in_shards(one, model) or optimizers.as_stateful(one) for one in given
        ]

    def weights(self) -> Mapping[str, Any]:
        return self._model.state()

    def optimizer_state(self, number: int) -> Any:
        return self._optimizers[number].get()

    def choose_pieces(self, stored: Builder) -> None:
        own = {without_wrappers(name): value for name, value in self.weights().items()}
        for key, slot in stored.slots.items():
            like = own.get(without_wrappers(unescape(key.rpartition("/")[2])))
            if found := _SLOT.match(key):
                try:
                    spread = self._optimizers[int(found[1] or 0)].like
                    like = spread and spread(int(found[2]), stored.specs[slot].shape)
                except IndexError:  # a misfit, which `load` reports
                    like = None
            own_pieces.take(stored, slot, like)

    def load(self, title: str, weights: Mapping[str, Any], states: Sequence[Any]) -> None:
        stored = {without_wrappers(name): value for name, value in weights.items()}
        own = {without_wrappers(name): (name, one) for name, one in self.weights().items()}
        odd = [
            name
            for name in own | stored
            if name not in own or name not in stored or _shape(own[name][1]) != _shape(stored[name])
        ]
        misfits = (
            one.misfit({}, state) for one, state in zip(self._optimizers, states, strict=False)
        )
        if problem := (
            f"they differ in {text.listing(odd)}" if odd else next(filter(None, misfits), None)
        ):
            raise ModelError(
                f"{title} does not fit this trainer's model and optimizers: {problem}."
            )
        self._model.load({name: stored[plain] for plain, (name, _) in own.items()})
        for optimizer, state in zip(self._optimizers, states, strict=False):
            optimizer.put(state)


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)
