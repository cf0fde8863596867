"""The data loaders of a loop: those in its source, and Accelerate's, which need not be there."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import stack, text
from trajstore._base.containers import leaves
from trajstore._frameworks.marks import State
from trajstore._frameworks.torch import loaders
from trajstore._trainers.setups import data
from trajstore._trainers.setups.run_setup import TRAINING_DATA, RunSetup


class DataLoaders:
    def __init__(self, title: str, source: Any) -> None:
        self._title = title
        self._given = [one for one in _leaves(source) if data.is_loader(one)]
        found = {id(one): one for one in _prepared_by_callers()}
        self._others = _named(
            [one for one in found.values() if all(one is not g for g in self._given)]
        )

    def added_to(self, setup: RunSetup) -> RunSetup:
        """Describe the longest loader, which is taken for the one that is trained on."""
        every = [*self._given, *self._others.values()]
        longest = max(every, key=lambda one: data.length_of(one.dataset) or 0, default=None)
        if longest is None:
            return setup
        sketch, parts = data.sketch(longest), dict(loaders.parts_of(longest)).values()
        size = next(filter(None, (getattr(one, "batch_size", None) for one in parts)), None)
        samplers = sorted({type(one).__name__ for one in parts if one is not longest})
        return replace(
            setup,
            data={TRAINING_DATA: sketch} if sketch["examples"] else {},
            settings={**setup.settings, "batch_size": size},
            overridden={**setup.overridden, "the loader's samplers": samplers},
        )

    def state(self) -> dict[str, Any]:
        """Return the state of the loaders outside the source, and what spoils resuming any."""
        others = {name: _state_of(loader) for name, loader in self._others.items()}
        pairs = [(self._others[name], state) for name, state in others.items()]
        pairs += [(one, _state_of(one)) for one in self._given]
        reasons = {loaders.why_inexact(*pair) for pair in pairs}
        return {"others": others, "inexact": sorted(filter(None, reasons))}

    def restore(self, stored: Mapping[str, Any]) -> None:
        for name in stored["others"].keys() & self._others.keys():
            own = loaders.as_stateful(self._others[name])
            assert own
            own.put(stored["others"][name])

    def warn_of_inexact(self, stored: Mapping[str, Any]) -> None:
        for reason in stored["inexact"]:
            text.warn_inexact(
                f"{self._title}: a data loader may give other batches than in an unbroken run: "
                f"{reason}."
            )


def _leaves(source: Any) -> Iterator[Any]:
    for leaf in leaves(source):
        yield from _leaves(leaf.value) if isinstance(leaf, State) else [leaf]


def _state_of(loader: Any) -> Any:
    own = loaders.as_stateful(loader)
    return own.get() if own else {}


def _prepared_by_callers() -> Iterator[Any]:
    """Find the loaders that Accelerate has prepared, in the variables of the running script.

    Each counts its own passes to shuffle by, so a resumed run would repeat its first epoch.
    """
    if "accelerate.data_loader" not in sys.modules:
        return
    for frame in stack.callers():
        variables = dict(frame.f_locals)
        # A function's globals count only where it uses them: a notebook has old loaders there.
        variables |= {
            k: frame.f_globals.get(k) for k in frame.f_code.co_names if k not in variables
        }
        variables |= {
            f"self.{k}": v for k, v in getattr(variables.get("self"), "__dict__", {}).items()
        }
        for name in sorted(variables, key=str):
            value = variables[name]
            if type(value).__name__ == "Accelerator":
                value = getattr(value, "_dataloaders", ())
            if type(value) in (dict, list, tuple) and len(value) <= 64:
                yield from filter(
                    loaders.is_prepared, value.values() if type(value) is dict else value
                )
            elif loaders.is_prepared(value):
                yield value


def _named(found: list[Any]) -> dict[str, Any]:
    """Name loaders by their datasets' lengths, so that one more in the script shifts no other."""
    named, counts = {}, Counter[Any]()
    for loader in found:
        length = data.length_of(loader.dataset)
        counts[length] += 1
        named[f"{length} {counts[length]}"] = loader
    return named
