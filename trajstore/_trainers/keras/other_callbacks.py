"""The state of a fit's other callbacks."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from trajstore._base import text
from trajstore._frameworks import packed_values
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.registry import to_array
from trajstore._trainers.keras.csv_log import CsvLog
from trajstore._trainers.keras.internals import KNOWN_PACKAGES, attributes_of
from trajstore._trainers.keras.running import RunningFit
from trajstore.errors import UsageError

_LARGEST_OUTCOME = 2**20  # bytes of one callback's state that the archive keeps for good


def _has_own_state(callback: Any) -> bool:
    return all(callable(getattr(callback, one, None)) for one in ("state_dict", "load_state_dict"))


def _is_ours(callback: Any) -> bool:
    return any(which_keras.root_package(base) == "trajstore" for base in type(callback).__mro__)


class OtherCallbacks:
    """A fit's other callbacks. A logger that resumes is moved behind them, to see all they do."""

    def __init__(self, title: str, logger: Any, fit: RunningFit, *, resumes: bool) -> None:
        self._title, self._logger, self._listed = title, logger, fit.listed
        self._given, self._resumes = list(fit.listed.callbacks), resumes
        others, counts = [one for one in self._given if one is not logger], Counter[str]()
        if resumes:
            fit.listed.callbacks = [*others, logger]
        self._named: dict[str, Any] = {}
        for one in others:
            counts[name := type(one).__name__] += 1
            self._named[name if counts[name] == 1 else f"{name} {counts[name]}"] = one
        self._logs = {
            name: CsvLog(one)
            for name, one in self._named.items()
            if resumes and which_keras.inherits(one, "CSVLogger")
        }
        self._numbers: dict[str, dict[str, Any]] = {}
        self._unsaved: dict[str, list[str]] = {}

    def of_kind(self, *classes: str) -> list[Any]:
        return [one for one in self._named.values() if which_keras.inherits(one, *classes)]

    def without_own_state(self) -> dict[str, Any]:
        """Return by name the callbacks that may hold variables which nothing else stores."""
        others = self._named.items()
        return {k: one for k, one in others if not (_has_own_state(one) or _is_ours(one))}

    def stateful(self) -> list[str]:
        return [k for k, one in self._named.items() if attributes_of(one) or _has_own_state(one)]

    def begin(self) -> None:
        self._numbers = {
            name: dict(vars(one))
            for name, one in self._named.items()
            if which_keras.root_package(type(one)) not in KNOWN_PACKAGES and not _has_own_state(one)
        }

    def start_afresh(self) -> None:
        for log in self._logs.values():
            log.start_afresh()

    def before_the_end(self) -> None:
        """Move callbacks back behind the logger, where they may want the closed archive."""
        if not self._resumes:
            return
        at = next(i for i, one in enumerate(self._given) if one is self._logger)
        stateful = [self._named[name] for name in self.stateful()]
        behind = [one for one in self._given[at + 1 :] if all(one is not s for s in stateful)]
        ahead = [one for one in self._listed.callbacks if all(one is not b for b in behind)]
        self._listed.callbacks = ahead + behind

    def release(self) -> None:
        for log in self._logs.values():
            log.release()

    def state(self, *, lasting: bool = False) -> dict[str, Any]:
        """Collect their state; with `lasting`, only what is small enough to keep for good."""
        found = {}
        for name in self.stateful():
            one = self._named[name]
            kept = [key for key in attributes_of(one) if not (lasting and key == "best_weights")]
            found[name] = {"attributes": {k: getattr(one, k) for k in kept if hasattr(one, k)}}
            if _has_own_state(one):
                found[name] |= self._own_state(name, lasting)
        logs = {} if lasting else {name: log.state() for name, log in self._logs.items()}
        return {"states": found, "logs": logs, "unsaved": self._changed() | self._unsaved}

    def _own_state(self, name: str, lasting: bool) -> dict[str, Any]:
        own = self._named[name].state_dict()
        try:
            size = sum(array.nbytes for array in packed_values.pack(own, to_array).values())
        except (TypeError, RecursionError) as error:
            if name not in self._unsaved and self._resumes:
                self._unsaved[name] = ["its state_dict"]
                text.warn(
                    f"{self._title}: cannot store the state_dict of {name}: "
                    f"{error}. It would start afresh in a resumed fit. Use "
                    "numbers, text, arrays and tensors, in lists, tuples and dicts."
                )
            return {}
        return {} if lasting and size > _LARGEST_OUTCOME else {"own": own}

    def _changed(self) -> dict[str, list[str]]:
        """List the numbers that callbacks without a state_dict have changed during the fit."""
        found = {}
        for name, before in self._numbers.items():
            one = self._named[name]
            found[name] = [
                key
                for key, now in vars(one).items()
                if (isinstance(now, int | float) or getattr(now, "shape", None) == ())
                and now is not before.get(key)
                and key not in attributes_of(one)
                and repr(now) != repr(before.get(key))
            ]
        return {name: keys for name, keys in found.items() if keys}

    def load(self, stored: Mapping[str, Any], *, but: tuple[str, ...] = ()) -> None:
        """Load the callbacks' states, `but` for those of these classes."""
        for name, state in stored["states"].items():
            if (one := self._named.get(name)) is None or which_keras.inherits(one, *but):
                continue
            for key in attributes_of(one):
                if key in state["attributes"]:
                    setattr(one, key, state["attributes"][key])
            if "own" in state and _has_own_state(one):
                try:
                    one.load_state_dict(state["own"])
                except Exception as error:
                    raise UsageError(
                        f"{self._title}: {name} cannot load its stored state ({error!r:.200}). If "
                        "the class has changed, make `load_state_dict` take the earlier state."
                    ) from error

    def go_on(self, stored: Mapping[str, Any] | None, epoch: int) -> None:
        """Prepare a resumed fit, and warn of the callbacks that cannot go on where they were."""
        for name, log in self._logs.items():
            log.go_on(stored and stored["logs"].get(name), epoch)
        known = {*self._logs, *(stored["states"] if stored else ())}
        if afresh := [name for name in self.stateful() if name not in known]:
            text.warn_inexact(
                f"{self._title}: no state is stored of {text.listing(afresh)}, so the fit may end "
                "otherwise than an unbroken one."
            )
        self._unsaved = {
            k: v for k, v in (stored or {}).get("unsaved", {}).items() if k in self._named
        }
        for name, keys in self._unsaved.items():
            text.warn_inexact(
                f"{self._title}: the callback {name} starts afresh, though it had changed "
                f"{text.listing(keys)}. Give it `state_dict` and `load_state_dict` to keep that."
            )
