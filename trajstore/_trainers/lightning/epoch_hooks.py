"""What a script's `on_train_epoch_start` hooks set, which no checkpoint of Lightning's holds."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trajstore._base import text
from trajstore._base.keys import without_wrappers

_HOOK = "on_train_epoch_start"
_LIGHTNINGS = ("lightning", "pytorch_lightning")


def _has_own_hook(owner: Any) -> bool:
    """Whether the hook is the script's. Lightning's own callbacks restore themselves."""
    module = getattr(getattr(owner, _HOOK), "__module__", None) or ""
    return module.partition(".")[0] not in _LIGHTNINGS


class EpochHooks:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._callbacks = list(filter(_has_own_hook, trainer.callbacks))
        self.has_any = bool(self._callbacks) or _has_own_hook(self._module)
        self._set: set[tuple[str, str]] = set()  # the owners and names of the values that they set

    def _owners(self) -> dict[str, Any]:
        found = {without_wrappers(f"{name}."): one for name, one in self._module.named_modules()}
        counts = Counter[str]()
        for callback in self._callbacks:
            counts[name := type(callback).__name__] += 1
            found[f"{name} {counts[name]}"] = callback
        return found

    def _values(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): value
            for path, owner in (self._owners().items() if self.has_any else ())
            for name, value in vars(owner).items()
            if type(value) in (bool, int, float, str)
            and name not in ("training", "_current_fx_name")
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note which plain attributes the hooks change, as by `self.share += 0.1`."""
        before = self._values()
        yield
        self._set |= {key for key, now in self._values().items() if before.get(key, self) != now}

    def state(self) -> list[list[Any]]:
        now = self._values() if self._set else {}
        return [[*key, now[key]] for key in sorted(self._set & now.keys())]

    def restore(self, stored: list[list[Any]]) -> None:
        owners = self._owners() if stored else {}
        for path, name, value in stored:
            if path in owners:
                setattr(owners[path], name, value)
                self._set.add((path, name))

    def call_again(self, title: str) -> bool:
        """Call the hooks for an epoch that is half done, and return whether there were any.

        Lightning would not. What they do to things that a checkpoint holds is undone again.
        """
        if not self.has_any:
            return False
        trainer, module = self._trainer, self._module
        states = [copy.deepcopy(one.state_dict()) for one in self._callbacks]
        previous, module._current_fx_name = module._current_fx_name, _HOOK  # so that they may log
        try:
            for callback in self._callbacks:
                callback.on_train_epoch_start(trainer, module)
            module.on_train_epoch_start()
        except Exception as error:  # as for adding a group of parameters that is there already
            text.warn_inexact(
                f"{title}: {_HOOK} failed when it was called again for the unfinished epoch "
                f"({text.first_line(error)}), so what it sets may be missing."
            )
        finally:
            module._current_fx_name = previous
        for callback, state in zip(self._callbacks, states, strict=True):
            if state:
                callback.load_state_dict(state)
        connector = trainer._checkpoint_connector
        connector.resume_start(trainer.ckpt_path)
        connector.restore_model()
        connector.restore_optimizers_and_schedulers()
        connector.resume_end()
        return True
